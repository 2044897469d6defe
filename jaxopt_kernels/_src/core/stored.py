"""From leaves as they are stored to a rule's equations, and from their moves back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._src.core import precision
from jaxopt_kernels._src.core.rule import Leaf, Move, Rule, Step
from jaxopt_kernels._src.core.skipping import unless_skipped, update_unless_skipped


class Stored(NamedTuple):
    """One parameter with its gradient and state, in the dtypes that they came in."""

    param: jax.Array
    master: jax.Array | None
    grad_values: jax.Array
    grad_ids: jax.Array | None
    slots: dict[str, jax.Array]
    masks: dict[str, bool]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of its arithmetic."""
        return precision.compute_dtype(self.param.dtype)

    def widened(self, step: Step) -> Leaf:
        weights = self.param
        if self.master is not None:
            weights = precision.trusted_weights(self.master, self.param)
        return Leaf(
            param=weights.astype(self.dtype),
            grad_values=self.grad_values.astype(self.dtype),
            grad_ids=self.grad_ids,
            slots=self.slots,
            weight_decay=step.weight_decay if self.masks["weight_decay_mask"] else 0.0,
            masks=self.masks,
        )


class Outcome(NamedTuple):
    """A leaf after a step. `result` is its update or, if that is applied, its new parameter."""

    result: jax.Array
    master: jax.Array | None
    slots: dict[str, jax.Array]


# The outcome of each leaf, and the vector of their logged numbers if the rule has one.
Advanced = tuple[list[Outcome], jax.Array | None]


def advance(rule: Rule, apply: bool, hyper: Any, step: Step, leaves: list[Stored]) -> Advanced:
    """The definition of a step, for leaves of one precision."""
    moves = rule.equations(hyper, step, [leaf.widened(step) for leaf in leaves])
    outcomes = [outcome(step, *pair, apply) for pair in zip(leaves, moves, strict=True)]
    if not rule.logged_field:
        return outcomes, None
    return outcomes, jnp.stack([jnp.asarray(move.log, jnp.float32) for move in moves])


def outcome(step: Step, old: Stored, move: Move, apply: bool) -> Outcome:
    param, master = old.param, old.master
    if master is None:
        change = move.change.astype(param.dtype)
        result = param + change if apply else change
    else:
        master = unless_skipped(step.skip, move.leaf.param + move.change, master)
        result = master.astype(param.dtype) if apply else precision.update_towards(master, param)
    if apply:
        return Outcome(unless_skipped(step.skip, result, param), master, move.leaf.slots)
    return Outcome(update_unless_skipped(step.skip, result), master, move.leaf.slots)


def joined(parts: list[Advanced], positions: list[int]) -> Advanced:
    """The parts as one, in tree order, given the position of each of their leaves."""
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(positions)
    outcomes = [x for part, _ in parts for x in part]
    logs = [log for _, log in parts if log is not None]
    return [outcomes[i] for i in order], jnp.concatenate(logs)[order] if logs else None
