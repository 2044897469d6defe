"""This library's transformations as members of one that optax has put together.

optax's combinators hide their members. What a member stores shows in the state. Its options do not,
so it announces them while it runs, to whoever is listening.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax

from jaxopt_kernels._src.base.collectives import axis_names
from jaxopt_kernels._src.base.types import (
    Axes,
    AxisName,
    Grads,
    Params,
    Path,
    PyTree,
    State,
    Updates,
)
from jaxopt_kernels._src.rows.row_sparse import by_path
from jaxopt_kernels._src.storage.masters import narrow_paths
from jaxopt_kernels._src.storage.precision import Precision


class Member(NamedTuple):
    skips_nonfinite: bool = False
    precision: Precision = Precision()
    axis_name: AxisName = None
    # Of its leaves whose parameter or gradient has 16 bits.
    narrow_updates: Mapping[Path, PyTree] = {}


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
    member: Member, *, grads: Grads = None, params: Params = None, updates: Updates = None
) -> None:
    if listeners := _LISTENERS.get():
        narrow = narrow_paths(grads) | narrow_paths(params)
        own = {path: x for path, x in by_path(updates).items() if path in narrow}
        for heard in listeners:
            heard.append(member._replace(narrow_updates=own))


def axes_of(members: list[Member]) -> Axes:
    return tuple(dict.fromkeys(a for x in members for a in axis_names(x.axis_name)))


def parts_of_type(state: State, kind: type) -> list[State]:
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
