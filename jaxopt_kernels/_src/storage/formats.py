"""The ways in which a parameter or a slot is stored. `blocks` has more, and the C++ the same."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.dtypes import compute_dtype, is_16_bit, negative_zero
from jaxopt_kernels._src.base.pytrees import pytree
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import Skip
from jaxopt_kernels._src.storage.rounding import Noise


def unless_skipped(skip: Skip, applied: jax.Array, skipped: ArrayLike) -> jax.Array:
    return applied if skip is None else jnp.where(skip, sharded_like(skipped, applied), applied)


def zero_if_skipped(skip: Skip, update: jax.Array) -> jax.Array:
    if skip is None:
        return update
    # Selected in 32 bits, since a bfloat16 constant loses the sign of its zero under jit.
    wide = compute_dtype(update.dtype)
    return unless_skipped(skip, update.astype(wide), negative_zero(wide)).astype(update.dtype)


@pytree
class Format:
    """Numbers as they are stored. Every array in it has the rows of `array` on axis 0."""

    array: jax.Array  # What the params, or the slot's field of the state, hold.

    @property
    def needs_noise(self) -> bool:
        return False

    @property
    def beside(self) -> jax.Array | None:
        """The state's other array for these numbers: a parameter's master, or a slot's ranges."""
        return None

    def load(self) -> jax.Array:
        """The numbers, in float32 or wider."""
        return self.array.astype(compute_dtype(self.array.dtype))

    def store(self, new: jax.Array, noise: Noise, skip: Skip) -> Self:
        """These numbers in place of the old ones, which keep their bits if `skip` is true."""
        array = unless_skipped(skip, new.astype(self.array.dtype), self.array)
        return dataclasses.replace(self, array=array)

    def add(self, change: jax.Array, noise: Noise, skip: Skip) -> Self:
        return self.store(self.load() + change, noise, skip)

    def update(self, change: jax.Array, noise: Noise, skip: Skip) -> tuple[jax.Array, Self]:
        """`add`, but `array` stays, and comes with what `optax.apply_updates` must add to it."""
        raise NotImplementedError


@pytree
class Plain(Format):
    """One array, rounded to nearest, as in optax."""

    def add(self, change: jax.Array, noise: Noise, skip: Skip) -> Self:
        return self.store(self.array + change.astype(self.array.dtype), noise, skip)

    def update(self, change: jax.Array, noise: Noise, skip: Skip) -> tuple[jax.Array, Self]:
        return zero_if_skipped(skip, change.astype(self.array.dtype)), self


@pytree
class Stochastic(Format):
    """One 16-bit array, rounded so that small changes count on average."""

    @property
    def needs_noise(self) -> bool:
        return True

    def store(self, new: jax.Array, noise: Noise, skip: Skip) -> Self:
        return super().store(noise.rounded(new, self.array.dtype), noise, skip)

    def update(self, change: jax.Array, noise: Noise, skip: Skip) -> tuple[jax.Array, Self]:
        goal = noise.rounded(self.load() + change, self.array.dtype)
        return zero_if_skipped(skip, _towards(goal, self.array)), self


@pytree
class Mastered(Format):
    """A 16-bit array that is the cast of a float32 one."""

    master: jax.Array

    @property
    def beside(self) -> jax.Array:
        return self.master

    def load(self) -> jax.Array:
        """The master where it still casts to the array. Elsewhere the array was edited."""
        array = sharded_like(self.array, self.master)
        current = _bits(self.master.astype(array.dtype)) == _bits(array)
        return jnp.where(current, self.master, array.astype(self.master.dtype))

    def store(self, new: jax.Array, noise: Noise, skip: Skip) -> Self:
        master = unless_skipped(skip, new, self.master)
        return dataclasses.replace(super().store(master, noise, skip), master=master)

    def update(self, change: jax.Array, noise: Noise, skip: Skip) -> tuple[jax.Array, Self]:
        master = unless_skipped(skip, self.load() + change, self.master)
        update = zero_if_skipped(skip, _towards(master, self.array))
        return update, dataclasses.replace(self, master=master)


@pytree
class Split(Format):
    """A bfloat16 array, and an integer that goes on with the next 8 or 16 bits of a float32.

    The array is the whole rounded to nearest, so the rest has a sign, and ties go away from zero,
    or it would overflow. It is under half a spacing, so an edit of the array need not be detected.
    """

    rest: jax.Array

    @property
    def needs_noise(self) -> bool:
        return self.rest.dtype == np.int8

    @property
    def beside(self) -> jax.Array:
        return self.rest

    @classmethod
    def of(cls, values: jax.Array, dtype: DTypeLike, noise: Noise) -> Self:
        bits = lax.bitcast_convert_type(values, np.uint32)
        if dropped := 16 - jnp.iinfo(dtype).bits:
            bits = sharded_like(bits + (noise.bits(values.ndim) >> (32 - dropped)), values)
        bits = jnp.where(jnp.isnan(values), np.uint32(0x7FC00000), bits)
        array = lax.bitcast_convert_type(((bits + 0x8000) >> 16).astype(np.uint16), jnp.bfloat16)
        return cls(_moving_as(array, values), (bits >> dropped).astype(dtype))

    def load(self) -> jax.Array:
        """Beside 0 or infinity, a rest would reach into the NaNs, so there it does not count."""
        array = sharded_like(self.array, self.rest)
        high = _bits(array).astype(np.int32)
        rest = self.rest.astype(np.int32) << (16 - jnp.iinfo(self.rest.dtype).bits)
        rest = jnp.where((high & 0x7F80 > 0) & (high & 0x7FFF != 0x7F80), rest, 0)
        return _moving_as(lax.bitcast_convert_type((high << 16) + rest, np.float32), array)

    def store(self, new: jax.Array, noise: Noise, skip: Skip) -> Self:
        split = self.of(new, self.rest.dtype, noise)
        return jax.tree.map(lambda x, old: unless_skipped(skip, x, old), split, self)

    def update(self, change: jax.Array, noise: Noise, skip: Skip) -> tuple[jax.Array, Self]:
        new = self.add(change, noise, skip)
        update = zero_if_skipped(skip, update_towards(new.array, self.array))
        return update, dataclasses.replace(self, rest=new.rest)


@jax.custom_jvp
def _moving_as(x: jax.Array, source: jax.Array) -> jax.Array:
    """x, which was made from the bits of `source`, with the derivative of that."""
    return x


_moving_as.defjvp(lambda primals, dots: (_moving_as(*primals), dots[1].astype(primals[0].dtype)))


def update_towards(new: jax.Array, param: jax.Array) -> jax.Array:
    """The update, in float32 or wider, that takes a parameter to a new value of its own dtype."""
    if is_16_bit(param.dtype):
        return _towards(new.astype(jnp.float32), param)
    return jnp.where(new == param, negative_zero(param.dtype), new - param)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint16)


@jax.custom_jvp
def _towards(goal: jax.Array, param: jax.Array) -> jax.Array:
    """The float32 update that takes a 16-bit parameter to the cast of its goal."""
    bits = _bits(goal.astype(param.dtype))
    # Widened by way of its bits, since XLA may drop a cast that is followed by its inverse.
    magnitude = lax.bitcast_convert_type(bits & 0x7FFF, param.dtype).astype(goal.dtype)
    rounded = jnp.where(bits > 0x7FFF, -magnitude, magnitude)
    wide = sharded_like(param, goal).astype(goal.dtype)
    return jnp.where(rounded == wide, negative_zero(goal.dtype), rounded - wide)


@_towards.defjvp
def _towards_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    goal_dot, param_dot = tangents
    return _towards(*primals), goal_dot - param_dot.astype(goal_dot.dtype)
