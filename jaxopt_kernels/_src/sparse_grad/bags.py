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
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.ids import checked_ids, integers, is_traced, within
from jaxopt_kernels._src.sparse_grad.pooling import Bags, pool
from jaxopt_kernels._src.step.trees import float_leaf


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
            counted and touches no row. Any other id outside the table raises if it is known, and
            makes its bag NaN if it is traced, as with `jnp.take`.
        segment_ids: For bags of different lengths, each id's bag, in any order. A negative one
            marks padding. One from `num_segments` on raises if it is known, and marks padding if it
            is traced, as in `jax.ops.segment_sum`.
        num_segments: The number of bags. It may be left out if `segment_ids` is not traced.
        weights: A factor for each id. It gets its gradient.
        combiner: "sum" or "mean". An empty bag gives zeros.
        axis_name: The `shard_map` axis over which the table is split by rows. Each shard passes its
            own bags, with ids in the whole table. Only ids and pooled rows are exchanged. It is
            required for a table that differs between shards: `()` says that each shard's ids are
            rows of its own table, as when the table is split by columns.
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
    if axis_name is None and (varying := varying_axes(table)):
        raise ValueError(
            f"The table differs between the shards of a shard_map, over {varying}, and a bag would "
            "miss the other shards' rows. Pass axis_name, with the axes that split it by rows. If "
            "each shard's ids are rows of its own table, as when it is split by columns, pass "
            "axis_name=()."
        )
    axes = split_axes(axis_name, table)
    num_rows = len(table) * (lax.axis_size(axes) if axes else 1)
    known, ids = not is_traced(ids), checked_ids(ids, num_rows, end_is_padding=False)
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
    if not known:
        # Added, not selected: the bag's other rows then get their gradient, as with `jnp.take`.
        spoiled = _bags_with(ids == num_rows, bags, count)
        marks = jnp.where(spoiled, np.float32(np.nan), np.float32(0)).astype(pooled.dtype)
        pooled += jnp.expand_dims(marks, range(marks.ndim, pooled.ndim))
    return pooled.astype(table.dtype)


def _bags_with(flags: jax.Array, bags: Bags, count: int | None) -> jax.Array:
    """Whether each bag holds one of the flagged ids."""
    segments = bags.segments
    if segments is None or count is None:
        return flags.any(-1)
    flags = replicated(flags).ravel()
    none = marked_varying(jnp.zeros(count, bool), varying_axes(flags, segments))
    # A scatter is slow, and sound ids never need it.
    return lax.cond(flags.any(), lambda: none.at[segments].max(flags, mode="drop"), lambda: none)


def _checked_bags(
    table: jax.Array,
    num_rows: int,
    ids: jax.Array,
    segment_ids: ArrayLike | None,
    num_segments: int | None,
    weights: ArrayLike | None,
) -> tuple[Bags, int | None]:
    """Bags in which all padding is `num_rows` and has no weight, and the number of segments."""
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
    traced = is_traced(segment_ids)
    segments = integers("segment_ids", (jnp if traced else np).asarray(segment_ids))
    needed = 0 if traced or not segments.size else max(int(segments.max()) + 1, 0)
    if count is None and not traced:
        count = needed
    if not isinstance(count, int | np.integer) or count < 0:
        raise ValueError(
            f"num_segments must be the number of bags, as a Python integer; got {count!r}. With "
            "traced segment_ids it cannot be left out, and under jax.jit it must be static."
        )
    count = operator.index(count)
    if needed > count:
        raise ValueError(
            f"segment_ids holds {needed - 1}, but num_segments is {count}, so that bag would be "
            "lost. Pass a larger num_segments, or give padding the segment id -1."
        )
    if not traced:  # While 64 bits have not yet been cut to 32.
        segments = jnp.asarray(np.maximum(segments.astype(np.int64), -1), jnp.int32)
    return within(segments, 0, count), count


def _pool_split(
    table: jax.Array, bags: Bags, count: int | None, backend: str, axes: Axes
) -> jax.Array:
    """Each shard pools its own rows for all bags, and a bag's owner receives their sum."""
    shard, owners = lax.axis_index(axes), split_axes(axes, bags)

    def from_owners(x: jax.Array) -> jax.Array:
        x = marked_varying(x, owners)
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
