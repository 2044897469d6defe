"""For each PyTorch optimizer, the one of this library that takes its steps, and its state."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.base.types import Grads, Params, PyTree, State
from jaxopt_kernels._src.optimizers.adagrad import adagrad
from jaxopt_kernels._src.optimizers.adamw import adamw
from jaxopt_kernels._src.optimizers.lamb import lamb
from jaxopt_kernels._src.optimizers.momentum import momentum
from jaxopt_kernels._src.optimizers.rmsprop import rmsprop
from jaxopt_kernels._src.rows.row_sparse import is_sparse
from jaxopt_kernels._src.torch_import.groups import Group
from jaxopt_kernels._src.transforms.master_params import master_params

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
_FIELDS = {"momentum_buffer": "trace", "square_avg": "nu", "grad_avg": "mu"}
_FIELDS |= {"exp_avg": "mu", "exp_avg_sq": "nu", "sum": "sum_of_squares"}


class Part(NamedTuple):
    """The optimizer for some of the leaves, and the count that it resumes from."""

    tx: Transformation
    count: int  # type: ignore[assignment]


def counts(group: Group, step: int) -> dict[str, int]:
    """Each weight's count: its own if its equations read it, and otherwise the schedule's."""
    saved = group.options
    if group.kind in ("Adam", "Lamb") or saved.get("lr_decay"):
        return group.steps
    if saved.get("momentum") and saved.get("dampening"):  # Only the first step is not damped.
        return {name: max(step, 1) if name in group.buffers else 0 for name in group.names}
    return dict.fromkeys(group.names, step)


def part(group: Group, rate: optax.ScalarOrSchedule, step: int, count: int, **options: Any) -> Part:
    saved = group.options
    own_rate = (lambda t: rate(t + step - count)) if callable(rate) and count != step else rate
    tx = _optimizer(group, own_rate, weight_decay=saved["weight_decay"], **options)
    return Part(_changing_gradients(tx, _negated) if saved.get("maximize") else tx, count)


def _optimizer(group: Group, rate: optax.ScalarOrSchedule, **options: Any) -> Transformation:
    saved = group.options
    if group.kind == "SGD":
        options |= {"dampening": saved["dampening"] if saved["momentum"] else 0.0}
        options |= {"nesterov": saved["nesterov"], "lr_in_momentum": False}
        return momentum(rate, saved["momentum"], **options)
    if group.kind in ("RMSprop", "RMSpropTF"):
        is_tf = group.kind == "RMSpropTF"
        options |= {"momentum": saved["momentum"] or None, "centered": saved["centered"]}
        options |= {"eps_in_sqrt": is_tf, "initial_scale": float(is_tf)}
        options |= {"lr_in_momentum": saved.get("lr_in_momentum", False)}
        return rmsprop(rate, saved["alpha"], saved["eps"], **options)
    if group.kind == "Adagrad":
        rate, start = _decayed(rate, saved["lr_decay"]), saved["initial_accumulator_value"]
        return adagrad(rate, start, saved["eps"], eps_in_sqrt=False, **options)
    (b1, b2), eps = saved["betas"], saved["eps"]
    if group.kind == "Lamb":
        options |= {"trust_ratio_mask": group.has_trust_ratio}
        options |= {"max_trust_ratio": 1.0 if saved["trust_clip"] else None}
        return lamb(rate, b1, b2, eps, **options)
    if saved["decoupled_weight_decay"] or not saved["weight_decay"]:
        return adamw(rate, b1, b2, eps, **options)
    options["weight_decay"] = 0.0
    return _changing_gradients(
        adamw(rate, b1, b2, eps, **options), _plus_decay(saved["weight_decay"])
    )


def slots(groups: list[Group], weights: dict[str, np.ndarray]) -> dict[str, dict[str, Any]]:
    """For each of our state fields, its value for each weight that does not start at 0."""
    found: dict[str, dict[str, Any]] = {field: {} for field in _FIELDS.values()}
    for group in groups:
        for name in weights.keys() & group.names:
            for field, value in _slots_of(group, name, compute_dtype(weights[name].dtype)).items():
                found[field][name] = value
    return {field: values for field, values in found.items() if values}


def _slots_of(group: Group, name: str, dtype: np.dtype) -> dict[str, Any]:
    if name not in group.buffers:
        starts: dict[str, dict[str, Any]] = {
            "RMSpropTF": {"nu": 1},
            "Adagrad": {"sum_of_squares": group.options.get("initial_accumulator_value")},
        }
        return {field: np.asarray(x, dtype) for field, x in starts.get(group.kind, {}).items()}
    fields = {_FIELDS[key]: array for key, array in group.buffers[name].items()}
    if group.options.get("centered"):
        # PyTorch keeps the mean square, which rounding can leave below the square of the mean.
        variance = fields["nu"] - np.square(fields["mu"], dtype=np.float64)
        fields["nu"] = np.maximum(variance, 0).astype(fields["mu"].dtype)
    if group.options.get("lr_in_momentum") and "trace" in fields:  # Ours is added to the weight.
        fields["trace"] = -fields["trace"]
    return fields


def _decayed(rate: optax.ScalarOrSchedule, decay: float) -> optax.ScalarOrSchedule:
    if not decay:
        return rate
    return lambda t: (rate(t) if callable(rate) else rate) / (1 + t.astype(float) * decay)


def _changing_gradients(
    tx: Transformation, change: Callable[[Grads, State, Params], Grads]
) -> Transformation:
    def update(grads: Grads, state: State, params: Params = None, **extra: Any) -> Any:
        return tx.update(change(grads, state, params), state, params, **extra)

    return Transformation(tx.init, update)


def _negated(grads: Grads, state: State, params: Params) -> Grads:
    return jax.tree.map(lambda g: g * -1, grads, is_leaf=is_sparse)


def _plus_decay(rate: float) -> Callable[[Grads, State, Params], Grads]:
    """Adam's decay, unlike AdamW's, passes through the moments."""

    def add(grad: PyTree, weight: jax.Array) -> jax.Array:
        dense = grad.to_dense() if is_sparse(grad) else jnp.asarray(grad)
        return dense.astype(weight.dtype) + rate * weight

    def change(grads: Grads, state: State, params: Params) -> Grads:
        if params is None:
            raise ValueError("Adam's weight_decay needs the params. Pass them to update.")
        return jax.tree.map(add, grads, master_params(state, params), is_leaf=is_sparse)

    return change
