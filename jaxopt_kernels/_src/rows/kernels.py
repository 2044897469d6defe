"""The Python side of the kernels that merge, pool, look up and move rows."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._src.backend import cuda, library
from jaxopt_kernels._src.base.collectives import marked_varying, varying_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.rows.terms import RowTerms


def merge(terms: RowTerms) -> tuple[jax.Array, jax.Array]:
    ids = jax.ShapeDtypeStruct((terms.most_rows,), np.int32)
    distinct, sums = _call("jk_merge_rows", terms, ids, _sums(terms, terms.most_rows), ranks=True)
    return (
        marked_varying(distinct, varying_axes(terms.ids)),
        marked_varying(sums, varying_axes(terms)),
    )


def pool(terms: RowTerms) -> jax.Array:
    """Every row's sum. Without ids, each row has as many consecutive terms as the others."""
    (pooled,) = _call("jk_pool_rows", terms, _sums(terms, terms.num_rows))
    return marked_varying(pooled, varying_axes(terms))


def merged_squares(tables: list[RowTerms], shrink: float, dtype: np.dtype) -> jax.Array:
    """Σx² and Σ(shrink·x)² over the merged rows of all tables."""
    (sums,) = library.call(
        "jk_merged_squares",
        [x for terms in tables for x in terms.operands()],
        [jax.ShapeDtypeStruct((2,), dtype)],
        numbers={"shrink": shrink},
        dtype=dtype,
        options={"terms": [n for terms in tables for n in terms.layout()]},
        work=cuda.Work(tables, sums=2),
    )
    return marked_varying(sums, varying_axes(tables))


def look_up(tables: list[jax.Array], ids: list[jax.Array], fill: float | None) -> jax.Array:
    """The tables' rows, side by side. The ids have a last axis of 1, as a gather's do."""
    shape, dtype = (*ids[0].shape[:-1], sum(x.shape[1] for x in tables)), tables[0].dtype
    operands = [] if fill is None else [jnp.asarray(fill, dtype)]
    operands += [x for table, own in zip(tables, ids, strict=True) for x in (table, own.ravel())]
    options = {"count": ids[0].size, "fills": fill is not None}
    result = jax.ShapeDtypeStruct(shape, dtype)
    return library.call("jk_look_up", operands, [result], options=options)[0]


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    block = jax.ShapeDtypeStruct((len(ids), *table.shape[1:]), table.dtype)
    (rows,) = library.call("jk_take_rows", [table, ids], [block])
    return marked_varying(rows, varying_axes(table, ids))


def put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    (written,) = library.call("jk_put_rows", [table, ids, rows], [table], in_place={0: 0})
    return marked_varying(written, varying_axes(table, ids, rows))


def _sums(terms: RowTerms, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, *terms.row_shape), compute_dtype(terms.dtype))


def _call(
    name: str, terms: RowTerms, *results: jax.ShapeDtypeStruct, ranks: bool = False
) -> list[jax.Array]:
    return library.call(
        name,
        terms.operands(),
        results,
        dtype=results[-1].dtype,
        options={"terms": terms.layout()},
        work=cuda.Work([terms], ranks=ranks),
    )
