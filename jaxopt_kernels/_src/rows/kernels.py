"""The Python side of merge_rows.cc and move_rows.cc."""

import jax
import numpy as np


def merge(ids: jax.Array, values: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (ids, values)]
    distinct, sums = jax.ffi.ffi_call("jk_merge_rows", results)(
        ids, values, num_rows=np.int64(num_rows)
    )
    return distinct, sums


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    block = jax.ShapeDtypeStruct((len(ids), *table.shape[1:]), table.dtype)
    return jax.ffi.ffi_call("jk_take_rows", block)(table, ids)


def put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct(table.shape, table.dtype)
    return jax.ffi.ffi_call("jk_put_rows", result, input_output_aliases={0: 0})(table, ids, rows)
