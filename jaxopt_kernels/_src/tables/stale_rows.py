"""Finds the rows whose weights catching up would change. Those that it would not are not stale."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import Params, Path
from jaxopt_kernels._src.storage.blocks import like_params
from jaxopt_kernels._src.tables.idling import missed, passages_at
from jaxopt_kernels._src.tables.state import CatchUpState

_CALL_BEFORE_THE_LOSS = (
    "In each step, before the loss, call params, state = jk.catch_up(tx, state, params, rows), "
    "with rows = jk.touched_rows(loss, tables)(params, *batch)."
)


class StaleRows(NamedTuple):
    """Two flags for each row of a table."""

    path: Path
    is_stale: jax.Array
    is_lost: jax.Array  # Stale, and beyond catching up.


def stale_rows(state: CatchUpState, params: Params) -> Iterator[StaleRows]:
    """From the state alone, since `master_params` is not given the optimizer."""
    inner, tables = state.inner_state, dict(jax.tree.leaves_with_path(params))
    field = getattr(inner, "trace", getattr(inner, "mu", None))
    moments = dict(jax.tree.leaves_with_path(like_params(field)))
    if not moments or state.history is None:
        return
    # A passage opens with how far a row moves by its weights, and by its velocity or first moment.
    first = hasattr(inner, "trace") and hasattr(inner, "nu")  # RMSProp has one number before those.
    steps, history = map(jnp.asarray, jax.tree.leaves((state.steps, state.history)))
    flags: Callable[..., tuple[jax.Array, jax.Array]] = _flags
    for _ in range(steps.ndim):  # A stack of states, as vmap and pmap leave them.
        flags = jax.vmap(flags)
    for i, (path, row_steps) in enumerate(jax.tree.leaves_with_path(state.row_steps)):
        if jnp.shape(tables.get(path, ()))[: row_steps.ndim] != row_steps.shape:
            raise ValueError(
                f"state has the steps of {row_steps.shape[-1]} rows for params{keystr(path)}, "
                "which is not a table of that length. Pass the params that this state steps."
            )
        moves = history[..., i, first : first + 2, :]
        yield StaleRows(
            path, *flags(steps, moves, jnp.asarray(row_steps), tables[path], moments[path])
        )


def _flags(
    steps: jax.Array, history: jax.Array, row_steps: jax.Array, table: jax.Array, moment: jax.Array
) -> tuple[jax.Array, jax.Array]:
    places, is_lost = missed(row_steps, steps, history.shape[-1])
    by_weight, by_moment = passages_at(history, places)
    moves = (by_weight != 0) & _has_nonzero(table, places)
    moves |= (by_moment != 0) & _has_nonzero(moment, places)
    return moves & (row_steps != steps), moves & is_lost


def _has_nonzero(table: jax.Array, like: jax.Array) -> jax.Array:
    return sharded_like(jnp.any(table != 0, range(1, table.ndim)), like)


def are_known(*trees: object) -> bool:
    """Whether arithmetic on these gives values that Python can look at."""
    probe = jnp.zeros(())  # Under jit, even this is traced.
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((probe, trees)))


def refuse_stale(state: CatchUpState, params: Params, read: dict[Path, jax.Array | None]) -> None:
    """Raises for the rows that a traced call makes NaN. None stands for every row of a table."""
    for path, is_stale, is_lost in stale_rows(state, params):
        if is_lost.any():
            raise ValueError(
                f"Row {is_lost.argmax()} of params{keystr(path)} is further behind than any step "
                "leaves a row, so state.row_steps was edited or split in another way. To add rows "
                "to a table, catch up every row first, and give the new ones state.steps there."
            )
        if path not in read or not is_stale.any():
            continue
        stale, ids = np.flatnonzero(is_stale), read[path]
        if (stale := stale if ids is None else np.intersect1d(stale, ids)).size:
            raise ValueError(
                f"The gradient of params{keystr(path)} lists row {stale[0]}, which had not caught "
                f"up, so the loss read stale weights. {_CALL_BEFORE_THE_LOSS}"
            )
