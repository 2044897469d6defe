"""The rows that each of JAX's look-ups reads, and those that its transpose writes.

The gradient of a gather is a scatter-add, that of a slice is a pad, and that of a dynamic slice is
a dynamic update. Each function here returns None if the operation spans the whole of axis 0.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.base.sharding import replicated
from jaxopt_kernels._src.rows.ids import within
from jaxopt_kernels._src.rows.terms import RowTerms, flattened

# A look-up of part of a row costs the whole row. Beyond this factor and the table's own size, the
# dense gradient is the better one.
_MAX_WASTE = 16


def gathered_ids(num_rows: int, indices: jax.Array, params: dict[str, Any]) -> jax.Array | None:
    axes, height = params["dimension_numbers"].start_index_map, params["slice_sizes"][0]
    if 0 not in axes:
        return None
    starts = replicated(indices)[..., axes.index(0)].ravel()
    ids = window_ids(num_rows, starts, height)
    if ids is None or params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return ids
    end = num_rows - height + 1
    return jnp.where(jnp.repeat(within(starts, 0, end) < end, height), ids, -1)


def window_ids(num_rows: int, starts: jax.Array, height: int) -> jax.Array | None:
    """XLA moves a window into the table, even one that was promised to lie there."""
    if height > 1 and starts.size * height >= num_rows:
        return None
    firsts = _clamped(starts.ravel(), num_rows - height)
    return firsts if height == 1 else (firsts[:, None] + lax.iota(jnp.int32, height)[None]).ravel()


def sliced_ids(num_rows: int, params: dict[str, Any]) -> jax.Array | None:
    stride = params["strides"][0] if params["strides"] else 1
    rows = range(params["start_indices"][0], params["limit_indices"][0], stride)
    if len(rows) == num_rows:
        return None
    return rows.start + rows.step * lax.iota(jnp.int32, len(rows))


def scattered_rows(
    shape: tuple[int, ...], indices: jax.Array, updates: jax.Array, params: dict[str, Any]
) -> RowTerms | None:
    numbers, mode = params["dimension_numbers"], params["mode"]
    if 0 not in numbers.scatter_dims_to_operand_dims:
        return None
    column = numbers.scatter_dims_to_operand_dims.index(0)
    height = (
        1 if 0 in numbers.inserted_window_dims else updates.shape[numbers.update_window_dims[0]]
    )
    starts = indices[..., column]
    if mode == lax.GatherScatterMode.CLIP:
        starts = _clamped(starts, shape[0] - height)
    if starts.dtype.itemsize < 4:
        starts = starts.astype(jnp.int32)
    inside = (starts >= 0) & (starts <= shape[0] - height)
    if height > 1 or starts.dtype != jnp.int32:  # Otherwise they are padding as they stand.
        starts = jnp.where(inside, starts.astype(jnp.int32), -1)

    whole_rows = lax.ScatterDimensionNumbers(tuple(range(starts.ndim, updates.ndim)), (0,), (0,))
    if numbers == whole_rows and updates.shape[starts.ndim :] == shape[1:]:
        return _terms(starts, updates, shape[0])
    # The same scatter, into a block where each index has rows of its own.
    count = math.prod(starts.shape)
    mostly_zeros = count * height * math.prod(shape[1:]) > _MAX_WASTE * updates.size
    if mostly_zeros and count * height > shape[0]:
        return None
    own = height * lax.iota(jnp.int32, count).reshape(starts.shape)
    block = lax.scatter_add(
        jnp.zeros((count * height, *shape[1:]), updates.dtype),
        indices.astype(jnp.int32).at[..., column].set(own),
        updates,
        numbers,
        mode=mode,
    )
    ids = starts.reshape(count, 1) + lax.iota(jnp.int32, height)[None]
    return _terms(jnp.where(inside.reshape(count, 1), ids, -1).ravel(), block, shape[0])


def without_stack(params: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """For a scatter into a stack of tables, as `vmap` makes: its depth, and that into their sum."""
    numbers = params["dimension_numbers"]
    depth = next(d for d in itertools.count() if d not in numbers.operand_batching_dims)
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    within = {d - depth: own for d, own in pairs if d > depth}
    unstacked = lax.ScatterDimensionNumbers(
        numbers.update_window_dims,
        tuple(d - depth for d in numbers.inserted_window_dims),
        tuple(d - depth for d in numbers.scatter_dims_to_operand_dims),
        tuple(within),
        tuple(within.values()),
    )
    return depth, params | {"dimension_numbers": unstacked}


def padded_rows(shape: tuple[int, ...], values: jax.Array, config: Any) -> RowTerms | None:
    (low, high, between), *others = config
    if len(values) >= shape[0] > 1 or min(low, high) < 0:
        return None
    ids = int(low) + (int(between) + 1) * lax.iota(jnp.int32, len(values))
    return _terms(ids, lax.pad(values, jnp.zeros((), values.dtype), [(0, 0, 0), *others]), shape[0])


def updated_rows(shape: tuple[int, ...], values: jax.Array, starts: list[Any]) -> RowTerms | None:
    if len(values) >= shape[0] > 1:
        return None
    first = _clamped(jnp.asarray(starts[0]), shape[0] - len(values))
    block = lax.dynamic_update_slice(
        jnp.zeros((len(values), *shape[1:]), values.dtype),
        values,
        starts,  # Clamped to 0 on axis 0.
        allow_negative_indices=False,
    )
    return _terms(first + lax.iota(jnp.int32, len(values)), block, shape[0])


def _clamped(starts: jax.Array, last: int) -> jax.Array:
    """Clamped before they are cut to int32, in which a huge one would be negative."""
    wide = starts if starts.dtype.itemsize >= 4 else starts.astype(jnp.int32)
    return wide.clip(0, last).astype(jnp.int32)


def _terms(ids: jax.Array, values: jax.Array, num_rows: int) -> RowTerms:
    return flattened(RowTerms(ids, values, num_rows))
