"""The first step measures its tables for a trust ratio: they may have been loaded after `init`."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.placement import placement_of
from jaxopt_kernels._src.base.collectives import marked_varying, varying_axes
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.engine.leaves import Step
from jaxopt_kernels._src.sparse_grad import ordering
from jaxopt_kernels._src.storage.formats import Plain, unless_skipped
from jaxopt_kernels._src.tables.history import History, idling_at, measured
from jaxopt_kernels._src.tables.idle_rows import ON_XLA
from jaxopt_kernels._src.tables.table import Table

# XLA's CPU code keeps partial sums in proportion to what it sums at once, and every step would
# reserve that memory.
_ELEMENTS_AT_ONCE = 2**15


def with_first_products(step: Step, tables: Sequence[Table], history: History) -> History:
    if (old := history.products) is None:
        return history
    is_first = unless_skipped(step.skip, history.steps == 0, False)

    def first() -> jax.Array:
        at_once, in_pieces = (
            functools.partial(way, step, tables, history.steps) for way in (_at_once, _in_pieces)
        )
        if placement_of([x.param for x in tables]).layout not in dispatch.LOCAL:
            return at_once()
        return lax.platform_dependent(cpu=in_pieces, default=at_once)

    if not isinstance(is_first, jax.core.Tracer):
        products = _at_once(step, tables, history.steps) if is_first else old
        return history._replace(products=products)
    unsummed = (set(varying_axes(x)) - set(step.sum_axes(x)) for x in tables)
    axes = set(varying_axes(history, step.rule, step.t)).union(*unsummed)
    products = lax.cond(
        is_first, lambda: marked_varying(first(), axes), lambda: marked_varying(old, axes)
    )
    # XLA would copy the tables unless the step, which overwrites them, must wait for this.
    passages = jnp.where(ordering.never(products[0, 0, 0]), 0, history.passages)
    return history._replace(passages=passages, products=products)


def _at_once(step: Step, tables: Sequence[Table], steps: jax.Array) -> jax.Array:
    def here(table: Table) -> Table:
        """A table that was widened outside the branch would be written out in every step."""
        if table.source is None:
            return table
        return dataclasses.replace(
            table, weight=Plain(sharded_like(table.source.load(), table.param))
        )

    return measured(ON_XLA, step, list(map(here, tables)), steps, idling_at(step, step.t - 1))[1]


def _in_pieces(step: Step, tables: Sequence[Table], steps: jax.Array) -> jax.Array:
    def of_table(table: Table) -> jax.Array:
        count, size = len(table.param), table.param.size
        if size <= _ELEMENTS_AT_ONCE:
            return _at_once(step, [table], steps)
        length = max(count * _ELEMENTS_AT_ONCE // size, 1)

        def of_piece(first: jax.Array) -> jax.Array:
            ids = first + jnp.minimum(lax.iota(jnp.int32, length), count - first)
            # Before a loop, XLA would widen all of a 16-bit table.
            piece = dataclasses.replace(table, **table.rows_at(ids, "auto"))
            return _at_once(step, [piece], steps)

        return lax.map(of_piece, jnp.arange(0, count, length, jnp.int32)).sum(0)

    return jnp.concatenate(list(map(of_table, tables)))
