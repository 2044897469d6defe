"""Joins the optimizers of a PyTorch run's parameter groups, and fills in their state."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._src.base.types import Params, PyTree, State
from jaxopt_kernels._src.storage.blocks import like_params
from jaxopt_kernels._src.torch_import.matches import Part, Transformation
from jaxopt_kernels._src.transforms.convert_storage import convert_storage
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
) -> tuple[Params, Transformation, Any]:
    """The transformation for all leaves, and its state with `fields`, trees like `params`.

    An integer master may need its parameter rounded the other way, so those are returned too.
    """
    if is_one_optimizer(labels):
        ((tx, count),) = parts.values()
        state = _filled(tx.init(params), count, fields)
    else:
        members = {label: part.tx for label, part in parts.items()} | {FROZEN: optax.set_to_zero()}
        tx = partition(members, labels, max_grad_norm=max_grad_norm)
        state = tx.init(params)
        for label, (_, count) in parts.items():
            masked = state.inner_states[label]
            inner = _filled(masked.inner_state, count, fields)
            state.inner_states[label] = masked._replace(inner_state=inner)
    if _types(state) != _types(jax.eval_shape(tx.init, params)):
        params, state = convert_storage(tx, state, params)
    return params, tx, state


def _types(state: State) -> PyTree:
    return jax.tree.structure(state), [x.dtype for x in jax.tree.leaves(state)]


def _filled(state: State, count: int, fields: Mapping[str, Any]) -> Any:
    """What the state keeps in integers is left in float32."""

    def fill(value: Any, fresh: Any) -> Any:
        # `fresh` has no leaves where it is another group's, or the master of a float32 leaf.
        return jax.tree.map(
            lambda x: jnp.array(value, jnp.float32 if x.dtype.kind in "iu" else x.dtype), fresh
        )

    filled = {
        name: jax.tree.map(fill, tree, like_params(getattr(state, name)))
        for name, tree in fields.items()
        if getattr(state, name, None) is not None
    }
    return state._replace(count=jnp.array(count, state.count.dtype), **filled)
