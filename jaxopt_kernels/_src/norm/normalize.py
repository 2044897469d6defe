"""Normalizing a checked batch, and the derivative of that for the native passes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.choice import with_transpose
from jaxopt_kernels._src.backend.placement import placement_of
from jaxopt_kernels._src.base.numerics import divide_or_zero, sqrt
from jaxopt_kernels._src.base.types import PyTree
from jaxopt_kernels._src.norm.moments import Batch, Moments, nan_if_overflowed
from jaxopt_kernels._src.norm.passes import SUBJECT, Passes, affine

# Scale, bias and eps.
Numbers = tuple[jax.Array | None, jax.Array | None, jax.Array]


def by_batch(
    batch: Batch, numbers: Numbers, backend: str, moments_are_results: bool
) -> tuple[jax.Array, Moments]:
    if passes := _native_passes(batch, numbers, backend, is_shared=batch.axis_name is not None):
        passes = dataclasses.replace(passes, moments_are_results=moments_are_results)
        return _by_batch_natively(passes, batch.x, numbers)
    moments = batch.moments()
    line = _batch_line(moments.residual, moments.var, numbers)
    return _affine(batch, moments.pivot, *line), moments


def by_statistics(
    batch: Batch, numbers: Numbers, mean: jax.Array, var: jax.Array, backend: str
) -> jax.Array:
    line = gain_and_shift(var, numbers)
    if passes := _native_passes(batch, line, backend):
        return passes.affine(batch.x, mean, *line)
    return _affine(batch, mean, *line)


def gain_and_shift(var: jax.Array, numbers: Numbers) -> tuple[jax.Array, jax.Array]:
    """The gain and shift of x - mean."""
    scale, bias, eps = numbers
    gain = divide_or_zero(1.0 if scale is None else scale, sqrt(var + eps))
    return gain, jnp.zeros_like(gain) if bias is None else bias


def _batch_line(
    residual: jax.Array, var: jax.Array, numbers: Numbers
) -> tuple[jax.Array, jax.Array]:
    """The gain and shift of x - pivot. In this form, the backward pass needs only two sums."""
    gain, shift = gain_and_shift(nan_if_overflowed(var), numbers)
    return gain, shift - residual * gain


def _affine(batch: Batch, pivot: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return batch.masked(affine(batch.values, pivot, gain, shift)).astype(batch.dtype)


def _native_passes(
    batch: Batch, others: PyTree, backend: str, is_shared: bool = False
) -> Passes | None:
    x = batch.x
    obstacles = {
        f"it is {x.dtype}.": x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16),
        "it is empty.": x.size == 0,
        "it has a mask.": batch.mask is not None,
        "it has an axis_name.": is_shared,
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        dispatch.fall_back(backend, SUBJECT, reason)
        return None
    native = dispatch.use_native(backend, SUBJECT, placement_of(jax.tree.leaves((x, others))))
    return Passes(x.shape, batch.axis, backend) if native else None


def _forward(passes: Passes, x: jax.Array, numbers: Numbers) -> tuple[jax.Array, Moments]:
    moments = passes.moments(x)
    line = _batch_line(moments.residual, moments.var, numbers)
    return passes.affine(x, moments.pivot, *line), moments


_by_batch_natively = jax.custom_jvp(_forward, nondiff_argnums=(0,))


@_by_batch_natively.defjvp
def _forward_jvp(passes: Passes, primals: PyTree, tangents: PyTree) -> PyTree:
    y, moments = _forward(passes, *primals)
    linear, transpose = (functools.partial(rule, passes) for rule in (_push_forward, _pull_back))
    forward_mode = dispatch.OnXla(passes.backend, f"the forward-mode derivative of {SUBJECT}")
    y_dot = with_transpose(
        forward_mode, linear, transpose, fixed=(*primals, moments), moving=tangents
    )
    moments_dot = jax.tree.map(jnp.zeros_like, moments)
    if passes.moments_are_results:
        residual_dot, var_dot = _moments_dot(passes, primals[0], moments, tangents[0])
        moments_dot = moments_dot._replace(residual=residual_dot, var=var_dot)
    return (y, moments), (y_dot, moments_dot)


def _moments_dot(
    passes: Passes, x: jax.Array, moments: Moments, x_dot: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The derivatives of the residual and the variance."""
    deviation, x_dot = jnp.float32(x) - moments.pivot - moments.residual, jnp.float32(x_dot)
    return passes.total(x_dot) / passes.n, 2 * passes.total(deviation * x_dot) / passes.n


def _push_forward(passes: Passes, fixed: PyTree, tangents: PyTree) -> jax.Array:
    (x, numbers, moments), (x_dot, numbers_dot) = fixed, tangents
    offset, x_dot = jnp.float32(x) - moments.pivot, jnp.float32(x_dot)
    (gain, _), (gain_dot, shift_dot) = jax.jvp(
        _batch_line,
        (moments.residual, moments.var, numbers),
        (*_moments_dot(passes, x, moments, x_dot), numbers_dot),
    )
    return (x_dot * gain + offset * gain_dot + shift_dot).astype(x.dtype)


def _pull_back(passes: Passes, fixed: PyTree, dy: jax.Array, wanted: list[bool]) -> PyTree:
    x, numbers, moments = fixed
    (gain, _), through_line = jax.vjp(_batch_line, moments.residual, moments.var, numbers)
    d_residual, d_var, d_numbers = through_line(passes.cotangent_sums(x, dy, moments.pivot))
    slope = 2 * d_var / passes.n
    level = d_residual / passes.n - slope * moments.residual
    return passes.affine(x, moments.pivot, slope, level, dy, gain), d_numbers
