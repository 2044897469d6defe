"""Makes the state of `lazy_rows` with `catch_up`, reads it with checks, and writes it."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_kernels._src.base.dtypes import compute_dtype, real_dtype
from jaxopt_kernels._src.base.sharding import full_beside
from jaxopt_kernels._src.base.types import Params, State
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import NamedMask
from jaxopt_kernels._src.engine.state import LOGGED_RATIOS
from jaxopt_kernels._src.step import skipping
from jaxopt_kernels._src.step.trees import ArrayType, ParamTree
from jaxopt_kernels._src.storage.no_master import no_master
from jaxopt_kernels._src.tables.history import History, horizon
from jaxopt_kernels._src.tables.idling import FACTORS, IdlingRule

_OTHER_TABLES = "The state must come from lazy_rows with the same catch_up mask and optimizer."


class CatchUpState(NamedTuple):
    """The state of `lazy_rows` with `catch_up`.

    `steps` counts the applied steps, and `row_steps` has, for each table, the step that each of its
    rows stands at. It is split as the table's rows are. `history` and `products` are small and
    replicated: what recent steps did to an idle row, and the sums that LAMB's ratio needs. A field
    that the optimizer does not need is None.
    """

    steps: jax.Array
    row_steps: Params
    history: jax.Array | None
    products: jax.Array | None
    inner_state: State


CatchUpState.__module__ = "jaxopt_kernels"  # Pickles name it, and so outlast a move.


def initial(optimizer: Optimizer, params: Params, mask: NamedMask) -> CatchUpState:
    inner, tree = optimizer.init(params), ParamTree(params, in_device_memory=True)
    # optax.tree.map_params passes a tree without leaves, which no mask fits.
    marked = tables_of(optimizer, tree, mask) if tree.leaves else []
    state = CatchUpState(jnp.zeros((), jnp.int32), None, None, None, inner)
    if not (size := _passage_size(optimizer)):
        return state
    tables, blank = [tree.leaves[i] for i in marked], no_master()
    dtype = real_dtype(compute_dtype(*{x.dtype for x in tables}))
    count = max(len(tables), 1)  # orbax refuses to save an array without elements.
    row_steps = [
        full_beside(x, *_step_type(x), 0) if i in marked else blank
        for i, x in enumerate(tree.leaves)
    ]
    return state._replace(
        row_steps=tree.field(row_steps),
        history=jnp.zeros((count, size, horizon(list(map(len, tables)), size)), dtype),
        products=jnp.zeros((count, FACTORS, FACTORS), dtype) if _has_ratio(optimizer) else None,
    )


def read(
    optimizer: Optimizer, state: CatchUpState, tree: ParamTree, tables: Collection[int]
) -> History | None:
    """The state's own fields, checked. None if no row is ever behind."""
    size = _passage_size(optimizer)
    types = [_step_type(x) if size and i in tables else None for i, x in enumerate(tree.leaves)]
    arrays = tree.slot("row_steps", state.row_steps, types, _OTHER_TABLES)
    if not (row_steps := {i: x for i, x in enumerate(arrays) if x is not None}):
        return None
    shapes = [jnp.shape(x) for x in (state.history, state.products) if x is not None]
    needed = [(len(row_steps), size), (len(row_steps), FACTORS)][: 1 + _has_ratio(optimizer)]
    if [shape[:-1] for shape in shapes] != needed:
        raise ValueError(
            f"state.history and state.products have shapes {shapes}, which do not fit "
            f"{optimizer.name} on {len(row_steps)} tables. They are never split. {_OTHER_TABLES}"
        )
    passages, products = jax.tree.map(jnp.asarray, (state.history, state.products))
    if passages.dtype.itemsize < 4:
        raise TypeError(
            f"state.history is {passages.dtype}, which is too coarse for it. Leave it and "
            "state.products out when you cast a state's arrays."
        )
    steps = skipping.counter(state, "steps").astype(jnp.int32)
    return History(steps=steps, passages=passages, products=products, row_steps=row_steps)


def written(tree: ParamTree, inner: State, history: History) -> CatchUpState:
    by_leaf = tree.field([history.row_steps.get(i) for i in range(len(tree.leaves))])
    return CatchUpState(history.steps, by_leaf, history.passages, history.products, inner)


def tables_of(optimizer: Optimizer, tree: ParamTree, mask: NamedMask) -> list[int]:
    """The indices of the marked leaves. Raises unless they can catch up."""
    marked = [i for i, is_marked in enumerate(mask.resolve(tree.params)) if is_marked]
    if tree.leaves and not marked:
        raise ValueError(
            "catch_up marks no leaf of params. Make it True at each table, or leave it out."
        )
    for i, reason in obstacles(optimizer, tree, marked):
        raise ValueError(
            f"{optimizer.name} cannot catch up params{keystr(tree.paths[i])}: {reason}"
        )
    return marked


def obstacles(
    optimizer: Optimizer, tree: ParamTree, leaves: Collection[int]
) -> Iterator[tuple[int, str]]:
    """Those of the leaves that cannot catch up, each with the reason."""
    params, rule = tree.params, optimizer.rule
    assert isinstance(rule, IdlingRule)
    decays, ratios = optimizer.decays(params), optimizer.ratio_mask.resolve(params)
    by_row = optimizer.row_mask.resolve(params)
    for i in leaves:
        if tree.leaves[i].ndim == 0:
            reason: str | None = "it is a scalar, which has no rows. Make the mask False there."
        elif ratios[i] and by_row[i]:
            reason = (
                "it is in per_slice_mask, so each idle row would move at a rate of its own. "
                "Leave it out of that mask, or out of catch_up."
            )
        else:
            reason = rule.why_not_catch_up(decays[i])
        if reason:
            yield i, reason


def _passage_size(optimizer: Optimizer) -> int:
    """0 if the optimizer leaves idle rows alone."""
    assert isinstance(optimizer.rule, IdlingRule)
    idling = optimizer.rule.idling()
    return 0 if idling is None else len(idling.start())


def _has_ratio(optimizer: Optimizer) -> bool:
    return LOGGED_RATIOS in optimizer.rule.state_type._fields


def _step_type(table: jax.Array) -> ArrayType:
    return ArrayType(table.shape[:1], np.dtype(np.int32))
