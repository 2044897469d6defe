"""The rows of a sparse array before those that share an id are summed."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.base.pytrees import pytree, static
from jaxopt_kernels._src.base.sharding import replicated


class Columns(NamedTuple):
    """Where rows lie in a wider matrix."""

    first: int
    row_shape: tuple[int, ...]


@pytree
class RowTerms:
    """Term i is weights[i]·values[sources[i]], and it is added to row ids[i].

    So the ids of one bag share a row of `values`. An id outside the table is padding, and one
    beyond the last term only lists its row. The C++ side is native/ffi/terms.h.
    """

    ids: jax.Array | None  # An int32 vector. None stands for every row.
    values: jax.Array
    num_rows: int = static()
    sources: jax.Array | None = None  # int32. None stands for 0, 1, 2, ...
    weights: jax.Array | None = None  # float32. None stands for ones.
    # Only in the terms that `for_step` gives, which are merged and nothing else.
    columns: Columns | None = static(default=None)
    is_merged: bool = static(default=False)  # Whether they are as `merge` leaves them.

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.values.shape[1:] if self.columns is None else self.columns.row_shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    @property
    def count(self) -> int:
        return len(self.values if self.sources is None else self.sources)

    @property
    def most_rows(self) -> int:
        """How many distinct rows they can list."""
        return self.num_rows if self.ids is None else min(len(self.ids), self.num_rows)

    def rows(self) -> jax.Array:
        """Each term, in float32 or wider."""
        rows = self.values
        if self.columns is not None:
            rows = rows[:, self.columns.first :][:, : math.prod(self.row_shape)]
            rows = rows.reshape(len(rows), *self.row_shape)
        rows = rows.astype(compute_dtype(self.dtype))
        if self.sources is not None:
            rows = rows.at[self.sources].get(mode="promise_in_bounds", wrap_negative_indices=False)
        if self.weights is None:
            return rows
        return rows * jnp.expand_dims(self.weights.astype(rows.dtype), range(1, rows.ndim))

    def unfactored(self) -> "RowTerms":
        """The same, with a row of `values` for each term."""
        if self.sources is None and self.weights is None:
            return self
        return RowTerms(self.ids, self.rows().astype(self.dtype), self.num_rows)

    def operands(self) -> list[jax.Array]:
        return [x for x in (self.ids, self.values, self.sources, self.weights) if x is not None]

    def layout(self) -> list[int]:
        parts = self.ids, self.sources, self.weights
        flags = sum((x is not None) << position for position, x in enumerate(parts))
        first = 0 if self.columns is None else self.columns.first
        return [flags, self.num_rows, first, math.prod(self.row_shape)]


def values_of(grad: jax.Array | RowTerms) -> jax.Array:
    return grad.values if isinstance(grad, RowTerms) else grad


def with_values(grad: jax.Array | RowTerms, values: jax.Array) -> jax.Array | RowTerms:
    return dataclasses.replace(grad, values=values) if isinstance(grad, RowTerms) else values


def flattened(stack: RowTerms) -> RowTerms:
    """The sum of terms whose arrays have further leading axes, as `scan` and `vmap` give them."""
    # Any shard of a batch may name any row, so this is where explicitly sharded ones meet.
    stack = jax.tree.map(replicated, stack)
    assert stack.ids is not None
    rank, sources = stack.ids.ndim, stack.sources
    values = stack.values.reshape(math.prod(stack.values.shape[:rank]), *stack.values.shape[rank:])
    if sources is not None and (parts := math.prod(sources.shape[:-1])) > 1:
        offsets = stack.values.shape[rank - 1] * lax.iota(jnp.int32, parts)
        sources = sources + offsets.reshape(*sources.shape[:-1], 1)
    ids, sources, weights = jax.tree.map(jnp.ravel, (stack.ids, sources, stack.weights))
    return RowTerms(ids, values, stack.num_rows, sources, weights)


def joined(parts: Sequence[RowTerms]) -> RowTerms:
    """The sum of several."""
    if len(parts) == 1:
        return parts[0]
    sources, weights, offset = [], [], 0
    for part in parts:
        assert part.ids is not None
        own = lax.iota(jnp.int32, len(part.ids)) if part.sources is None else part.sources
        sources.append(own + offset)
        weights.append(jnp.ones(len(own), jnp.float32) if part.weights is None else part.weights)
        offset += len(part.values)
    return RowTerms(
        jnp.concatenate([part.ids for part in parts if part.ids is not None]),
        jnp.concatenate([part.values for part in parts]),
        parts[0].num_rows,
        jnp.concatenate(sources) if any(x.sources is not None for x in parts) else None,
        jnp.concatenate(weights) if any(x.weights is not None for x in parts) else None,
    )


def padded(terms: RowTerms, size: int) -> RowTerms:
    """The same sum, unfactored, with exactly `size` ids."""
    assert terms.ids is not None
    values, extra = terms.unfactored().values, [(0, size - len(terms.ids))]
    ids = jnp.pad(terms.ids, extra, constant_values=terms.num_rows)
    return RowTerms(ids, jnp.pad(values, extra + [(0, 0)] * (values.ndim - 1)), terms.num_rows)
