"""A transformation for each group of leaves, which together take one step."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import optax
from jax.tree_util import keystr
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.arguments import NORM_LIMIT, is_known, optional_number
from jaxopt_kernels._src.base.masks import is_function
from jaxopt_kernels._src.base.types import Grads, Params, PyTree, Scalar, State
from jaxopt_kernels._src.step import members, norms, refusals, skipping
from jaxopt_kernels._src.step.members import Member
from jaxopt_kernels._src.step.stepper import NOTHING_CATCHES_UP, Call, Result, Stepper, Wrapper
from jaxopt_kernels._src.storage.masters import master_holders, narrow_paths
from jaxopt_kernels._src.storage.precision import Precision
from jaxopt_kernels._src.tables.state import CatchUpState
from jaxopt_kernels._src.transforms.clipping import clipped


def partition(
    transforms: Mapping[Any, optax.GradientTransformation],
    labels: PyTree,
    *,
    max_grad_norm: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.partition`, with the same state, in which this library's optimizers lose nothing.

    They stay fused under `step`, and their tables catch up where they lie. If any member has
    `skip_nonfinite`, all gradients are checked, and all members skip or none. Leaves that go to
    `optax.set_to_zero()` are frozen: their gradients have no part in that check or in the norm.

    Args:
        transforms: A transformation for each label. Another library's needs `mixed_precision`
            around it to step a 16-bit leaf.
        labels: A pytree (or prefix) of labels, or a function of the params that returns one.
        max_grad_norm: Clip the gradients to this norm, taken over all groups, without writing them.

    Returns:
        A transformation whose state is an `optax.PartitionState`.

    >>> import jax.numpy as jnp, optax, jaxopt_kernels as jk
    >>> groups = {"fast": jk.momentum(1.0), "slow": optax.sgd(0.5)}
    >>> tx, params = jk.partition(groups, ["fast", "slow"], max_grad_norm=5.0), [0.0, 0.0]
    >>> params, state = jk.step(tx, [30.0, 40.0], tx.init(params), params)
    >>> [float(x) for x in params]
    [-3.0, -2.0]
    """
    if not isinstance(transforms, Mapping):
        raise TypeError(
            f"transforms must be a dictionary with a transformation for each label, got "
            f"{type(transforms).__name__}. The order is partition(transforms, labels)."
        )
    limit = optional_number("max_grad_norm", max_grad_norm, NORM_LIMIT)
    return Partition(
        transforms, labels, None if is_known(limit, math.inf) else limit
    ).transformation()


def is_frozen(tx: optax.GradientTransformation) -> bool:
    return getattr(tx.update, "__code__", None) is optax.set_to_zero().update.__code__


class _Group(Wrapper):
    name = "partition"

    def init(self, params: Params) -> State:
        return self.inner.init(params)

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        if is_frozen(self.tx):
            return (params, state) if call.apply else self.tx.update(grads, state)
        if members.parts_of_type(state, optax.ApplyIfFiniteState):
            raise TypeError(
                "optax.apply_if_finite would skip its own group alone. Put jk.skip_together in its "
                "place, or around the whole partition."
            )
        if not (self.own or master_holders(state)) and (narrow := narrow_paths(params)):
            raise TypeError(
                f"params{min(map(keystr, narrow))} has 16 bits, and its group's transformation is "
                f"another library's, so small steps would be lost. {refusals.WRAP_IT}"
            )
        return self.run_inner(grads, state, params, call, skipping.should_skip(call.skip_update))


@dataclasses.dataclass(eq=False, repr=False)
class Partition(Stepper):
    transforms: Mapping[Any, optax.GradientTransformation]
    labels: PyTree
    max_grad_norm: Scalar | None

    name = "partition"

    def __post_init__(self) -> None:
        self._groups = {label: _Group(tx) for label, tx in self.transforms.items()}
        self.backend = next((x.backend for x in self._groups.values() if x.own), "auto")

    def init(self, params: Params) -> optax.PartitionState:
        # As a function, since labels shaped like a callable model would be taken for one.
        return optax.partition(self.transforms, self.labels_of).init(params)

    def members(self) -> list[Member]:
        return [member for group in self._groups.values() for member in group.members()]

    def labels_of(self, params: Params) -> PyTree:
        labels = self.labels(params) if is_function(self.labels) else self.labels
        for path, label in jax.tree.leaves_with_path(labels):
            if not isinstance(label, Hashable) or label not in self.transforms:
                raise ValueError(
                    f"labels{keystr(path)} is {label!r}, but transforms has only "
                    f"{list(self.transforms)}."
                )
        return labels

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        self.require_params(grads, params)
        self._require_own(state)
        checks = any(x.skips_nonfinite for x in self.members())
        count = len(call.squared_changes or [])
        with members.listening() as heard:
            result = self._attempt(grads, state, params, call, self.members(), checks)
        if checks or not any(x.skips_nonfinite for x in heard):
            return result
        del (call.squared_changes or [])[count:]
        return self._attempt(grads, state, params, call, heard, True)  # A chain had hidden one.

    def _attempt(
        self,
        grads: Grads,
        state: State,
        params: Params,
        call: Call,
        known: list[Member],
        checks: bool,
    ) -> Result:
        labels, nonfinite = self.labels_of(params), None
        axis_name = members.axes_of(known) if any(x.axis_name is not None for x in known) else None
        frozen = [label for label, tx in self.transforms.items() if is_frozen(tx)]
        trained = part(labels, [x for x in self.transforms if x not in frozen], grads)
        if self.max_grad_norm is not None:
            trained, nonfinite = clipped(
                trained,
                params,
                self.max_grad_norm,
                axis_name,
                keep_dtypes=False,
                owner="a member",
                backend=self.backend,
            )
        if checks and not call.is_checked:
            if nonfinite is None:
                nonfinite = norms.finds_nonfinite(trained, axis_name, "a member", self.backend)
            skip = skipping.should_skip(call.skip_update, nonfinite, axis_name)
            call = call._replace(skip_update=skip, is_checked=True)

        results, states = {}, {}
        for label, group in self._groups.items():
            own_grads = part(labels, [label], grads if label in frozen else trained)
            own_state, own_params = (
                state.inner_states[label].inner_state,
                part(labels, [label], params),
            )
            results[label], new = group.run(own_grads, own_state, own_params, call)
            states[label] = optax.MaskedState(new)
        order = list(results)
        joined = jax.tree.map(lambda label, *x: x[order.index(label)], labels, *results.values())
        return joined, optax.PartitionState(states)

    def catch_up(
        self, state: State, params: Params, rows: PyTree, outer: Precision | None = None
    ) -> tuple[Params, State]:
        """Each member is shown its own state in place of the partition's, inside any wrappers."""
        around: Any
        nodes, around = jax.tree.flatten(state, _is_partitioned)
        place = next((i for i, x in enumerate(nodes) if _is_partitioned(x)), None)
        self._require_own(state if place is None else nodes[place])
        assert place is not None
        states = dict(nodes[place].inner_states)
        if not members.parts_of_type(states, CatchUpState):
            raise TypeError(NOTHING_CATCHES_UP)
        for label, group in self._groups.items():
            if members.parts_of_type(states[label], CatchUpState):
                nodes[place] = states[label].inner_state
                params, state = group.catch_up(around.unflatten(nodes), params, rows, outer)
                nodes = around.flatten_up_to(state)
                states[label] = optax.MaskedState(nodes[place])
        nodes[place] = optax.PartitionState(states)
        return params, around.unflatten(nodes)

    def _require_own(self, state: State) -> None:
        if not _is_partitioned(state) or state.inner_states.keys() != self.transforms.keys():
            found = list(state.inner_states) if _is_partitioned(state) else type(state).__name__
            raise TypeError(
                f"state must be the PartitionState of the groups {list(self.transforms)}, got "
                f"{found}. Restore a checkpoint with tx.init(params) as the target."
            )


def part(labels: PyTree, chosen: list[Hashable], tree: PyTree) -> PyTree:
    """What the chosen groups see of a tree, as under `optax.masked`."""
    try:
        return jax.tree.map(lambda x, own: own if x in chosen else optax.MaskedNode(), labels, tree)
    except ValueError as error:
        raise ValueError(
            f"labels must have the structure of the params and their gradients, or of a prefix of "
            f"it. Build it from the params with jax.tree.map. {error}"
        ) from None


def _is_partitioned(node: PyTree) -> bool:
    return isinstance(node, optax.PartitionState)
