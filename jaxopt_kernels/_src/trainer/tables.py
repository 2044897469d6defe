"""Decides which tables get a sparse gradient, and brings the rows that are read up to date."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.types import Params, Path, State
from jaxopt_kernels._src.rows.row_sparse import by_path
from jaxopt_kernels._src.sparse_grad import grad, touched
from jaxopt_kernels._src.step import members
from jaxopt_kernels._src.tables.catch_up import catch_up
from jaxopt_kernels._src.tables.state import CatchUpState
from jaxopt_kernels._src.trainer.plan import Plan

_EVALUATE_FIRST = (
    "Compute those ids first, with run, ids = trainer.evaluate(run, choose_ids, batch), and pass "
    'them to the step. Or use tables="auto", which brings that whole table up to date in each step.'
)


def may_be_behind(state: State) -> set[Path]:
    return {
        at for own in members.parts_of_type(state, CatchUpState) for at in by_path(own.row_steps)
    }


def before_loss(
    plan: Plan, loss: Callable[[Params], Any], state: State, params: Params
) -> tuple[Params, State, list[int]]:
    """The params and the state that the loss may read, and the leaves whose gradient is sparse."""
    paths = list(by_path(params))
    tables = [i for i, path in enumerate(paths) if path in plan.tables]
    dense = grad.dense_uses(lambda x: loss(x)[0], params, tables) if tables else {}
    for i in [i for i in dense if paths[i] in plan.marked]:
        raise ValueError(grad.why_not_sparse(keystr(paths[i]), dense[i], "tables"))
    sparse, behind = [i for i in tables if i not in dense], may_be_behind(state)

    # A dense gradient steps every row. Going first, those tables may also decide others' ids.
    every_row = {i: ... for i in dense if paths[i] in behind}
    params, state = _caught_up(plan.tx, state, params, every_row)
    if read := [i for i in sparse if paths[i] in behind]:
        ids, unknown = touched.rows_read(loss, params, read, is_differentiated=True)
        for look_up in [x for x in unknown if paths[x.table] in plan.marked]:
            raise ValueError(f"{touched.why_unknown(params, look_up)}\n{_EVALUATE_FIRST}")
        params, state = _caught_up(plan.tx, state, params, dict.fromkeys(read, ...) | ids)
    return params, state, sparse


def before_reading(
    plan: Plan, function: Callable[[Params], Any], state: State, params: Params
) -> tuple[Params, State]:
    behind = may_be_behind(state)
    if not (read := [i for i, path in enumerate(by_path(params)) if path in behind]):
        return params, state
    ids, _ = touched.rows_read(function, params, read, is_differentiated=False)
    return _caught_up(plan.tx, state, params, dict.fromkeys(read, ...) | ids)


def _caught_up(
    tx: optax.GradientTransformation, state: State, params: Params, rows: dict[int, Any]
) -> tuple[Params, State]:
    if not rows:
        return params, state
    leaves, structure = jax.tree.flatten(params)
    return catch_up(
        tx, state, params, jax.tree.unflatten(structure, map(rows.get, range(len(leaves))))
    )
