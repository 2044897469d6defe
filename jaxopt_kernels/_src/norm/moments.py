"""A batch with a channel axis and a mask, and its mean and variance."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.arrays import boolean_mask, real_array
from jaxopt_kernels._src.base.collectives import split_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.base.types import AxisName


class Moments(NamedTuple):
    """Statistics of each channel, at x's rank. pivot + residual is the mean, unrounded."""

    pivot: jax.Array
    residual: jax.Array
    var: jax.Array
    n: jax.Array

    @property
    def mean(self) -> jax.Array:
        return self.pivot + self.residual


def nan_if_overflowed(var: jax.Array) -> jax.Array:
    """An infinite variance would give y = bias and finite gradients, and so hide a divergence."""
    return jnp.where(jnp.isinf(var), jnp.nan, var)


class Batch:
    """A checked input. `values` is x in float32 or wider, and 0 wherever it is masked."""

    def __init__(
        self, x: ArrayLike, axis: int, mask: ArrayLike | None, axis_name: AxisName = None
    ) -> None:
        x = real_array("x", x)
        if x.ndim < (2 if axis_name is None else 1):
            raise ValueError(
                f"x must have a batch axis and a channel axis, got shape {x.shape}. For one "
                "channel, pass x[:, None]; for one sample, x[None], or the axis_name of its vmap."
            )
        if not hasattr(axis, "__index__") or not -x.ndim <= axis < x.ndim:
            raise ValueError(
                f"axis must be the index of the channel axis in x's shape {x.shape}, got {axis!r}."
            )
        self.axis, self.axis_name = int(axis) % x.ndim, axis_name
        self.batch_axes = tuple(i for i in range(x.ndim) if i != self.axis)
        self.dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.dtype(jnp.float32)
        self.mask = None if mask is None else boolean_mask("mask", mask, x.shape)
        self.x = x.astype(self.dtype)
        self.values = self.masked(x.astype(compute_dtype(x.dtype)))

    def masked(self, x: jax.Array) -> jax.Array:
        return x if self.mask is None else jnp.where(self.mask, x, 0)

    def check_channels(self, name: str, array: jax.Array) -> None:
        shape = self.values.shape
        if array.shape == (shape[self.axis],):
            return
        fitting = [f"axis={i}" for i, size in enumerate(shape) if (size,) == array.shape]
        fix = f"Pass {' or '.join(fitting)} if the channels lie there." if fitting else ""
        raise ValueError(
            f"{name} has shape {array.shape}, but x of shape {shape} has {shape[self.axis]} "
            f"channels on axis {self.axis}. {fix or 'It needs one value for each channel.'}"
        )

    def per_channel(self, name: str, value: ArrayLike) -> jax.Array:
        """A vector over channels, shaped and typed to meet `values`."""
        array = real_array(name, value)
        self.check_channels(name, array)
        return jnp.expand_dims(array.astype(self.values.dtype), self.batch_axes)

    def moments(self) -> Moments:
        x = self.values
        shards = split_axes(self.axis_name, x)
        count = lax.psum(self._local_count(), shards)

        def average(terms: jax.Array) -> jax.Array:
            total = lax.psum(terms.sum(self.batch_axes, keepdims=True), shards)
            return total / jnp.maximum(count, 1)

        # Two passes: the second measures from the first one's mean, and finds its rounding error.
        pivot = lax.stop_gradient(average(x))
        offset = self.masked(x - pivot)
        residual = average(offset)
        var = average(offset * offset) - residual * residual
        return Moments(pivot, residual, jnp.where(var < 0, 0, var), count)

    def _local_count(self) -> jax.Array:
        x = self.values
        if self.mask is None:
            return jnp.full((1,) * x.ndim, math.prod(x.shape[i] for i in self.batch_axes), x.dtype)
        repeats = math.prod(x.shape[i] for i in self.batch_axes if self.mask.shape[i] == 1)
        return self.mask.sum(self.batch_axes, x.dtype, keepdims=True) * float(repeats)
