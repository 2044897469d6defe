"""Shares a tree's leaves between a native kernel and XLA."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxopt_kernels._src.core.rule import Leaf, Step
from jaxopt_kernels._src.native import dispatch

# From the optimizer's numbers, the step and some leaves, one result for each leaf.
Pass = Callable[[Any, Step, list[Leaf]], list[Any]]


class Kernel(NamedTuple):
    """A pass over leaves, as XLA defines it and in native code for those that it `handles`."""

    xla: Pass
    native: Pass
    handles: Callable[[Leaf], bool]


def run_on_leaves(kernel: Kernel, numbers: Any, step: Step, leaves: list[Leaf]) -> list[Any]:
    fits = [
        not leaf.converted and not jnp.iscomplexobj(leaf.param) and kernel.handles(leaf)
        for leaf in leaves
    ]
    if not dispatch.use_native(step.backend, applies=any(fits)):
        return kernel.xla(numbers, step, leaves)
    native = functools.partial(dispatch.call, step.backend, kernel.native, kernel.xla)
    results = {
        fit: iter(run(numbers, step, [x for x, f in zip(leaves, fits, strict=True) if f == fit]))
        for fit, run in ((True, native), (False, kernel.xla))
    }
    return [next(results[fit]) for fit in fits]
