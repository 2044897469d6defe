"""Explicit mesh axes, under which a gather or a scatter must say how its result is sharded."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding


def replicated(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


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
