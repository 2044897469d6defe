"""What a rule does to a row that gets no gradient, in a few numbers that all rows share.

A passage holds changes rather than new values, so that a tiny decay is not lost beside 1.
native/math/idling.h applies the same forms.
"""

import abc
import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.base.numerics import divide_or_zero, one_minus_power, sqrt, square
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


@dataclasses.dataclass
class Coasting(Idling):
    """Momentum is linear in (p, v), so a passage is what becomes of (1, 0) and of (0, 1)."""

    idle_step: Callable[[jax.Array, jax.Array, Rates], tuple[jax.Array, jax.Array]]
    form = Form.COASTS

    def start(self) -> list[Scalar]:
        return [0.0, 0.0, 0.0, 1.0]

    def extended(self, passage: Passage, before: Self, rates: Rates) -> list[jax.Array]:
        change_by_p, change_by_v, v_by_p, v_by_v = passage
        more_by_p, v_by_p = self.idle_step(1 + change_by_p, v_by_p, rates)
        more_by_v, v_by_v = self.idle_step(change_by_v, v_by_v, rates)
        moves = rates.moves
        return [change_by_p + moves * more_by_p, change_by_v + moves * more_by_v, v_by_p, v_by_v]

    def applied(self, passage: Passage, param: jax.Array, slots: Slots) -> tuple[jax.Array, Slots]:
        change_by_p, change_by_v, v_by_p, v_by_v = passage
        v = slots["trace"]
        return change_by_p * param + change_by_v * v, slots | {"trace": v_by_p * param + v_by_v * v}


@dataclasses.dataclass
class Fading(Idling):
    """RMSProp's averages keep a share of themselves, and its velocity, if it has one, coasts."""

    rho: Scalar
    coasting: Coasting | None

    def __post_init__(self) -> None:
        self.form = Form.FADES | Form.COASTS if self.coasting else Form.FADES

    def start(self) -> list[Scalar]:
        return [1.0, *(self.coasting.start() if self.coasting else [])]

    def extended(self, passage: Passage, before: Self, rates: Rates) -> list[jax.Array]:
        kept, *rest = passage
        if self.coasting:
            rest = self.coasting.extended(rest, self.coasting, rates)
        return [self.rho * kept, *rest]

    def applied(
        self, passage: Passage, param: jax.Array, slots: Slots
    ) -> tuple[jax.Array | None, Slots]:
        kept, *rest = passage
        faded = {"nu": kept * slots["nu"]}
        if (mean := slots.get("mu")) is not None:
            faded = {"nu": faded["nu"] + kept * (1 - kept) * square(mean), "mu": kept * mean}
        slots = slots | faded
        return self.coasting.applied(rest, param, slots) if self.coasting else (None, slots)


@dataclasses.dataclass
class AdamIdling(Idling):
    """While m̂ falls to f·m̂ and √v̂ to √v̂/u, Adam's direction d becomes f·d·u / (s + (1 - s)·u).

    s = √v̂ / (√v̂ + eps) differs from element to element, and f and u do not. So d is split into
    three parts, which keep f·u, f·√u and f of themselves. Their sum matches the direction to second
    order in u - 1, and exactly where s is 0 or 1.
    """

    b1: Scalar
    b2: Scalar
    eps: Scalar
    debias1: Scalar
    debias2: Scalar
    form = Form.ADAM

    def start(self) -> list[Scalar]:
        """The change by p and by each part; what is kept of the parts, m and v; the debiasing."""
        return [*[0.0] * 4, *[1.0] * 5, self.debias1, self.debias2]

    def extended(self, passage: Passage, before: Self, rates: Rates) -> list[jax.Array]:
        by_p, by_parts, (m_kept, v_kept, *debias) = passage[0], passage[1:4], passage[7:]
        lr, wd = rates.lr, rates.weight_decay
        kept = [x * fade for x, fade in zip(passage[4:7], self._fades(before), strict=True)]
        by_parts = [x - lr * (share + wd * x) for x, share in zip(by_parts, kept, strict=True)]
        if not isinstance(inverted := self.b1 > self.b2, bool):  # Known ones have been refused.
            by_parts = [jnp.where(inverted, jnp.nan, x) for x in by_parts]
        return [
            by_p - lr * wd * (1 + by_p),
            *by_parts,
            *kept,
            self.b1 * m_kept,
            self.b2 * v_kept,
            *debias,
        ]

    def applied(self, passage: Passage, param: jax.Array, slots: Slots) -> tuple[jax.Array, Slots]:
        change = passage[0] * param
        for by_part, part in zip(passage[1:4], self._parts(passage, slots), strict=True):
            change += by_part * part
        return change, {"mu": passage[7] * slots["mu"], "nu": passage[8] * slots["nu"]}

    def as_recorded(self, last: Passage, t: jax.Array, is_recorded: jax.Array) -> Self:
        """The betas may be on a schedule."""

        def debias(beta: Scalar, own: Scalar, recorded: jax.Array) -> jax.Array:
            differs = is_recorded & (recorded != beta)
            return jnp.where(differs, 1 / one_minus_power(recorded, t), own)

        return dataclasses.replace(
            self,
            debias1=debias(self.b1, self.debias1, last[7]),
            debias2=debias(self.b2, self.debias2, last[8]),
        )

    def factors(self, passage: Passage, param: jax.Array, slots: Slots) -> list[jax.Array]:
        parts = zip(passage[4:7], self._parts(passage, slots), strict=True)
        return [param + self.applied(passage, param, slots)[0], *(kept * x for kept, x in parts)]

    def on_factors(self, before: Self, weight_decay: jax.Array) -> tuple[Passage, Passage]:
        fades = self._fades(before)
        return [-weight_decay, *(-x for x in fades)], [jnp.ones_like(fades[0]), *fades]

    def _fades(self, before: Self) -> list[jax.Array]:
        f = jnp.asarray(self.b1 * self.debias1 / before.debias1)
        u = divide_or_zero(1.0, sqrt(self.b2 * self.debias2 / before.debias2))
        return [f * u, f * sqrt(u), f]

    def _parts(self, passage: Passage, slots: Slots) -> list[jax.Array]:
        debias1, debias2 = passage[9:]
        root, eps = sqrt(slots["nu"] * debias2), self.eps
        inverse = divide_or_zero(1.0, root + eps)
        direction, of_root, of_eps = slots["mu"] * debias1 * inverse, root * inverse, eps * inverse
        bend = 4 * of_root * of_eps
        return [direction * (of_root - bend), direction * (2 * bend), direction * (of_eps - bend)]
