"""Finds which arrays in any transformation's state hold the rows of which table."""

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.types import Path, State
from jaxopt_kernels._src.step.members import parts_of_type
from jaxopt_kernels._src.step.trees import ParamTree

_KEEP_DENSE = "Use optax.partition to give the tables another optimizer, and wrap only that one."
_FACTORED = f"factored state, which mixes the rows of a table. {_KEEP_DENSE}"
_ACCUMULATES = (
    "it would apply only the rows of the last micro-batch. "
    "Add the micro-batches' RowSparse gradients instead, and take one step."
)
BY_LENGTH = (
    "lazy_rows cannot wrap a transformation that depends on a table's length, as masks or labels "
    "chosen by length do: it sees only a batch's rows. Choose them by path instead, and keep any "
    "other such stage off the tables with optax.masked."
)
_REFUSED = {
    optax.MultiStepsState: f"optax.MultiSteps: {_ACCUMULATES}",
    optax.FactoredState: _FACTORED,
    optax.ScaleBySM3State: _FACTORED,
}
_REFUSED_ON_A_TABLE = {
    optax.ApplyEvery: f"optax.apply_every on a table: {_ACCUMULATES}",
    optax.contrib.ScheduleFreeState: (
        "optax.contrib.schedule_free on a table: it averages the weights over all steps, and an "
        "idle row's average would stand still. Use optax.partition to give the tables an "
        "optimizer with a schedule."
    ),
}


def check_supported(state: State) -> None:
    for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) in _REFUSED):
        if type(node) in _REFUSED:
            raise ValueError(f"lazy_rows cannot wrap {_REFUSED[type(node)]}")


def owners_of_state(
    tx: optax.GradientTransformation, state: State, params: ParamTree, tables: list[int]
) -> list[int | None]:
    """For each leaf of the state, the index of the table whose rows it has, or None.

    Equal shapes prove nothing. So `init` is traced with each table grown to a length of its own,
    and a leaf belongs to the table with which it grew.
    """
    check_supported(state)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in params.leaves]
    expected = jax.eval_shape(tx.init, params.structure.unflatten(shapes))
    _check_matches(state, expected)
    by_length: dict[tuple[int, ...], int] = {}
    for i in tables:
        length, *row = shapes[i].shape
        length += 1
        while (length,) in by_length:
            length += 1
        by_length[length,], shapes[i] = i, jax.ShapeDtypeStruct((length, *row), shapes[i].dtype)
    grown = jax.eval_shape(tx.init, params.structure.unflatten(shapes))

    def owner(path: Path, before: jax.ShapeDtypeStruct, after: jax.ShapeDtypeStruct) -> int | None:
        by_row = after.shape[1:] == before.shape[1:] and after.shape[:1] in by_length
        if before.shape != after.shape and not by_row:
            raise ValueError(
                f"lazy_rows needs a table's state to have the table's rows on axis 0, but state"
                f"{keystr(path)} has shape {before.shape}: it is factored or stacked. {_KEEP_DENSE}"
            )
        return None if before.shape == after.shape else by_length[after.shape[:1]]

    if _shapes(grown).keys() != _shapes(expected).keys():
        raise ValueError(BY_LENGTH)
    for kind, reason in _REFUSED_ON_A_TABLE.items():
        if _shapes(parts_of_type(expected, kind)) != _shapes(parts_of_type(grown, kind)):
            raise ValueError(f"lazy_rows cannot wrap {reason}")
    keyed = zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(grown), strict=True)
    return [owner(path, before, after) for (path, before), after in keyed]


def _shapes(tree: State) -> dict[str, tuple[int, ...]]:
    return {keystr(path): jnp.shape(x) for path, x in jax.tree.leaves_with_path(tree)}


def _check_matches(state: State, expected: State) -> None:
    found, needed = _shapes(state), _shapes(expected)
    for path in needed | found:
        if found.get(path) != needed.get(path):
            raise ValueError(
                f"state{path} has shape {found.get(path)}, but these params need "
                f"{needed.get(path)}. Pass (grads, state, params), with the state from this "
                "transformation's init."
            )
