"""The three passes over a batch, on XLA and in batch_norm.cc. Channel vectors have x's rank."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.backend import dispatch, library
from jaxopt_kernels._src.norm.moments import Batch, Moments

SUBJECT = "batch_norm on x"


def affine(x: jax.Array, pivot: jax.Array, gain: jax.Array, shift: jax.Array) -> jax.Array:
    return (x - pivot) * gain + shift


@dataclasses.dataclass(frozen=True)
class Passes:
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
            y = affine(x, pivot, gain, shift)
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
        return dispatch.call(backend, SUBJECT, in_kernel, on_xla, *arrays)
