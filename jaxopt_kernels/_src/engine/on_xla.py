"""The definition of a step: a rule's phases in `jax.numpy`."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_kernels._src.backend import xla_cpu
from jaxopt_kernels._src.base.arguments import as_dtype, is_known
from jaxopt_kernels._src.base.dtypes import negative_zero, real_dtype
from jaxopt_kernels._src.base.sharding import with_result_like
from jaxopt_kernels._src.base.types import Scalar, Skip
from jaxopt_kernels._src.engine.leaves import Outcome, Ratios, Step, Stored, Visit
from jaxopt_kernels._src.engine.rule import Leaf, Rule
from jaxopt_kernels._src.step.skipping import unless_skipped
from jaxopt_kernels._src.storage import formats as storage
from jaxopt_kernels._src.tables.idling import missed


def run(
    step: Step, leaves: list[Stored], *, idle_sums: jax.Array | None = None
) -> tuple[list[Outcome], Ratios]:
    """`idle_sums` has, for each leaf, what rows that are not at hand add to its trust ratio."""
    rule, moving = step.rule.at(step.t), _rule_for_moving(step)
    advanced = [_advance(rule, step.skip, _widened(step, leaf)) for leaf in leaves]
    ratios = _ratios(rule, step, leaves, advanced, idle_sums)
    outcomes, needed = [], []
    for old, leaf, ratio in zip(leaves, advanced, ratios, strict=True):
        slots = tuple(
            storage.stored_slot(new, before, name, noise=step.noise(old), skip=step.skip)
            for (name, new), before in zip(leaf.slots.items(), old.slots, strict=True)
        )
        if step.apply:
            param, master = _move(step, old, _change(moving, leaf, ratio))
            outcomes.append(Outcome(slots, master, param))
        else:
            outcomes.append(
                Outcome(slots, change=_change(moving, leaf, ratio) if old.rounds_slots else None)
            )
        needed.append(None if step.apply or old.rounds_slots else ratio)
    logged = [_logged(step, *pair) for pair in zip(leaves, ratios, strict=True)]
    return outcomes, Ratios(jnp.asarray(logged, step.t.dtype), needed)


def updates(
    step: Step, leaves: list[Stored], outcomes: list[Outcome], ratios: Ratios
) -> list[storage.Moved]:
    """The last phase of a step that is not applied. XLA fuses it with whatever applies it."""
    rule, moves = _rule_for_moving(step), []
    for old, outcome, ratio in zip(leaves, outcomes, ratios.needed, strict=True):
        change = outcome.change
        if change is None:
            leaf = _widened(step, dataclasses.replace(old, slots=outcome.slots))
            change = _change(rule, dataclasses.replace(leaf, reading=len(old.slots)), ratio)
            if any(change is slot for slot in leaf.slots.values()):
                change = xla_cpu.as_product(change, step.t)
        moves.append(_move(step, old, change))
    return moves


def catch_up(
    step: Step, leaves: list[Stored], visit: Visit
) -> tuple[list[Outcome], jax.Array | None]:
    """Catches every row of the leaves up, and gives each leaf's products if they are asked for.

    A row that already has a gradient was stale when the loss read it. What it would move is NaN.
    """
    idling = step.rule.idling()
    assert idling is not None
    outcomes, factors = [], []
    for old, history in zip(leaves, visit.history, strict=True):
        assert old.row_steps is not None
        param, slots = storage.weights(old.param, old.master), _wide_slots(step, old)
        by_row = functools.partial(jnp.expand_dims, axis=range(1, param.ndim))
        if visit.stamp is None:
            factors.append(idling.factors(history[:, 0], param, slots))
            outcomes.append(Outcome(old.slots, old.master, old.param, None, old.row_steps))
            continue
        places, is_lost = missed(old.row_steps, visit.steps, history.shape[1])
        passage = list(map(by_row, passages(history, places)))
        if visit.measures:
            factors.append(idling.factors(passage, param, slots))
        held = by_row(unless_skipped(step.skip, old.row_steps == visit.steps, True))
        change, slots = idling.applied(passage, param, slots)
        noise = step.noise(old)
        stored = tuple(
            storage.stored_slot(
                unless_skipped(held, new, x.astype(new.dtype)), x, name, noise=noise, skip=held
            )
            for (name, new), x in zip(slots.items(), old.slots, strict=True)
        )
        param, master = old.param, old.master
        if change is not None:
            spoiled = jnp.where(by_row(is_lost | old.has_gradient), jnp.nan, change)
            change = jnp.where(change == 0, negative_zero(change.dtype), spoiled)
            param, master = storage.move(param, master, change, apply=True, noise=noise, skip=held)
        # Made from the old ones, or XLA would copy a table's to keep them readable.
        stamps = unless_skipped(step.skip, jnp.maximum(old.row_steps, visit.stamp), old.row_steps)
        outcomes.append(Outcome(stored, master, param, None, stamps))
    return outcomes, _products(step, leaves, factors) if visit.measures else None


def passages(history: jax.Array, places: jax.Array) -> list[jax.Array]:
    def look_up(numbers: jax.Array, places: jax.Array) -> jax.Array:
        return numbers.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return [with_result_like(places, look_up, numbers, places) for numbers in history]


def _products(step: Step, leaves: list[Stored], factors: list[list[jax.Array]]) -> jax.Array:
    pairs = list(itertools.combinations_with_replacement(range(len(factors[0])), 2))
    groups = [tuple((z[j] * z[k].conj()).real for j, k in pairs) for z in factors]
    sums = xla_cpu.fused_sums(groups, by_slice=[False] * len(groups), tables=[True] * len(groups))
    totals = [
        lax.psum(jnp.stack(x), step.sum_axes(leaf)) for x, leaf in zip(sums, leaves, strict=True)
    ]
    places = np.zeros((len(factors[0]),) * 2, np.int32)
    for place, (j, k) in enumerate(pairs):
        places[j, k] = places[k, j] = place
    return jnp.stack(totals)[:, places]


def _rule_for_moving(step: Step) -> Rule:
    return step.rule.at(xla_cpu.disguised(step.t))


def _widened(step: Step, leaf: Stored) -> Leaf:
    traits, dtype = leaf.traits, leaf.dtype
    grad = leaf.grad_values.astype(dtype)
    if step.clip is not None and traits.is_clipped:
        grad = step.clip.scale(grad)
        if traits.rounds_clipped:
            grad = grad.astype(leaf.grad_values.dtype).astype(dtype)
    return Leaf(
        param=storage.weights(leaf.param, leaf.master),
        # A skipped step's NaN would otherwise reach every derivative.
        grad_values=unless_skipped(step.skip, grad, 0),
        grad_ids=leaf.grad_ids,
        slots=_wide_slots(step, leaf),
        lr=step.lr if is_known(leaf.lr_scale, 1) else step.lr * _lr_scale(step, leaf),
        weight_decay=step.weight_decay if traits.decays else 0.0,
        by_row=traits.by_row,
    )


def _lr_scale(step: Step, leaf: Stored) -> Scalar:
    scale = as_dtype(leaf.lr_scale, step.t.dtype)
    return jnp.expand_dims(scale, range(1, leaf.param.ndim)) if leaf.scales_slices else scale


def _wide_slots(step: Step, leaf: Stored) -> dict[str, jax.Array]:
    slots = {}
    for name, x in zip(step.rule.slots(), leaf.slots, strict=True):
        x = x.astype(leaf.dtype if jnp.iscomplexobj(x) else real_dtype(leaf.dtype))
        slots[name] = (
            x if x.ndim == leaf.param.ndim else jnp.expand_dims(x, range(1, leaf.param.ndim))
        )
    return slots


def _advance(rule: Rule, skip: Skip, leaf: Leaf) -> Leaf:
    """Later phases go on from the slots as they are kept, which are the old ones after a skip.

    From anything earlier, XLA would compute them again, and copy the old state to keep it readable.
    """
    for name, slot in rule.slots().items():
        new = slot.equation(leaf)
        if slot.read_by:
            new = xla_cpu.after(leaf.slots[slot.read_by], new)
        slots = leaf.slots | {name: unless_skipped(skip, new, leaf.slots[name])}
        leaf = dataclasses.replace(leaf, slots=slots, reading=leaf.reading + 1)
    return leaf


def _ratios(
    rule: Rule, step: Step, leaves: list[Stored], advanced: list[Leaf], idle_sums: jax.Array | None
) -> list[jax.Array | None]:
    measured = [i for i, leaf in enumerate(leaves) if leaf.traits.has_ratio]
    partial_sums = xla_cpu.fused_sums(
        [rule.measure(advanced[i]) for i in measured],
        by_slice=[advanced[i].by_row for i in measured],
        tables=[advanced[i].grad_ids is not None for i in measured],
    )
    ratios: list[jax.Array | None] = [None] * len(leaves)
    for i, sums in zip(measured, partial_sums, strict=True):
        if advanced[i].by_row:
            ratios[i] = jnp.expand_dims(rule.ratio(*sums), range(1, leaves[i].param.ndim))
        else:
            sums = lax.psum(sums, step.sum_axes(leaves[i]))
            ratios[i] = rule.ratio(*(sums if idle_sums is None else jnp.stack(sums) + idle_sums[i]))
    return ratios


def _logged(step: Step, leaf: Stored, ratio: jax.Array | None) -> jax.Array | float:
    if ratio is None:
        return 1.0
    return lax.pmean(jnp.mean(ratio), step.sum_axes(leaf)) if ratio.ndim else ratio


def _change(rule: Rule, leaf: Leaf, ratio: jax.Array | None) -> jax.Array:
    return rule.change(leaf if ratio is None else dataclasses.replace(leaf, lr=leaf.lr * ratio))


def _move(step: Step, leaf: Stored, change: jax.Array) -> storage.Moved:
    held = step.skip
    if isinstance(leaf.lr_scale, jax.Array) or leaf.lr_scale == 0:
        scale = _lr_scale(step, leaf) if leaf.scales_slices else leaf.lr_scale
        held = jnp.logical_or(scale == 0, False if held is None else held)
    return storage.move(
        leaf.param, leaf.master, change, noise=step.noise(leaf), skip=held, apply=step.apply
    )
