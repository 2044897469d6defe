"""The three ways to keep a block of float32 numbers as 8-bit codes and one 16-bit range.

A block lies along the last axis. Encoding uses integers, and float operations that round alike on
every processor, so native/math/codes.h gives the same bits. docs/formats.md specifies them.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BLOCK = 32
# A float's bits grow by this much in an eighth of an octave. Every base is a multiple of it.
_EIGHTH = 20
_FINEST = 15  # The least shift. The greatest is `_EIGHTH`.
_TINY, _HUGE = 27 << 23, 247 << 23  # The bits of 2⁻¹⁰⁰ and 2¹²⁰.
_NAN = 0x7FC0  # The range of a block that has a number from `_HUGE` up, or a NaN.
_FRACTION = 16  # The bits below a direction's code, to which the noise is added.

Encoded: TypeAlias = tuple[jax.Array, jax.Array]  # Codes and ranges, both as int32.


def encode_squares(x: jax.Array, noise: jax.Array) -> Encoded:
    """A code counts steps from the block's base, along the bits of a float.

    The step is the least that spans the block, so a narrow one keeps more digits and a wide one
    more range. Grids are nested and never move, so what has not changed is not rounded again. More
    than 31 octaves below the largest, a square is raised: a step may be too short, never too long.
    """
    sizes = _sizes(x)
    top, least = sizes.max(-1, keepdims=True), sizes.min(-1, keepdims=True)
    # At the greatest shift, 255 steps then reach the top, wherever in its eighth that is.
    base = jnp.maximum(least >> _EIGHTH, (top >> _EIGHTH) - 254) << _EIGHTH
    shift = _least_shift(top - base, 255)
    codes = _steps(jnp.maximum(sizes, base) - base, shift, noise)
    return _unless_spoiled(top, codes, _range(base, shift))


def decode_squares(codes: jax.Array, ranges: jax.Array) -> jax.Array:
    base, shift = _grid(ranges)
    return _floats(base + (codes << shift))


def encode_signed(x: jax.Array, noise: jax.Array) -> Encoded:
    """The steps are those of |x| + base, with a base of about twice the block's typical size.

    So they are even up to there and grow beyond it, where an outlier costs the others little.
    """
    sizes = _sizes(x)
    top = sizes.max(-1, keepdims=True)
    # Counted from 15 octaves below the top, so that 127 steps reach it. Adding 8 doubles the mean.
    eighths = jnp.maximum(sizes >> _EIGHTH, (top >> _EIGHTH) - 120)
    typical = eighths.sum(-1, keepdims=True, dtype=np.int32) // BLOCK
    base = jnp.maximum(typical + 8, _TINY >> _EIGHTH) << _EIGHTH

    def above_base(sizes: jax.Array) -> jax.Array:
        return _bits(_floats(sizes) + _floats(base)) - base

    shift = _least_shift(above_base(top), 127)
    codes = _steps(above_base(sizes), shift, noise)
    return _unless_spoiled(top, jnp.where(_bits(x) < 0, -codes, codes), _range(base, shift))


def decode_signed(codes: jax.Array, ranges: jax.Array) -> jax.Array:
    size = decode_squares(jnp.abs(codes), ranges) - _floats(_grid(ranges)[0])
    return jnp.where(codes < 0, -size, size)


def encode_directions(x: jax.Array, noise: jax.Array, squares: jax.Array) -> Encoded:
    """Even steps of x / √squares: the error is a share of Adam's step, however large x is.

    `squares` must be as they are stored. The range is the largest quotient, rounded up to bfloat16.
    """
    directions = x * _inverse_root(squares)
    # Beside squares that are NaN, a direction means nothing.
    top = jnp.where(jnp.isnan(squares), _HUGE, _sizes(directions)).max(-1, keepdims=True)
    ranges = (top + 0xFFFF) >> 16
    fine = (directions * _gain(ranges, _FRACTION)).astype(np.int32)
    return _unless_spoiled(top, _steps(fine, _FRACTION, noise), ranges)


def decode_directions(codes: jax.Array, ranges: jax.Array, squares: jax.Array) -> jax.Array:
    gain = jnp.where(ranges == _NAN, np.float32(np.nan), _gain(ranges, 0))
    return codes.astype(np.float32) / (_inverse_root(squares) * gain)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int32)


def _floats(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float32)


def _sizes(x: jax.Array) -> jax.Array:
    """The bits of |x|, which are ordered as |x| is, with NaN last."""
    return _bits(x) & 0x7FFFFFFF


def _least_shift(span: jax.Array, steps: int) -> jax.Array:
    shift = jnp.full_like(span, _FINEST)
    for finer in range(_FINEST, _EIGHTH):
        shift += (span > steps << finer).astype(np.int32)
    return shift


def _steps(distance: jax.Array, shift: jax.Array | int, noise: jax.Array) -> jax.Array:
    return (distance + (noise >> jnp.uint32(32 - shift)).astype(np.int32)) >> shift


def _range(base: jax.Array, shift: jax.Array) -> jax.Array:
    return base >> 16 | shift - _FINEST


def _grid(ranges: jax.Array) -> tuple[jax.Array, jax.Array]:
    return ranges >> 4 << _EIGHTH, (ranges & 7) + _FINEST


def _inverse_root(squares: jax.Array) -> jax.Array:
    """Within 9%, which is enough for a scale that decoding takes out again."""
    return _floats(0x5F400000 - (_bits(squares) >> 1))


def _gain(ranges: jax.Array, octaves: int) -> jax.Array:
    """What takes the largest direction to between 116 and 127, and then that many octaves up.

    Subtracting a float's bits from a constant inverts it to within 9%, without a division.
    """
    return _floats((0x8268 + (octaves << 7) - jnp.maximum(ranges, _TINY >> 16)) << 16)


def _unless_spoiled(top: jax.Array, codes: jax.Array, ranges: jax.Array) -> Encoded:
    return jnp.where(top < _HUGE, codes, 0), jnp.where(top < _HUGE, ranges, _NAN)
