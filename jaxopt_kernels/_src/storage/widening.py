"""Shows a transformation float32 in place of 16 bits, and takes its updates back to the params."""

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._src.base import origins
from jaxopt_kernels._src.base.dtypes import has_no_gradient, is_16_bit, negative_zero
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import PyTree, Skip
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.row_sparse import is_sparse, mapped, merged, with_rows
from jaxopt_kernels._src.storage.formats import Format
from jaxopt_kernels._src.storage.rounding import Noise


def wide_param(weight: Format) -> jax.Array:
    if not is_16_bit(weight.array.dtype):
        return weight.array
    wide, (parts, structure) = weight.load(), jax.tree.flatten(weight)
    origins.remember(wide, origins.Kind.WIDENED, *parts, detail=structure)
    return wide


def source_of(wide: jax.Array) -> Format | None:
    """What `wide_param` made this from, so that only the rows that are read need be widened."""
    origin = origins.recall(wide, origins.Kind.WIDENED)
    return None if origin is None else origin.detail.unflatten(origin.parts)


def wide_gradient(grad: PyTree) -> PyTree:
    if is_sparse(grad):
        return mapped(grad, wide_gradient)
    dtype = getattr(grad, "dtype", None)
    is_narrow = dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.asarray(grad, jnp.float32) if is_narrow else grad


def added(param: PyTree, update: PyTree) -> PyTree:
    """`optax.apply_updates`, but it keeps the sharding and passes over frozen integers and keys."""
    is_key = isinstance(param, jax.Array) and jnp.issubdtype(param.dtype, jax.dtypes.prng_key)
    if param is None or has_no_gradient(update) or is_key:
        return param
    with jax.numpy_dtype_promotion("standard"):  # A 16-bit leaf's update may be float32.
        return sharded_like(optax.apply_updates(param, update), param)


def moved(
    weight: Format, change: PyTree, noise: Noise, skip: Skip, *, apply: bool, backend: str
) -> tuple[PyTree, Format]:
    """The new 16-bit parameter if `apply`, and otherwise its update; and the weight after it."""

    def move(weight: Format, change: jax.Array, noise: Noise) -> tuple[jax.Array, Format]:
        if not apply:
            return weight.update(change, noise, skip)
        weight = weight.add(change, noise, skip)
        return weight.array, weight

    if not is_sparse(change):
        result, new = move(weight, jnp.asarray(change, jnp.float32), noise)
        return sharded_like(result, weight.array), new
    ids, sums = merged(change, backend)
    sums = jnp.where(sums == 0, negative_zero(jnp.float32), sums.astype(jnp.float32))
    result, listed = move(rows.take(weight, ids, backend), sums, noise._replace(ids=ids))
    new = put_rows(weight, ids, listed, apply=apply, backend=backend)
    return new.array if apply else with_rows(change, ids, result), new


def put_rows(table: Format, ids: jax.Array, listed: Format, *, apply: bool, backend: str) -> Format:
    """The weight with these rows. Unless `apply`, its parameter is left to an update."""
    (param, *others), structure = jax.tree.flatten(table)
    others = rows.put(others, ids, jax.tree.leaves(listed)[1:], backend)
    param = rows.put_params(param, ids, listed.array, backend) if apply else param
    return jax.tree.unflatten(structure, [param, *others])
