"""The Python side of merge_rows.cc and move_rows.cc."""

import jax

from jaxopt_kernels._src.backend import library
from jaxopt_kernels._src.base.collectives import marked_varying, varying_axes


def merge(ids: jax.Array, values: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    arrays = ids, values
    distinct, sums = library.call("jk_merge_rows", arrays, arrays, options={"num_rows": num_rows})
    return marked_varying(distinct, varying_axes(ids)), marked_varying(sums, varying_axes(arrays))


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    block = jax.ShapeDtypeStruct((len(ids), *table.shape[1:]), table.dtype)
    (rows,) = library.call("jk_take_rows", [table, ids], [block])
    return marked_varying(rows, varying_axes(table, ids))


def put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    (written,) = library.call("jk_put_rows", [table, ids, rows], [table], in_place={0: 0})
    return marked_varying(written, varying_axes(table, ids, rows))
