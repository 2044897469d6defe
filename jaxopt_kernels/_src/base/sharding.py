"""Where operations must be told how their arrays are sharded: on explicit axes, and eagerly."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, Sharding
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.collectives import axis_names
from jaxopt_kernels._src.base.types import Params, Path, PyTree, Split, State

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


def placed_like(x: jax.Array, model: jax.Array) -> jax.Array:
    """`sharded_like`, and outside `jit` also on automatic axes and single devices."""
    if isinstance(model, jax.core.Tracer) or isinstance(x, jax.core.Tracer):
        return sharded_like(x, model)
    return jax.device_put(x, model.sharding) if model.committed else x


def sharded_like_rows(vector: jax.Array, model: jax.Array) -> jax.Array:
    """The vector with the explicit sharding of the model's axis 0."""
    sharding = jax.typeof(model).sharding
    if jax.typeof(vector).sharding.spec[0] == sharding.spec[0]:
        return vector
    return jax.reshard(vector, sharding.update(spec=jax.P(sharding.spec[0])))


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)  # Traced once for equal leaves.
def full_beside(
    param: jax.Array, shape: tuple[int, ...], dtype: DTypeLike, value: ArrayLike
) -> jax.Array:
    """`jnp.full`, sharded as the parameter is, or as its rows are if the shape is another."""
    # Under jit, only a data dependence gives the result its parameter's sharding.
    model = jnp.real(param)
    if shape != param.shape:
        model = jnp.expand_dims(model.sum(range(1, param.ndim)), range(1, len(shape)))
    return jnp.where(False, model.astype(dtype), jnp.asarray(value, dtype))


def split_like_params(state: State, params: Params, *, by_row: bool = False) -> State:
    """Under `jit`, optax's zeros would come out whole on one device.

    An array is split if it has its parameter's shape or, with `by_row`, its length.
    """
    axes = slice(1 if by_row else None)
    traced = {path: x for path, x in jax.tree.leaves_with_path(params) if _is_traced_float(x)}

    def tied(path: Path, x: PyTree) -> PyTree:
        param = next((traced[path[k:]] for k in range(len(path) + 1) if path[k:] in traced), None)
        if param is None or not _is_traced_float(x) or x.shape[axes] != param.shape[axes]:
            return x
        if jax.typeof(x).memory_space != jax.typeof(param).memory_space:
            return x
        return full_beside(param, x.shape, x.dtype, x)

    return jax.tree.map_with_path(tied, state)


def _is_traced_float(x: object) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.floating) and x.ndim > 0


def beside(params: Params, state: State) -> State:
    """A new state, with each array that has no place yet replicated on the params' devices.

    A checkpoint is restored onto the devices of its target. A counter would so be tied to the first
    device, and no step could take it together with the params.
    """
    arrays = filter(_is_eager, jax.tree.leaves((params, state)))
    places = {_whole(x.sharding) for x in arrays if x.committed}
    if len(places) != 1 or None in places:
        return state
    (place,) = places
    return jax.tree.map(
        lambda x: jax.device_put(x, place) if _is_eager(x) and not x.committed else x, state
    )


def _is_eager(x: PyTree) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _whole(sharding: Sharding) -> Any:
    """What `device_put` takes to replicate an array on these devices."""
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, jax.P())
    device, *others = sharding.device_set
    # What has no place is on the first device already, and stays free to move.
    return None if others or device == jax.local_devices()[0] else device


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


def with_result_fitting(
    model: jax.Array,
    shapes: Sequence[tuple[int, ...]],
    function: Callable[..., tuple[jax.Array, ...]],
    *args: jax.Array,
) -> tuple[jax.Array, ...]:
    """`with_result_like` for results of these shapes, each split as far as it can be."""
    sharding = jax.typeof(model).sharding
    if not any(sharding.spec):
        return function(*args)
    results, axes = tuple(fitting(sharding, [x]) for x in shapes), sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=results)(*args)


def fitting(sharding: NamedSharding, shapes: Sequence[tuple[int, ...]]) -> NamedSharding:
    """The sharding, less each split that does not divide all those shapes that have its axis."""

    def divides(dimension: int, entry: Any) -> bool:
        count = math.prod(sharding.mesh.shape[axis] for axis in axis_names(entry))
        return all(x[dimension] % count == 0 for x in shapes if dimension < len(x))

    entries = [x if divides(k, x) else None for k, x in enumerate(sharding.spec)]
    return sharding.update(spec=sharding.spec.update(partitions=entries))
