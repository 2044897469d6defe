"""`lazy_rows` with `catch_up`: its state, its step, and what it refuses."""

import copy
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.dtypes import compute_dtype, real_dtype
from jaxopt_kernels._src.base.types import Grads, Mask, Params, State
from jaxopt_kernels._src.engine import state as states
from jaxopt_kernels._src.engine.optimizer import Lag, Optimizer
from jaxopt_kernels._src.engine.options import NamedMask
from jaxopt_kernels._src.rows.row_sparse import Mark, is_sparse, mark, marks_of
from jaxopt_kernels._src.step import skipping
from jaxopt_kernels._src.step.stepper import Call, Result, Stepper, Wrapper
from jaxopt_kernels._src.step.trees import ArrayType, ParamTree
from jaxopt_kernels._src.storage.no_master import no_master
from jaxopt_kernels._src.tables import history as bookkeeping
from jaxopt_kernels._src.tables.history import Past
from jaxopt_kernels._src.tables.idling import FACTORS
from jaxopt_kernels._src.tables.stale_rows import are_known, refuse_stale
from jaxopt_kernels._src.transforms.mixed_precision import MixedPrecision
from jaxopt_kernels._src.transforms.skip_together import SkipTogether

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


def catching_up(tx: optax.GradientTransformation, mask: Mask) -> Stepper:
    inner = tx.update
    if isinstance(inner, MixedPrecision | SkipTogether):
        # Catching up must sit on the optimizer itself, and the wrapper means the same outside.
        outer = copy.copy(inner)
        Wrapper.__init__(outer, catching_up(inner.inner, mask).transformation())
        return outer
    if not isinstance(inner, Optimizer):
        name = getattr(inner, "name", None) or getattr(inner, "__qualname__", "it").split(".")[0]
        if name == "chain":
            name = "a chain, as optax's own optimizers are"
        raise TypeError(
            f"lazy_rows cannot catch up through {name}: it must know what an optimizer does to an "
            "idle row. Wrap jk.adamw (in place of optax.adam and adamw), jk.momentum (optax.sgd), "
            "jk.lamb, jk.rmsprop or jk.adagrad itself. They take schedules, max_grad_norm, "
            "weight_decay and lr_scale, which a chain would add. Or leave out catch_up."
        )
    return CaughtUpRows(inner, NamedMask.checked("catch_up", mask, default=False))


class CaughtUpRows(Stepper):
    name = "lazy_rows"

    def __init__(self, optimizer: Optimizer, mask: NamedMask) -> None:
        self.optimizer, self.mask, self.backend = optimizer, mask, optimizer.backend
        self.idling = optimizer.rule.idling()

    def init(self, params: Params) -> CatchUpState:
        inner, tree = self.optimizer.init(params), ParamTree(params, in_device_memory=True)
        # optax.tree.map_params passes a tree without leaves, which no mask fits.
        types = self._step_types(tree, params) if tree.leaves else []
        state = CatchUpState(jnp.zeros((), jnp.int32), None, None, None, inner)
        if self.idling is None:
            return state
        pairs = list(zip(tree.leaves, types, strict=True))
        tables = [x for x, like in pairs if like]
        dtype, size = (
            real_dtype(compute_dtype(*{x.dtype for x in tables})),
            len(self.idling.start()),
        )
        count = max(len(tables), 1)  # orbax refuses to save an array without elements.
        horizon = bookkeeping.horizon(list(map(len, tables)), size)
        blank = no_master()
        state = state._replace(
            row_steps=tree.field([states.full(x, like, 0) if like else blank for x, like in pairs]),
            history=jnp.zeros((count, size, horizon), dtype),
        )
        if states.LOGGED_RATIOS not in inner._fields:
            return state
        return state._replace(products=jnp.zeros((count, FACTORS, FACTORS), dtype))

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        self.require_params(grads, params)
        self.require_state(state, CatchUpState)
        tree = ParamTree(params)
        lag = self.lag(state, tree, self._step_types(tree, params))
        is_table = self.mask.resolve(params)
        _refuse_partial(tree, grads, is_table)
        result, inner, lag = self.optimizer.advance(grads, state.inner_state, params, call, lag)
        for update in itertools.compress(jax.tree.leaves(result, is_sparse), is_table):
            mark(update, Mark.FINAL)
        if lag.past is not None and are_known(grads, state, params):
            pairs = zip(tree.paths, tree.grads(grads), strict=True)
            refuse_stale(state, params, {at: g.ids if is_sparse(g) else None for at, g in pairs})
        if lag.past is None:
            steps = skipping.next_count(inner.consecutive_skips > 0, state.steps)
            return result, state._replace(steps=steps, inner_state=inner)
        return result, self.state_of(lag, tree, inner)

    def lag(self, state: CatchUpState, tree: ParamTree, types: list[ArrayType | None]) -> Lag:
        """The state's own fields, checked."""
        row_steps = tree.slot("row_steps", state.row_steps, types, _OTHER_TABLES)
        count = sum(x is not None for x in row_steps)
        if self.idling is None or not count:
            return Lag(row_steps, None)
        has_ratio = states.LOGGED_RATIOS in self.optimizer.rule.state_type._fields
        shapes = [jnp.shape(x) for x in (state.history, state.products) if x is not None]
        needed = [(count, len(self.idling.start())), (count, FACTORS)][: 1 + has_ratio]
        if [shape[:-1] for shape in shapes] != needed:
            raise ValueError(
                f"state.history and state.products have shapes {shapes}, which do not fit "
                f"{self.optimizer.name} on {count} tables. They are never split. {_OTHER_TABLES}"
            )
        arrays = jax.tree.map(jnp.asarray, (state.history, state.products))
        if arrays[0].dtype.itemsize < 4:
            raise TypeError(
                f"state.history is {arrays[0].dtype}, which is too coarse for it. Leave it and "
                "state.products out when you cast a state's arrays."
            )
        return Lag(row_steps, Past(skipping.counter(state, "steps").astype(jnp.int32), *arrays))

    def state_of(self, lag: Lag, tree: ParamTree, inner: State) -> CatchUpState:
        assert lag.past is not None
        steps, history, products = lag.past
        return CatchUpState(steps, tree.field(lag.row_steps), history, products, inner)

    def _step_types(self, tree: ParamTree, params: Params) -> list[ArrayType | None]:
        """The type of each leaf's `row_steps`. Raises unless the marked leaves can catch up."""
        optimizer, marks = self.optimizer, self.mask.resolve(params)
        if tree.leaves and not any(marks):
            raise ValueError(
                "catch_up marks no leaf of params. Make it True at each table, or leave it out."
            )
        decays, ratios = optimizer.decays(params), optimizer.ratio_mask.resolve(params)
        by_row = optimizer.row_mask.resolve(params)
        for i in np.flatnonzero(marks):
            if tree.leaves[i].ndim == 0:
                reason: str | None = "it is a scalar, which has no rows. Make the mask False there."
            elif ratios[i] and by_row[i]:
                reason = (
                    "it is in per_slice_mask, so each idle row would move at a rate of its own. "
                    "Leave it out of that mask, or out of catch_up."
                )
            else:
                reason = optimizer.rule.why_not_catch_up(decays[i])
            if reason:
                raise ValueError(
                    f"{optimizer.name} cannot catch up params{keystr(tree.paths[i])}: {reason}"
                )
        return [
            step_type(x) if marked and self.idling else None
            for x, marked in zip(tree.leaves, marks, strict=True)
        ]


def _refuse_partial(tree: ParamTree, grads: Grads, is_table: list[bool]) -> None:
    given = zip(tree.paths, jax.tree.leaves(grads, is_sparse), strict=False)
    for path, grad in itertools.compress(given, is_table):
        if Mark.PARTIAL in marks_of(grad):
            raise ValueError(
                f"params{keystr(path)} cannot catch up: a stage before it in the chain reads its "
                "weights, keeps state for its rows or adds noise, which idle rows would miss. Use "
                "the optimizer's own weight_decay and momentum, mask that stage off the table, or "
                "leave out catch_up."
            )


def step_type(table: jax.Array) -> ArrayType:
    return ArrayType(table.shape[:1], np.dtype(np.int32))
