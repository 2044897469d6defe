"""Deciding whether a step is skipped, keeping what it would change, and counting the skips."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base import origins
from jaxopt_kernels._src.base.collectives import any_shard
from jaxopt_kernels._src.base.dtypes import has_no_gradient
from jaxopt_kernels._src.base.types import AxisName, PyTree, Skip, State
from jaxopt_kernels._src.rows.row_sparse import Mark, RowSparse, mapped, marks_of, with_rows
from jaxopt_kernels._src.storage.formats import unless_skipped, zero_if_skipped

SKIP_COUNTERS = ("skipped", "consecutive_skips")


def should_skip(
    skip_update: ArrayLike | None, nonfinite: Skip = None, axis_name: AxisName = None
) -> Skip:
    """Combines the user's flag with the outcome of a finite check, on all shards."""
    skip = nonfinite
    if skip_update is not False and skip_update is not None:
        flag = jnp.asarray(skip_update)
        if flag.shape != ():
            raise ValueError(
                f"skip_update must be one flag for the whole step, got shape {flag.shape}. "
                "Reduce it with jnp.any, or vmap the step."
            )
        skip = flag.astype(bool) if skip is None else skip | flag.astype(bool)
    return None if skip is None else any_shard(skip, axis_name)


def update_unless_skipped(skip: Skip, update: PyTree) -> PyTree:
    """One leaf's update, or -0.0 if the step is skipped."""
    if skip is None or has_no_gradient(update):
        return update
    if Mark.FINAL in marks_of(update):
        return with_rows(update, update.ids, update_unless_skipped(skip, update.values))
    if isinstance(update, RowSparse):
        return mapped(update, lambda values: update_unless_skipped(skip, values))
    return zero_if_skipped(skip, jnp.asarray(update))


def counts_skips(node: PyTree) -> bool:
    return isinstance(node, tuple) and all(hasattr(node, name) for name in SKIP_COUNTERS)


def counting_nodes(state: State) -> list[State]:
    """Each part of the state that counts skips, outer ones first."""
    outermost = list(filter(counts_skips, jax.tree.leaves(state, counts_skips)))
    return outermost + [inner for x in outermost for inner in counting_nodes(tuple(x))]


def has_counted(new: State, old: State) -> jax.Array:
    """Whether any part of the state has counted a skip."""
    pairs = zip(counting_nodes(new), counting_nodes(old), strict=True)
    return functools.reduce(operator.or_, (jnp.not_equal(a.skipped, b.skipped) for a, b in pairs))


def note_held(flag: ArrayLike | None, new: State, old: State) -> None:
    """Notes that `new` is `old` if the flag is true, but for its skip counters."""
    if isinstance(flag, jax.Array):
        _map_state(lambda x, before: origins.remember(x, origins.Kind.HELD, flag, before), new, old)


def skipped_as_one(skip: Skip, new: State, old: State) -> State:
    """Any transformation's new state or, if the step is skipped, its old one with the skip counted.

    What has skipped by itself is left alone: to select it, XLA would copy it, even a whole table.
    """

    def select(x: jax.Array, before: jax.Array) -> jax.Array:
        held = origins.recall(x, origins.Kind.HELD)
        if x is before or (held and all(map(operator.is_, held.parts, (skip, before)))):
            return x
        return unless_skipped(skip, x, before)

    def counted(node: PyTree, before: PyTree) -> PyTree:
        if not counts_skips(node):
            return node
        counters = next_skip_counters(skip, before).items()
        return node._replace(**{k: unless_skipped(skip, getattr(node, k), x) for k, x in counters})

    if skip is None:
        return new
    return jax.tree.map(counted, _map_state(select, new, old), old, is_leaf=counts_skips)


def uncounted(skip: Skip, new: State, old: State) -> State:
    """A state that has skipped by itself, without the count of that skip."""

    def visit(node: PyTree, before: PyTree) -> PyTree:
        if not counts_skips(node):
            return node
        inner = type(node)(*uncounted(skip, tuple(node), tuple(before)))
        counters = {k: (getattr(node, k), getattr(before, k)) for k in SKIP_COUNTERS}
        return inner._replace(**{k: unless_skipped(skip, *x) for k, x in counters.items()})

    return new if skip is None else jax.tree.map(visit, new, old, is_leaf=counts_skips)


def _map_state(function: Callable[[jax.Array, jax.Array], object], new: State, old: State) -> State:
    """`jax.tree.map` over two states, which passes over the skip counters of the first."""

    def visit(node: PyTree, before: PyTree) -> PyTree:
        if not counts_skips(node):
            return function(node, before)
        others = [name for name in node._fields if name not in SKIP_COUNTERS]
        return node._replace(
            **{n: _map_state(function, getattr(node, n), getattr(before, n)) for n in others}
        )

    return jax.tree.map(visit, new, old, is_leaf=counts_skips)


def counter(state: State, name: str) -> jax.Array:
    value = jnp.asarray(getattr(state, name))
    if value.dtype.itemsize < 4:
        raise TypeError(
            f"state.{name} is {value.dtype}, in which it would soon stop counting. Cast it back to "
            "int32, and leave a state's counters out when you cast its arrays."
        )
    return value


def next_count(skip: Skip, count: jax.Array) -> jax.Array:
    return unless_skipped(skip, optax.safe_increment(count), count)


def next_skip_counters(skip: Skip, state: State) -> dict[str, jax.Array]:
    skipped, run = (counter(state, name) for name in SKIP_COUNTERS)
    if skip is None:
        return {"skipped": skipped, "consecutive_skips": jnp.zeros_like(run)}
    return {
        "skipped": jnp.where(skip, optax.safe_increment(skipped), skipped),
        "consecutive_skips": jnp.where(skip, optax.safe_increment(run), jnp.zeros_like(run)),
    }
