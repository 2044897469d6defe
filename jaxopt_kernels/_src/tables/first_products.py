"""The first step measures its tables for a trust ratio: they may have been loaded after `init`."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.placement import placement_of
from jaxopt_kernels._src.base import origins
from jaxopt_kernels._src.base.collectives import marked_varying, varying_axes
from jaxopt_kernels._src.engine import on_xla
from jaxopt_kernels._src.engine.leaves import Step, Stored
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.step.skipping import unless_skipped
from jaxopt_kernels._src.tables import history as catching_up
from jaxopt_kernels._src.tables.history import Past

# XLA's CPU code keeps partial sums in proportion to what it sums at once, and every step would
# reserve that memory.
_ELEMENTS_AT_ONCE = 2**15


def with_first_products(step: Step, tables: Sequence[Stored], past: Past) -> Past:
    if (old := past.products) is None:
        return past
    is_first = unless_skipped(step.skip, past.steps == 0, False)

    def measured() -> jax.Array:
        at_once, in_pieces = (
            functools.partial(way, step, tables, past.steps) for way in (_at_once, _in_pieces)
        )
        if placement_of([x.param for x in tables]).layout not in dispatch.LOCAL:
            return at_once()
        return lax.platform_dependent(cpu=in_pieces, default=at_once)

    if not isinstance(is_first, jax.core.Tracer):
        return past._replace(products=_at_once(step, tables, past.steps)) if is_first else past
    unsummed = (set(varying_axes(x)) - set(step.sum_axes(x)) for x in tables)
    axes = set(varying_axes(past, step.rule, step.t)).union(*unsummed)

    def alike(x: jax.Array) -> jax.Array:
        return marked_varying(x, tuple(axes - set(varying_axes(x))))

    products = lax.cond(is_first, lambda: alike(measured()), lambda: alike(old))
    # XLA would copy the tables unless the step, which overwrites them, must wait for this.
    never = (products[0, 0, 0] > 1) & (products[0, 0, 0] < 0)
    return past._replace(history=jnp.where(never, 0, past.history), products=products)


def _at_once(step: Step, tables: Sequence[Stored], steps: jax.Array) -> jax.Array:
    def here(table: Stored) -> Stored:
        """A table that was widened outside the branch would be written out in every step."""
        origin = origins.recall(table.param, origins.Kind.ELEMENTWISE)
        return dataclasses.replace(table, param=origin.detail(*origin.parts)) if origin else table

    last = catching_up.idling_of(step, step.t - 1)
    return catching_up.measured(on_xla, step, list(map(here, tables)), steps, last)[1]


def _in_pieces(step: Step, tables: Sequence[Stored], steps: jax.Array) -> jax.Array:
    def of_table(table: Stored) -> jax.Array:
        count, size = len(table.param), table.param.size
        if size <= _ELEMENTS_AT_ONCE:
            return _at_once(step, [table], steps)
        length = max(count * _ELEMENTS_AT_ONCE // size, 1)

        def of_piece(first: jax.Array) -> jax.Array:
            ids = first + jnp.minimum(lax.iota(jnp.int32, length), count - first)
            # Before a loop, XLA would widen all of a 16-bit table.
            slots, master, param = jax.tree.map(
                lambda x: rows.take(x, ids, "auto"), (table.slots, table.master, table.param)
            )
            piece = dataclasses.replace(table, slots=slots, master=master, param=param)
            return _at_once(step, [piece], steps)

        return lax.map(of_piece, jnp.arange(0, count, length, jnp.int32)).sum(0)

    return jnp.concatenate(list(map(of_table, tables)))
