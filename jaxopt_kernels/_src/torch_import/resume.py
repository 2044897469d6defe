"""Joins the optimizers of a PyTorch run's parameter groups, and fills in their state."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._src.base.types import AxisName, Grads, Params, PyTree, State
from jaxopt_kernels._src.step.norms import all_finite
from jaxopt_kernels._src.torch_import.matches import Part, Transformation
from jaxopt_kernels._src.transforms.clipping import clip_by_global_norm

FROZEN = "frozen"


def is_one_optimizer(labels: PyTree) -> bool:
    return len(set(jax.tree.leaves(labels))) == 1


def resume(
    parts: Mapping[str, Part],
    labels: PyTree,
    params: Params,
    fields: Mapping[str, Any],
    max_grad_norm: float | None,
    **options: Any,
) -> tuple[Transformation, Any]:
    """The transformation for all leaves, and its state with `fields`, trees like `params`."""
    if is_one_optimizer(labels):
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
    if max_grad_norm is not None:
        where = {key: options[key] for key in ("axis_name", "backend") if key in options}
        tx = _clipping_together(tx, labels, clip_by_global_norm(max_grad_norm, **where))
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


def _trained(labels: PyTree, grads: Grads) -> Grads:
    return jax.tree.map(lambda label, g: None if label == FROZEN else g, labels, grads)


def _clipping_together(tx: Transformation, labels: PyTree, clip: Transformation) -> Transformation:
    """One norm over all the groups, in which frozen weights have no part."""

    def update(grads: Grads, state: State, params: Params = None, **extra: Any) -> Any:
        clipped, _ = clip.update(_trained(labels, grads), optax.EmptyState(), params)
        grads = jax.tree.map(lambda x, g, c: g if x == FROZEN else c, labels, grads, clipped)
        return tx.update(grads, state, params, **extra)

    return Transformation(tx.init, update)


def _skipping_together(tx: Transformation, labels: PyTree, axis_name: AxisName) -> Transformation:
    """Left alone, a group would look at its own gradients only, and the others would step."""

    def update(
        grads: Grads, state: State, params: Params = None, *, skip_update: Any = False, **extra: Any
    ) -> Any:
        skip = ~all_finite(_trained(labels, grads), axis_name=axis_name)
        if skip_update is not None:
            skip = jnp.logical_or(skip, skip_update)
        return tx.update(grads, state, params, skip_update=skip, **extra)

    return Transformation(tx.init, update)
