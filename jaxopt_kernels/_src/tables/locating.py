"""Finds what `catch_up` works on: its own part of a larger state, and each table's ids."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxopt_kernels._src.base import origins
from jaxopt_kernels._src.base.boxes import is_box, unboxed
from jaxopt_kernels._src.base.sharding import replicated
from jaxopt_kernels._src.base.types import Params, Path, PyTree, State
from jaxopt_kernels._src.engine.options import NamedMask
from jaxopt_kernels._src.engine.rule import Rule
from jaxopt_kernels._src.rows.ids import checked_ids
from jaxopt_kernels._src.sparse_grad import ordering
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.storage.blocks import like_params
from jaxopt_kernels._src.storage.masters import holds_masters
from jaxopt_kernels._src.tables.state import CatchUpState


def own_state(rule: Rule, mask: NamedMask, state: State) -> tuple[CatchUpState, State | None]:
    """It, and the outermost state of `mixed_precision` around it, which is what sees 16 bits."""

    def search(tree: State, around: State | None) -> list[tuple[CatchUpState, State | None]]:
        found = []
        for node in jax.tree.leaves(
            tree, lambda x: isinstance(x, CatchUpState) or holds_masters(x)
        ):
            if holds_masters(node):
                found += search(getattr(node, "inner_state", None), around or node)
            elif isinstance(node, CatchUpState) and isinstance(node.inner_state, rule.state_type):
                found.append((node, around))
        return found

    def has_marked_leaves(own: CatchUpState) -> bool:
        return any(mask.resolve(like_params(getattr(own.inner_state, next(iter(rule.slots()))))))

    found = search(state, None)
    if not found:
        raise TypeError(
            f"state holds no CatchUpState around a {rule.state_type.__name__}. The order is "
            "catch_up(tx, state, params), with the state from tx.init. Restore a checkpoint with "
            "that as the target."
        )
    if len(found) > 1:
        found = [x for x in found if has_marked_leaves(x[0])] or found
    if len(found) > 1:
        raise ValueError(
            f"state holds {len(found)} states that could be this transformation's. Give each "
            "lazy_rows a catch_up mask that marks only its own tables, or use one for all of them."
        )
    return found[0]


def own_part(row_steps: PyTree, tree: PyTree) -> PyTree:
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


def overlaid(tree: PyTree, part: PyTree) -> PyTree:
    new = dict(jax.tree.leaves_with_path(part))
    return jax.tree.map_with_path(lambda path, x: new.get(path, x), tree)


def listed_ids(
    tree: ParamTree, params: Params, rows: PyTree, row_steps: PyTree
) -> dict[int, jax.Array | None]:
    """The ids that are given for each leaf that catches up, by its index in the tree."""
    tables = dict(jax.tree.leaves_with_path(row_steps))
    indices = {path: i for i, path in enumerate(tree.paths) if path in tables}
    if rows is None:
        return dict.fromkeys(indices.values())
    listed: dict[int, jax.Array | None] = {}
    for path, param, ids in _by_parameter(params, rows):
        if ids is ...:
            listed |= {indices[path]: None} if path in indices else {}
            continue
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
