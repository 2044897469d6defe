"""A step as it is traced: catch up, differentiate, step, and report."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.base.numerics import sqrt
from jaxopt_kernels._src.base.types import Grads, Params, Path, PyTree, Skip, State
from jaxopt_kernels._src.rows.row_sparse import by_path, is_sparse
from jaxopt_kernels._src.step import members, norms, skipping
from jaxopt_kernels._src.step.stepper import Call, applied
from jaxopt_kernels._src.storage.formats import unless_skipped
from jaxopt_kernels._src.trainer import tables
from jaxopt_kernels._src.trainer.backward import ByLeaf
from jaxopt_kernels._src.trainer.early import EarlyStep
from jaxopt_kernels._src.trainer.gradients import Gradient
from jaxopt_kernels._src.trainer.objective import Objective, unless
from jaxopt_kernels._src.trainer.plan import Plan

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


class StepReport(NamedTuple):
    """What a step found.

    `loss` is the mean over the micro-batches, in float32 or wider, and `aux` is stacked over them.
    `skipped` says whether the step was skipped. The norms are None unless they were asked for:
    `grad_norm` is taken before clipping, and `update_norm` before rounding.
    """

    loss: jax.Array
    aux: PyTree
    skipped: jax.Array
    grad_norm: jax.Array | None = None
    update_norm: jax.Array | None = None


StepReport.__module__ = "jaxopt_kernels"  # Pickles name it, and so outlast a move.


def take(
    plan: Plan,
    objective: Objective,
    state: State,
    params: Params,
    *,
    skip_update: ArrayLike | None,
    with_norms: bool,
    split_stacks: Collection[Path],
) -> tuple[Params, State, State, StepReport]:
    """The new params, the optimizer's state and the model's. See `EarlyStep` for `split_stacks`."""
    shares = objective.shares
    skip = skipping.should_skip(skip_update, shares and shares.is_void)
    squares: list[Any] | None = [] if with_norms else None
    call = Call(apply=True, skip_update=skip, extra={}, squared_changes=squares)

    params, state, sparse = tables.before_loss(plan, objective, state, params)
    trained = [i for i, path in enumerate(by_path(params)) if path not in plan.frozen]
    gradient, grad_norms = Gradient(objective, params, trained, sparse), []
    if objective.count > 1:
        (value, (model_state, aux)), by_leaf = gradient.of_micro_batches()
    else:
        early = EarlyStep(plan, state, params, call, split_stacks)
        (value, (model_state, aux)), by_leaf = gradient.of_batch(early)
        call, grad_norms = call._replace(stepped=early.stepped), early.norms
    value = _wide(value)
    if shares:
        value = jnp.where(shares.is_void, jnp.where(shares.is_valid, 0, jnp.nan), value)

    grads = _as_tree(plan, params, by_leaf)
    extra = _keywords(objective, state, params, value, grads)
    params, new_state = applied(plan.tx, grads, state, params, call._replace(extra=extra))

    skipped = _has_skipped(skip, new_state, state)
    report = StepReport(loss=value, aux=aux, skipped=jnp.bool(skipped is not None and skipped))
    if squares is not None:
        axes = members.axes_of(plan.members)
        grad_norms.append(norms.norm_of(norms.nonzero_parts(by_leaf), axes, "auto"))
        moved = jnp.asarray(sum(x.sum() for x in squares if x is not None), value.dtype)
        report = report._replace(
            grad_norm=jax.tree.map(lambda *x: sum(x), *grad_norms).times(1.0),
            update_norm=unless_skipped(skipped, sqrt(moved), 0),
        )
    return params, new_state, unless(skipped, model_state, objective.model_state), report


def _wide(value: jax.Array) -> jax.Array:
    return value.astype(compute_dtype(value.dtype))


def _as_tree(plan: Plan, params: Params, by_leaf: ByLeaf) -> Grads:
    """A leaf that is frozen, or has been stepped, gets zeros that nothing reads."""

    def gradient(i: int, path: Path, param: jax.Array) -> PyTree:
        if (grad := by_leaf.get(i)) is None:
            return jnp.zeros_like(param)
        if is_sparse(grad) or path in plan.takes_16_bits:
            return grad
        return jnp.asarray(grad, compute_dtype(param.dtype))

    leaves = [gradient(i, *pair) for i, pair in enumerate(by_path(params).items())]
    return jax.tree.unflatten(jax.tree.structure(params), leaves)


def _keywords(
    objective: Objective, state: State, params: Params, value: jax.Array, grads: Grads
) -> dict[str, Any]:
    """What `tx` is given beside the gradients. Its state shows which of optax's stages it has."""

    def value_fn(tried: Params) -> jax.Array:
        return _wide(objective(optax.tree.cast_like(tried, params))[0])

    if members.parts_of_type(state, optax.contrib.SAMState):  # It refuses unknown keywords.
        return {}
    if any(members.parts_of_type(state, kind) for kind in _LINE_SEARCHES):
        return {"value": value, "grad": grads, "value_fn": value_fn}
    if members.parts_of_type(state, optax.contrib.SophiaState):
        return {"value": value, "obj_fn": value_fn}
    return {"value": value}


def _has_skipped(asked: Skip, new: State, old: State) -> Skip:
    flags = [] if asked is None else [asked]
    if skipping.counting_nodes(old):
        flags.append(skipping.has_counted(new, old))
    flags += [~x.last_finite for x in members.parts_of_type(new, optax.ApplyIfFiniteState)]
    accumulators = members.parts_of_type(new, optax.MultiStepsState)
    flags += [x.skip_state["should_skip"] for x in accumulators if "should_skip" in x.skip_state]
    return functools.reduce(jnp.logical_or, flags) if flags else None
