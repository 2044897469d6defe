"""Ways of writing a step that keep XLA's CPU code fast, and free of large temporaries.

Other platforms get the plain form: XLA's GPU compiler gains nothing from these.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_kernels._src.backend.choice import Chooser, Context, Forms, Lowered, Operands, choose
from jaxopt_kernels._src.backend.placement import Layout, placement_of
from jaxopt_kernels._src.base.collectives import marked_varying, varying_axes

# A variadic reduce adds one element at a time: over 16M float32 values it is 3% off.
_BLOCK = 1024

Addends = tuple[jax.Array, ...]


def after(non_negative: jax.Array, x: jax.Array) -> jax.Array:
    """x, made to depend on another array, so that XLA computes that one first.

    XLA overwrites state in place only when everything that reads the old value must come earlier.
    """
    return _on_cpu(lambda x, y: jnp.where(y < 0, 0, x), x, non_negative)


def disguised(t: jax.Array) -> jax.Array:
    """The step's number, in a form that XLA does not take for the same.

    It would store an expression that two passes share, which costs more than computing it twice.
    """
    return _on_cpu(lambda t: jnp.maximum(t, 1), t)


def as_product(x: jax.Array, t: jax.Array) -> jax.Array:
    """x times a 1 that XLA cannot see. It adds a large product a tenth faster than a bare array."""
    if not isinstance(x, jax.core.Tracer):
        return x

    def if_large(x: jax.Array, t: jax.Array) -> jax.Array:
        if not isinstance(x.size, int) or x.size <= _BLOCK:
            return x
        return _on_cpu(lambda x, t: x * jnp.minimum(t, 1).astype(x.dtype), x, t)

    return choose(Hint(), if_large, if_large, Operands((x, t)))


class Hint(Chooser):
    """Marks an operation that returns its first operand, in a way that depends on its size.

    `lazy_rows` does not look into it, as it refuses a program that changes with a table's length.
    """


def _on_cpu(same: Callable[..., jax.Array], x: jax.Array, *others: jax.Array) -> jax.Array:
    """x or, in a program for a CPU, another way of writing it."""
    if not isinstance(x, jax.core.Tracer):
        return x
    x = marked_varying(x, varying_axes(others))
    return lax.platform_dependent(x, *others, cpu=same, default=lambda x, *_: x)


def fused_sums(
    groups: Sequence[Addends], by_slice: Sequence[bool], tables: Sequence[bool]
) -> list[Addends]:
    """Sums each array, whole or by slice of axis 0. A group's arrays share a shape and one pass."""
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(groups)):
        return _plain_sums(groups, by_slice)  # Run eagerly, nothing fuses anyway.

    def on_cpu(groups: Sequence[Addends]) -> list[Addends]:
        operands, by_row = Operands((groups, by_slice)), functools.partial(_sums_by_row, tables)
        if placement_of(operands.arrays).layout is not Layout.WHOLE:
            return by_row(groups, by_slice)
        return choose(_OnOneDevice(), _blocked_sums, by_row, operands)

    return lax.platform_dependent(groups, cpu=on_cpu, default=lambda x: _plain_sums(x, by_slice))


class _OnOneDevice(Chooser):
    """Arrays that name no mesh may still be split, by `jit` or after an export."""

    def lower(self, context: Context, values: Lowered, forms: Forms) -> Lowered | None:
        module = context.module_context
        is_alone = getattr(module.axis_context, "num_devices", None) == 1
        if is_alone and not module.lowering_parameters.for_export:
            return super().lower(context, values, forms)
        return None


def _sums_by_row(
    tables: Sequence[bool], groups: Sequence[Addends], by_slice: Sequence[bool]
) -> list[Addends]:
    """On several CPUs, blocks would cut across shards. A table's rows serve instead."""
    groups = [
        _sum_last_axis(terms) if is_table and _has_short_rows(terms[0]) else terms
        for terms, is_table in zip(groups, tables, strict=True)
    ]
    return _plain_sums(groups, by_slice)


def _has_short_rows(x: jax.Array) -> bool:
    return x.ndim > 1 and x.shape[-1] <= _BLOCK and not jax.typeof(x).sharding.spec[-1]


def _plain_sums(groups: Sequence[Addends], by_slice: Sequence[bool]) -> list[Addends]:
    return [
        tuple(jnp.sum(x, axis=range(kept, x.ndim)) for x in terms)
        for terms, kept in zip(groups, by_slice, strict=True)
    ]


def _blocked_sums(groups: Sequence[Addends], by_slice: Sequence[bool]) -> list[Addends]:
    """XLA's CPU code fuses its operands into a variadic reduce, but writes them out for a sum."""
    results = []
    for terms, kept in zip(groups, by_slice, strict=True):
        terms = tuple(lax.collapse(x, int(kept)) if x.ndim else x[None] for x in terms)
        while terms[0].shape[-1] > _BLOCK:
            terms = _sum_last_axis(tuple(map(_split_last_axis, terms)))
        results.append(_sum_last_axis(terms))
    return results


def _split_last_axis(x: jax.Array) -> jax.Array:
    if padding := -x.shape[-1] % _BLOCK:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
    return x.reshape(*x.shape[:-1], x.shape[-1] // _BLOCK, _BLOCK)


@jax.custom_jvp
def _sum_last_axis(terms: Addends) -> Addends:
    zeros = tuple(np.zeros((), x.dtype) for x in terms)
    return lax.reduce(
        terms, zeros, lambda a, b: tuple(map(operator.add, a, b)), (terms[0].ndim - 1,)
    )


@_sum_last_axis.defjvp
def _sum_last_axis_jvp(
    primals: tuple[Addends], tangents: tuple[Addends]
) -> tuple[Addends, Addends]:
    # JAX's own rule fails when only some of the terms move.
    return _sum_last_axis(*primals), tuple(dot.sum(-1) for dot in tangents[0])
