"""Normalizing a checked batch, and the derivative of that for the native passes."""

import functools

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.choice import with_transpose
from jaxopt_kernels._src.backend.placement import placement_of
from jaxopt_kernels._src.base.numerics import divide_or_zero, sqrt
from jaxopt_kernels._src.base.types import AxisName, PyTree
from jaxopt_kernels._src.norm.moments import Batch, Moments
from jaxopt_kernels._src.norm.passes import SUBJECT, Passes, affine

# Scale, bias and eps.
Numbers = tuple[jax.Array | None, jax.Array | None, jax.Array]


def by_batch(
    batch: Batch, numbers: Numbers, axis_name: AxisName, backend: str
) -> tuple[jax.Array, Moments]:
    if passes := _native_passes(batch, numbers, backend, axis_name):
        return _by_batch_natively(passes, batch.x, numbers)
    moments = batch.moments(axis_name)
    return _affine(batch, moments.pivot, *_line(moments.residual, moments.var, numbers)), moments


def by_statistics(
    batch: Batch, numbers: Numbers, mean: jax.Array, var: jax.Array, backend: str
) -> jax.Array:
    line = _line(None, var, numbers)
    if passes := _native_passes(batch, line, backend):
        return passes.affine(batch.x, mean, *line)
    return _affine(batch, mean, *line)


def _line(
    residual: jax.Array | None, var: jax.Array, numbers: Numbers
) -> tuple[jax.Array, jax.Array]:
    """The gain and shift of x - pivot. In this form, the backward pass needs only two sums."""
    scale, bias, eps = numbers
    gain = divide_or_zero(1.0 if scale is None else scale, sqrt(var + eps))
    shift = jnp.zeros_like(gain) if bias is None else bias
    return gain, shift if residual is None else shift - residual * gain


def _affine(batch: Batch, pivot: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return batch.masked(affine(batch.values, pivot, gain, shift)).astype(batch.dtype)


def _native_passes(
    batch: Batch, others: PyTree, backend: str, axis_name: AxisName = None
) -> Passes | None:
    x = batch.x
    obstacles = {
        f"it is {x.dtype}.": x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16),
        "it is empty.": x.size == 0,
        "it has a mask.": batch.mask is not None,
        "it has an axis_name.": axis_name is not None,
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        dispatch.fall_back(backend, SUBJECT, reason)
        return None
    native = dispatch.use_native(backend, SUBJECT, placement_of(jax.tree.leaves((x, others))))
    return Passes(x.shape, batch.axis, backend) if native else None


def _forward(passes: Passes, x: jax.Array, numbers: Numbers) -> tuple[jax.Array, Moments]:
    moments = passes.moments(x)
    return passes.affine(x, moments.pivot, *_line(moments.residual, moments.var, numbers)), moments


_by_batch_natively = jax.custom_jvp(_forward, nondiff_argnums=(0,))


@_by_batch_natively.defjvp
def _forward_jvp(passes: Passes, primals: PyTree, tangents: PyTree) -> PyTree:
    y, moments = _forward(passes, *primals)
    linear, transpose = (functools.partial(rule, passes) for rule in (_push_forward, _pull_back))
    forward_mode = dispatch.OnXla(passes.backend, f"the forward-mode derivative of {SUBJECT}")
    y_dot = with_transpose(
        forward_mode, linear, transpose, fixed=(*primals, moments), moving=tangents
    )
    # Callers use the moments for the running statistics alone, which carry no gradient.
    return (y, moments), (y_dot, jax.tree.map(jnp.zeros_like, moments))


def _push_forward(passes: Passes, fixed: PyTree, tangents: PyTree) -> jax.Array:
    (x, numbers, moments), (x_dot, numbers_dot) = fixed, tangents
    offset, x_dot = jnp.float32(x) - moments.pivot, jnp.float32(x_dot)
    residual_dot = passes.total(x_dot) / passes.n
    var_dot = 2 * passes.total((offset - moments.residual) * x_dot) / passes.n
    (gain, _), (gain_dot, shift_dot) = jax.jvp(
        _line, (moments.residual, moments.var, numbers), (residual_dot, var_dot, numbers_dot)
    )
    return (x_dot * gain + offset * gain_dot + shift_dot).astype(x.dtype)


def _pull_back(passes: Passes, fixed: PyTree, dy: jax.Array, wanted: list[bool]) -> PyTree:
    x, numbers, moments = fixed
    (gain, _), through_line = jax.vjp(_line, moments.residual, moments.var, numbers)
    d_residual, d_var, d_numbers = through_line(passes.cotangent_sums(x, dy, moments.pivot))
    slope = 2 * d_var / passes.n
    level = d_residual / passes.n - slope * moments.residual
    return passes.affine(x, moments.pivot, slope, level, dy, gain), d_numbers
