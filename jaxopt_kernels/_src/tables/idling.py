"""What a rule does to a row that gets no gradient, in a few numbers that all rows share."""

import abc
import enum
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.base.sharding import with_result_like
from jaxopt_kernels._src.base.types import Scalar
from jaxopt_kernels._src.engine.rule import Rule

# What a run of idle steps does to any row. Its numbers may be arrays, for many runs at once.
Passage: TypeAlias = Sequence[jax.Array]
Slots: TypeAlias = dict[str, jax.Array]
FACTORS = 4  # Of a trust ratio's sums: the parameter, and the three parts of Adam's direction.


class Form(enum.IntFlag):
    """Which arithmetic of native/math/idling.h applies."""

    COASTS = 1
    FADES = 2
    ADAM = 4
    GIVES_PRODUCTS = 8


class Rates(NamedTuple):
    """A table's numbers in one step."""

    lr: jax.Array  # With its `lr_scale` and its trust ratio.
    weight_decay: jax.Array
    moves: jax.Array  # 0 where its `lr_scale` is, and otherwise 1.


def missed(row_steps: jax.Array, steps: jax.Array, horizon: int) -> tuple[jax.Array, jax.Array]:
    """The place of each row's passage in the history, and whether that passage is lost.

    No step lets a row outlive the history, so that one was edited in. The longest passage then
    shows whether the row would have moved.
    """
    is_lost = (steps - row_steps).astype(jnp.uint32) >= horizon
    return jnp.where(is_lost, steps + 1, row_steps) % horizon, is_lost


def passages_at(passages: jax.Array, places: jax.Array) -> list[jax.Array]:
    def look_up(numbers: jax.Array, places: jax.Array) -> jax.Array:
        return numbers.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return [with_result_like(places, look_up, numbers, places) for numbers in passages]


class Idling(abc.ABC):
    """The idle form of a rule that has the numbers of one step."""

    form: Form

    @abc.abstractmethod
    def start(self) -> list[Scalar]:
        """The passage of no steps, for a row that falls idle after this step."""

    @abc.abstractmethod
    def extended(self, passage: Passage, before: Self, rates: Rates) -> list[jax.Array]:
        """The passage, followed by this step. `before` has the numbers of the step before."""

    @abc.abstractmethod
    def applied(
        self, passage: Passage, param: jax.Array, slots: Slots
    ) -> tuple[jax.Array | None, Slots]:
        """How far the passage moves a row, if at all, and the slots that it leaves."""

    def as_recorded(self, last: Passage, t: jax.Array, is_recorded: jax.Array) -> Self:
        """This form of step t, with the numbers that the passage of that one step shows."""
        return self

    def factors(self, passage: Passage, param: jax.Array, slots: Slots) -> list[jax.Array]:
        """For a trust ratio: the parameter after the passage, and the parts of its direction."""
        raise NotImplementedError

    def on_factors(self, before: Self, weight_decay: jax.Array) -> tuple[Passage, Passage]:
        """For a trust ratio: each factor's share in this step's change at a rate of 1, and the
        share of it that is kept."""
        raise NotImplementedError


class IdlingRule(Rule):
    """A rule whose tables can catch up."""

    @abc.abstractmethod
    def idling(self) -> Idling | None:
        """What it does to a row without a gradient, or None if it does nothing."""

    def why_not_catch_up(self, decays: bool) -> str | None:
        """Why `idling` does not hold for a leaf, and what to do about it."""
        return None


def idling_of(rule: Rule) -> Idling:
    """The idle form of a rule that is known to have one."""
    assert isinstance(rule, IdlingRule)
    idling = rule.idling()
    assert idling is not None
    return idling
