"""From leaves as they are stored to a rule's equations, and from their moves back."""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._src.base import dtypes as precision
from jaxopt_kernels._src.base.collectives import shard_index
from jaxopt_kernels._src.engine.rounding import fold_in, noise_like, round_stochastically
from jaxopt_kernels._src.engine.rule import Leaf, Move, Rule, Step
from jaxopt_kernels._src.engine.skipping import unless_skipped, update_unless_skipped


class Stored(NamedTuple):
    """One parameter with its gradient and state, in the dtypes that they came in."""

    param: jax.Array
    master: jax.Array | None
    grad_values: jax.Array
    grad_ids: jax.Array | None
    slots: dict[str, jax.Array]
    masks: dict[str, bool]
    path_hash: int  # Sets its noise apart from that of other leaves.

    @property
    def dtype(self) -> np.dtype:
        """The dtype of its arithmetic."""
        return precision.compute_dtype(self.param.dtype)

    @property
    def loses_digits(self) -> bool:
        """Whether the parameter is rounded with no master to keep the rest."""
        return self.master is None and precision.is_16_bit(self.param.dtype)

    def widened(self, step: Step) -> Leaf:
        weights = self.param
        if self.master is not None:
            weights = precision.trusted_weights(self.master, self.param)
        return Leaf(
            param=weights.astype(self.dtype),
            grad_values=self.grad_values.astype(self.dtype),
            grad_ids=self.grad_ids,
            slots={name: x.astype(self._wide_dtype(x)) for name, x in self.slots.items()},
            weight_decay=step.weight_decay if self.masks["weight_decay_mask"] else 0.0,
            masks=self.masks,
        )

    def _wide_dtype(self, slot: jax.Array) -> np.dtype:
        return self.dtype if jnp.iscomplexobj(slot) else precision.real_dtype(self.dtype)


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
    def on_grid(x: jax.Array, dtype: Any, name: str) -> jax.Array:
        """x, ready for a plain cast to `dtype`."""
        if step.noise_key is None or not precision.is_16_bit(dtype):
            return x
        key = fold_in(step.noise_key, np.uint32(zlib.crc32(name.encode(), old.path_hash)))
        noise = noise_like(x, key, shard_index(step.axis_name, old.param))
        return round_stochastically(dtype, x.astype(jnp.float32), noise)

    def stored(name: str, x: jax.Array) -> jax.Array:
        before = old.slots[name]
        if x.dtype == before.dtype:
            return x
        return unless_skipped(
            step.skip, on_grid(x, before.dtype, name).astype(before.dtype), before
        )

    param, master, goal = old.param, old.master, None
    if master is not None:
        goal = master = unless_skipped(step.skip, move.leaf.param + move.change, master)
    elif old.loses_digits and step.noise_key is not None:
        goal = on_grid(move.leaf.param + move.change, param.dtype, "param")
    slots = {name: stored(name, x) for name, x in move.leaf.slots.items()}
    if apply:
        moved = (
            param + move.change.astype(param.dtype) if goal is None else goal.astype(param.dtype)
        )
        return Outcome(unless_skipped(step.skip, moved, param), master, slots)
    update = (
        move.change.astype(param.dtype) if goal is None else precision.update_towards(goal, param)
    )
    return Outcome(update_unless_skipped(step.skip, update), master, slots)


def joined(parts: list[Advanced], positions: list[int]) -> Advanced:
    """The parts as one, in tree order, given the position of each of their leaves."""
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(positions)
    outcomes = [x for part, _ in parts for x in part]
    logs = [log for _, log in parts if log is not None]
    return [outcomes[i] for i in order], jnp.concatenate(logs)[order] if logs else None
