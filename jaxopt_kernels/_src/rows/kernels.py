"""The Python side of merge_rows.cc, pool_rows.cc and move_rows.cc."""

import jax
import numpy as np

from jaxopt_kernels._src.backend import library
from jaxopt_kernels._src.base.collectives import marked_varying, varying_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.rows.terms import Terms


def merge(terms: Terms) -> tuple[jax.Array, jax.Array]:
    ids = jax.ShapeDtypeStruct((terms.most_rows,), np.int32)
    distinct, sums = _call("jk_merge_rows", terms, ids, _sums(terms, terms.most_rows))
    return (
        marked_varying(distinct, varying_axes(terms.ids)),
        marked_varying(sums, varying_axes(terms)),
    )


def pool(terms: Terms) -> jax.Array:
    """Every row's sum. Without ids, each row has as many consecutive terms as the others."""
    (pooled,) = _call("jk_pool_rows", terms, _sums(terms, terms.num_rows))
    return marked_varying(pooled, varying_axes(terms))


def merged_squares(tables: list[Terms], shrink: float, dtype: np.dtype) -> jax.Array:
    """Σx² and Σ(shrink·x)² over the merged rows of all tables."""
    (sums,) = library.call(
        "jk_merged_squares",
        [x for terms in tables for x in terms.operands()],
        [jax.ShapeDtypeStruct((2,), dtype)],
        numbers={"shrink": shrink},
        dtype=dtype,
        options={"terms": [x.flags() for x in tables], "num_rows": [x.num_rows for x in tables]},
    )
    return marked_varying(sums, varying_axes(tables))


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    block = jax.ShapeDtypeStruct((len(ids), *table.shape[1:]), table.dtype)
    (rows,) = library.call("jk_take_rows", [table, ids], [block])
    return marked_varying(rows, varying_axes(table, ids))


def put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    (written,) = library.call("jk_put_rows", [table, ids, rows], [table], in_place={0: 0})
    return marked_varying(written, varying_axes(table, ids, rows))


def _sums(terms: Terms, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, *terms.values.shape[1:]), compute_dtype(terms.dtype))


def _call(name: str, terms: Terms, *results: jax.ShapeDtypeStruct) -> list[jax.Array]:
    options = {"terms": terms.flags(), "num_rows": terms.num_rows}
    return library.call(name, terms.operands(), results, options=options)
