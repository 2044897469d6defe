"""Finds which arrays in any transformation's state hold the rows of which table."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxopt_kernels._src.engine.trees import ParamTree

_KEEP_DENSE = "Use optax.partition to give the tables another optimizer, and wrap only that one."
_REFUSED = {
    optax.MultiStepsState: (
        "optax.MultiSteps: it would apply only the rows of the last micro-batch. "
        "Add the micro-batches' RowSparse gradients instead, and take one step."
    ),
    optax.FactoredState: f"factored state, which mixes the rows of a table. {_KEEP_DENSE}",
}


def check_supported(state: Any) -> None:
    for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) in _REFUSED):
        if type(node) in _REFUSED:
            raise ValueError(f"lazy_rows cannot wrap {_REFUSED[type(node)]}")


def owners_of_state(
    tx: optax.GradientTransformation, state: Any, params: ParamTree, tables: list[int]
) -> list[int | None]:
    """For each leaf of the state, the index of the table that it is shaped like, or None.

    Equal shapes prove nothing. So `init` is traced with each table grown to a length of its own,
    and a leaf belongs to the table with which it grew.
    """
    check_supported(state)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in params.leaves]
    expected = jax.eval_shape(tx.init, params.structure.unflatten(shapes))
    _check_matches(state, expected)
    by_shape: dict[tuple[int, ...], int] = {}
    for i in tables:
        shape = shapes[i].shape
        while shape == shapes[i].shape or shape in by_shape:
            shape = (shape[0] + 1, *shape[1:])
        by_shape[shape], shapes[i] = i, jax.ShapeDtypeStruct(shape, shapes[i].dtype)
    grown = jax.eval_shape(tx.init, params.structure.unflatten(shapes))

    def owner(path: Any, before: Any, after: Any) -> int | None:
        if before.shape != after.shape and after.shape not in by_shape:
            raise ValueError(
                f"lazy_rows needs a table's state to have the table's shape, but state"
                f"{keystr(path)} has shape {before.shape}: it is factored or stacked. {_KEEP_DENSE}"
            )
        return None if before.shape == after.shape else by_shape[after.shape]

    if _shapes(grown).keys() != _shapes(expected).keys():
        raise ValueError(
            "lazy_rows cannot wrap a transformation whose masks or labels depend on a table's "
            "length. Choose them by path instead."
        )
    keyed = zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(grown), strict=True)
    return [owner(path, before, after) for (path, before), after in keyed]


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    return {keystr(path): jnp.shape(x) for path, x in jax.tree.leaves_with_path(tree)}


def _check_matches(state: Any, expected: Any) -> None:
    found, needed = _shapes(state), _shapes(expected)
    for path in needed | found:
        if found.get(path) != needed.get(path):
            raise ValueError(
                f"state{path} has shape {found.get(path)}, but these params need "
                f"{needed.get(path)}. Pass (grads, state, params), with the state from this "
                "transformation's init."
            )
