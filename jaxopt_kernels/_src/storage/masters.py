"""Finds, hides and replaces the masters in a state that optax has put together from several."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.types import Params, Path, PyTree, State
from jaxopt_kernels._src.rows.row_sparse import by_path
from jaxopt_kernels._src.storage.formats import Format


def holds_masters(node: PyTree) -> bool:
    """Whether this is the state of one of the optimizers, or of `mixed_precision`."""
    fields = set(getattr(node, "_fields", ())) if isinstance(node, tuple) else set()
    return "master" in fields and bool(fields & {"consecutive_skips", "inner_state"})


def master_holders(state: State) -> list[State]:
    return list(filter(holds_masters, jax.tree.leaves(state, holds_masters)))


def nested_holders(state: State) -> list[State]:
    """Also those inside a `mixed_precision`, each after the one that it is in."""
    nested = ([x, *nested_holders(getattr(x, "inner_state", None))] for x in master_holders(state))
    return [x for own in nested for x in own]


def narrow_paths(tree: PyTree) -> set[Path]:
    return {path for path, x in by_path(tree).items() if is_16_bit(getattr(x, "dtype", None))}


def masters_in(state: State, params: Params, fix: str) -> dict[Path, PyTree]:
    masters = {path: x for own in master_holders(state) for path, x in by_path(own.master).items()}
    leaves, narrow = by_path(params), narrow_paths(params)
    for path, master in masters.items():
        if path not in narrow or leaves[path].shape != master.shape:
            raise ValueError(
                f"state has a master of shape {master.shape} for params"
                f"{jax.tree_util.keystr(path)}, which is not a 16-bit array of that shape. {fix}"
            )
    return {
        path: x if isinstance(x, jax.ShapeDtypeStruct) else jnp.asarray(x)
        for path, x in masters.items()
    }


def without_masters(state: State, paths: Collection[Path]) -> State:
    """The state as if these parameters had always been float32."""

    def bare(own: State) -> State:
        if not holds_masters(own):
            return own
        kept = jax.tree.map_with_path(lambda path, x: None if path in paths else x, own.master)
        return own._replace(master=kept)

    return jax.tree.map(bare, state, is_leaf=holds_masters)


def with_masters(new: State, old: State, weights: dict[Path, Format]) -> State:
    """`new`, with the masters of these weights wherever `old` has one."""
    unused = set(weights)

    def restored(own: State, before: State) -> State:
        if not holds_masters(own):
            return own
        kept = by_path(own.master)

        def master(path: Path, _: jax.Array) -> PyTree:
            if path in unused:
                unused.remove(path)
                return weights[path].beside
            # Two members that held one buffer could not be donated.
            return jax.tree.map(jnp.copy, weights[path].beside) if path in weights else kept[path]

        return own._replace(master=jax.tree.map_with_path(master, before.master))

    return jax.tree.map(restored, new, old, is_leaf=holds_masters)
