"""Chooses between two ways of writing one function for XLA, by the platform that will run it."""

from collections.abc import Callable

import jax

from jaxopt_kernels._src.backend.choice import (
    Chooser,
    Context,
    Lowered,
    Operands,
    Result,
    Tuned,
    choose,
)
from jaxopt_kernels._src.backend.placement import Layout, placement_of
from jaxopt_kernels._src.base.types import PyTree


def on_one_cpu(
    tuned: Callable[..., Result], definition: Callable[..., Result], *args: PyTree
) -> Result:
    """Takes the tuned form only for a single CPU device."""
    operands = Operands(args)
    placement = placement_of(operands.arrays)
    if placement.layout is not Layout.WHOLE:
        return definition(*args)
    return choose(_OnOneCpu(), tuned, definition, operands)


def unless_on_cpu(
    plain: Callable[..., Result], for_cpu: Callable[..., Result], *args: PyTree
) -> Result:
    """Spares other platforms what is written for XLA's CPU code, except under a transformation."""
    operands = Operands(args)
    if not any(isinstance(x, jax.core.Tracer) for x in operands.arrays):
        return plain(*args)
    return choose(_OffCpu(), plain, for_cpu, operands)


class _OffCpu(Chooser):
    def lower(self, context: Context, values: Lowered, tuned: Tuned) -> Lowered | None:
        is_cpu = "cpu" in context.module_context.platforms
        return None if is_cpu else super().lower(context, values, tuned)


class _OnOneCpu(Chooser):
    def lower(self, context: Context, values: Lowered, tuned: Tuned) -> Lowered | None:
        module = context.module_context
        is_alone = getattr(module.axis_context, "num_devices", None) == 1
        if (
            is_alone
            and tuple(module.platforms) == ("cpu",)
            and not module.lowering_parameters.for_export
        ):
            return super().lower(context, values, tuned)
        return None
