"""Slots in 8 bits: which leaves have them, where their blocks lie, and their formats.

The dtypes say which format a slot has, here and in the kernels. uint8 codes are squares. int8
codes are directions if the next slot has squares, and otherwise signed numbers of their own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.pytrees import pytree
from jaxopt_kernels._src.base.sharding import full_beside, sharded_like, with_result_fitting
from jaxopt_kernels._src.base.types import Params, PyTree, Skip
from jaxopt_kernels._src.storage import codes
from jaxopt_kernels._src.storage.codes import BLOCK
from jaxopt_kernels._src.storage.formats import Format, unless_skipped
from jaxopt_kernels._src.storage.rounding import NEAREST, Noise

SHORTEST_ROW = 8
RANGES = np.dtype(np.uint16)


class Quantized(NamedTuple):
    """What a state has in place of a tree like the params, with `state_dtype=jnp.int8`.

    Both fields are such trees. `codes` has a byte for each element, and `ranges` two for each block
    of 32. A small leaf has its float32 numbers in `codes`, and None in `ranges`. To read the
    numbers, use `convert_storage`.
    """

    codes: Params
    ranges: Params


Quantized.__module__ = "jaxopt_kernels"  # Pickles name it, and so outlast a move.


def like_params(field: PyTree) -> Params:
    """Of a slot's field, the tree that has the params' shapes, and is zero where the slot is."""
    return field.codes if isinstance(field, Quantized) else field


def ranges_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """None for a leaf that is too small. The length of axis 0 never matters: rows come and go.

    Unless the blocks tile the last axis, the ranges have length 1 on the axes that the blocks run
    along. So no split that would cut through a block can divide them.
    """
    if len(shape) < 2 or math.prod(shape[1:]) < SHORTEST_ROW:
        return None
    if shape[-1] % BLOCK == 0:
        return *shape[:-1], shape[-1] // BLOCK
    outer, width = _lines(shape)
    return *outer, *[1] * (len(shape) - len(outer)), -(-width // BLOCK)


def _lines(shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Blocks run along the fewest last axes that fill one, but never along axis 0."""
    first = len(shape) - 1
    while first > 1 and math.prod(shape[first:]) < BLOCK:
        first -= 1
    return shape[:first], math.prod(shape[first:])


def _in_blocks(x: jax.Array) -> jax.Array:
    """With a new last axis for a block. A short one repeats its last element."""
    outer, width = _lines(x.shape)
    x = x.reshape(*outer, width)
    if padding := -width % BLOCK:
        x = jnp.concatenate([x, jnp.broadcast_to(x[..., -1:], (*outer, padding))], -1)
    return x.reshape(*outer, (width + padding) // BLOCK, BLOCK)


def _from_blocks(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    outer, width = _lines(shape)
    return x.reshape(*outer, x.shape[-2] * BLOCK)[..., :width].reshape(shape)


@pytree
class Blocks(Format):
    """`array` has the codes. Only `Directions` is loaded and stored with `squares`."""

    ranges: jax.Array

    codes_dtype: ClassVar[type] = np.int8
    encode: ClassVar[Callable[..., codes.Encoded]]
    decode: ClassVar[Callable[..., jax.Array]]

    @property
    def needs_noise(self) -> bool:
        return True

    @property
    def beside(self) -> jax.Array:
        return self.ranges

    @classmethod
    def of(cls, values: jax.Array, noise: Noise, *squares: jax.Array) -> Self:
        shape = ranges_shape(values.shape)
        assert shape is not None
        arrays = _without_derivative(values.astype(np.float32)), noise.bits(values.ndim), *squares
        encode = functools.partial(_encoded, cls)
        return cls(*with_result_fitting(values, (values.shape, shape), encode, *arrays))

    def load(self, *squares: jax.Array) -> jax.Array:
        decode, arrays = functools.partial(_decoded, type(self)), (self.array, self.ranges)
        return with_result_fitting(self.array, (self.array.shape,), decode, *arrays, *squares)[0]

    def store(self, new: jax.Array, noise: Noise, skip: Skip, *squares: jax.Array) -> Self:
        def kept(new: jax.Array, old: jax.Array) -> jax.Array:
            flag = None if skip is None else jnp.expand_dims(skip, range(skip.ndim, old.ndim))
            return unless_skipped(flag, sharded_like(new, old), old)

        return jax.tree.map(kept, self.of(new, noise, *squares), self)


@pytree
class Squares(Blocks):
    codes_dtype, encode, decode = np.uint8, codes.encode_squares, codes.decode_squares


@pytree
class Signed(Blocks):
    encode, decode = codes.encode_signed, codes.decode_signed


@pytree
class Directions(Blocks):
    """A mean gradient, kept over the root of the squares in the next slot."""

    encode, decode = codes.encode_directions, codes.decode_directions


@functools.partial(jax.jit, static_argnums=0, inline=True)  # Traced once for equal leaves.
def _encoded(
    kind: type[Blocks], values: jax.Array, noise: jax.Array, *squares: jax.Array
) -> tuple[jax.Array, jax.Array]:
    arrays = values, jnp.broadcast_to(noise, values.shape), *squares
    new, ranges = kind.encode(*map(_in_blocks, arrays))
    return (
        _from_blocks(new.astype(kind.codes_dtype), values.shape),
        ranges.astype(RANGES).reshape(ranges_shape(values.shape)),
    )


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _decoded(
    kind: type[Blocks], array: jax.Array, ranges: jax.Array, *squares: jax.Array
) -> tuple[jax.Array]:
    blocks = _in_blocks(array).astype(np.int32)
    ranges = ranges.astype(np.int32).reshape(*blocks.shape[:-1], 1)
    return (_from_blocks(kind.decode(blocks, ranges, *map(_in_blocks, squares)), array.shape),)


@jax.custom_jvp
def _without_derivative(x: jax.Array) -> jax.Array:
    return x


@_without_derivative.defjvp
def _refuse_derivative(*_: Any) -> Any:
    raise TypeError(
        "A step with state_dtype=jnp.int8 cannot be differentiated: integers have no derivative, "
        "so all that passes through the state would be missing. Use bfloat16 or float32 state."
    )


def kinds_of(dtypes: Sequence[np.dtype]) -> list[type[Blocks] | None]:
    """The format of each of a leaf's slots, or None for one that has floats."""

    def kind(k: int) -> type[Blocks] | None:
        if dtypes[k] != np.int8:
            return Squares if dtypes[k] == np.uint8 else None
        return Directions if np.uint8 in dtypes[k + 1 : k + 2] else Signed

    return list(map(kind, range(len(dtypes))))


def loaded(slots: Sequence[Format]) -> list[jax.Array]:
    values: list[jax.Array] = []
    for x in reversed(slots):
        values.insert(0, x.load(values[0]) if isinstance(x, Directions) else x.load())
    return values


def stored(
    slots: Sequence[Format], values: Sequence[jax.Array], noise: Noise, skip: Skip
) -> tuple[Format, ...]:
    """The values already allow for `skip`, so only those that are rounded must be held again."""
    new: list[Format] = []
    for k, (old, x) in reversed(list(enumerate(zip(slots, values, strict=True)))):
        own, held = noise._replace(array=1 + k), None if x.dtype == old.array.dtype else skip
        squares = [new[0].load()] if isinstance(old, Directions) else []
        new.insert(0, old.store(x.reshape(old.array.shape), own, held, *squares))
    return tuple(new)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def made_of(values: Sequence[jax.Array], dtypes: tuple[np.dtype, ...]) -> list[Format]:
    """A leaf's slots in these dtypes, rounded to nearest."""
    new: list[Format] = []
    for x, dtype, kind in reversed(list(zip(values, dtypes, kinds_of(dtypes), strict=True))):
        squares = [new[0].load()] if kind is Directions else []
        new.insert(0, kind.of(x, NEAREST, *squares) if kind else Format(x.astype(dtype)))
    return new


def filled(param: jax.Array, values: Sequence[ArrayLike], dtypes: Sequence[np.dtype]) -> list[Any]:
    """Slots in blocks, each with one value throughout, and sharded as the parameter is."""
    samples = made_of([jnp.full((1, BLOCK), x, np.float32) for x in values], tuple(dtypes))
    firsts = _first_of_each_block(param)
    return [
        dataclasses.replace(
            x,
            array=full_beside(param, param.shape, x.array.dtype, x.array[0, 0]),
            ranges=full_beside(firsts, firsts.shape, RANGES, x.ranges[0, 0]),
        )
        for x in samples
    ]


@functools.partial(jax.jit, inline=True)
def _first_of_each_block(param: jax.Array) -> jax.Array:
    shape = ranges_shape(param.shape)
    assert shape is not None
    return with_result_fitting(
        param, (shape,), lambda x: (_in_blocks(x)[..., 0].reshape(shape),), param
    )[0]
