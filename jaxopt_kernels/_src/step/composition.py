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

from jaxopt_kernels._src.base.collectives import any_shard, axis_names, surely_split_axes
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import Axes, Grads, Params, Path, PyTree, Skip, State, Updates
from jaxopt_kernels._src.rows.row_sparse import is_sparse
from jaxopt_kernels._src.step import members, norms, refusals, skipping
from jaxopt_kernels._src.step.members import Member, Rounding, by_path
from jaxopt_kernels._src.storage import rounding, widening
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
    backend: str = "auto",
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
    narrow = _Narrow.of(heard, state, params, updates, backend)

    asked, found = skip, _found_skip(heard, new_state, state)
    skip = None if asked is None else any_shard(asked, _axes_of(heard))
    if found is not None and not _is_one_member(state):
        skip, found = _either(skip, found), None
    if narrow.changed or skip is not asked:
        updates, new_state = attempt(*narrow.shown(grads, state, params), skip)

    held = _either(skip, found)
    result, masters = narrow.applied(params, updates, held, apply)
    if narrow.changed:
        new_state = _with_masters(new_state, state, masters)
        for path, master in masters.items():
            skipping.note_held(skip, master, narrow.masters[path])
    new_state = skipping.skipped_as_one(skip, new_state, state)
    skipping.note_held(asked, new_state, state)
    return result, new_state


def _either(skip: Skip, other: Skip) -> Skip:
    return other if skip is None else skip if other is None else skip | other


def _axes_of(heard: list[Member]) -> Axes:
    return tuple(dict.fromkeys(a for x in heard for a in axis_names(x.rounding.axis_name)))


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
            flags.append(any_shard(nonfinite, _axes_of(heard)))
    return functools.reduce(jnp.logical_or, flags)


def _accumulators(state: State) -> list[optax.MultiStepsState]:
    return members.parts_of_type(state, optax.MultiStepsState)


def _is_one_member(state: State) -> bool:
    """Then a skip of its own leaves no other state to hold."""
    nodes = jax.tree.leaves(state, skipping.counts_skips)
    return len(nodes) == 1 and len(skipping.counting_nodes(state)) == 1


@dataclasses.dataclass
class _Narrow:
    """What becomes of the 16-bit leaves. Those in neither set take their updates as in optax."""

    masters: dict[Path, jax.Array]
    changed: set[Path]  # A member's update for these did not come out as it left the member.
    roundings: dict[Path, Rounding]  # The parameters that are stored here, and not by a member.
    count: jax.Array | int
    backend: str

    @classmethod
    def of(
        cls, heard: list[Member], state: State, params: Params, updates: Updates, backend: str
    ) -> "_Narrow":
        if not (holders := members.master_holders(state)):
            return cls({}, set(), {}, 0, backend)
        masters = members.masters_in(state, params, f"If a stage reshapes them: {refusals.WRAP_IT}")
        final = by_path(updates)
        owners = {path: x.rounding for x in heard for path in x.narrow_updates}
        changed = {
            path for x in heard for path, y in x.narrow_updates.items() if y is not final.get(path)
        }
        changed |= masters.keys() - owners.keys()
        # A leaf that only other libraries' stages step is rounded as the members' leaves are.
        shared = next(iter(owners.values()), Rounding())
        narrow = members.narrow_paths(params)
        if not _accumulators(state):  # Only those round to the gradient's dtype.
            changed &= narrow
        stored = narrow - (owners.keys() - changed)
        counts = (x.steps if "steps" in x._fields else x.count for x in holders)
        roundings = {path: owners.get(path, shared) for path in stored}
        return cls(masters, changed, roundings, sum(counts) if stored else 0, backend)

    def shown(self, grads: Grads, state: State, params: Params) -> tuple[Grads, State, Params]:
        """The changed leaves in float32, and the state as if they had always been."""

        def of_changed(function: Callable[[Path, PyTree], PyTree], tree: PyTree) -> PyTree:
            return jax.tree.map_with_path(
                lambda path, x: function(path, x) if path in self.changed else x,
                tree,
                is_leaf=is_sparse,
            )

        def without_masters(own: State) -> State:
            if not members.holds_masters(own):
                return own
            return own._replace(master=of_changed(lambda *_: None, own.master))

        if _accumulators(state):
            grads = of_changed(lambda _, g: widening.wide_gradient(g), grads)
        return (
            grads,
            jax.tree.map(without_masters, state, is_leaf=members.holds_masters),
            of_changed(lambda path, p: widening.wide_param(*self._stored(path, p)), params),
        )

    def applied(
        self, params: Params, updates: Updates, skip: Skip, apply: bool
    ) -> tuple[Params | Updates, dict[Path, jax.Array]]:
        masters = {}

        def leaf(path: Path, param: PyTree, update: PyTree) -> PyTree:
            if path in self.roundings:
                result, master = self._moved(path, param, update, skip, apply)
                masters.update({} if master is None else {path: master})
                return result
            if not apply or is_sparse(update):
                update = skipping.update_unless_skipped(skip, update)
                return widening.added(param, update) if apply else update
            new = widening.added(param, update)
            return new if new is param else skipping.unless_skipped(skip, new, param)

        if apply:
            return jax.tree.map_with_path(
                leaf, params, updates, is_leaf=lambda x: x is None
            ), masters
        leaves = by_path(params)
        results = jax.tree.map_with_path(
            lambda path, x: leaf(path, leaves.get(path), x), updates, is_leaf=is_sparse
        )
        return results, masters

    def _stored(self, path: Path, param: PyTree) -> tuple[jax.Array, jax.Array | None]:
        master = self.masters.get(path)
        return jnp.asarray(param), None if master is None else jnp.asarray(master)

    def _moved(
        self, path: Path, param: PyTree, change: PyTree, skip: Skip, apply: bool
    ) -> tuple[PyTree, jax.Array | None]:
        (param, master), how, noise = self._stored(path, param), self.roundings[path], None
        if how.is_stochastic and master is None:
            key = rounding.step_key(how.seed, jnp.asarray(self.count))
            axes = surely_split_axes(how.axis_name, param)
            noise = Noise(key, rounding.path_hash(path), axes, param.shape)
        result, master = widening.moved(
            param, master, change, noise=noise, skip=skip, apply=apply, backend=self.backend
        )
        if apply and path not in self.changed and not is_sparse(change):
            result = _unless_frozen(result, param, jnp.asarray(change))
        return result, master


@jax.custom_jvp
def _unless_frozen(moved: jax.Array, param: jax.Array, change: jax.Array) -> jax.Array:
    """`moved`, in a form for which XLA does nothing if it knows that the change is zero."""
    return jnp.where(sharded_like(change == 0, param), param, moved)


_unless_frozen.defjvp(lambda primals, tangents: (_unless_frozen(*primals), tangents[0]))


def _with_masters(new: State, old: State, masters: dict[Path, jax.Array]) -> State:
    unused = set(masters)

    def restored(own: State, before: State) -> State:
        if not members.holds_masters(own):
            return own
        kept = by_path(own.master)

        def master(path: Path, _: jax.Array) -> jax.Array:
            if path in unused:
                unused.remove(path)
                return masters[path]
            # Two members that held one buffer could not be donated.
            return jnp.copy(masters[path]) if path in masters else kept[path]

        return own._replace(master=jax.tree.map_with_path(master, before.master))

    return jax.tree.map(restored, new, old, is_leaf=members.holds_masters)
