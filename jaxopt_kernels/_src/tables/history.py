"""The bookkeeping that lets a row take its idle steps when it is next needed.

A row stores only the step that it stands at. A ring holds, for each of the last few steps, the
passage from there to now, and each step also visits a few rows so that none outlives the ring.
A trust ratio needs sums over the whole table. Those follow from the products of a row's factors,
summed over all rows: listed rows are taken out before a step and put back after it, and the
products of the others move as any idle row does.
"""

import dataclasses
import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxopt_kernels._src.base.collectives import surely_split_axes
from jaxopt_kernels._src.base.types import Scalar
from jaxopt_kernels._src.engine.leaves import Outcome, Ratios, Step, Stored, Visit
from jaxopt_kernels._src.step.skipping import unless_skipped
from jaxopt_kernels._src.storage import rounding
from jaxopt_kernels._src.tables.idling import FACTORS, Idling, Passage, Rates


class Past(NamedTuple):
    """What the rows of some tables have missed. Axis 0 of each array is the table."""

    steps: jax.Array  # A scalar.
    history: jax.Array  # [:, :, s % horizon] is the passage from step s to now.
    products: jax.Array | None  # None without a trust ratio.

    def of(self, tables: list[int], dtype: np.dtype) -> "Past":
        def chosen(x: jax.Array) -> jax.Array:
            return (x if len(tables) == len(x) else x[np.array(tables)]).astype(dtype)

        return Past(self.steps, *jax.tree.map(chosen, self[1:]))

    def updated(self, tables: list[int], new: "Past") -> "Past":
        def replaced(x: jax.Array, part: jax.Array) -> jax.Array:
            part = part.astype(x.dtype)
            return part if len(tables) == len(x) else x.at[np.array(tables)].set(part)

        return Past(new.steps, *jax.tree.map(replaced, self[1:], new[1:]))


class Arithmetic(Protocol):
    """`on_xla` or `natively`."""

    def run(
        self, step: Step, leaves: list[Stored], *, idle_sums: jax.Array | None = None
    ) -> tuple[list[Outcome], Ratios]: ...

    def catch_up(
        self, step: Step, leaves: list[Stored], visit: Visit
    ) -> tuple[list[Outcome], jax.Array | None]: ...


def horizon(rows: list[int], passage_size: int) -> int:
    """A longer ring costs more to extend, and a shorter one more visits. It has at most as many
    numbers as there are rows."""
    mean = sum(rows) // max(len(rows), 1)
    return max(min(2 * math.isqrt(mean), mean // passage_size), 1)


def due_rows(step: Step, table: Stored, past: Past) -> jax.Array:
    """The rows that this step must visit: those whose id in the whole table is the step's, modulo
    the horizon. So a table may be split in another way in mid-run."""
    rows, length = len(table.param), past.history.shape[-1]
    first = past.steps
    if axes := surely_split_axes(step.axis_name, table.param):
        first -= lax.axis_index(axes) * (rows % length)
    ids = jnp.uint32(first % length) + np.uint32(length) * lax.iota(np.uint32, -(-rows // length))
    return jnp.minimum(ids, np.uint32(rows)).astype(np.int32)


def step_rows(
    arithmetic: Arithmetic, step: Step, leaves: list[Stored], past: Past | None
) -> tuple[list[Outcome], Ratios, Past | None]:
    """Steps the listed rows. With a past, they catch up first, and the others fall behind."""
    if past is None:
        return (*arithmetic.run(step, leaves), None)
    before, now = _last_idling(step, past), idling_of(step, step.t)
    history, steps = _opened(past, before), optax.safe_increment(past.steps)
    measures = past.products is not None
    leaves, listed = _visit(arithmetic, step, leaves, Visit(past.steps, steps, history, measures))
    decays = _vector([step.weight_decay if x.traits.decays else 0.0 for x in leaves], step)
    scales = _vector([x.lr_scale for x in leaves], step)

    idle_sums = None
    if past.products is not None and listed is not None:
        idle = past.products - listed
        shares, kept = (_side_by_side(x, len(leaves)) for x in now.on_factors(before, decays))
        pull = (idle * shares[:, None]).sum(2)  # Each factor times the change, summed.
        change_squared = (pull * shares).sum(1)
        idle_sums = jnp.maximum(jnp.stack([idle[:, 0, 0], change_squared], 1), 0)
    outcomes, ratios = arithmetic.run(step, leaves, idle_sums=idle_sums)
    outcomes = [
        x._replace(row_steps=leaf.row_steps) for x, leaf in zip(outcomes, leaves, strict=True)
    ]

    lr, products = step.lr * scales * ratios.logged, None
    rates = Rates(lr[:, None], decays[:, None], (scales != 0).astype(lr.dtype)[:, None])
    history = jnp.stack(now.extended(jnp.unstack(history, axis=1), before, rates), 1)
    if measures:
        # Only the first factor, the parameter, changes by more than fading.
        pull = lr[:, None] * pull * kept + _in_first_factor(lr * lr * change_squared / 2)
        gained = _in_first_factor(pull)
        moved = idle * kept[:, None] * kept[:, :, None] + gained + gained.mT
        stepped = list(map(Stored.after, leaves, outcomes))
        outcomes, listed = measured(arithmetic, step, stepped, steps, now)
        products = moved + listed
    new = Past(steps, history, products)
    return outcomes, ratios, jax.tree.map(lambda *x: unless_skipped(step.skip, *x), new, past)


def catch_up_rows(
    arithmetic: Arithmetic, step: Step, leaves: list[Stored], past: Past, *, every_row: bool
) -> tuple[list[Outcome], Past]:
    """Brings the listed rows up to date. `step` is the one that would come next."""
    now, measures = _last_idling(step, past), past.products is not None
    visit = Visit(past.steps, past.steps, _opened(past, now), measures and not every_row)
    leaves, listed = _visit(arithmetic, step, leaves, visit)
    if past.products is None:
        return [Outcome(x.slots, x.master, x.param, None, x.row_steps) for x in leaves], past
    outcomes, products = measured(arithmetic, step, leaves, past.steps, now)
    if listed is not None:
        products = past.products + (products - listed)
    return outcomes, past._replace(products=products)


def idling_of(step: Step, t: jax.Array) -> Idling:
    idling = step.rule.at(jnp.maximum(t, 1)).idling()
    assert idling is not None
    return idling


def _last_idling(step: Step, past: Past) -> Idling:
    last = past.history[0, :, (past.steps - 1) % past.history.shape[-1]]
    t = jnp.maximum(step.t - 1, 1)
    return idling_of(step, t).as_recorded(jnp.unstack(last), t, past.steps > 0)


def _opened(past: Past, now: Idling) -> jax.Array:
    """The history, in which the oldest passage has given way to an empty one."""
    length = past.history.shape[-1]
    start = jnp.asarray(now.start(), past.history.dtype)[None, :, None]
    is_now = lax.broadcasted_iota(np.int32, (1, 1, length), 2) == past.steps % length
    return jnp.where(is_now, start, past.history)


def _visit(
    arithmetic: Arithmetic, step: Step, leaves: list[Stored], visit: Visit
) -> tuple[list[Stored], jax.Array | None]:
    if step.noise_key is not None:  # Or the step would round with the same noise.
        step = dataclasses.replace(step, noise_key=rounding.fold_in(step.noise_key, 1))
    outcomes, products = arithmetic.catch_up(step, leaves, visit)
    return list(map(Stored.after, leaves, outcomes)), products


def measured(
    arithmetic: Arithmetic, step: Step, leaves: list[Stored], steps: jax.Array, now: Idling
) -> tuple[list[Outcome], jax.Array]:
    """The products of rows that are up to date, as they are stored."""
    start = jnp.tile(_vector(now.start(), step)[None, :, None], (len(leaves), 1, 1))
    outcomes, products = arithmetic.catch_up(step, leaves, Visit(steps, None, start, True))
    assert products is not None
    return outcomes, products


def _in_first_factor(x: jax.Array) -> jax.Array:
    """x with a new axis 1, along which the other factors get zeros."""
    return jnp.pad(x[:, None], [(0, 0), (0, FACTORS - 1), *[(0, 0)] * (x.ndim - 1)])


def _vector(numbers: list[Scalar], step: Step) -> jax.Array:
    return jnp.asarray(numbers, step.t.dtype)


def _side_by_side(numbers: Passage, tables: int) -> jax.Array:
    return jnp.stack([jnp.broadcast_to(x, (tables,)) for x in numbers], 1)
