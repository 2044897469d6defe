"""Summing the rows of bags, and its transpose, as two primitives.

The interpreter knows the second, and so keeps a table's gradient factored. Both take an array, then
ids, bags if the ids' last axis is not the bag, and weights if there are any. All padding is the
number of rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.base.collectives import marked_varying, varying_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.base.sharding import axes_by_dimension, replicated
from jaxopt_kernels._src.rows import kernels
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.terms import RowTerms

_SUBJECT = "embedding_bag"
pool_p, spread_p = Primitive("jk_pool"), Primitive("jk_spread")


class Bags(NamedTuple):
    ids: jax.Array
    segments: jax.Array | None = None  # With these, all three are vectors.
    weights: jax.Array | None = None  # In the dtype of the table's arithmetic.


class _Layout(NamedTuple):
    """The primitives' one parameter."""

    structure: Any  # Of the `Bags`.
    table: Any  # The abstract values of the table and of the pooled rows.
    pooled: Any
    backend: str


def pool(table: jax.Array, bags: Bags, num_segments: int | None, backend: str) -> jax.Array:
    """Each bag's sum, in float32 or wider."""
    axes = varying_axes(table, bags)
    table, bags = marked_varying((table, bags), axes)
    kind, ids = jax.typeof(table), jax.typeof(bags.ids)
    shape, spec = ids.shape[:-1], tuple(ids.sharding.spec)[:-1]
    if bags.segments is not None:
        shape, spec = (num_segments,), (None,)
    sharding = kind.sharding if ids.sharding.mesh.empty else ids.sharding
    pooled = kind.update(
        shape=(*shape, *kind.shape[1:]),
        dtype=compute_dtype(kind.dtype),
        weak_type=False,
        sharding=sharding.update(spec=jax.P(*spec, *[None] * (kind.ndim - 1))),
    )
    arrays, structure = jax.tree.flatten(bags)
    return pool_p.bind(table, *arrays, layout=_Layout(structure, kind, pooled, backend))


def spread_terms(pooled: jax.Array, *arrays: jax.Array, layout: _Layout) -> RowTerms:
    """The table's gradient, from the cotangent of the pooled rows."""
    ids, segments, weights = layout.structure.unflatten(map(replicated, arrays))
    num_rows, *row = layout.table.shape
    count = math.prod(pooled.shape[: pooled.ndim - len(row)])
    values = replicated(pooled).reshape(count, *row)
    if not count or not ids.size:
        return RowTerms(ids.ravel()[:0], values[:0], num_rows)
    if segments is None:
        segments = lax.broadcasted_iota(jnp.int32, (count, ids.shape[-1]), 0)
    sources, weights = jnp.minimum(segments, count - 1).ravel(), jax.tree.map(jnp.ravel, weights)
    if weights is None or weights.dtype == jnp.float32:
        return RowTerms(ids.ravel(), values, num_rows, sources, weights)
    return RowTerms(
        ids.ravel(), values[sources] * jnp.expand_dims(weights, range(1, values.ndim)), num_rows
    )


def _pool_on_xla(table: jax.Array, bags: Bags, shape: tuple[int, ...]) -> jax.Array:
    terms = table.at[bags.ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    terms = _weighted(terms.astype(compute_dtype(table.dtype)), bags)
    if bags.segments is None:
        return terms.sum(bags.ids.ndim - 1)
    return jax.ops.segment_sum(terms, bags.segments, shape[0])


def _spread_on_xla(pooled: jax.Array, bags: Bags, table: Any) -> jax.Array:
    if bags.segments is None:
        terms = jnp.expand_dims(pooled, bags.ids.ndim - 1)
    else:
        terms = pooled.at[bags.segments].get(mode="fill", fill_value=0)
    total = jnp.zeros(table.shape, pooled.dtype).at[bags.ids]
    return total.add(_weighted(terms, bags), mode="drop").astype(table.dtype)


def _weighted(terms: jax.Array, bags: Bags) -> jax.Array:
    if bags.weights is None:
        return terms
    return terms * jnp.expand_dims(bags.weights, range(bags.ids.ndim, terms.ndim))


def _pool_in_kernel(table: jax.Array, bags: Bags, shape: tuple[int, ...]) -> jax.Array:
    count = math.prod(shape[: len(shape) - table.ndim + 1])
    ids, segments, weights = jax.tree.map(jnp.ravel, bags)
    return kernels.pool(RowTerms(segments, table, count, ids, weights)).reshape(shape)


def _pool_locally(table: jax.Array, bags: Bags, shape: tuple[int, ...], backend: str) -> jax.Array:
    if table.dtype.kind == "c" or (bags.weights is not None and bags.weights.dtype != jnp.float32):
        dispatch.fall_back(backend, _SUBJECT, "it is complex, or has float64 weights.")
        backend = "xla"
    return dispatch.call(
        backend,
        _SUBJECT,
        functools.partial(_pool_in_kernel, shape=shape),
        functools.partial(_pool_on_xla, shape=shape),
        table,
        bags,
        layouts=dispatch.LOCAL,
    )


def _pool_on_shards(table: jax.Array, bags: Bags, layout: _Layout) -> jax.Array:
    """On explicit axes, each shard of a table pools its own rows of every bag."""
    sharding = layout.table.sharding
    row_axes, leading = axes_by_dimension(sharding)[0], layout.pooled.ndim - table.ndim + 1

    def on_shard(table: jax.Array, bags: Bags) -> jax.Array:
        ids = rows.local_ids(bags.ids, len(table), lax.axis_index(row_axes))
        shape = (*layout.pooled.shape[:leading], *table.shape[1:])
        return lax.psum(
            _pool_locally(table, bags._replace(ids=ids), shape, layout.backend), row_axes
        )

    result = jax.P(*[None] * leading, *sharding.spec[1:])
    pooled = jax.shard_map(
        on_shard, mesh=sharding.mesh, in_specs=(sharding.spec, jax.P()), out_specs=result
    )(table, jax.tree.map(replicated, bags))
    return jax.reshard(pooled, layout.pooled.sharding)


def _partitioned(function: Callable[..., jax.Array], result: Any, *args: Any) -> jax.Array:
    """Under explicit axes, lets XLA partition the function."""
    if not (axes := result.sharding.mesh.explicit_axes):
        return function(*args)
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=result.sharding)(*args)


def _pool_definition(table: jax.Array, *arrays: jax.Array, layout: _Layout) -> jax.Array:
    function = functools.partial(_pool_on_xla, shape=layout.pooled.shape)
    return _partitioned(function, layout.pooled, table, layout.structure.unflatten(arrays))


def _spread(pooled: jax.Array, *arrays: jax.Array, layout: _Layout) -> jax.Array:
    function = functools.partial(_spread_on_xla, table=layout.table)
    return _partitioned(function, layout.table, pooled, layout.structure.unflatten(arrays))


def _pool(table: jax.Array, *arrays: jax.Array, layout: _Layout) -> jax.Array:
    bags = layout.structure.unflatten(arrays)
    if layout.table.sharding.spec[0]:
        return _pool_on_shards(table, bags, layout)
    if layout.pooled.sharding.mesh.explicit_axes:
        dispatch.fall_back(
            layout.backend, _SUBJECT, "explicit axes do not split its table by rows."
        )
        return _pool_definition(table, *arrays, layout=layout)
    return _pool_locally(table, bags, layout.pooled.shape, layout.backend)


def _differentiate(
    primitive: Primitive,
    definition: Callable[..., jax.Array],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    layout: _Layout,
) -> tuple[jax.Array, Any]:
    """Both are linear in their first argument, and in the weights."""
    result, parts = primitive.bind(*primals, layout=layout), []
    if not isinstance(tangents[0], ad.Zero):
        parts.append(primitive.bind(tangents[0], *primals[1:], layout=layout))
    if not isinstance(tangents[-1], ad.Zero):
        parts.append(definition(*primals[:-1], tangents[-1], layout=layout))
    return result, sum(parts[1:], parts[0])


def _transpose(
    other: Primitive, cotangent: Any, _: Any, *arrays: jax.Array, layout: _Layout
) -> list[jax.Array | None]:
    pulled = (
        None if isinstance(cotangent, ad.Zero) else other.bind(cotangent, *arrays, layout=layout)
    )
    return [pulled, *[None] * len(arrays)]


def _batch_on_xla(
    definition: Callable[..., jax.Array],
    args: Sequence[Any],
    axes: Sequence[Any],
    *,
    layout: _Layout,
) -> tuple[jax.Array, int]:
    return jax.vmap(functools.partial(definition, layout=layout), tuple(axes))(*args), 0


def _batch_pool(
    args: Sequence[Any], axes: Sequence[Any], *, layout: _Layout
) -> tuple[jax.Array, int]:
    """Batches of bags in one table are just more bags."""
    if axes[0] is not None:
        dispatch.fall_back(layout.backend, _SUBJECT, "its table is under vmap.")
        return _batch_on_xla(_pool_definition, args, axes, layout=layout)
    bags = jax.vmap(lambda *x: layout.structure.unflatten(x), tuple(axes[1:]))(*args[1:])
    if bags.segments is None:
        return pool(args[0], bags, None, layout.backend), 0
    bags = jax.tree.map(replicated, bags)
    size, count = len(bags.ids), layout.pooled.shape[0]
    shifted = bags.segments + count * lax.broadcasted_iota(jnp.int32, (size, 1), 0)
    bags = bags._replace(segments=jnp.where(bags.segments < count, shifted, size * count))
    pooled = pool(args[0], jax.tree.map(jnp.ravel, bags), size * count, layout.backend)
    return pooled.reshape(size, *layout.pooled.shape), 0


def _define(
    primitive: Primitive,
    run: Callable[..., jax.Array],
    definition: Callable[..., jax.Array],
    transposed: Primitive,
) -> None:
    primitive.def_impl(run)
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=False))
    ad.primitive_jvps[primitive] = functools.partial(_differentiate, primitive, definition)
    ad.primitive_transposes[primitive] = functools.partial(_transpose, transposed)


_define(pool_p, _pool, _pool_definition, spread_p)
_define(spread_p, _spread, _spread, pool_p)
pool_p.def_abstract_eval(lambda *_, layout: layout.pooled)
spread_p.def_abstract_eval(lambda *_, layout: layout.table)
batching.primitive_batchers[pool_p] = _batch_pool
batching.primitive_batchers[spread_p] = functools.partial(_batch_on_xla, _spread)
