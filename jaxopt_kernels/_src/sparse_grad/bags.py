"""Pooling looked-up rows."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.base.arrays import real_array
from jaxopt_kernels._src.base.collectives import marked_varying, split_axes, varying_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype, real_dtype
from jaxopt_kernels._src.base.sharding import replicated, sharded_like
from jaxopt_kernels._src.base.types import Axes, AxisName
from jaxopt_kernels._src.engine.trees import float_leaf
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.ids import checked_ids, integers, within
from jaxopt_kernels._src.sparse_grad.pooling import Bags, pool


@jax.named_scope("embedding_bag")
def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    segment_ids: ArrayLike | None = None,
    num_segments: int | None = None,
    *,
    weights: ArrayLike | None = None,
    combiner: str = "sum",
    axis_name: AxisName = None,
    backend: str = "auto",
) -> jax.Array:
    """For each bag of ids, Σ weight·table[id], or that divided by the number of its ids.

    The looked-up rows are never written. Under `sparse_value_and_grad`, neither are their
    gradients: the table's `RowSparse` holds one row for each bag. Under `jax.grad` this is an
    ordinary function.

    Args:
        table: An array whose axis 0 is the row.
        ids: Integers. Without `segment_ids`, their last axis is the bag. -1 is padding: it is not
            counted and touches no row. Other ids outside the table raise if they are known, and are
            padding if traced.
        segment_ids: For bags of different lengths, each id's bag, in any order. An id whose bag is
            not from 0 to `num_segments - 1` is padding.
        num_segments: The number of bags. It may be left out if `segment_ids` is not traced.
        weights: A factor for each id. It gets its gradient.
        combiner: "sum" or "mean". An empty bag gives zeros.
        axis_name: The `shard_map` axis over which the table is split by rows. Each shard passes its
            own bags, with ids in the whole table. Only ids and pooled rows are exchanged.
        backend: "auto", "xla" or "native", as for the optimizers.

    Returns:
        A row for each bag, in the table's dtype. Sums are taken in float32 or wider.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> table = jnp.array([[1.0], [2.0], [4.0]])
    >>> jk.embedding_bag(table, [[0, 2], [1, -1]], combiner="mean").tolist()
    [[2.5], [2.0]]
    >>> jk.embedding_bag(table, [0, 2, 1], segment_ids=[0, 0, 2]).tolist()
    [[5.0], [0.0], [2.0]]
    """
    dispatch.check_backend(backend)
    if combiner not in ("sum", "mean"):
        raise ValueError(f"combiner must be 'sum' or 'mean', got {combiner!r}.")
    order = "The order is embedding_bag(table, ids)."
    table = float_leaf("table", (), table if hasattr(table, "dtype") else jnp.asarray(table), order)
    if not table.ndim:
        raise ValueError(f"table must have rows on axis 0, but it is a scalar. {order}")
    axes = split_axes(axis_name, table)
    num_rows = len(table) * (lax.axis_size(axes) if axes else 1)
    bags, count = _checked_bags(table, num_rows, ids, segment_ids, num_segments, weights)

    pooled = (
        _pool_split(table, bags, count, backend, axes)
        if axes
        else pool(table, bags, count, backend)
    )
    if combiner == "mean":
        counted = (bags.ids < num_rows).astype(real_dtype(pooled.dtype))
        segments = bags.segments
        sizes = (
            counted.sum(-1) if segments is None else jax.ops.segment_sum(counted, segments, count)
        )
        pooled /= jnp.expand_dims(jnp.maximum(sizes, 1), range(sizes.ndim, pooled.ndim))
    return pooled.astype(table.dtype)


def _checked_bags(
    table: jax.Array,
    num_rows: int,
    given_ids: ArrayLike,
    segment_ids: ArrayLike | None,
    num_segments: int | None,
    weights: ArrayLike | None,
) -> tuple[Bags, int | None]:
    """Bags in which all padding is `num_rows` and has no weight, and the number of segments."""
    ids = checked_ids(given_ids, num_rows, end_is_padding=False)
    for name, x in {"segment_ids": segment_ids, "weights": weights}.items():
        if x is not None and np.shape(x) != ids.shape:
            raise ValueError(
                f"{name} has shape {np.shape(x)}, but must have that of ids, {ids.shape}: one for "
                "each id. Use jnp.broadcast_to, or jnp.repeat for bags given by their lengths."
            )
    listed, segments = (ids >= 0) & (ids < num_rows), None
    if segment_ids is not None:
        segments, num_segments = _checked_segments(segment_ids, num_segments)
        listed &= segments < num_segments
    elif num_segments is not None or not ids.ndim:
        raise ValueError(
            f"Without segment_ids, the last axis of ids is the bag, so ids must have one and "
            f"num_segments must be None; got shape {ids.shape} and num_segments={num_segments}."
        )
    if weights is not None:
        weights = real_array("weights", weights).astype(real_dtype(compute_dtype(table.dtype)))
        weights = jnp.where(listed, sharded_like(weights, listed), 0)
    bags = Bags(jnp.where(listed, sharded_like(ids, listed), num_rows), segments, weights)
    if segments is not None:
        bags = jax.tree.map(lambda x: replicated(x).ravel(), bags)
    return bags, num_segments


def _checked_segments(segment_ids: ArrayLike, count: int | None) -> tuple[jax.Array, int]:
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(segment_ids))
    segments = integers("segment_ids", (jnp if traced else np).asarray(segment_ids))
    if not traced:
        segments = segments.astype(np.int64)  # An unsigned dtype has no -1.
        count = int(segments.max(initial=-1)) + 1 if count is None else count
    if not isinstance(count, int | np.integer) or count < 0:
        raise ValueError(
            f"num_segments must be the number of bags, as a Python integer; got {count!r}. With "
            "traced segment_ids it cannot be left out, and under jax.jit it must be static."
        )
    count = operator.index(count)
    if not traced:  # While 64 bits have not yet been cut to 32.
        segments = jnp.asarray(np.where(segments < count, np.maximum(segments, -1), -1), jnp.int32)
    return within(segments, 0, count), count


def _pool_split(
    table: jax.Array, bags: Bags, count: int | None, backend: str, axes: Axes
) -> jax.Array:
    """Each shard pools its own rows for all bags, and a bag's owner receives their sum."""
    shard, owners = lax.axis_index(axes), split_axes(axes, bags)

    def from_owners(x: jax.Array) -> jax.Array:
        x = marked_varying(x, tuple(a for a in owners if a not in varying_axes(x)))
        return lax.all_gather(x, owners)

    if owners:
        bags = jax.tree.map(from_owners, bags)
    bags = bags._replace(ids=rows.local_ids(bags.ids, len(table), shard))
    if owners:
        pooled = jax.vmap(lambda own: pool(table, own, count, backend))(bags)
        pooled = lax.psum_scatter(pooled, owners)
    else:
        pooled = pool(table, bags, count, backend)
    return lax.psum(pooled, tuple(a for a in axes if a not in owners))
