"""One call for the whole step."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import NamedSharding
from jax.tree_util import keystr
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.arguments import flag
from jaxopt_kernels._src.base.masks import check_mask, resolve_mask
from jaxopt_kernels._src.base.sharding import beside
from jaxopt_kernels._src.base.types import Mask, Params, Path, State
from jaxopt_kernels._src.rows.row_sparse import by_path
from jaxopt_kernels._src.step.trees import float_leaf
from jaxopt_kernels._src.tables.catch_up import catch_up
from jaxopt_kernels._src.trainer import states, tables, whole_step
from jaxopt_kernels._src.trainer.micro_batches import Batch
from jaxopt_kernels._src.trainer.objective import Loss, Objective
from jaxopt_kernels._src.trainer.plan import Plan
from jaxopt_kernels._src.trainer.whole_step import StepReport

_ONLY_WEIGHTS = (
    "params must hold only what is trained. Split a model with nnx.split(model, nnx.Param, ...) or "
    "eqx.partition(model, eqx.is_inexact_array), and put it together in the loss."
)
Places: TypeAlias = tuple[NamedSharding | None, ...]


class TrainerState(NamedTuple):
    """All that a run needs to go on. Save the whole of it.

    A table in `stored_params` may have rows that are behind, so read the weights with
    `Trainer.params` or `Trainer.evaluate`.
    """

    stored_params: Params
    opt_state: State
    model_state: State


TrainerState.__module__ = "jaxopt_kernels"  # Pickles name it, and so outlast a move.


def trainer(
    loss: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    has_state: bool = False,
    tables: Mask | str = None,
    micro_batches: int = 1,
    weight: Callable[..., ArrayLike] | None = None,
    norms: bool = False,
) -> "Trainer":
    """A pure `init` and `step` for everything between a loss and new weights.

    The result is that of `jax.grad` and `tx` on float32 weights, to the accuracy of the storage
    that was asked for. Where `tx` does not need the whole gradient at once, each layer is stepped
    inside the backward pass.

    Args:
        loss: `loss(params, *batch)` returns a scalar or, with `has_aux`, `(value, aux)`.
        tx: Any optax transformation. It is given `value=`, the loss. For bfloat16 params, another
            library's gets float32 masters and state.
        has_aux: Whether the loss returns something else too.
        has_state: Whether it is `loss(params, model_state, *batch)`, and returns
            `(value, model_state)` or `(value, (model_state, aux))`, as for batch norm.
        tables: The leaves whose step costs only the rows that a batch reads: a pytree (or prefix)
            of booleans, or a function of the params that returns one. "auto" takes every leaf of
            8,192 rows or more that the loss only looks up, and whose optimizer can catch up.
        micro_batches: Splits axis 0 of each array of the batch into this many parts, and steps once
            on their mean gradient. PRNG keys are split, and scalars are shared.
        weight: `weight(*micro_batch)` is its share of that mean, such as its count of tokens. One
            of weight 0 adds nothing. If all are 0, or one is negative or not finite, the step is
            skipped, and its loss is 0 or NaN.
        norms: Whether to report the norms of the gradient and of the update.

    Returns:
        A `Trainer`.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> trainer = jk.trainer(lambda w, x: (w * x).mean(), jk.momentum(0.5), micro_batches=2)
    >>> run, report = trainer.step(trainer.init(4.0), jnp.array([1.0, 3.0]))
    >>> float(report.loss), float(trainer.params(run))
    (8.0, 3.0)
    """
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"tx must be an optax transformation, such as jk.adamw(1e-3), got {tx!r}. The order is "
            "trainer(loss, tx)."
        )
    if not callable(loss) or not (weight is None or callable(weight)):
        raise TypeError(
            "loss must be a function of the params and the batch, and weight of a batch."
        )
    if not isinstance(micro_batches, int | np.integer) or micro_batches < 1:
        raise ValueError(f"micro_batches must be a Python integer from 1, got {micro_batches!r}.")
    if not isinstance(tables, str):
        check_mask("tables", tables)
    elif tables != "auto":
        raise ValueError(f'tables must be "auto", a mask or None, got {tables!r}.')
    checked = Loss(loss, flag("has_aux", has_aux), flag("has_state", has_state))
    return Trainer(checked, tx, tables, int(micro_batches), weight, flag("norms", norms))


class Trainer:
    """What `trainer` returns. It holds no state, so any number of runs can share one."""

    def __init__(
        self,
        loss: Loss,
        tx: optax.GradientTransformation,
        tables: Mask | str,
        micro_batches: int,
        weight: Callable[..., ArrayLike] | None,
        norms: bool,
    ) -> None:
        self._loss, self._tx, self._tables, self._norms = loss, tx, tables, norms
        self._micro_batches, self._weight = micro_batches, weight
        self._step = jax.jit(self._traced_step, donate_argnums=0, static_argnums=1)
        self._evaluate = jax.jit(self._traced_evaluate, donate_argnums=0, static_argnums=(1, 2))
        self._params = jax.jit(self._traced_params)

    def init(
        self, params: Params, model_state: State = None, opt_state: State = None
    ) -> TrainerState:
        """Starts a run, in buffers of its own.

        Args:
            params: A pytree of floating-point arrays. The run is sharded as they are.
            model_state: With `has_state`, the model's other arrays, such as running statistics.
            opt_state: To continue a loop around `tx`, its state; or that of another trainer's run.
                It is converted if `tx` stores it in another way.
        """
        if self._loss.has_state != (model_state is not None):
            raise ValueError(
                "A model_state and has_state=True go together. Pass both, and have the loss take "
                "and return that state; or pass neither, and name opt_state= by its keyword."
            )
        params, model_state = jax.tree.map(states.own_copy, (_checked(params), model_state))
        plan = self._plan(params)
        state = states.initial(plan.tx, params)
        if opt_state is not None:
            params, state = states.continued(self._tx, plan, state, opt_state, params)
        return beside(params, TrainerState(params, state, model_state))

    def step(
        self, run: TrainerState, *batch: Any, skip_update: ArrayLike | None = False
    ) -> tuple[TrainerState, StepReport]:
        """One step on a batch. It is jitted, and donates `run`: use only the one that it returns.

        If `skip_update` is true, or `tx` skips, nothing changes but the skip counters, and the rows
        that the batch has brought up to date.
        """
        with _checking(run):
            skip_update = None if skip_update is False else skip_update
            return self._step(run, _places_of(run), batch, skip_update)

    def params(self, run: TrainerState) -> Params:
        """The weights, up to date, in their stored dtypes and in buffers of their own."""
        with _checking(run):
            return self._params(run)

    def evaluate(
        self, run: TrainerState, fun: Callable[..., Any], *args: Any
    ) -> tuple[TrainerState, Any]:
        """`fun(params, *args)`, once the rows that it reads are up to date. No weight is copied.

        It is compiled for each `fun`, so define that once. It donates `run`, but for
        `run.model_state`, which may be one of the `args`.
        """
        with _checking(run):
            donated = run._replace(model_state=None)
            new, result = self._evaluate(donated, _places_of(donated), fun, args)
        return new._replace(model_state=run.model_state), result

    def with_params(self, run: TrainerState, params: Params) -> TrainerState:
        """The run with other weights, which are cast to the stored dtypes. `run` stays usable.

        The optimizer's state is kept. So is a master wherever the weight is unchanged, and
        elsewhere it takes all the digits that are given. A leaf may have further rows at its end.
        Those start with a fresh state.
        """
        with _checking(run):
            self._plan_of(run)
            stored, state = jax.tree.map(jnp.asarray, (run.stored_params, run.opt_state))
            old, state = states.without_tables(self._tx, state, stored)
            # A leaf that is the run's own may have rows that are behind, and is not an edit.
            own, current = by_path(run.stored_params), by_path(old)
            given = jax.tree.map_with_path(
                lambda at, x: current[at] if x is own.get(at) else float_leaf("params", at, x),
                params,
            )
            new = states.replaced(old, given)
            fresh = self._plan(new).tx.init(new)
            state = states.carried_over(fresh, state, old=old, new=new, given=given)
            model_state = jax.tree.map(states.own_copy, run.model_state)
        return beside(new, TrainerState(new, state, model_state))

    def _plan(self, params: Params) -> Plan:
        if isinstance(self._tables, str):
            return Plan(self._tx, params, auto=True)
        marks = resolve_mask("tables", self._tables, params, default=False)
        if self._tables is not None and not any(marks):
            raise ValueError("tables marks no leaf of params. Make it True at each table, or None.")
        return Plan(self._tx, params, list(itertools.compress(by_path(params), marks)))

    def _plan_of(self, run: TrainerState) -> Plan:
        params = _checked(run.stored_params)
        plan = self._plan(params)
        needed = jax.eval_shape(plan.tx.init, params)
        if problem := states.difference("run.opt_state", run.opt_state, needed):
            raise ValueError(
                f"This run does not fit the trainer: {problem} Restore a checkpoint with "
                "trainer.init(params) as the target. To change weights, use trainer.with_params. "
                "To go on with other tables, use trainer.init(run.stored_params, run.model_state, "
                "run.opt_state)."
            )
        return plan

    def _traced_step(
        self, run: TrainerState, places: Places, batch: Batch, skip_update: ArrayLike | None
    ) -> tuple[TrainerState, StepReport]:
        plan, (params, state, model_state) = self._plan_of(run), run
        pairs = zip(by_path(params), places, strict=False)
        *parts, report = whole_step.take(
            plan,
            Objective(
                self._loss,
                model_state,
                batch,
                self._micro_batches,
                self._weight,
                is_read_again=bool(plan.tables),
            ),
            state,
            params,
            skip_update=skip_update,
            with_norms=self._norms,
            split_stacks={path for path, x in pairs if x is not None and any(x.spec[:1])},
        )
        return _kept_in(places, TrainerState(*parts)), report

    def _traced_evaluate(
        self, run: TrainerState, places: Places, fun: Callable[..., Any], args: tuple[Any, ...]
    ) -> tuple[TrainerState, Any]:
        traced_once = jax.jit(lambda params: fun(params, *args), inline=True)
        plan = self._plan_of(run)
        params, state = tables.before_reading(plan, traced_once, run.opt_state, run.stored_params)
        return _kept_in(places, TrainerState(params, state, None)), traced_once(params)

    def _traced_params(self, run: TrainerState) -> Params:
        plan, (params, state, _) = self._plan_of(run), run
        if tables.may_be_behind(state):
            params, _ = catch_up(plan.tx, state, params)
        return jax.tree.map(jnp.copy, params)


def _checked(params: Params) -> Params:
    def leaf(path: Path, x: Any) -> jax.Array:
        array = float_leaf("params", path, x, _ONLY_WEIGHTS)
        if array.dtype == jnp.float16:
            raise TypeError(
                f"params{keystr(path)} is float16, whose gradients underflow without loss scaling, "
                "and the trainer does none. Cast it to bfloat16, or follow the recipe "
                '"float16 with dynamic loss scaling".'
            )
        return array

    return jax.tree.map_with_path(leaf, params)


@contextlib.contextmanager
def _checking(run: TrainerState) -> Iterator[None]:
    if not isinstance(run, TrainerState):
        raise TypeError(
            f"run must be the TrainerState that trainer.init returned, got {type(run).__name__}. "
            "A step returns (run, report). Restore a checkpoint with trainer.init(params) as the "
            "target."
        )
    try:
        yield
    except (RuntimeError, ValueError):
        arrays = [x for x in jax.tree.leaves(run) if not isinstance(x, jax.core.Tracer)]
        if not any(isinstance(x, jax.Array) and x.is_deleted() for x in arrays):
            raise
        raise ValueError(
            "This run has been donated to a step or an evaluation, which overwrote it. Go on with "
            "the one that was returned: run, report = trainer.step(run, ...). To keep a run, copy "
            "it first, with jax.tree.map(jnp.copy, run)."
        ) from None


def _places_of(run: TrainerState) -> Places:
    """Where each array lies, if that is known and its type does not say: on automatic axes."""

    def place(x: Any) -> NamedSharding | None:
        sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
        is_open = isinstance(sharding, NamedSharding) and sharding.mesh.are_all_axes_auto
        return sharding if is_open else None

    leaves = jax.tree.leaves(run)
    return tuple(map(place, leaves)) if leaves and place(leaves[0]) else ()


def _kept_in(places: Places, run: TrainerState) -> TrainerState:
    """XLA would be free to split a result in another way, and the next step would compile anew."""
    leaves, structure = jax.tree.flatten(run)
    for i, place in enumerate(places):
        leaves[i] = leaves[i] if place is None else lax.with_sharding_constraint(leaves[i], place)
    return jax.tree.unflatten(structure, leaves)
