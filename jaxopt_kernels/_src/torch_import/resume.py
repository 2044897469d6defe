"""Joins the optimizers of a PyTorch run's parameter groups, and fills in their state."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._src.base.types import Params, PyTree, State
from jaxopt_kernels._src.torch_import.matches import Part, Transformation
from jaxopt_kernels._src.transforms.partition import partition

FROZEN = "frozen"


def is_one_optimizer(labels: PyTree) -> bool:
    return len(set(jax.tree.leaves(labels))) == 1


def resume(
    parts: Mapping[str, Part],
    labels: PyTree,
    params: Params,
    fields: Mapping[str, Any],
    max_grad_norm: float | None,
) -> tuple[Transformation, Any]:
    """The transformation for all leaves, and its state with `fields`, trees like `params`."""
    if is_one_optimizer(labels):
        (only,) = parts.values()
        return only.tx, _filled(only.tx.init(params), only.count, fields)
    members = {label: part.tx for label, part in parts.items()}
    tx = partition(members | {FROZEN: optax.set_to_zero()}, labels, max_grad_norm=max_grad_norm)
    state = tx.init(params)
    for label, (_, count) in parts.items():
        masked = state.inner_states[label]
        inner = _filled(masked.inner_state, count, fields)
        state.inner_states[label] = masked._replace(inner_state=inner)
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
