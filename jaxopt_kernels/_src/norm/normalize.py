"""Normalizing a checked batch, and the derivative of that for the native passes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.choice import with_transpose
from jaxopt_kernels._src.base.collectives import AxisName
from jaxopt_kernels._src.base.numerics import divide_or_zero, sqrt
from jaxopt_kernels._src.norm.moments import Batch, Moments
from jaxopt_kernels._src.norm.passes import Passes

# Scale, bias and eps.
Numbers = tuple[jax.Array | None, jax.Array | None, jax.Array]


def by_batch(
    batch: Batch, numbers: Numbers, axis_name: AxisName, backend: str
) -> tuple[jax.Array, Moments]:
    if passes := _native_passes(batch, numbers, backend, applies=axis_name is None):
        return _by_batch_natively(passes, batch.x, numbers)
    moments = batch.moments(axis_name)
    return _affine(batch, moments.pivot, *_line(moments.residual, moments.var, numbers)), moments


def by_statistics(
    batch: Batch, numbers: Numbers, mean: jax.Array, var: jax.Array, backend: str
) -> jax.Array:
    line = _line(None, var, numbers)
    if passes := _native_passes(batch, line, backend, applies=True):
        return passes.affine(batch.x, mean, *line)
    return _affine(batch, mean, *line)


def _line(residual: jax.Array | None, var: jax.Array, numbers: Numbers) -> tuple[Any, Any]:
    """The gain and shift of x - pivot. In this form, the backward pass needs only two sums."""
    scale, bias, eps = numbers
    gain = divide_or_zero(1.0 if scale is None else scale, sqrt(var + eps))
    shift = jnp.zeros_like(gain) if bias is None else bias
    return gain, shift if residual is None else shift - residual * gain


def _affine(batch: Batch, pivot: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return batch.masked((batch.values - pivot) * gain + shift).astype(batch.dtype)


def _native_passes(batch: Batch, others: Any, backend: str, *, applies: bool) -> Passes | None:
    x = batch.x
    fits = x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) and x.size > 0 and batch.mask is None
    native = dispatch.use_native(backend, (x, others), applies=applies and fits)
    return Passes(x.shape, batch.axis, backend) if native else None


def _forward(passes: Passes, x: jax.Array, numbers: Numbers) -> tuple[jax.Array, Moments]:
    moments = passes.moments(x)
    return passes.affine(x, moments.pivot, *_line(moments.residual, moments.var, numbers)), moments


_by_batch_natively = jax.custom_jvp(_forward, nondiff_argnums=(0,))


@_by_batch_natively.defjvp
def _forward_jvp(passes: Passes, primals: Any, tangents: Any) -> Any:
    y, moments = _forward(passes, *primals)
    linear, transpose = (functools.partial(rule, passes) for rule in (_push_forward, _pull_back))
    y_dot = with_transpose(linear, transpose, fixed=(*primals, moments), moving=tangents)
    # Callers use the moments for the running statistics alone, which carry no gradient.
    return (y, moments), (y_dot, jax.tree.map(jnp.zeros_like, moments))


def _push_forward(passes: Passes, fixed: Any, tangents: Any) -> jax.Array:
    (x, numbers, moments), (x_dot, numbers_dot) = fixed, tangents
    offset, x_dot = jnp.float32(x) - moments.pivot, jnp.float32(x_dot)
    residual_dot = passes.total(x_dot) / passes.n
    var_dot = 2 * passes.total((offset - moments.residual) * x_dot) / passes.n
    (gain, _), (gain_dot, shift_dot) = jax.jvp(
        _line, (moments.residual, moments.var, numbers), (residual_dot, var_dot, numbers_dot)
    )
    return (x_dot * gain + offset * gain_dot + shift_dot).astype(x.dtype)


def _pull_back(passes: Passes, fixed: Any, dy: jax.Array, _: list[bool]) -> Any:
    x, numbers, moments = fixed
    (gain, _), through_line = jax.vjp(_line, moments.residual, moments.var, numbers)
    d_residual, d_var, d_numbers = through_line(passes.cotangent_sums(x, dy, moments.pivot))
    slope = 2 * d_var / passes.n
    level = d_residual / passes.n - slope * moments.residual
    return passes.affine(x, moments.pivot, slope, level, dy, gain), d_numbers
