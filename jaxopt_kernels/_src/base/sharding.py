"""Explicit mesh axes, under which some operations must be told how their arrays are sharded."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.collectives import axis_names
from jaxopt_kernels._src.base.types import Split

Array = TypeVar("Array", bound=ArrayLike)


def replicated(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def sharded_like(x: Array, model: ArrayLike) -> Array:
    """x with the model's explicit sharding. Arithmetic accepts a mismatch, but `where` does not."""
    ours, theirs = jax.typeof(x).sharding, jax.typeof(model).sharding
    if ours.spec == theirs.spec or jnp.shape(x) != jnp.shape(model):
        return x
    return jax.reshard(x, (ours if theirs.mesh.empty else theirs).update(spec=theirs.spec))


def shard_count(sharding: NamedSharding) -> int:
    return math.prod(
        sharding.mesh.shape[axis] for axes in axes_by_dimension(sharding) for axis in axes
    )


def axes_by_dimension(sharding: NamedSharding) -> Split:
    return tuple(axis_names(entry) for entry in sharding.spec)


def with_result_like(
    model: jax.Array, function: Callable[..., jax.Array], *args: jax.Array, whole: bool = False
) -> jax.Array:
    """Lets XLA partition the function. Its result is sharded like the model, or else `whole`."""
    sharding = jax.typeof(model).sharding
    if not any(sharding.spec):
        return function(*args)
    result = NamedSharding(sharding.mesh, jax.P()) if whole else sharding
    axes = sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=result)(*args)
