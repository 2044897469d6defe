"""Works on the listed rows of tables: where they lie, or gathered into blocks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.choice import Operands
from jaxopt_kernels._src.backend.spellings import unless_on_cpu
from jaxopt_kernels._src.base.collectives import varying_axes
from jaxopt_kernels._src.base.sharding import axes_by_dimension
from jaxopt_kernels._src.base.types import Axes
from jaxopt_kernels._src.engine import natively, on_xla
from jaxopt_kernels._src.engine.leaves import Block, Outcome, Ratios, Step, Stored, Table
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.row_sparse import RowSparse
from jaxopt_kernels._src.rows.terms import Terms
from jaxopt_kernels._src.storage import formats as storage
from jaxopt_kernels._src.tables import history as catching_up
from jaxopt_kernels._src.tables.first_products import with_first_products
from jaxopt_kernels._src.tables.history import Arithmetic, Past

Worked: TypeAlias = tuple[list[Outcome], Ratios | None, Past | None]
Work: TypeAlias = Callable[[Arithmetic, Step, list[Stored], Past | None], Worked]


class Route(NamedTuple):
    """How a group of leaves is run."""

    subject: str
    backend: str
    has_kernel: bool  # Otherwise the back end only merges, reads and writes rows.
    row_axes: Axes | None  # The explicit axes over whose shards tables are worked on, if any.


def row_axes(table: Stored) -> Axes | None:
    """The explicit axes that split a table's rows, or None if anything else is split."""
    first, *others = axes_by_dimension(jax.typeof(table.param).sharding)
    return None if any(others) else first


def step(route: Route, step: Step, tables: list[Table], past: Past | None) -> Worked:
    """A lazy step. Unless it is applied, each outcome's `change` is the table's update."""
    if route.row_axes is not None:
        return _on_shards(functools.partial(_step, route), route.row_axes, step, tables, past)
    return _step(route, step, tables, past)


def catch_up(route: Route, step: Step, leaves: list[Stored], past: Past | None) -> Worked:
    tables = [x for x in leaves if isinstance(x, Table)]

    def work(arithmetic: Arithmetic, step: Step, leaves: list[Stored], past: Past | None) -> Worked:
        assert past is not None
        outcomes, past = catching_up.catch_up_rows(
            arithmetic, step, leaves, past, every_row=tables[0].grad_ids is None
        )
        return outcomes, None, past

    run = functools.partial(_applied, work, route)
    if route.row_axes is not None:
        return _on_shards(run, route.row_axes, step, tables, past)
    return run(step, tables, past)


def _step(route: Route, step: Step, tables: list[Table], past: Past | None) -> Worked:
    if past is not None:
        past = with_first_products(step, tables, past)
        tables = [_also_listing(x, catching_up.due_rows(step, x, past)) for x in tables]
    if step.apply:
        return _applied(catching_up.step_rows, route, step, tables, past)

    blocks = [_gathered(x, route.backend) for x in _with_finished_gradients(tables)]
    # Catching up and stepping are two moves, so their update is the difference that they make.
    on_blocks = step if past is None else dataclasses.replace(step, apply=True)
    outcomes, ratios, new_past = _either(
        route,
        functools.partial(catching_up.step_rows, natively),
        functools.partial(catching_up.step_rows, on_xla),
        on_blocks,
        blocks,
        past,
    )
    if past is None:
        assert ratios is not None
        moves = on_xla.updates(step, blocks, outcomes, ratios)
    else:
        moves = [
            storage.Moved(storage.update_towards(new.param, old.param), new.master)
            for new, old in zip(map(Stored.after, blocks, outcomes), blocks, strict=True)
        ]
    results = []
    for table, block, x, (update, master) in zip(tables, blocks, outcomes, moves, strict=True):
        if isinstance(block, Block):
            update = RowSparse(block.ids, update, len(table.param))
        x = _put_back(table, block, x._replace(param=None, master=master), route.backend)
        results.append(x._replace(change=update))
    return results, ratios, new_past


def _applied(
    work: Work, route: Route, step: Step, tables: list[Table], past: Past | None
) -> Worked:
    backend = "xla" if route.has_kernel else route.backend

    def in_blocks(step: Step, tables: list[Table], past: Past | None) -> Worked:
        blocks = [_gathered(x, backend) for x in _with_finished_gradients(tables)]
        outcomes, ratios, past = work(on_xla, step, blocks, past)
        triples = zip(tables, blocks, outcomes, strict=True)
        return [_put_back(*triple, backend) for triple in triples], ratios, past

    return _either(route, functools.partial(work, natively), in_blocks, step, tables, past)


def _either(
    route: Route, kernel: Callable[..., Worked], xla: Callable[..., Worked], *args: object
) -> Worked:
    backend = route.backend if route.has_kernel else "xla"
    return dispatch.call(backend, route.subject, kernel, xla, *args, layouts=dispatch.LOCAL)


def _also_listing(table: Table, ids: jax.Array) -> Table:
    if table.grad_ids is None:
        return table
    return table.listing(jnp.concatenate([table.grad_ids, ids]))


def _with_finished_gradients(tables: list[Table]) -> list[Table]:
    """XLA's GPU compiler would fuse the look-ups in all tables into the step of each, and then copy
    tables to keep them readable."""
    if len(tables) < 2:
        return tables
    # A barrier makes all its results differ between shards if one does.
    by_axes: dict[Axes, dict[int, jax.Array]] = {}
    for i, table in enumerate(tables):
        by_axes.setdefault(varying_axes(table.grad_values), {})[i] = table.grad_values
    values: dict[int, jax.Array] = {}
    for group in by_axes.values():
        values |= unless_on_cpu(lax.optimization_barrier, lambda x: x, group)
    return [dataclasses.replace(x, grad_values=values[i]) for i, x in enumerate(tables)]


def _gathered(table: Table, backend: str) -> Stored:
    shared = {field.name: getattr(table, field.name) for field in dataclasses.fields(Stored)}
    if table.grad_ids is None:
        return Stored(**shared)
    ids, sums = table.grad_ids, table.grad_values
    if not table.is_merged:
        ids, sums = rows.merge(table.terms, backend)
    by_row = {name: shared[name] for name in ("slots", "master", "param", "row_steps")}
    shared |= jax.tree.map(lambda x: rows.take(x, ids, backend), by_row)
    shared |= {"grad_ids": None, "grad_values": sums.astype(table.dtype)}
    sources = None if table.row_steps is None else _sources(table.terms, ids, backend)
    return Block(**shared, ids=ids, table_rows=len(table.param), sources=sources)


def _sources(terms: Terms, merged_ids: jax.Array, backend: str) -> jax.Array:
    if not terms.count:
        return jnp.full_like(merged_ids, -1)
    ones = Terms(terms.ids, jnp.ones(terms.count, jnp.float32), terms.num_rows)
    return jnp.where(rows.merge(ones, backend)[1] > 0, lax.iota(jnp.int32, len(merged_ids)), -1)


def _put_back(table: Table, block: Stored, new: Outcome, backend: str) -> Outcome:
    if not isinstance(block, Block):
        return new

    def put(old: jax.Array, listed: jax.Array) -> jax.Array:
        return rows.put(old, block.ids, listed, backend)

    slots, master, row_steps = jax.tree.map(
        put, (table.slots, table.master, table.row_steps), (new.slots, new.master, new.row_steps)
    )
    param = new.param
    if param is not None:
        param = rows.put_params(table.param, block.ids, param, backend)
    return Outcome(slots, master, param, None, row_steps)


def _on_shards(
    run: Callable[[Step, list[Table], Past | None], Worked],
    axes: Axes,
    step: Step,
    tables: list[Table],
    past: Past | None,
) -> Worked:
    """Each shard is given all the terms, and keeps those of its own rows."""
    mesh, split = jax.typeof(tables[0].param).sharding.mesh, jax.P(axes or None)
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh

    def placed(table: Table) -> Table:
        names = ["slots", "master", "param", "row_steps"]
        if table.grad_ids is None and len(table.grad_values):
            names.append("grad_values")
        by_row = {name: getattr(table, name) for name in names}
        return dataclasses.replace(table, **jax.reshard(by_row, jax.NamedSharding(mesh, split)))

    def local(table: Table) -> Table:
        if table.grad_ids is None or not axes:
            return table
        return table.listing(rows.local_ids(table.grad_ids, len(table.param), lax.axis_index(axes)))

    def on_shard(*arrays: jax.Array) -> Worked:
        step, tables, past = operands.rebuild(arrays)
        return run(dataclasses.replace(step, axis_name=axes), list(map(local, tables)), past)

    operands = Operands((step, list(map(placed, tables)), past))
    specs = tuple(jax.typeof(x).sharding.spec for x in operands.arrays)
    return jax.shard_map(on_shard, mesh=mesh, in_specs=specs, out_specs=(split, jax.P(), jax.P()))(
        *operands.arrays
    )
