"""Merging, reading and writing rows by id. An id equal to the number of rows is padding."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.choice import Result, opaque
from jaxopt_kernels._src.base.sharding import with_result_like
from jaxopt_kernels._src.rows import kernels as native
from jaxopt_kernels._src.rows.ids import within
from jaxopt_kernels._src.rows.terms import RowTerms

Tree = TypeVar("Tree")


def merge(terms: RowTerms, backend: str) -> tuple[jax.Array, jax.Array]:
    """Ascending distinct ids with their sums, in float32 or wider, then zero rows of padding.

    There are `terms.most_rows` in all.
    """
    if terms.is_merged:
        assert terms.ids is not None
        return terms.ids, terms.values
    if terms.dtype.itemsize < 2:
        terms = dataclasses.replace(terms, values=terms.values.astype(jnp.float32))
    if not terms.most_rows:
        assert terms.ids is not None
        return terms.ids[:0], terms.rows()[:0]
    if terms.dtype.kind == "c":
        dispatch.fall_back(backend, "the merging of rows", "they are complex.")
        backend = "xla"
    return _call(backend, "the merging of rows", native.merge, _merge, terms)


def local_ids(ids: jax.Array, shard_rows: int, shard: jax.Array) -> jax.Array:
    """Ids of a table that is split by rows, as one shard sees them. The others' are padding."""
    local = ids - shard * shard_rows
    return jnp.where((local >= 0) & (local < shard_rows), local, shard_rows)


def _call(
    backend: str,
    subject: str,
    kernel: Callable[..., Result],
    xla: Callable[..., Result],
    *args: jax.Array | RowTerms,
) -> Result:
    # Padding is out of range on purpose, which `checkify` would report.
    definition = functools.partial(opaque, xla)
    return dispatch.call(backend, subject, kernel, definition, *args, layouts=dispatch.LOCAL)


def _merge(terms: RowTerms) -> tuple[jax.Array, jax.Array]:
    ids, rows, size, padding = terms.ids, terms.rows(), terms.most_rows, terms.num_rows
    assert ids is not None
    ids = within(ids, 0, padding)

    def ranked(ordered: jax.Array) -> tuple[jax.Array, jax.Array]:
        rank = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) != 0, dtype=ids.dtype)
        distinct = jnp.full_like(ids[:size], padding)
        return distinct.at[rank].set(ordered, indices_are_sorted=True, mode="drop"), rank

    def by_search(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        distinct, _ = ranked(jnp.sort(ids, stable=False))
        return distinct, jnp.searchsorted(distinct, ids[: len(rows)]).astype(ids.dtype)

    def by_pairs(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        ordered, order = lax.sort((ids, lax.iota(ids.dtype, len(ids))), is_stable=False, num_keys=1)
        distinct, rank = ranked(ordered)
        return distinct, jnp.zeros_like(ids).at[order].set(rank, unique_indices=True)[: len(rows)]

    # A CPU sorts pairs slowly. Elsewhere a search is the slow part, as a loop of launches.
    distinct, places = lax.platform_dependent(ids, cpu=by_search, default=by_pairs)
    segments = jnp.where(ids[: len(rows)] < padding, places, size)
    return distinct, jax.ops.segment_sum(rows, segments, size)


def take(tables: Tree, ids: jax.Array, backend: str) -> Tree:
    """Each array's rows at `ids`, and zeros for padding."""
    read = functools.partial(_call, backend, "the reading of rows", native.take, _take)
    return jax.tree.map(lambda table: read(table, ids), tables)


def _take(table: jax.Array, ids: jax.Array) -> jax.Array:
    def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
        return table.at[ids].get(mode="fill", fill_value=0)

    return with_result_like(table, gather, table, ids, whole=True)


def put(tables: Tree, ids: jax.Array, rows: Tree, backend: str) -> Tree:
    """Each array, in its own dtype, with the rows at distinct `ids` replaced."""
    write = functools.partial(_call, backend, "the writing of rows", native.put, _put)
    return jax.tree.map(lambda table, new: write(table, ids, new.astype(table.dtype)), tables, rows)


def put_params(table: jax.Array, ids: jax.Array, rows: jax.Array, backend: str) -> jax.Array:
    """`put` that, like `add`, keeps a 16-bit table off XLA whatever the optimizer's back end."""
    return put(
        table, ids, rows, "auto" if backend == "xla" and table.dtype.itemsize < 4 else backend
    )


def _put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return with_result_like(table, lambda t, i, x: t.at[i].set(x, mode="drop"), table, ids, rows)


def add(table: jax.Array, terms: RowTerms) -> jax.Array:
    """The table, in its own dtype, with each term added to its row."""
    if table.dtype.itemsize >= 4:
        return opaque(_add, table, terms.ids, terms.rows().astype(table.dtype))
    # Each 16-bit row is rounded once, after all its additions. The native kernels serve where they
    # can, since XLA's CPU code may convert a whole bfloat16 table to write one row.
    ids, sums = merge(terms, "auto")
    rows = take(table, ids, "auto").astype(sums.dtype)
    return put(table, ids, jnp.where(sums == 0, rows, rows + sums), "auto")


def _add(table: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
    return with_result_like(table, lambda t, i, x: t.at[i].add(x, mode="drop"), table, ids, values)


def spread(ids: jax.Array, values: jax.Array, table: jax.Array, variant: int) -> jax.Array:
    """The dense array of merged rows, as a gather. On a CPU, XLA keeps two variants apart."""
    plain, own = (functools.partial(_spread, num_rows=len(table), variant=k) for k in (0, variant))
    gather = functools.partial(lax.platform_dependent, cpu=own, default=plain)
    return with_result_like(table, functools.partial(opaque, gather), ids, values)


def _spread(ids: jax.Array, values: jax.Array, num_rows: int, variant: int) -> jax.Array:
    count = len(ids)
    position = jnp.full(num_rows, count, ids.dtype)
    position = position.at[ids].set(jnp.arange(count, dtype=ids.dtype), mode="drop")
    with_zeros = jnp.pad(values, [(0, 1 + variant)] + [(0, 0)] * (values.ndim - 1))
    return with_zeros.at[position].get(mode="promise_in_bounds", wrap_negative_indices=False)
