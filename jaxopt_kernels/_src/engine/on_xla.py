"""The definition of a step: a rule's phases in `jax.numpy`."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.backend import xla_cpu
from jaxopt_kernels._src.base.arguments import as_dtype, is_known
from jaxopt_kernels._src.base.dtypes import real_dtype
from jaxopt_kernels._src.base.numerics import square
from jaxopt_kernels._src.base.types import Scalar, Skip
from jaxopt_kernels._src.engine.leaves import Step, SteppedLeaf, StoredLeaf, Summary
from jaxopt_kernels._src.engine.rule import Leaf, Rule
from jaxopt_kernels._src.rows.terms import values_of
from jaxopt_kernels._src.storage import blocks
from jaxopt_kernels._src.storage.formats import Format, unless_skipped


def run(
    step: Step, leaves: Sequence[StoredLeaf], *, other_sums: jax.Array | None = None
) -> tuple[list[SteppedLeaf], Summary]:
    """`other_sums` has, for each leaf, what rows that are not at hand add to its trust ratio."""
    rule, moving = step.rule.at(step.t), _rule_for_moving(step)
    advanced = [_advance(rule, step.skip, _loaded(step, leaf)) for leaf in leaves]
    ratios = _ratios(rule, step, leaves, advanced, other_sums)
    stepped, needed, squares = [], [], []
    for old, leaf, ratio in zip(leaves, advanced, ratios, strict=True):
        slots = stored_slots(step, old, leaf.slots, step.skip)
        change = _change(moving, leaf, ratio) if step.apply or old.rounds_slots else None
        if step.apply and change is not None:
            held = _held(step, old)
            if step.sums_changes:
                squares.append(_squared(step, old, _change(rule, leaf, ratio)))
                # The sum reads the old weight, which XLA would copy unless the write must wait.
                held = jnp.logical_or(squares[-1] < 0, False if held is None else held)
            weight = old.weight.add(change, step.noise(old), held)
            stepped.append(SteppedLeaf(slots, weight=weight))
        else:
            stepped.append(SteppedLeaf(slots, change=change))
        needed.append(ratio if change is None else None)
    logged = [_logged(step, *pair) for pair in zip(leaves, ratios, strict=True)]
    return stepped, Summary(
        logged_ratios=jnp.asarray(logged, step.t.dtype),
        needed_ratios=needed,
        squared_changes=jnp.stack(squares) if squares else None,
    )


def with_updates(
    step: Step, leaves: Sequence[StoredLeaf], stepped: list[SteppedLeaf], summary: Summary
) -> list[SteppedLeaf]:
    """The last phase of a step that is not applied. XLA fuses it with whatever applies it."""
    rule, finished = _rule_for_moving(step), []
    for old, new, ratio in zip(leaves, stepped, summary.needed_ratios, strict=True):
        change = new.change
        if change is None:
            leaf = _loaded(step, dataclasses.replace(old, slots=new.slots))
            change = _change(rule, dataclasses.replace(leaf, reading=len(old.slots)), ratio)
            if any(change is slot for slot in leaf.slots.values()):
                change = xla_cpu.as_product(change, step.t)
        update, weight = old.weight.update(change, step.noise(old), _held(step, old))
        finished.append(SteppedLeaf(new.slots, weight=weight, update=update))
    return finished


def loaded_slots(step: Step, leaf: StoredLeaf) -> dict[str, jax.Array]:
    slots = {}
    for name, x in zip(step.rule.slots(), blocks.loaded(leaf.slots), strict=True):
        x = x.astype(leaf.dtype if jnp.iscomplexobj(x) else real_dtype(leaf.dtype))
        slots[name] = jnp.expand_dims(x, range(x.ndim, leaf.param.ndim)) if leaf.by_row else x
    return slots


def stored_slots(
    step: Step, leaf: StoredLeaf, slots: dict[str, jax.Array], skip: Skip
) -> tuple[Format, ...]:
    return blocks.stored(leaf.slots, list(slots.values()), step.noise(leaf), skip)


def _rule_for_moving(step: Step) -> Rule:
    return step.rule.at(xla_cpu.disguised(step.t))


def _loaded(step: Step, leaf: StoredLeaf) -> Leaf:
    given = values_of(leaf.grad)
    grad = given.astype(leaf.dtype)
    if step.clip is not None and leaf.is_clipped:
        grad = step.clip.scale(grad)
        if step.rounds_clipped:
            grad = grad.astype(given.dtype).astype(leaf.dtype)
    return Leaf(
        param=leaf.weight.load(),
        # A skipped step's NaN would otherwise reach every derivative.
        grad_values=unless_skipped(step.skip, grad, 0),
        grad_ids=leaf.grad_ids,
        slots=loaded_slots(step, leaf),
        lr=step.lr if is_known(leaf.lr_scale, 1) else step.lr * _lr_scale(step, leaf),
        weight_decay=step.weight_decay if leaf.decays else 0.0,
        by_row=leaf.by_row,
    )


def _lr_scale(step: Step, leaf: StoredLeaf) -> Scalar:
    scale = as_dtype(leaf.lr_scale, step.t.dtype)
    return jnp.expand_dims(scale, range(1, leaf.param.ndim)) if leaf.scales_slices else scale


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
    rule: Rule,
    step: Step,
    leaves: Sequence[StoredLeaf],
    advanced: list[Leaf],
    other_sums: jax.Array | None,
) -> list[jax.Array | None]:
    measured = [i for i, leaf in enumerate(leaves) if leaf.has_ratio]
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
            ratios[i] = rule.ratio(
                *(sums if other_sums is None else jnp.stack(sums) + other_sums[i])
            )
    return ratios


def _logged(step: Step, leaf: StoredLeaf, ratio: jax.Array | None) -> jax.Array | float:
    if ratio is None:
        return 1.0
    return lax.pmean(jnp.mean(ratio), step.sum_axes(leaf)) if ratio.ndim else ratio


def _change(rule: Rule, leaf: Leaf, ratio: jax.Array | None) -> jax.Array:
    return rule.change(leaf if ratio is None else dataclasses.replace(leaf, lr=leaf.lr * ratio))


def _squared(step: Step, leaf: StoredLeaf, change: jax.Array) -> jax.Array:
    counts = leaf.has_gradient
    if isinstance(counts, jax.Array):
        counts = jnp.expand_dims(counts, range(1, change.ndim))
    terms = unless_skipped(_held(step, leaf), jnp.where(counts, square(change), 0), 0)
    ((total,),) = xla_cpu.fused_sums([(terms,)], by_slice=[False], tables=[False])
    return lax.psum(total, step.sum_axes(leaf))


def _held(step: Step, leaf: StoredLeaf) -> Skip:
    """Where the weight keeps its bits: in a skipped step, and at an `lr_scale` of 0."""
    if not isinstance(leaf.lr_scale, jax.Array) and leaf.lr_scale != 0:
        return step.skip
    scale = _lr_scale(step, leaf) if leaf.scales_slices else leaf.lr_scale
    return jnp.logical_or(scale == 0, False if step.skip is None else step.skip)
