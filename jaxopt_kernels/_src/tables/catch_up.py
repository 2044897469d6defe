"""Bringing rows up to date outside a step."""

import copy
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxopt_kernels._src.base import origins
from jaxopt_kernels._src.base.boxes import is_box, unboxed
from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.sharding import replicated
from jaxopt_kernels._src.base.types import Params, Path, PyTree, State
from jaxopt_kernels._src.rows.ids import checked_ids
from jaxopt_kernels._src.sparse_grad import ordering
from jaxopt_kernels._src.step.stepper import Wrapper
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.tables.caught_up_rows import CatchUpState, CaughtUpRows, step_type
from jaxopt_kernels._src.tables.stale_rows import are_known, refuse_stale
from jaxopt_kernels._src.transforms.mixed_precision import MixedPrecision, MixedPrecisionState


@jax.named_scope("catch_up")
def catch_up(
    tx: optax.GradientTransformation, state: State, params: Params, rows: PyTree = None
) -> tuple[Params, State]:
    """Gives rows the steps that they have missed, so that they hold the dense optimizer's values.

    Call it with `touched_rows` before the loss in each step, and without `rows` before evaluating
    or exporting. It is no step, and a checkpoint does not need it. To edit a table in mid-run, call
    it without `rows` before and after: LAMB's norms of the table are then computed afresh.

    Args:
        tx: What `lazy_rows(..., catch_up=mask)` returned, bare or inside `mixed_precision` and
            `skip_together`.
        state: Its state, or that of an optax `chain` or `partition` that holds it.
        params: All the parameters.
        rows: A pytree like `params` with each table's ids, of any shape, and None elsewhere. -1 is
            padding. By default, every row of every table.

    Returns:
        The new parameters and the new state. Donate the old ones under `jit`, or they are copied.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, table = jk.lazy_rows(jk.momentum(0.5, beta=0.5), catch_up=True), jnp.zeros(100)
    >>> state = tx.init(table)
    >>> for row in (7, 8):
    ...     table, state = jk.step(tx, jk.RowSparse([row], [1.0], 100), state, table)
    >>> float(table[7]), float(jk.catch_up(tx, state, table)[0][7])
    (-0.5, -0.75)
    """
    lazy, mixed = _unwrapped(tx)
    own, around = _find(lazy, state)
    if own.row_steps is None:  # The optimizer leaves idle rows alone.
        _listed(ParamTree(params, allow_frozen=True), params, rows, own.row_steps)
        return params, state

    tree = ParamTree(members := _members(own.row_steps, params))
    optimizer, inner = lazy.optimizer, own.inner_state
    if around is not None:
        # The wrapper's masters serve as the optimizer's. If its options are hidden in a chain, a
        # table without one is rounded without bias.
        optimizer, options = copy.copy(optimizer), optimizer.options
        optimizer.options = dataclasses.replace(
            options,
            master_weights=around.master is not None,
            stochastic_rounding=(options.stochastic_rounding and is_16_bit(options.state_dtype))
            or (around.master is None and (mixed is None or mixed.stochastic)),
            seed=mixed.seed if mixed else options.seed,
        )
        if around.master is not None:
            inner = inner._replace(master=_members(own.row_steps, around.master))
    marks = tree.flatten("state.row_steps", own.row_steps, "")
    types = [None if x is None else step_type(p) for x, p in zip(marks, tree.leaves, strict=True)]
    listed = _listed(tree, params, rows, own.row_steps)
    moved, inner, lag = optimizer.catch_up(inner, members, lazy.lag(own, tree, types), listed)
    if lag.past is None:
        return params, state
    if are_known(own, members):
        refuse_stale(own, members, {})

    masters = inner.master
    if around is not None:
        inner = inner._replace(master=own.inner_state.master)

    def replaced(node: PyTree) -> PyTree:
        if node is own:
            return lazy.state_of(lag, tree, inner)
        if around is None or node is not around:
            return node
        within = jax.tree.map(replaced, node.inner_state, is_leaf=lambda x: x is own)
        return node._replace(master=_overlaid(node.master, masters), inner_state=within)

    outermost = own if around is None else around
    return _overlaid(params, moved), jax.tree.map(replaced, state, is_leaf=lambda x: x is outermost)


def _unwrapped(tx: optax.GradientTransformation) -> tuple[CaughtUpRows, MixedPrecision | None]:
    update, mixed = getattr(tx, "update", None), None
    while isinstance(update, Wrapper):
        mixed = mixed or (update if isinstance(update, MixedPrecision) else None)
        update = update.inner.update
    if not isinstance(update, CaughtUpRows):
        raise TypeError(
            "catch_up needs the transformation that jk.lazy_rows(optimizer, catch_up=mask) "
            "returned, bare or inside jk.mixed_precision and jk.skip_together. An optax chain or "
            "partition hides it: pass the lazy_rows transformation itself, with the whole state "
            "and params. With inject_hyperparams, call your factory for one, with any rate."
        )
    return update, mixed


class _Found(NamedTuple):
    own: CatchUpState
    around: MixedPrecisionState | None  # The outermost, which is the one that sees 16 bits.


def _find(lazy: CaughtUpRows, state: State) -> _Found:
    def search(tree: State, around: MixedPrecisionState | None) -> list[_Found]:
        found = []
        for node in jax.tree.leaves(
            tree, lambda x: isinstance(x, CatchUpState | MixedPrecisionState)
        ):
            if isinstance(node, MixedPrecisionState):
                found += search(node.inner_state, around or node)
            elif isinstance(node, CatchUpState) and isinstance(node.inner_state, state_type):
                found.append(_Found(node, around))
        return found

    state_type = lazy.optimizer.rule.state_type
    found = search(state, None)
    if not found:
        raise TypeError(
            f"state holds no CatchUpState around a {state_type.__name__}. The order is "
            "catch_up(tx, state, params), with the state from tx.init. Restore a checkpoint with "
            "that as the target."
        )
    if len(found) > 1:
        found = [x for x in found if _marks_fit(lazy, x.own)] or found
    if len(found) > 1:
        raise ValueError(
            f"state holds {len(found)} states that could be this transformation's. Give each "
            "lazy_rows a catch_up mask that marks only its own tables, or use one for all of them."
        )
    return found[0]


def _marks_fit(lazy: CaughtUpRows, state: CatchUpState) -> bool:
    """Whether the mask marks any of the leaves that this state is for."""
    first_slot = getattr(state.inner_state, next(iter(lazy.optimizer.rule.slots())))
    return any(lazy.mask.resolve(first_slot))


def _members(row_steps: PyTree, tree: PyTree) -> PyTree:
    """The tree as `optax.masked` and `optax.partition` show it to their inner transformation."""

    def is_masked(node: PyTree) -> bool:
        return isinstance(node, optax.MaskedNode)

    try:
        return jax.tree.map(
            lambda own, x: own if is_masked(unboxed(own)) else x,
            row_steps,
            tree,
            is_leaf=lambda x: x is None or is_masked(x) or is_box(x),
        )
    except ValueError as error:
        raise ValueError(
            f"params must have the structure of those that the state was made for: {error}"
        ) from None


def _overlaid(tree: PyTree, part: PyTree) -> PyTree:
    new = dict(jax.tree.leaves_with_path(part))
    return jax.tree.map_with_path(lambda path, x: new.get(path, x), tree)


def _listed(
    tree: ParamTree, params: Params, rows: PyTree, row_steps: PyTree
) -> dict[int, jax.Array | None]:
    """The ids that are given for each leaf that catches up, by its index in the tree."""
    tables = dict(jax.tree.leaves_with_path(row_steps))
    indices = {path: i for i, path in enumerate(tree.paths) if path in tables}
    if rows is None:
        return dict.fromkeys(indices.values())
    listed: dict[int, jax.Array | None] = {}
    for path, param, ids in _by_parameter(params, rows):
        try:
            ids = replicated(checked_ids(ids, len(param))).ravel()
        except (TypeError, ValueError) as error:
            raise type(error)(f"In rows{keystr(path)}: {error}") from None
        if read := origins.recall(param, origins.Kind.READ):
            # An earlier micro-batch has read the table, which XLA would copy to keep it readable.
            ids = ordering.after([ordering.never(*read.parts)], ids)
        if path in indices:
            listed[indices[path]] = jnp.where(ids < 0, len(param), ids)
        elif tables and path in tree.paths:
            raise ValueError(
                f"rows{keystr(path)} has ids, but the catch_up mask of lazy_rows does not mark "
                f"params{keystr(path)}, so its idle rows would stand still. Mark it there. To keep "
                "it lazy, give it None in rows, or leave it out of the mask of touched_rows."
            )
    return listed


def _by_parameter(params: Params, rows: PyTree) -> list[tuple[Path, jax.Array, PyTree]]:
    """Each leaf for which ids are given. They may be a list, and None may stand for a subtree."""
    found = []

    def walk(path: Path, param: PyTree, ids: PyTree) -> None:
        if ids is None:
            return
        structure: Any
        children, structure = jax.tree.flatten_with_path(param, lambda x: x is not param)
        if jax.tree_util.treedef_is_leaf(structure) and children:
            return found.append((path, param, ids))
        try:
            parts = structure.flatten_up_to(ids)
        except ValueError as error:
            raise ValueError(
                f"rows{keystr(path)} must have the structure of params{keystr(path)}, with ids at "
                f"each table and None elsewhere, as jk.touched_rows gives: {error}"
            ) from None
        for (key, child), part in zip(children, parts, strict=True):
            walk((*path, *key), child, part)

    walk((), params, rows)
    return found
