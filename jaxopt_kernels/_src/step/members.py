"""This library's transformations as members of one that optax has put together.

optax's combinators hide their members. What a member stores shows in the state. Its options do not,
so it announces them while it runs, to whoever is listening.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.types import AxisName, Grads, Params, Path, PyTree, State, Updates
from jaxopt_kernels._src.rows.row_sparse import is_sparse


class Rounding(NamedTuple):
    """How a 16-bit parameter without a master is stored."""

    is_stochastic: bool = True
    seed: ArrayLike = 0
    axis_name: AxisName = None


class Member(NamedTuple):
    skips_nonfinite: bool
    rounding: Rounding
    narrow_updates: dict[Path, PyTree]  # Of its leaves whose parameter or gradient has 16 bits.


_LISTENERS = contextvars.ContextVar[tuple[list[Member], ...]]("listeners", default=())


@contextlib.contextmanager
def listening() -> Iterator[list[Member]]:
    """Those that run. One inside a `jit` that was traced before does not, and is not heard."""
    heard: list[Member] = []
    token = _LISTENERS.set((*_LISTENERS.get(), heard))
    try:
        yield heard
    finally:
        _LISTENERS.reset(token)


def announce(
    skips_nonfinite: bool,
    rounding: Rounding = Rounding(),  # noqa: B008
    *,
    grads: Grads = None,
    params: Params = None,
    updates: Updates = None,
) -> None:
    if listeners := _LISTENERS.get():
        narrow = narrow_paths(grads) | narrow_paths(params)
        own = {path: x for path, x in by_path(updates).items() if path in narrow}
        for heard in listeners:
            heard.append(Member(skips_nonfinite, rounding, own))


def by_path(tree: PyTree) -> dict[Path, PyTree]:
    return dict(jax.tree.leaves_with_path(tree, is_sparse))


def narrow_paths(tree: PyTree) -> set[Path]:
    return {path for path, x in by_path(tree).items() if is_16_bit(getattr(x, "dtype", None))}


def holds_masters(node: PyTree) -> bool:
    """Whether this is the state of one of the optimizers, or of `mixed_precision`."""
    fields = set(getattr(node, "_fields", ())) if isinstance(node, tuple) else set()
    return "master" in fields and bool(fields & {"consecutive_skips", "inner_state"})


def parts_of_type(state: State, kind: type) -> list[State]:
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def master_holders(state: State) -> list[State]:
    return list(filter(holds_masters, jax.tree.leaves(state, holds_masters)))


def masters_in(state: State, params: Params, fix: str) -> dict[Path, jax.Array]:
    masters = {path: x for own in master_holders(state) for path, x in by_path(own.master).items()}
    leaves, narrow = by_path(params), narrow_paths(params)
    for path, master in masters.items():
        if path not in narrow or leaves[path].shape != master.shape:
            raise ValueError(
                f"state has a master of shape {master.shape} for params"
                f"{jax.tree_util.keystr(path)}, which is not a 16-bit array of that shape. {fix}"
            )
    return masters
