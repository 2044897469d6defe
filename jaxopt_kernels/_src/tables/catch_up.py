"""Tables that catch up: their step, and bringing their rows up to date outside one."""

import jax
import optax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.types import Grads, Params, PyTree, State
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import NamedMask
from jaxopt_kernels._src.rows.row_sparse import Mark, by_path, is_sparse, mark, marks_of
from jaxopt_kernels._src.step import skipping
from jaxopt_kernels._src.step.members import Member
from jaxopt_kernels._src.step.stepper import NOTHING_CATCHES_UP, Call, Result, Stepper
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.storage.precision import Precision
from jaxopt_kernels._src.tables import driver
from jaxopt_kernels._src.tables import state as states
from jaxopt_kernels._src.tables.locating import listed_ids, overlaid, own_part, own_state
from jaxopt_kernels._src.tables.stale_rows import are_known, refuse_stale
from jaxopt_kernels._src.tables.state import CatchUpState


@jax.named_scope("catch_up")
def catch_up(
    tx: optax.GradientTransformation, state: State, params: Params, rows: PyTree = None
) -> tuple[Params, State]:
    """Gives rows the steps that they have missed, so that they hold the dense optimizer's values.

    Call it with `touched_rows` before the loss in each step, and without `rows` before evaluating
    or exporting. It is no step, and a checkpoint does not need it. To edit a table in mid-run, call
    it without `rows` before and after: LAMB's norms of the table are then computed afresh.

    Args:
        tx: What `lazy_rows(..., catch_up=mask)` returned, bare or inside `partition`,
            `mixed_precision` and `skip_together`.
        state: Its state, or that of an optax `chain` or `partition` that holds it.
        params: All the parameters.
        rows: A pytree like `params` with each table's ids, of any shape, and None elsewhere. -1 is
            padding, and `...` stands for all rows. By default, every row of every table.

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
    if not isinstance(getattr(tx, "update", None), Stepper):
        raise TypeError(NOTHING_CATCHES_UP)
    return tx.update.catch_up(state, params, rows)


class CatchingUp(Stepper):
    name = "lazy_rows"

    def __init__(self, optimizer: Optimizer, mask: NamedMask) -> None:
        self.optimizer, self.mask, self.backend = optimizer, mask, optimizer.backend

    def init(self, params: Params) -> CatchUpState:
        return states.initial(self.optimizer, params, self.mask)

    def members(self) -> list[Member]:
        return self.optimizer.members()

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        self.require_params(grads, params)
        self.require_state(state, CatchUpState)
        optimizer, tree = self.optimizer, ParamTree(params)
        tables = states.tables_of(optimizer, tree, self.mask)
        history = states.read(optimizer, state, tree, tables)
        _refuse_partial(tree, grads, tables)
        result, inner, history = driver.step(
            optimizer, grads, state.inner_state, params, call, history
        )
        updates = jax.tree.leaves(result, is_sparse)
        for i in tables:
            mark(updates[i], Mark.FINAL)
        if history is None:  # The optimizer leaves idle rows alone.
            steps = skipping.next_count(inner.consecutive_skips > 0, state.steps)
            return result, state._replace(steps=steps, inner_state=inner)
        if are_known(grads, state, params):
            pairs = zip(tree.paths, tree.grads(grads), strict=True)
            refuse_stale(state, params, {at: g.ids if is_sparse(g) else None for at, g in pairs})
        return result, states.written(tree, inner, history)

    def catch_up(
        self, state: State, params: Params, rows: PyTree, outer: Precision | None = None
    ) -> tuple[Params, State]:
        own, around = own_state(self.optimizer.rule, self.mask, state)
        if own.row_steps is None:  # The optimizer leaves idle rows alone.
            listed_ids(ParamTree(params, allow_frozen=True), params, rows, own.row_steps)
            return params, state
        tree, inner = ParamTree(own_part(own.row_steps, params)), own.inner_state
        marks = tree.flatten("state.row_steps", own.row_steps, "")
        tables = [i for i, x in enumerate(marks) if x is not None]
        listed = listed_ids(tree, params, rows, own.row_steps)
        if (history := states.read(self.optimizer, own, tree, tables)) is None:
            return params, state
        if are_known(own, tree.params):
            refuse_stale(own, tree.params, {})

        precision = self.optimizer.options.precision
        if around is not None:  # The masters of `mixed_precision` serve as the optimizer's.
            precision = self._precision_inside(around, outer)
            masters = None if around.master is None else own_part(own.row_steps, around.master)
            inner = inner._replace(master=masters)
        moved, inner, history = driver.catch_up(
            self.optimizer, precision, listed, inner, tree, history
        )
        new = states.written(tree, inner, history)
        if around is None:
            return overlaid(params, moved), _replaced(state, own, new)
        new = new._replace(inner_state=inner._replace(master=own.inner_state.master))
        new = _replaced(around, own, new)._replace(master=overlaid(around.master, inner.master))
        return overlaid(params, moved), _replaced(state, around, new)

    def _precision_inside(self, around: State, outer: Precision | None) -> Precision:
        """Where a chain hides the wrapper's options, they follow from its masters."""
        options = self.optimizer.options
        outer = outer or Precision(seed=options.precision.seed)
        dtype = next((x.dtype for x in jax.tree.leaves(around.master)), outer.master_dtype)
        rounds_slots = options.precision.stochastic_rounding and is_16_bit(options.state_dtype)
        return Precision(
            master_weights=around.master is not None,
            master_dtype=dtype,
            stochastic_rounding=rounds_slots
            or (around.master is None and outer.stochastic_rounding),
            seed=outer.seed,
        )


def _replaced(state: State, old: State, new: State) -> State:
    return jax.tree.map(lambda x: new if x is old else x, state, is_leaf=lambda x: x is old)


def _refuse_partial(tree: ParamTree, grads: Grads, tables: list[int]) -> None:
    given = by_path(grads)
    for path in (tree.paths[i] for i in tables):
        if Mark.PARTIAL in marks_of(given.get(path)):
            raise ValueError(
                f"params{keystr(path)} cannot catch up: a stage before it in the chain reads its "
                "weights, keeps state for its rows or adds noise, which idle rows would miss. Use "
                "the optimizer's own weight_decay and momentum, mask that stage off the table, or "
                "leave out catch_up."
            )
