"""Steps leaves in a rule's native kernel. This is the Python side of leaves.h."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.backend import dispatch, library
from jaxopt_kernels._src.base.arguments import is_known
from jaxopt_kernels._src.engine.rule import Kernel, Rule, Step
from jaxopt_kernels._src.engine.storage import Advanced, Outcome, Stored, outcome

# XLA's compile time grows faster than the square of the number of arrays that one call overwrites.
MAX_LEAVES = 64


def takes(
    rule: Rule, backend: str, leaves: list[Stored], *, apply: bool, stochastic: bool, split: bool
) -> list[bool]:
    """For each leaf, whether it goes to the kernel."""
    kernel = rule.kernel
    if not leaves or kernel is None or not (apply or kernel.finish):
        return [False] * len(leaves)
    fits = [
        not jnp.iscomplexobj(leaf.param)
        and not (kernel.excluding_mask and leaf.masks[kernel.excluding_mask])
        and not (stochastic and leaf.loses_digits)
        and all(slot.dtype == leaf.dtype for slot in leaf.slots.values())
        for leaf in leaves
    ]
    native = dispatch.use_native(backend, leaves, applies=any(fits) and not split)
    return [native and fit for fit in fits]


def advance_natively(
    rule: Rule, apply: bool, hyper: Any, step: Step, leaves: list[Stored]
) -> Advanced:
    """`stored.advance`, with one call for all leaves."""
    kernel = rule.kernel
    assert kernel is not None
    names = [name for name, slot in rule.slots.items() if slot is not None]
    dtype = leaves[0].dtype
    operands = [
        jnp.asarray([step.weight_decay, *kernel.numbers(hyper, step)], dtype),
        jnp.asarray(False if step.skip is None else step.skip),
    ]
    written: list[int] = []
    for leaf in leaves:
        weights = [leaf.param] if leaf.master is None else [leaf.param, leaf.master]
        first = len(operands) + (0 if apply else len(weights))
        operands += weights + [leaf.slots[name] for name in names]
        written += range(first, len(operands))
        operands += [x for x in (leaf.grad_ids, leaf.grad_values) if x is not None]
    log, *arrays = library.call(
        kernel.name,
        operands,
        results=[jax.ShapeDtypeStruct((len(leaves),), dtype), *(operands[i] for i in written)],
        options=[apply, len(names), *(_flags(kernel, step, leaf) for leaf in leaves)],
        in_place={operand: result for result, operand in enumerate(written, 1)},
    )

    results, outcomes = iter(arrays), []
    for leaf in leaves:
        param = next(results) if apply else leaf.param
        master = next(results) if apply and leaf.master is not None else leaf.master
        outcomes.append(Outcome(param, master, {name: next(results) for name in names}))
    if not apply and kernel.finish:
        settled = [
            dataclasses.replace(leaf.widened(step), slots=new.slots, settled=new.slots)
            for leaf, new in zip(leaves, outcomes, strict=True)
        ]
        moves = kernel.finish(hyper, step, settled, log)
        outcomes = [outcome(step, *pair, apply) for pair in zip(leaves, moves, strict=True)]
    return outcomes, log.astype(jnp.float32) if rule.logged_field else None


def _flags(kernel: Kernel, step: Step, leaf: Stored) -> int:
    bits = (
        leaf.master is not None,
        leaf.grad_ids is not None,
        leaf.masks["weight_decay_mask"] and not is_known(step.weight_decay, 0),
        kernel.selecting_mask is not None and leaf.masks[kernel.selecting_mask],
    )
    return sum(bit << position for position, bit in enumerate(bits))
