"""Batch normalization, as a function from running statistics to new ones."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.base.arguments import FRACTION, NON_NEGATIVE, as_dtype, flag, number
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import AxisName, Scalar
from jaxopt_kernels._src.norm.moments import Batch, Moments
from jaxopt_kernels._src.norm.normalize import by_batch, by_statistics


class BatchNormStats(NamedTuple):
    """The mean and variance of each channel: running statistics, or those of one batch."""

    mean: jax.Array
    var: jax.Array


def batch_norm_init(num_features: int, dtype: DTypeLike = jnp.float32) -> BatchNormStats:
    """Running statistics for a layer that has seen no batch.

    Args:
        num_features: The number of channels.
        dtype: float32 or float64.

    Returns:
        A `BatchNormStats` with mean 0 and variance 1.

    >>> import jaxopt_kernels as jk
    >>> jk.batch_norm_init(2).var.tolist()
    [1.0, 1.0]
    """
    if not hasattr(num_features, "__index__") or num_features < 0:
        raise ValueError(f"num_features must be the number of channels, got {num_features!r}.")
    check_stats_dtype("dtype", jnp.dtype(dtype))
    return BatchNormStats(jnp.zeros(num_features, dtype), jnp.ones(num_features, dtype))


@jax.named_scope("batch_statistics")
def batch_statistics(
    x: ArrayLike, *, axis: int = -1, mask: ArrayLike | None = None, axis_name: AxisName = None
) -> tuple[jax.Array, jax.Array]:
    """The mean and biased variance of each channel. The arguments are those of `batch_norm`.

    Returns:
        Two vectors, in float32 or wider. Both are 0 for a channel without samples.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> mean, var = jk.batch_statistics(jnp.array([[9999.0], [10001.0]]))
    >>> mean.tolist(), var.tolist()
    ([10000.0], [1.0])
    """
    moments = Batch(x, axis, mask, axis_name).moments()
    return moments.mean.ravel(), moments.var.ravel()


@overload
def batch_norm(
    *args: Any, return_batch_stats: Literal[False] = False, **options: Any
) -> tuple[jax.Array, BatchNormStats]: ...


@overload
def batch_norm(
    *args: Any, return_batch_stats: Literal[True], **options: Any
) -> tuple[jax.Array, BatchNormStats, BatchNormStats]: ...


@jax.named_scope("batch_norm")  # type: ignore[misc]
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    stats: BatchNormStats,
    *,
    training: bool,
    update_rate: ArrayLike = 0.1,
    eps: ArrayLike = 1e-5,
    axis: int = -1,
    unbiased_running_var: bool = False,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    backend: str = "auto",
    return_batch_stats: bool = False,
) -> tuple[Any, ...]:
    """y = scale·(x - mean) / √(var + eps) + bias, for each channel.

    See Ioffe and Szegedy, "Batch normalization: accelerating deep network training by reducing
    internal covariate shift" (2015).

    Args:
        x: The input, of rank 2 or more. With an `axis_name` it may be one sample of rank 1.
        scale: One factor for each channel, or None.
        bias: One offset for each channel, or None.
        stats: The running statistics, from `batch_norm_init` or an earlier call.
        training: If True, normalize by the batch's mean and biased variance over all axes but
            `axis`, and move the running statistics. If False, normalize by the running statistics.
        update_rate: running = (1 - update_rate)·running + update_rate·batch.
        eps: Added to the variance.
        axis: The channel axis.
        unbiased_running_var: Feed the running variance with var·n/(n - 1), as PyTorch does.
        mask: Booleans of x's rank that broadcast to it. Positions that are False count for
            nothing, give y = 0 and get no gradient.
        axis_name: The mapped axis over which the batch is split.
        backend: "auto" for a native kernel where one applies, "xla" for none, or "native" to raise
            where none does.
        return_batch_stats: Also return the batch's mean and biased variance, which can be
            differentiated. Training has them anyway; otherwise they are measured for the purpose.

    Returns:
        `y, stats`, or with `return_batch_stats`, `y, stats, batch_stats`. y has x's dtype. `stats`
            are the new running statistics, which carry no gradient. A channel whose batch is empty
            or not finite keeps its running statistics.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> x, stats = jnp.array([[1.0], [3.0]]), jk.batch_norm_init(1)
    >>> y, stats = jk.batch_norm(x, None, None, stats, training=True)
    >>> print(y.ravel().round(3), stats.mean)
    [-1.  1.] [0.2]
    """
    dispatch.check_backend(backend)
    batch = Batch(x, axis, mask, axis_name)
    rate = number("update_rate", update_rate, FRACTION)
    epsilon = as_dtype(number("eps", eps, NON_NEGATIVE), batch.values.dtype)
    unbiased = flag("unbiased_running_var", unbiased_running_var)
    returns_moments = flag("return_batch_stats", return_batch_stats)
    stats = as_stats(stats)
    for name, array in stats._asdict().items():
        check_stats_dtype(f"stats.{name}", array.dtype)
        batch.check_channels(f"stats.{name}", array)

    gain = None if scale is None else batch.per_channel("scale", scale)
    shift = None if bias is None else batch.per_channel("bias", bias)
    numbers = gain, shift, jnp.asarray(epsilon, batch.values.dtype)
    if flag("training", training):
        y, moments = by_batch(batch, numbers, backend, returns_moments)
        stats = _advance(stats, moments, rate, unbiased)
    else:
        mean, var = (batch.per_channel(f"stats.{k}", x) for k, x in stats._asdict().items())
        y = by_statistics(batch, numbers, mean, var, backend)
    if not returns_moments:
        return y, lax.stop_gradient(stats)
    moments = moments if training else batch.moments()
    return y, lax.stop_gradient(stats), BatchNormStats(moments.mean.ravel(), moments.var.ravel())


def as_stats(stats: object) -> BatchNormStats:
    if not isinstance(stats, tuple | list) or len(stats) != 2:
        fix = "Make one with batch_norm_init."
        if isinstance(stats, Mapping):
            fix = 'To keep these statistics, pass jk.BatchNormStats(stats["mean"], stats["var"]).'
        raise TypeError(
            f"stats must be a BatchNormStats(mean, var), got {type(stats).__name__}. {fix}"
        )
    return BatchNormStats(*map(jnp.asarray, stats))


def check_stats_dtype(name: str, dtype: jnp.dtype) -> None:
    if dtype not in (jnp.float32, jnp.float64):
        raise TypeError(
            f"{name} must be float32 or float64, got {dtype}: in 16 bits a running average stops "
            "moving. Keep the statistics in float32; x may have any precision."
        )


def _advance(
    stats: BatchNormStats, moments: Moments, rate: Scalar, unbiased: bool
) -> BatchNormStats:
    mean, var, n = (lax.stop_gradient(x).ravel() for x in (moments.mean, moments.var, moments.n))
    if unbiased:
        var = var * (n / jnp.maximum(n - 1, 1))
    usable = (n > 0) & jnp.isfinite(mean) & jnp.isfinite(var)

    def blend(running: jax.Array, batch: jax.Array, where: jax.Array) -> jax.Array:
        weight = as_dtype(rate, running.dtype)
        batch, where = sharded_like(batch, running), sharded_like(where, running)
        return jnp.where(
            where, (1 - weight) * running + weight * batch.astype(running.dtype), running
        )

    # One sample says nothing about an unbiased variance.
    has_variance = usable & (n > 1) if unbiased else usable
    return BatchNormStats(blend(stats.mean, mean, usable), blend(stats.var, var, has_variance))
