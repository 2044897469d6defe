"""The bookkeeping that lets a row take its idle steps when it is next needed.

A row stores only the step that it stands at. A ring holds, for each of the last few steps, the
passage from there to now, and each step also visits a few rows so that none outlives the ring.
A trust ratio needs sums over the whole table. Those follow from the products of a row's factors,
summed over all rows: listed rows are taken out before a step and put back after it, and the
products of the others move as any idle row does.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxopt_kernels._src.base.collectives import surely_split_axes
from jaxopt_kernels._src.base.types import Scalar
from jaxopt_kernels._src.engine.leaves import Step, Summary
from jaxopt_kernels._src.storage import rounding
from jaxopt_kernels._src.storage.formats import unless_skipped
from jaxopt_kernels._src.tables.idle_rows import Arithmetic
from jaxopt_kernels._src.tables.idling import FACTORS, Idling, Passage, Rates, idling_of
from jaxopt_kernels._src.tables.table import Table


class History(NamedTuple):
    """What the rows of some tables have missed."""

    steps: jax.Array  # A scalar.
    passages: jax.Array  # [table, :, s % horizon] is the passage from step s to now.
    products: jax.Array | None  # By table. None without a trust ratio.
    # By each table's index in the tree, the step that its rows stand at. While a group of tables
    # is worked on, each `Table` holds its own.
    row_steps: dict[int, jax.Array]

    def of(self, tables: list[int], dtype: np.dtype) -> "History":
        def chosen(x: jax.Array) -> jax.Array:
            return (x if len(tables) == len(x) else x[self._places(tables)]).astype(dtype)

        passages, products = jax.tree.map(chosen, (self.passages, self.products))
        return self._replace(passages=passages, products=products, row_steps={})

    def updated(self, new: "History", row_steps: dict[int, Any]) -> "History":
        def replaced(x: jax.Array, part: jax.Array) -> jax.Array:
            part = part.astype(x.dtype)
            return part if len(part) == len(x) else x.at[self._places(row_steps)].set(part)

        passages = replaced(self.passages, new.passages)
        products = jax.tree.map(replaced, self.products, new.products)
        return new._replace(
            passages=passages, products=products, row_steps=self.row_steps | row_steps
        )

    def _places(self, tables: Iterable[int]) -> np.ndarray:
        return np.searchsorted(sorted(self.row_steps), list(tables))


def horizon(rows: list[int], passage_size: int) -> int:
    """A longer ring costs more to extend, and a shorter one more visits. It has at most as many
    numbers as there are rows."""
    mean = sum(rows) // max(len(rows), 1)
    return max(min(2 * math.isqrt(mean), mean // passage_size), 1)


def due_rows(step: Step, table: Table, history: History) -> jax.Array:
    """The rows that this step must visit: those whose id in the whole table is the step's, modulo
    the horizon. So a table may be split in another way in mid-run."""
    rows, length = len(table.param), history.passages.shape[-1]
    first = history.steps
    if axes := surely_split_axes(step.axis_name, table.param):
        first -= lax.axis_index(axes) * (rows % length)
    ids = jnp.uint32(first % length) + np.uint32(length) * lax.iota(np.uint32, -(-rows // length))
    return jnp.minimum(ids, np.uint32(rows)).astype(np.int32)


def step_rows(
    arithmetic: Arithmetic, step: Step, tables: list[Table], history: History | None
) -> tuple[list[Table], Summary, History | None]:
    """Steps the listed rows. With a history, they catch up first, and the others fall behind."""
    if history is None:
        stepped, summary = arithmetic.step(step, tables)
        return list(map(Table.after, tables, stepped)), summary, None
    before, now = _last_idling(step, history), idling_at(step, step.t)
    passages, steps = _opened(history, before), optax.safe_increment(history.steps)
    measures = history.products is not None
    tables, listed = arithmetic.catch_up(
        _with_own_noise(step),
        tables,
        now=history.steps,
        stamp=steps,
        passages=passages,
        measures=measures,
    )
    decays = _vector([step.weight_decay if x.decays else 0.0 for x in tables], step)
    scales = _vector([x.lr_scale for x in tables], step)

    idle_sums = None
    if history.products is not None and listed is not None:
        idle = history.products - listed
        shares, kept = (_side_by_side(x, len(tables)) for x in now.on_factors(before, decays))
        pull = (idle * shares[:, None]).sum(2)  # Each factor times the change, summed.
        change_squared = (pull * shares).sum(1)
        idle_sums = jnp.maximum(jnp.stack([idle[:, 0, 0], change_squared], 1), 0)
    stepped, summary = arithmetic.step(step, tables, other_sums=idle_sums)
    tables = list(map(Table.after, tables, stepped))

    lr, products = step.lr * scales * summary.logged_ratios, None
    moves = (scales != 0).astype(lr.dtype)
    rates = Rates(lr=lr[:, None], weight_decay=decays[:, None], moves=moves[:, None])
    passages = jnp.stack(now.extended(jnp.unstack(passages, axis=1), before, rates), 1)
    if measures:
        # Only the first factor, the parameter, changes by more than fading.
        pull = lr[:, None] * pull * kept + _in_first_factor(lr * lr * change_squared / 2)
        gained = _in_first_factor(pull)
        moved = idle * kept[:, None] * kept[:, :, None] + gained + gained.mT
        tables, listed = measured(arithmetic, step, tables, steps, now)
        products = moved + listed
    new = history._replace(steps=steps, passages=passages, products=products)
    return tables, summary, jax.tree.map(lambda *x: unless_skipped(step.skip, *x), new, history)


def catch_up_rows(
    arithmetic: Arithmetic, step: Step, tables: list[Table], history: History, *, every_row: bool
) -> tuple[list[Table], None, History]:
    """Brings the listed rows up to date. `step` is the one that would come next."""
    last, now = _last_idling(step, history), history.steps
    tables, listed = arithmetic.catch_up(
        _with_own_noise(step),
        tables,
        now=now,
        stamp=now,
        passages=_opened(history, last),
        measures=history.products is not None and not every_row,
    )
    if history.products is None:
        return tables, None, history
    tables, products = measured(arithmetic, step, tables, now, last)
    if listed is not None:
        products = history.products + (products - listed)
    return tables, None, history._replace(products=products)


def measured(
    arithmetic: Arithmetic, step: Step, tables: list[Table], now: jax.Array, idling: Idling
) -> tuple[list[Table], jax.Array]:
    """The products of rows that are up to date, as they are stored."""
    start = jnp.tile(_vector(idling.start(), step)[None, :, None], (len(tables), 1, 1))
    tables, products = arithmetic.catch_up(
        step, tables, now=now, stamp=None, passages=start, measures=True
    )
    assert products is not None
    return tables, products


def idling_at(step: Step, t: jax.Array) -> Idling:
    return idling_of(step.rule.at(jnp.maximum(t, 1)))


def _last_idling(step: Step, history: History) -> Idling:
    last = history.passages[0, :, (history.steps - 1) % history.passages.shape[-1]]
    t = jnp.maximum(step.t - 1, 1)
    return idling_at(step, t).as_recorded(jnp.unstack(last), t, history.steps > 0)


def _opened(history: History, now: Idling) -> jax.Array:
    """The passages, of which the oldest has given way to an empty one."""
    length = history.passages.shape[-1]
    start = jnp.asarray(now.start(), history.passages.dtype)[None, :, None]
    is_now = lax.broadcasted_iota(np.int32, (1, 1, length), 2) == history.steps % length
    return jnp.where(is_now, start, history.passages)


def _with_own_noise(step: Step) -> Step:
    """Or catching up would round with the same noise as the step."""
    if step.noise_key is None:
        return step
    return dataclasses.replace(step, noise_key=rounding.fold_in(step.noise_key, 1))


def _in_first_factor(x: jax.Array) -> jax.Array:
    """x with a new axis 1, along which the other factors get zeros."""
    return jnp.pad(x[:, None], [(0, 0), (0, FACTORS - 1), *[(0, 0)] * (x.ndim - 1)])


def _vector(numbers: list[Scalar], step: Step) -> jax.Array:
    return jnp.asarray(numbers, step.t.dtype)


def _side_by_side(numbers: Passage, tables: int) -> jax.Array:
    return jnp.stack([jnp.broadcast_to(x, (tables,)) for x in numbers], 1)
