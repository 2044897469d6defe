"""Normalizing a checked batch: on XLA, or by three native passes with a derivative of their own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.backend import dispatch, library
from jaxopt_kernels._src.backend.choice import with_transpose
from jaxopt_kernels._src.backend.placement import placement_of
from jaxopt_kernels._src.base.numerics import divide_or_zero, sqrt
from jaxopt_kernels._src.base.types import PyTree
from jaxopt_kernels._src.norm.moments import Batch, Moments, nan_if_overflowed

# Scale, bias and eps.
Numbers = tuple[jax.Array | None, jax.Array | None, jax.Array]
_SUBJECT = "batch_norm on x"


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


def _line(x: jax.Array, pivot: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return (x - pivot) * gain + shift


def _affine(batch: Batch, pivot: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return batch.masked(_line(batch.values, pivot, gain, shift)).astype(batch.dtype)


@dataclasses.dataclass(frozen=True)
class Passes:
    """The passes of batch_norm.cc, each with its definition. Channel vectors have x's rank."""

    shape: tuple[int, ...]
    axis: int
    backend: str
    moments_are_results: bool = False  # If not, they need no derivative.

    @property
    def n(self) -> float:
        """The number of samples in a channel."""
        return float(math.prod(self.shape) // self.shape[self.axis])

    def total(self, x: jax.Array) -> jax.Array:
        return x.sum([i for i in range(x.ndim) if i != self.axis], keepdims=True)

    def moments(self, x: jax.Array) -> Moments:
        def on_xla(x: jax.Array) -> Sequence[jax.Array]:
            return list(Batch(x, self.axis, None).moments()[:3])

        pivot, residual, var = self._run("jk_channel_moments", on_xla, [x], vectors=3)
        return Moments(pivot, residual, var, jnp.full((1,) * x.ndim, self.n, var.dtype))

    def cotangent_sums(
        self, x: jax.Array, dy: jax.Array, pivot: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Σ dy·(x - pivot) and Σ dy."""

        def on_xla(*arrays: jax.Array) -> Sequence[jax.Array]:
            x, dy, pivot = map(jnp.float32, arrays)
            return [self.total(dy * (x - pivot)), self.total(dy)]

        name = "jk_channel_cotangent_sums"
        return tuple(self._run(name, on_xla, [x, dy, pivot], vectors=2))

    def affine(self, x: jax.Array, *others: jax.Array) -> jax.Array:
        """Of (x, pivot, gain, shift), (x - pivot)·gain + shift. A further (dy, w) adds dy·w."""

        def on_xla(*arrays: jax.Array) -> Sequence[jax.Array]:
            x, pivot, gain, shift, *extra = map(jnp.float32, arrays)
            y = _line(x, pivot, gain, shift)
            return [(y + extra[0] * extra[1] if extra else y).astype(arrays[0].dtype)]

        return self._run("jk_channel_affine", on_xla, [x, *others])[0]

    @property
    def _vector(self) -> jax.ShapeDtypeStruct:
        shape = [n if i == self.axis else 1 for i, n in enumerate(self.shape)]
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def _run(
        self,
        name: str,
        on_xla: Callable[..., Sequence[jax.Array]],
        arrays: list[jax.Array],
        vectors: int = 0,
    ) -> Sequence[jax.Array]:
        """The results are this many channel vectors, or else one array like the first."""
        before, (channels, *after) = self.shape[: self.axis], self.shape[self.axis :]
        sizes = math.prod(before), channels, math.prod(after)

        def in_kernel(*arrays: jax.Array) -> Sequence[jax.Array]:
            return library.call(
                name, arrays, [self._vector] * vectors or arrays[:1], options={"sizes": sizes}
            )

        # XLA is faster where few elements in a row share a channel, or a map has few channels.
        short = 1 < sizes[2] < 16 or (not vectors and sizes[2] == 1 and channels < 32)
        backend = "xla" if short and self.backend == "auto" else self.backend
        return dispatch.call(backend, _SUBJECT, in_kernel, on_xla, *arrays)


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
        dispatch.fall_back(backend, _SUBJECT, reason)
        return None
    native = dispatch.use_native(backend, _SUBJECT, placement_of(jax.tree.leaves((x, others))))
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
    forward_mode = dispatch.OnXla(passes.backend, f"the forward-mode derivative of {_SUBJECT}")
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
