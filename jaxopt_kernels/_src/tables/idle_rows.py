"""Gives rows the steps that they have missed, on XLA or in a kernel, and sums their products.

Both forms take the same keywords. A row that stands at an earlier step catches up to step `now` by
its table's `passages`, and is then said to stand at `stamp`. Without a stamp, all rows are up to
date already. With `measures`, they also return each table's products, once it has caught up.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_kernels._src.backend import xla_cpu
from jaxopt_kernels._src.base.collectives import marked_varying, varying_axes
from jaxopt_kernels._src.base.dtypes import negative_zero
from jaxopt_kernels._src.engine import natively, on_xla
from jaxopt_kernels._src.engine.leaves import Step, SteppedLeaf, Summary
from jaxopt_kernels._src.storage.formats import Plain, unless_skipped
from jaxopt_kernels._src.tables.idling import FACTORS, Form, idling_of, missed, passages_at
from jaxopt_kernels._src.tables.table import Table

CaughtUp: TypeAlias = tuple[list[Table], jax.Array | None]


def _on_xla(
    step: Step,
    tables: list[Table],
    *,
    now: jax.Array,
    stamp: jax.Array | None,
    passages: jax.Array,
    measures: bool,
) -> CaughtUp:
    """A row that has a gradient was stale when the loss read it. What it would move is NaN."""
    idling, caught_up, factors = idling_of(step.rule), [], []
    for table, own in zip(tables, passages, strict=True):
        assert table.row_steps is not None
        param, slots = table.weight.load(), on_xla.loaded_slots(step, table)
        if stamp is None:
            factors.append(idling.factors(own[:, 0], param, slots))
            caught_up.append(table)
            continue
        by_row = functools.partial(jnp.expand_dims, axis=range(1, param.ndim))
        places, is_lost = missed(table.row_steps, now, own.shape[1])
        passage = list(map(by_row, passages_at(own, places)))
        if measures:
            factors.append(idling.factors(passage, param, slots))
        held = by_row(unless_skipped(step.skip, table.row_steps == now, True))
        change, faded = idling.applied(passage, param, slots)
        faded = {name: unless_skipped(held, faded[name], x) for name, x in slots.items()}
        weight, stored = table.weight, on_xla.stored_slots(step, table, faded, held)
        if change is not None:
            spoiled = jnp.where(by_row(is_lost | table.has_gradient), jnp.nan, change)
            change = jnp.where(change == 0, negative_zero(change.dtype), spoiled)
            weight = weight.add(change, step.noise(table), held)
        # Made from the old ones, or XLA would copy a table's to keep them readable.
        stamps = unless_skipped(step.skip, jnp.maximum(table.row_steps, stamp), table.row_steps)
        caught_up.append(dataclasses.replace(table, weight=weight, slots=stored, row_steps=stamps))
    return caught_up, _products(step, tables, factors) if measures else None


def _products(step: Step, tables: list[Table], factors: list[list[jax.Array]]) -> jax.Array:
    pairs = list(itertools.combinations_with_replacement(range(FACTORS), 2))
    groups = [tuple((z[j] * z[k].conj()).real for j, k in pairs) for z in factors]
    sums = xla_cpu.fused_sums(groups, by_slice=[False] * len(groups), tables=[True] * len(groups))
    totals = [lax.psum(jnp.stack(x), step.sum_axes(at)) for x, at in zip(sums, tables, strict=True)]
    places = np.zeros((FACTORS, FACTORS), np.int32)
    for place, (j, k) in enumerate(pairs):
        places[j, k] = places[k, j] = place
    return jnp.stack(totals)[:, places]


def _in_kernel(
    step: Step,
    tables: list[Table],
    *,
    now: jax.Array,
    stamp: jax.Array | None,
    passages: jax.Array,
    measures: bool,
) -> CaughtUp:
    steps = jnp.stack([now, now if stamp is None else stamp])
    # The kernel overwrites a table's row_steps like one more slot. The passages have the rates.
    leaves = [
        dataclasses.replace(x, slots=(*x.slots, Plain(jnp.asarray(x.row_steps))), lr_scale=1.0)
        for x in tables
    ]
    stepped, (products, *_) = natively.call(
        "jk_catch_up",
        step,
        leaves,
        shared=(steps, passages),
        options={
            "slots": len(step.rule.slots()),
            "form": idling_of(step.rule).form | Form.GIVES_PRODUCTS * measures,
        },
        by_terms=True,
        summary_shape=(FACTORS, FACTORS),
        sums=FACTORS * (FACTORS + 1) // 2,
    )
    varying = [varying_axes(step.skip, step.noise_key, steps, passages, x) for x in tables]
    caught_up = [
        dataclasses.replace(old, weight=x.weight, slots=x.slots[:-1], row_steps=x.slots[-1].array)
        for old, x in zip(tables, map(marked_varying, stepped, varying), strict=True)
    ]
    if not measures:
        return caught_up, None
    return caught_up, natively.totals(products, list(map(step.sum_axes, tables)), varying)


class Arithmetic(NamedTuple):
    """What is done to listed rows, either on XLA or in kernels."""

    step: Callable[..., tuple[list[SteppedLeaf], Summary]]
    catch_up: Callable[..., CaughtUp]


ON_XLA = Arithmetic(step=on_xla.run, catch_up=_on_xla)
IN_KERNELS = Arithmetic(step=natively.run, catch_up=_in_kernel)
