"""The noise of stochastic rounding, and rounding to 16 bits without bias.

The noise is a hash of the seed, the step, the leaf and the element's index. Unlike `jax.random`,
that is cheap enough to fuse into the step, and depends on no setting or version of JAX.
native/math/rounding.h gives the same bits.
"""

import functools
import itertools
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import Axes, Path, Split

_GOLDEN = np.uint32(0x9E3779B9)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: each bit of the input flips about half of the output's."""
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


def fold_in(key: ArrayLike, *numbers: ArrayLike) -> jax.Array:
    """A new uint32 key for each sequence of integers."""
    for number in numbers:
        key = _mix(_mix(jnp.uint32(key) + _GOLDEN) ^ jnp.uint32(number))
    return jnp.asarray(key)


def salt(path: Path) -> int:
    """Sets a leaf's noise apart. Unlike its index, its path is unique also among partitions."""
    return zlib.crc32(jax.tree_util.keystr(path, simple=True, separator="/").encode())


class Noise(NamedTuple):
    """The noise of one array in one step."""

    key: jax.Array | None  # Without one, rounding is to nearest.
    path: Path
    shape: tuple[int, ...]  # The parameter's.
    array: int = 0  # Which of the leaf's arrays: the parameter, and then each slot.
    row_axes: Axes = ()  # The mapped axes over which the leaf is split, as if along its axis 0.
    ids: jax.Array | None = None  # Given if only these rows of it are at hand.

    def bits(self, rank: int) -> jax.Array:
        """A uniform uint32 for each element of an array that has the first `rank` axes.

        The key alone makes it uniform and new in each step, so a cheap hash can set the elements
        apart. Each of a leaf's arrays multiplies that by another power of a generator's multiplier,
        which leaves their high bits independent.
        """
        if self.key is None:
            return jnp.uint32(2**31)
        key = fold_in(self.key, np.uint32(salt(self.path)))
        x = whole_index(self.shape, (self.row_axes,), rank, self.ids) * _GOLDEN + key
        return (x ^ (x >> 16)) * np.uint32(pow(0x915F77F5, 1 + self.array, 2**32))

    def rounded(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """x in float32, ready for a plain cast to the 16-bit `dtype`."""
        return round_stochastically(dtype, x.astype(jnp.float32), self.bits(x.ndim))


NEAREST = Noise(None, (), ())


def whole_index(
    shape: tuple[int, ...], split: Split, rank: int, ids: jax.Array | None = None
) -> jax.Array:
    """The flat index in the whole leaf of a shard's elements, modulo 2³².

    It has only the first `rank` axes, and stands at position 0 of the others. With `ids`, it has
    only those rows.
    """
    index = jnp.zeros((1,) * rank, np.uint32)
    for axis, (size, over) in enumerate(itertools.zip_longest(shape or (1,), split)):
        if over:
            index = index * np.uint32(lax.axis_size(over)) + jnp.uint32(lax.axis_index(over))
        index = index * np.uint32(size % 2**32)
        if axis == 0 and ids is not None:
            index = index + jnp.expand_dims(ids.astype(np.uint32), range(1, rank))
        elif axis < rank:
            lengths = [size if i == axis else 1 for i in range(rank)]
            index = index + lax.broadcasted_iota(np.uint32, lengths, axis)
    return index


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def round_stochastically(dtype: DTypeLike, x: jax.Array, noise: jax.Array) -> jax.Array:
    """Float32 x, moved to one of its two neighbours in `dtype` so that the mean is x."""
    info = jnp.finfo(dtype)
    dropped, size = 23 - info.nmant, jnp.abs(x)
    # Subnormals have the spacing of the smallest normal numbers, so they are rounded up there.
    lift = jnp.where(size < 2.0**-14, np.float32(2.0**-14), 0) if dtype == jnp.float16 else 0
    bits = lax.bitcast_convert_type(size + lift, np.uint32) + (noise >> (32 - dropped))
    rounded = lax.bitcast_convert_type(bits >> dropped << dropped, np.float32) - lift
    return jnp.where(jnp.isnan(x), x, jnp.copysign(sharded_like(rounded, x), x))


@round_stochastically.defjvp
def _round_jvp(
    dtype: DTypeLike, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return round_stochastically(dtype, *primals), tangents[0]
