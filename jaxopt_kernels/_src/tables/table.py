"""A leaf of which only listed rows are worked on: where they lie, or gathered into a block."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.base.pytrees import pytree, static
from jaxopt_kernels._src.engine.leaves import SteppedLeaf, StoredLeaf
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.terms import RowTerms
from jaxopt_kernels._src.storage import widening
from jaxopt_kernels._src.storage.formats import Format, Plain


@pytree
class SteppedTable(SteppedLeaf):
    row_steps: jax.Array | None = None


@pytree
class Table(StoredLeaf):
    row_steps: jax.Array | None  # If it catches up, the step that each row stands at.
    source: Format | None  # If its weight is only the widening of another, that one.

    is_lazy = True

    @property
    def has_gradient(self) -> jax.Array | bool:
        return self.terms.count > 0

    def listing(self, ids: jax.Array) -> Self:
        return dataclasses.replace(
            self, grad=dataclasses.replace(self.terms, ids=ids, is_merged=False)
        )

    def after(self, new: SteppedLeaf) -> Self:
        assert new.weight is not None
        return dataclasses.replace(self, weight=new.weight, slots=new.slots)

    def stepped(self) -> SteppedTable:
        return SteppedTable(self.slots, weight=self.weight, row_steps=self.row_steps)

    def rows_at(self, ids: jax.Array, backend: str) -> dict[str, Any]:
        """Its fields that have a value for each row, with only these rows."""
        by_row = self.source or self.weight, self.slots, self.row_steps
        weight, slots, row_steps = rows.take(by_row, ids, backend)
        weight = Plain(weight.load()) if self.source else weight
        return {"weight": weight, "slots": slots, "row_steps": row_steps, "source": None}


@pytree
class Block(Table):
    """The listed rows of a table, followed by rows of zeros. Its gradient is dense."""

    ids: jax.Array | None  # None if it has all rows.
    table_rows: int = static()
    sources: jax.Array | None  # If it catches up: 0, 1, 2, ..., but -1 at a row without a gradient.

    is_lazy = False

    @property
    def has_gradient(self) -> jax.Array | bool:
        return super().has_gradient if self.sources is None else self.sources >= 0

    @property
    def terms(self) -> RowTerms:
        return dataclasses.replace(super().terms, sources=self.sources)

    @property
    def extent(self) -> tuple[tuple[int, ...], jax.Array | None]:
        return (self.table_rows, *self.param.shape[1:]), self.ids


def gathered(table: Table, backend: str) -> Block:
    fields, ids, sources = vars(table), None, None
    if table.grad_ids is not None:
        ids, sums = rows.merge(table.terms, backend)
        fields = fields | table.rows_at(ids, backend) | {"grad": sums.astype(table.dtype)}
        sources = None if table.row_steps is None else _sources(table.terms, ids, backend)
    return Block(**fields, ids=ids, table_rows=len(table.param), sources=sources)


def put_back(table: Table, block: Block, backend: str, *, apply: bool) -> Table:
    """The table with the block's rows. Unless `apply`, its parameter is left to an update."""
    weight, slots, row_steps = block.weight, block.slots, block.row_steps
    if block.ids is not None:
        weight = widening.put_rows(table.weight, block.ids, weight, apply=apply, backend=backend)
        slots, row_steps = rows.put(
            (table.slots, table.row_steps), block.ids, (slots, row_steps), backend
        )
    return dataclasses.replace(table, weight=weight, slots=slots, row_steps=row_steps)


def _sources(terms: RowTerms, merged_ids: jax.Array, backend: str) -> jax.Array:
    if not terms.count:
        return jnp.full_like(merged_ids, -1)
    ones = RowTerms(terms.ids, jnp.ones(terms.count, jnp.float32), terms.num_rows)
    return jnp.where(rows.merge(ones, backend)[1] > 0, lax.iota(jnp.int32, len(merged_ids)), -1)
