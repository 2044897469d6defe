"""Explicit mesh axes, under which some operations must be told how their arrays are sharded."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding


def replicated(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def sharded_like(x: Any, model: jax.Array) -> Any:
    """x with the model's explicit sharding. Arithmetic accepts a mismatch, but `where` does not."""
    ours, theirs = jax.typeof(x).sharding, jax.typeof(model).sharding
    if jnp.shape(x) != model.shape or ours.spec == theirs.spec:
        return x
    return jax.reshard(x, (ours if theirs.mesh.empty else theirs).update(spec=theirs.spec))


def with_result_like(
    model: jax.Array, function: Callable[..., jax.Array], *args: Any, whole: bool = False
) -> jax.Array:
    """Lets XLA partition the function. Its result is sharded like the model, or else `whole`."""
    sharding = jax.typeof(model).sharding
    if not any(sharding.spec):
        return function(*args)
    result = NamedSharding(sharding.mesh, jax.P()) if whole else sharding
    axes = sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=result)(*args)
