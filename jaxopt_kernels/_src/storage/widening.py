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
from jaxopt_kernels._src.storage import formats as storage
from jaxopt_kernels._src.storage.rounding import Noise


def wide_param(param: jax.Array, master: jax.Array | None) -> jax.Array:
    """A `lazy_rows` that is shown this widens only the rows that it reads."""
    if not is_16_bit(param.dtype):
        return param
    parts = [param] if master is None else [param, master]
    wide = storage.weights(*parts)
    origins.remember(wide, origins.Kind.ELEMENTWISE, *parts, detail=storage.weights)
    return wide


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
    param: jax.Array,
    master: jax.Array | None,
    change: PyTree,
    *,
    noise: Noise | None,
    skip: Skip,
    apply: bool,
    backend: str,
) -> storage.Moved:
    """`storage.move` for a 16-bit parameter, by a change that may be a `RowSparse`."""
    if not is_sparse(change):
        change = jnp.asarray(change, jnp.float32)
        result, master = storage.move(param, master, change, noise=noise, skip=skip, apply=apply)
        return storage.Moved(sharded_like(result, param), master)

    ids, sums = merged(change, backend)
    listed = storage.move(
        rows.take(param, ids, backend),
        None if master is None else rows.take(master, ids, backend),
        jnp.where(sums == 0, negative_zero(jnp.float32), sums.astype(jnp.float32)),
        noise=noise and noise._replace(ids=ids),
        skip=skip,
        apply=apply,
    )
    if master is not None and listed.master is not None:
        master = rows.put(master, ids, listed.master, backend)
    if apply:
        return storage.Moved(rows.put_params(param, ids, listed.result, backend), master)
    return storage.Moved(with_rows(change, ids, listed.result), master)
