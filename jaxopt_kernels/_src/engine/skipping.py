"""Deciding whether a step is skipped, and counting the skips."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._src.backend import dispatch, library
from jaxopt_kernels._src.base.collectives import AxisName, any_shard
from jaxopt_kernels._src.base.dtypes import compute_dtype, negative_zero
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.rows.row_sparse import is_sparse, nonzero_part

# A boolean scalar, or None when the step is known to be applied.
Skip = jax.Array | None


def all_finite(tree: Any, *, axis_name: AxisName = None) -> jax.Array:
    """Whether no leaf holds an inf or a NaN, on any shard of `axis_name`.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> bool(jk.all_finite({"w": jnp.array([1.0, jnp.inf])}))
    False
    """
    leaves = [nonzero_part(leaf) for leaf in jax.tree.leaves(tree, is_sparse)]
    return ~any_shard(~_are_finite(leaves, "auto"), axis_name)


def _are_finite(arrays: list[jax.Array], backend: str) -> jax.Array:
    def on_xla(arrays: list[jax.Array]) -> jax.Array:
        flags = [jnp.isfinite(x).all() for x in arrays]
        return functools.reduce(jnp.logical_and, flags, jnp.asarray(True))

    def in_kernel(arrays: list[jax.Array]) -> jax.Array:
        return library.call("jk_all_finite", arrays, [jax.ShapeDtypeStruct((), bool)])[0]

    arrays = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
    if not arrays or not all(x.dtype in library.FLOATS for x in arrays):
        return on_xla(arrays)
    return dispatch.call(backend, in_kernel, on_xla, jax.lax.stop_gradient(arrays))


def should_skip(
    skip_update: Any, checked_grads: list[jax.Array] | None, axis_name: AxisName, backend: str
) -> Skip:
    """Combines the user's flag with a finite check of `checked_grads`, unless that is None."""
    skip = None
    if skip_update is not False and skip_update is not None:
        skip = jnp.asarray(skip_update)
        if skip.shape != ():
            raise ValueError(
                f"skip_update must be one flag for the whole step, got shape {skip.shape}. "
                "Reduce it with jnp.any, or vmap the step."
            )
        skip = skip.astype(bool)
    if checked_grads is not None:
        nonfinite = ~_are_finite(checked_grads, backend)
        skip = nonfinite if skip is None else skip | nonfinite
    return None if skip is None else any_shard(skip, axis_name)


def unless_skipped(skip: Skip, applied: jax.Array, skipped: Any) -> jax.Array:
    return applied if skip is None else jnp.where(skip, sharded_like(skipped, applied), applied)


def update_unless_skipped(skip: Skip, update: jax.Array) -> jax.Array:
    """The update, or -0.0 if the step is skipped."""
    if skip is None:
        return update
    # Selected in 32 bits, since a bfloat16 constant loses the sign of its zero under jit.
    wide = compute_dtype(update.dtype)
    return unless_skipped(skip, update.astype(wide), negative_zero(wide)).astype(update.dtype)


def advance_counters(skip: Skip, state: Any) -> dict[str, jax.Array]:
    count, skipped, run = map(jnp.asarray, (state.count, state.skipped, state.consecutive_skips))
    applied = {"count": optax.safe_increment(count), "skipped": skipped}
    applied["consecutive_skips"] = jnp.zeros_like(run)
    if skip is None:
        return applied
    held = {"count": count, "skipped": optax.safe_increment(skipped)}
    held["consecutive_skips"] = optax.safe_increment(run)
    return jax.tree.map(functools.partial(jnp.where, skip), held, applied)
