"""Builds this library's optimizer and state for a PyTorch parameter group, and joins groups."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._src.base.types import AxisName, Grads, LearningRate, Params, PyTree, State
from jaxopt_kernels._src.engine.norms import all_finite
from jaxopt_kernels._src.optimizers.momentum import momentum
from jaxopt_kernels._src.optimizers.rmsprop import rmsprop
from jaxopt_kernels._src.rows.row_sparse import is_sparse
from jaxopt_kernels.interop._groups import Group

FROZEN = "frozen"


class Part(NamedTuple):
    """The optimizer for some of the leaves, and the count that it resumes from."""

    tx: optax.GradientTransformationExtraArgs
    count: int  # type: ignore[assignment]


def is_damped(group: Group) -> bool:
    return bool(group.options["momentum"] and group.options.get("dampening"))


def part(group: Group, rate: LearningRate, step: int, stepped: bool, **options: Any) -> Part:
    # Dampening spares the first step, which it knows by the count. The schedule must not follow.
    count = (max(step, 1) if stepped else 0) if is_damped(group) else step
    own_rate = (lambda t: rate(t + step - count)) if callable(rate) and count != step else rate
    saved = group.options
    options |= {"weight_decay": saved["weight_decay"], "lr_in_momentum": False}
    if group.kind == "SGD":
        options["dampening"] = saved["dampening"] if is_damped(group) else 0.0
        tx = momentum(own_rate, saved["momentum"], nesterov=saved["nesterov"], **options)
    else:
        options |= {"momentum": saved["momentum"] or None, "centered": saved["centered"]}
        tx = rmsprop(own_rate, saved["alpha"], saved["eps"], eps_in_sqrt=False, **options)
    return Part(_maximizing(tx) if saved["maximize"] else tx, count)


def slots(groups: list[Group]) -> dict[str, dict[str, np.ndarray]]:
    """For each of our state fields, its array for each weight that has one."""
    fields = {"momentum_buffer": "trace", "square_avg": "nu", "grad_avg": "mu"}
    found: dict[str, dict[str, np.ndarray]] = {field: {} for field in fields.values()}
    for name, buffers in (item for group in groups for item in group.buffers.items()):
        for key, array in buffers.items():
            found[fields[key]][name] = array
    for name, mean in found["mu"].items():
        # PyTorch keeps the mean square, which rounding can leave below the square of the mean.
        variance = found["nu"][name] - np.square(mean, dtype=np.float64)
        found["nu"][name] = np.maximum(variance, 0).astype(mean.dtype)
    return found


def resume(
    parts: Mapping[str, Part],
    labels: PyTree,
    params: Params,
    fields: Mapping[str, Any],
    **options: Any,
) -> tuple[optax.GradientTransformationExtraArgs, Any]:
    """The transformation for all leaves, and its state with `fields`, trees like `params`."""
    if set(jax.tree.leaves(labels)) == set(parts) and len(parts) == 1:
        (only,) = parts.values()
        return only.tx, _filled(only.tx.init(params), only.count, fields)
    members = {label: part.tx for label, part in parts.items()}
    # As a function, since labels shaped like a callable model would be taken for one.
    tx = optax.partition(members | {FROZEN: optax.set_to_zero()}, lambda _: labels)
    state = tx.init(params)
    for label, (_, count) in parts.items():
        masked = state.inner_states[label]
        inner = _filled(masked.inner_state, count, fields)
        state.inner_states[label] = masked._replace(inner_state=inner)
    if options.get("skip_nonfinite"):
        tx = _skipping_together(tx, labels, options.get("axis_name"))
    return tx, state


def _filled(state: State, count: int, fields: Mapping[str, Any]) -> Any:
    def fill(value: Any, fresh: Any) -> Any:
        # `fresh` has no leaves where it is another group's, or the master of a float32 leaf.
        return jax.tree.map(lambda x: jnp.array(value, x.dtype), fresh)

    filled = {
        name: jax.tree.map(fill, tree, getattr(state, name))
        for name, tree in fields.items()
        if getattr(state, name, None) is not None
    }
    return state._replace(count=fill(count, state.count), **filled)


def _maximizing(tx: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    def update(grads: Grads, state: State, params: Params = None, **extra: Any) -> Any:
        negated = jax.tree.map(lambda g: g * -1, grads, is_leaf=is_sparse)
        return tx.update(negated, state, params, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _skipping_together(
    tx: optax.GradientTransformationExtraArgs, labels: PyTree, axis_name: AxisName
) -> optax.GradientTransformationExtraArgs:
    """Left alone, a group would look at its own gradients only, and the others would step."""

    def update(
        grads: Grads, state: State, params: Params = None, *, skip_update: Any = False, **extra: Any
    ) -> Any:
        trained = jax.tree.map(lambda label, g: None if label == FROZEN else g, labels, grads)
        skip = ~all_finite(trained, axis_name=axis_name)
        if skip_update is not None:
            skip = jnp.logical_or(skip, skip_update)
        return tx.update(grads, state, params, skip_update=skip, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)
