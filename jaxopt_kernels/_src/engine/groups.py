"""Sorts an optimizer's leaves into groups that run together, and runs each."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.placement import Layout, Placement, placement_of
from jaxopt_kernels._src.base.dtypes import real_dtype
from jaxopt_kernels._src.base.sharding import shard_count, sharded_like, sharded_like_rows
from jaxopt_kernels._src.base.types import Axes
from jaxopt_kernels._src.engine import natively, on_xla
from jaxopt_kernels._src.engine.leaves import Outcome, Step, Stored, Table
from jaxopt_kernels._src.tables import listed_rows as tables
from jaxopt_kernels._src.tables.history import Past
from jaxopt_kernels._src.tables.listed_rows import Route, Worked

RunGroup = Callable[[Route, Step, list[Stored], Past | None], Worked]


class _Kind(NamedTuple):
    """What the leaves of a group share."""

    dtype: np.dtype
    has_kernel: bool
    is_table: bool
    by_row: bool
    scales_slices: bool
    catches_up: bool
    row_axes: Axes | None


class Ran(NamedTuple):
    outcomes: list[Outcome]  # Unless the step is applied, each one's `change` is its update.
    ratios: jax.Array | None  # One for each leaf, in float32.
    past: Past | None


def step(route: Route, step: Step, leaves: list[Stored], past: Past | None) -> Worked:
    if listed := [x for x in leaves if isinstance(x, Table)]:
        return tables.step(route, step, listed, past)
    backend = route.backend if route.has_kernel else "xla"
    outcomes, ratios = dispatch.call_by_leaf(
        backend, route.subject, natively.run, on_xla.run, step, leaves
    )
    if not step.apply:
        moves = zip(outcomes, on_xla.updates(step, leaves, outcomes, ratios), strict=True)
        outcomes = [x._replace(change=update, master=master) for x, (update, master) in moves]
    return outcomes, ratios, None


def run(
    run_group: RunGroup,
    step_in: Callable[[np.dtype], Step],
    leaves: list[Stored],
    subjects: list[str],
    backend: str,
    past: Past | None,
    places: list[int | None],
) -> Ran:
    """`subjects` names each leaf, and `places` gives its index in the past, if it catches up."""
    if not leaves:
        return Ran([], None, past)
    placement = placement_of([x for x in jax.tree.leaves(leaves) if isinstance(x, jax.Array)])
    reshards = placement.mesh.explicit_axes and placement.layout is not Layout.PARTIAL_SUMS
    given, leaves = leaves, list(map(_sharded_alike, leaves)) if reshards else leaves
    first_step = step_in(real_dtype(leaves[0].dtype))

    by_index: dict[int, Outcome] = {}
    logs, new_past = [], past
    for kind, members in _groups(leaves, subjects, backend, placement, first_step):
        route = Route(subjects[members[0]], backend, kind.has_kernel, kind.row_axes)
        own = [place for i in members if (place := places[i]) is not None]
        outcomes, ratios, part = run_group(
            route,
            step_in(kind.dtype),
            [leaves[i] for i in members],
            past.of(own, kind.dtype) if past and own else None,
        )
        by_index.update(zip(members, outcomes, strict=True))
        if new_past and part:
            new_past = new_past.updated(own, part)
        if ratios:
            logs.append(ratios.logged.astype(jnp.float32))

    outcomes = [by_index[i] for i in range(len(leaves))]
    if reshards:
        outcomes = list(map(_sharded_as_given, outcomes, given))
    log, order = jnp.concatenate(logs) if logs else None, np.argsort(list(by_index))
    return Ran(
        outcomes, log if log is None or (np.diff(order) == 1).all() else log[order], new_past
    )


def _groups(
    leaves: list[Stored], subjects: list[str], backend: str, placement: Placement, step: Step
) -> list[tuple[_Kind, list[int]]]:
    # XLA makes a pass for each slot, so with one slot a kernel has nothing to save in `update`.
    gains = step.apply or len(leaves[0].slots) > 1 or step.noise_key is not None
    native = (gains or backend == "native") and dispatch.use_native(
        backend, subjects[0], placement, dispatch.BY_LEAF
    )
    # Only a compiled program reaches the shards.
    reaches_shards = placement.layout is Layout.EXPLICIT and step.apply
    reaches_shards &= any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(leaves))
    by_kind: dict[_Kind, list[int]] = {}
    for i, leaf in enumerate(leaves):
        is_table = isinstance(leaf, Table)
        axes = tables.row_axes(leaf) if is_table and reaches_shards else None
        where = placement if axes is None else placement._replace(layout=Layout.MANUAL)
        reason = native and natively.obstacle(leaf, where, step.axis_name)
        if reason:
            dispatch.fall_back(backend, subjects[i], reason)
        kind = _Kind(
            real_dtype(leaf.dtype),
            has_kernel=native and not reason,
            is_table=is_table,
            by_row=leaf.traits.by_row,
            scales_slices=leaf.scales_slices,
            catches_up=leaf.row_steps is not None,
            row_axes=axes,
        )
        by_kind.setdefault(kind, []).append(i)
    groups = []
    for kind, members in by_kind.items():
        size = natively.MAX_LEAVES if kind.has_kernel else len(members)
        groups += [(kind, members[at : at + size]) for at in range(0, len(members), size)]
    return groups


def _sharded_alike(leaf: Stored) -> Stored:
    """On explicit axes, a leaf steps where its state lies, unless its parameter is split finer."""
    candidates = [x for x in (*leaf.slots, leaf.param) if x.shape == leaf.param.shape]
    model = max(candidates, key=lambda x: (shard_count(s := jax.typeof(x).sharding), any(s.spec)))
    slots, master, param = jax.tree.map(
        lambda x: sharded_like(x, model), (leaf.slots, leaf.master, leaf.param)
    )
    grad = sharded_like(leaf.grad_values, model) if leaf.grad_ids is None else leaf.grad_values
    scale = leaf.lr_scale
    if isinstance(scale, jax.Array) and scale.ndim:
        scale = sharded_like_rows(scale, model)
    return dataclasses.replace(
        leaf, slots=slots, master=master, param=param, grad_values=grad, lr_scale=scale
    )


def _sharded_as_given(new: Outcome, old: Stored) -> Outcome:
    param, change = (
        sharded_like(x, old.param) if isinstance(x, jax.Array) else x
        for x in (new.param, new.change)
    )
    return new._replace(param=param, change=change)
