"""An optimizer's step in which tables work on their listed rows, and the other leaves as always."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.choice import Operands
from jaxopt_kernels._src.backend.placement import Layout, placement_of
from jaxopt_kernels._src.base.collectives import bound_axes
from jaxopt_kernels._src.base.sharding import axes_by_dimension
from jaxopt_kernels._src.base.types import Axes, Grads, Params, State
from jaxopt_kernels._src.engine import state as states
from jaxopt_kernels._src.engine.gradients import Gradients
from jaxopt_kernels._src.engine.groups import Group, Work
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import Options
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.row_sparse import RowSparse, for_step
from jaxopt_kernels._src.rows.terms import RowTerms
from jaxopt_kernels._src.step import lr_scales
from jaxopt_kernels._src.step.stepper import Call
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.storage.precision import Precision
from jaxopt_kernels._src.tables import listed_rows
from jaxopt_kernels._src.tables.history import History
from jaxopt_kernels._src.tables.listed_rows import Worked
from jaxopt_kernels._src.tables.table import Table

OnGroup: TypeAlias = Callable[[Group, list[Table], History | None, str], Worked]


def step(
    optimizer: Optimizer,
    grads: Grads,
    state: State,
    params: Params,
    call: Call,
    history: History | None,
) -> tuple[Params, State, History | None]:
    work, tables = optimizer.begin(grads, state, params, call, _unmerged_terms), {}
    row_steps = history.row_steps if history else {}
    for i, leaf in work.leaves.items():
        if leaf.grad_ids is not None or i in row_steps:
            lr_scales.require_number(leaf.path, leaf.lr_scale)
            source = call.source_of(leaf.path, work.tree.leaves[i])
            tables[i] = Table(**vars(leaf), row_steps=row_steps.get(i), source=source)
    work.step_whole({i: leaf for i, leaf in work.leaves.items() if i not in tables})
    history = _work_on(listed_rows.step, work, tables, history)
    return *optimizer.finish(work, grads, state, call), history


def catch_up(
    optimizer: Optimizer,
    precision: Precision,
    listed: dict[int, jax.Array | None],
    state: State,
    tree: ParamTree,
    history: History,
) -> tuple[Params, State, History]:
    """Catches up the listed rows of some tables, or every row of one whose ids are None."""
    no_terms = {i: jnp.zeros((0, *tree.leaves[i].shape[1:]), tree.leaves[i].dtype) for i in listed}
    grads = Gradients(
        {i: RowTerms(ids, no_terms[i], len(tree.leaves[i])) for i, ids in listed.items()}
    )
    # Outside the steps' `shard_map`, the tables are whole.
    axis_name = bound_axes(optimizer.options.axis_name)
    options = dataclasses.replace(
        optimizer.options, learning_rate=0.0, precision=precision, axis_name=axis_name
    )
    work = optimizer.work_on(tree, state, grads, options, skip=None, apply=True)
    tables = {
        i: Table(**vars(x), row_steps=history.row_steps[i], source=None)
        for i, x in work.leaves.items()
    }
    history = _work_on(listed_rows.catch_up, work, tables, history) or history
    return *states.written(work, state), history


def _unmerged_terms(grad: RowSparse, options: Options) -> RowTerms:
    """Kernels merge as they read. On XLA, the norm or the finite check shares the step's merge."""
    terms = for_step(grad)
    is_read_twice = options.max_grad_norm is not None or options.skip_nonfinite
    if is_read_twice and options.backend != "native":
        placement, layouts = placement_of(terms.operands()), dispatch.REPLICATED
        if not dispatch.use_native(options.backend, "the merging of rows", placement, layouts):
            return RowTerms(*rows.merge(terms, "xla"), terms.num_rows, is_merged=True)
    return terms


def _work_on(
    on_group: OnGroup,
    work: Work,
    tables: dict[int, Table],
    history: History | None,
) -> History | None:
    # Only a compiled program reaches the shards.
    reaches_shards = work.placement.layout is Layout.EXPLICIT and work.step.apply
    reaches_shards &= any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(work.leaves))
    alike: dict[tuple[bool, Axes | None, bool], dict[int, Table]] = {}
    for i, table in tables.items():
        axes = _row_axes(table) if reaches_shards else None
        alike.setdefault((table.row_steps is not None, axes, table.grad_ids is None), {})[i] = table

    new = history
    for (catches_up, axes, _), some in alike.items():
        run = on_group if axes is None else functools.partial(_on_shards, on_group, axes)
        placement = (
            work.placement if axes is None else work.placement._replace(layout=Layout.MANUAL)
        )
        for group in work.groups(some, placement):
            part = history.of(group.indices, group.step.t.dtype) if history and catches_up else None
            stepped, summary, part = run(
                group, [some[i] for i in group.indices], part, work.backend
            )
            work.record(group.indices, stepped, summary)
            if new and part:
                pairs = zip(group.indices, stepped, strict=True)
                new = new.updated(part, {i: x.row_steps for i, x in pairs})
    return new


def _row_axes(table: Table) -> Axes | None:
    """The explicit axes that split a table's rows, or None if anything else is split."""
    first, *others = axes_by_dimension(jax.typeof(table.param).sharding)
    return None if any(others) else first


def _on_shards(
    on_group: OnGroup,
    axes: Axes,
    group: Group,
    tables: list[Table],
    history: History | None,
    backend: str,
) -> Worked:
    """Each shard is given all the terms, and keeps those of its own rows."""
    mesh, split = jax.typeof(tables[0].param).sharding.mesh, jax.P(axes or None)
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh

    def placed(table: Table) -> Table:
        names = ["weight", "slots", "row_steps"] + ["grad"] * isinstance(table.grad, jax.Array)
        by_row = {name: getattr(table, name) for name in names}
        return dataclasses.replace(table, **jax.reshard(by_row, jax.NamedSharding(mesh, split)))

    def local(table: Table) -> Table:
        if table.grad_ids is None or not axes:
            return table
        return table.listing(rows.local_ids(table.grad_ids, len(table.param), lax.axis_index(axes)))

    def on_shard(*arrays: jax.Array) -> Worked:
        step, tables, history = operands.rebuild(arrays)
        own = group._replace(step=dataclasses.replace(step, axis_name=axes))
        return on_group(own, list(map(local, tables)), history, backend)

    operands = Operands((group.step, list(map(placed, tables)), history))
    specs = tuple(jax.typeof(x).sharding.spec for x in operands.arrays)
    return jax.shard_map(on_shard, mesh=mesh, in_specs=specs, out_specs=(split, jax.P(), jax.P()))(
        *operands.arrays
    )
