"""Runs any optax transformation as one step: it skips as a whole, and nothing in 16 bits stalls.

It is first run as it stands, which shows what this library's members in it do. Usually that run is
the step. It is run again if one member's skip must reach the rest, or if a later stage has changed
a 16-bit leaf's update, which must then be made in float32. Under `jit`, what the first run computed
in vain is dropped.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._src.base.collectives import any_shard, surely_split_axes
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import Grads, Params, Path, PyTree, Skip, State, Updates
from jaxopt_kernels._src.rows.row_sparse import by_path, is_sparse
from jaxopt_kernels._src.step import members, norms, refusals, skipping
from jaxopt_kernels._src.step.members import Member
from jaxopt_kernels._src.storage import masters, widening
from jaxopt_kernels._src.storage.formats import Format, unless_skipped
from jaxopt_kernels._src.storage.rounding import Noise


def run(
    update: Callable[..., tuple[Updates, State]],
    grads: Grads,
    state: State,
    params: Params,
    *,
    skip: Skip,
    apply: bool,
    extra: dict[str, Any],
    squared_changes: list[jax.Array] | None,
) -> tuple[Params | Updates, State]:
    """The new params if `apply`, and otherwise the updates; and the new state."""
    has_tables = any(map(is_sparse, jax.tree.leaves(grads, is_sparse)))

    def attempt(grads: Grads, given: State, params: Params, skip: Skip) -> tuple[Updates, State]:
        # Some transformations refuse unknown keywords, so only those that may gain by it are told.
        is_told = skip is not None and (has_tables or skipping.counting_nodes(state))
        with refusals.explaining_sparse_errors(grads):
            return update(
                grads, given, params, **extra | ({"skip_update": skip} if is_told else {})
            )

    with members.listening() as heard:
        updates, new_state = attempt(grads, state, params, skip)
    refusals.refuse_changed_catch_up(state, grads, updates)
    # A member's own update of a 16-bit leaf is rounded, so it does not show the change's size.
    narrow = _Narrow.of(heard, state, params, updates if squared_changes is None else None)

    asked, found = skip, _found_skip(heard, new_state, state)
    skip = None if asked is None else any_shard(asked, members.axes_of(heard))
    if found is not None and not _is_one_member(state):
        skip, found = _either(skip, found), None
    if narrow.changed or skip is not asked:
        updates, new_state = attempt(*narrow.shown(grads, state, params), skip)

    held = _either(skip, found)
    if squared_changes is not None:
        squared_changes.append(norms.squared(updates, members.axes_of(heard)))
    result, weights = narrow.applied(params, updates, held, apply)
    if narrow.changed:
        new_state = masters.with_masters(new_state, state, weights)
        for path, weight in weights.items():
            skipping.note_held(skip, weight.beside, narrow.weights[path].beside)
    new_state = skipping.skipped_as_one(skip, new_state, state)
    skipping.note_held(asked, new_state, state)
    return result, new_state


def _either(skip: Skip, other: Skip) -> Skip:
    return other if skip is None else skip if other is None else skip | other


def _found_skip(heard: list[Member], new: State, old: State) -> Skip:
    """Whether a member has skipped. None if none would by itself."""
    counting = skipping.counting_nodes(old)
    if not counting or (len(heard) >= len(counting) and not any(x.skips_nonfinite for x in heard)):
        return None
    flags = [skipping.has_counted(new, old)]
    # optax.MultiSteps shows its member's state only now and then, and would keep a NaN for good.
    for node in _accumulators(new):
        if skipping.counting_nodes(node):
            nonfinite = norms.any_nonfinite(norms.nonzero_parts(node.acc_grads), "auto")
            flags.append(any_shard(nonfinite, members.axes_of(heard)))
    return functools.reduce(jnp.logical_or, flags)


def _accumulators(state: State) -> list[optax.MultiStepsState]:
    return members.parts_of_type(state, optax.MultiStepsState)


def _is_one_member(state: State) -> bool:
    """Then a skip of its own leaves no other state to hold."""
    nodes = jax.tree.leaves(state, skipping.counts_skips)
    return len(nodes) == 1 and len(skipping.counting_nodes(state)) == 1


@dataclasses.dataclass
class _Narrow:
    """What becomes of the 16-bit leaves. Those not named here take their updates as in optax."""

    changed: set[Path]  # A member's update for these did not come out as it left the member.
    weights: dict[Path, Format]  # The parameters that are stored here, and not by a member.
    noises: dict[Path, Noise]

    @classmethod
    def of(cls, heard: list[Member], state: State, params: Params, updates: Updates) -> "_Narrow":
        self = cls(changed=set(), weights={}, noises={})
        if not (holders := masters.master_holders(state)):
            return self
        found = masters.masters_in(state, params, f"If a stage reshapes them: {refusals.WRAP_IT}")
        leaves, final, narrow = by_path(params), by_path(updates), masters.narrow_paths(params)
        owners = {path: x for x in heard for path in x.narrow_updates}
        self.changed = (found.keys() - owners.keys()) | {
            path for x in heard for path, y in x.narrow_updates.items() if y is not final.get(path)
        }
        if not _accumulators(state):  # Only those round to the gradient's dtype.
            self.changed &= narrow
        stored = narrow - (owners.keys() - self.changed)
        count = sum(x.steps if "steps" in x._fields else x.count for x in holders if stored)
        for path in filter(stored.__contains__, leaves):
            # A leaf that only other libraries' stages step is rounded as the members' leaves are.
            owner = owners.get(path) or next(iter(owners.values()), Member())
            param = jnp.asarray(leaves[path])
            weight = self.weights[path] = owner.precision.format_of(param, found.get(path))
            key = owner.precision.noise_key(count, [weight])
            axes = surely_split_axes(owner.axis_name, param)
            self.noises[path] = Noise(key, path, param.shape, row_axes=axes)
        return self

    def shown(self, grads: Grads, state: State, params: Params) -> tuple[Grads, State, Params]:
        """The changed leaves in float32, and the state as if they had always been."""

        def wide_gradient(path: Path, grad: PyTree) -> PyTree:
            return widening.wide_gradient(grad) if path in self.changed else grad

        def wide_param(path: Path, param: PyTree) -> PyTree:
            is_shown = path in self.changed and path in self.weights
            return widening.wide_param(self.weights[path]) if is_shown else param

        if _accumulators(state):
            grads = jax.tree.map_with_path(wide_gradient, grads, is_leaf=is_sparse)
        state = masters.without_masters(state, self.changed)
        return grads, state, jax.tree.map_with_path(wide_param, params)

    def applied(
        self, params: Params, updates: Updates, skip: Skip, apply: bool
    ) -> tuple[Params | Updates, dict[Path, Format]]:
        weights = {}

        def leaf(path: Path, param: PyTree, update: PyTree) -> PyTree:
            if old := self.weights.get(path):
                result, weights[path] = widening.moved(
                    old, update, self.noises[path], skip, apply=apply, backend="auto"
                )
                if apply and path not in self.changed and not is_sparse(update):
                    return _unless_frozen(result, old.array, jnp.asarray(update))
                return result
            if not apply or is_sparse(update):
                update = skipping.update_unless_skipped(skip, update)
                return widening.added(param, update) if apply else update
            new = widening.added(param, update)
            return new if new is param else unless_skipped(skip, new, param)

        if apply:
            results = jax.tree.map_with_path(leaf, params, updates, is_leaf=lambda x: x is None)
        else:
            results = jax.tree.map_with_path(
                lambda path, x: leaf(path, None, x), updates, is_leaf=is_sparse
            )
        return results, weights


@jax.custom_jvp
def _unless_frozen(moved: jax.Array, param: jax.Array, change: jax.Array) -> jax.Array:
    """`moved`, in a form for which XLA does nothing if it knows that the change is zero."""
    return jnp.where(sharded_like(change == 0, param), param, moved)


_unless_frozen.defjvp(lambda primals, tangents: (_unless_frozen(*primals), tangents[0]))
