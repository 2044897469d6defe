"""Works on one group of tables: in a kernel where the rows lie, or on blocks of gathered rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.base.collectives import varying_axes
from jaxopt_kernels._src.base.types import Axes
from jaxopt_kernels._src.engine import natively, on_xla
from jaxopt_kernels._src.engine.groups import Group
from jaxopt_kernels._src.engine.leaves import Step, Summary
from jaxopt_kernels._src.rows.row_sparse import RowSparse
from jaxopt_kernels._src.rows.terms import with_values
from jaxopt_kernels._src.storage.formats import update_towards
from jaxopt_kernels._src.tables import history as histories
from jaxopt_kernels._src.tables.first_products import with_first_products
from jaxopt_kernels._src.tables.history import History
from jaxopt_kernels._src.tables.idle_rows import IN_KERNELS, ON_XLA, Arithmetic
from jaxopt_kernels._src.tables.table import Block, SteppedTable, Table, gathered, put_back

Worked: TypeAlias = tuple[list[SteppedTable], Summary | None, History | None]
# `history.step_rows` or `history.catch_up_rows`.
Job: TypeAlias = Callable[..., tuple[list[Any], Summary | None, History | None]]


def step(group: Group, tables: list[Table], history: History | None, backend: str) -> Worked:
    """A lazy step. `backend` merges, reads and writes the rows that no kernel steps in place."""
    if history is not None:
        history = with_first_products(group.step, tables, history)
        tables = [_also_listing(x, histories.due_rows(group.step, x, history)) for x in tables]
    if group.step.apply:
        return _applied(histories.step_rows, group, tables, history, backend)
    return _with_updates(group, tables, history, backend)


def catch_up(group: Group, tables: list[Table], history: History | None, backend: str) -> Worked:
    job = functools.partial(histories.catch_up_rows, every_row=tables[0].grad_ids is None)
    return _applied(job, group, tables, history, backend)


def _applied(
    job: Job, group: Group, tables: list[Table], history: History | None, backend: str
) -> Worked:
    backend = backend if group.backend == "xla" else "xla"  # Blocks then only define a kernel.

    def in_blocks(step: Step, tables: list[Table], history: History | None) -> Worked:
        blocks, summary, history = job(ON_XLA, step, _blocks(tables, backend), history)
        pairs = zip(tables, blocks, strict=True)
        return [put_back(*pair, backend, apply=True).stepped() for pair in pairs], summary, history

    in_place = functools.partial(_where_they_lie, job, IN_KERNELS)
    return _either(group, in_place, in_blocks, group.step, tables, history)


def _with_updates(
    group: Group, tables: list[Table], history: History | None, backend: str
) -> Worked:
    step, blocks = group.step, _blocks(tables, backend)
    if history is None:
        stepped, summary = _either(group, natively.run, on_xla.run, step, blocks)
        stepped = on_xla.with_updates(step, blocks, stepped, summary)
        after, updates = list(map(Block.after, blocks, stepped)), [x.update for x in stepped]
    else:  # Catching up and stepping are two moves, so the update is the difference they make.
        forms = [
            functools.partial(_where_they_lie, histories.step_rows, x) for x in (IN_KERNELS, ON_XLA)
        ]
        applied = dataclasses.replace(step, apply=True)
        stepped, summary, history = _either(group, *forms, applied, blocks, history)
        pairs = list(zip(blocks, stepped, strict=True))
        after = [dataclasses.replace(old.after(x), row_steps=x.row_steps) for old, x in pairs]
        updates = [update_towards(x.weight.array, old.param) for old, x in pairs]
    results = []
    for table, block, update in zip(tables, after, updates, strict=True):
        update = update if block.ids is None else RowSparse(block.ids, update, len(table.param))
        new = put_back(table, block, backend, apply=False).stepped()
        results.append(dataclasses.replace(new, update=update))
    return results, summary, history


def _where_they_lie(
    job: Job, arithmetic: Arithmetic, step: Step, tables: list[Table], history: History | None
) -> Worked:
    tables, summary, history = job(arithmetic, step, tables, history)
    return [x.stepped() for x in tables], summary, history


def _either(group: Group, kernel: Callable, xla: Callable, *args: object) -> Any:
    return dispatch.call(group.backend, group.subject, kernel, xla, *args, layouts=dispatch.LOCAL)


def _also_listing(table: Table, ids: jax.Array) -> Table:
    if table.grad_ids is None:
        return table
    return table.listing(jnp.concatenate([table.grad_ids, ids]))


def _blocks(tables: list[Table], backend: str) -> list[Block]:
    """Each gradient is finished first. XLA's GPU compiler would fuse the look-ups in all tables
    into the step of each, and then copy tables to keep them readable."""
    # A barrier makes all its results differ between shards if one does.
    by_axes: dict[Axes, dict[int, jax.Array]] = {}
    for i, table in enumerate(tables if len(tables) > 1 else ()):
        by_axes.setdefault(varying_axes(table.terms.values), {})[i] = table.terms.values
    tables = list(tables)
    for group in by_axes.values():
        finished = lax.platform_dependent(group, cpu=lambda x: x, default=lax.optimization_barrier)
        for i, values in finished.items():
            tables[i] = dataclasses.replace(tables[i], grad=with_values(tables[i].grad, values))
    return [gathered(x, backend) for x in tables]
