"""The ways in which a parameter or a slot is stored. The C++ has the same ones."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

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

    needs_noise: ClassVar[bool] = False
    kernel_code: ClassVar[int] = 0  # What tells a kernel which arrays follow the first.

    @property
    def beside(self) -> jax.Array | None:
        """What `state.master` holds for a parameter in this format."""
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

    needs_noise = True

    def store(self, new: jax.Array, noise: Noise, skip: Skip) -> Self:
        return super().store(noise.rounded(new, self.array.dtype), noise, skip)

    def update(self, change: jax.Array, noise: Noise, skip: Skip) -> tuple[jax.Array, Self]:
        goal = noise.rounded(self.load() + change, self.array.dtype)
        return zero_if_skipped(skip, _towards(goal, self.array)), self


@pytree
class Mastered(Format):
    """A 16-bit array that is the cast of a float32 one."""

    master: jax.Array

    kernel_code = 1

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
