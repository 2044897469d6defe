"""What the batch norm layers for the model libraries share."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.arguments import FRACTION, NON_NEGATIVE, number
from jaxopt_kernels._src.base.arrays import boolean_mask
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.norm.batch_norm import BatchNormStats, batch_norm

Affine = tuple[jax.Array | None, jax.Array | None]  # Scale and bias.


def flax_options(layer: Any) -> dict[str, Any]:
    """`batch_norm`'s arguments, from the attributes that linen's and nnx's layers both have."""
    if layer.axis_index_groups is not None:
        raise ValueError(
            "axis_index_groups is not supported. Give the groups a mesh axis of their own and "
            "pass it as axis_name, or keep flax's BatchNorm for this layer."
        )
    return {
        "update_rate": 1 - number("momentum", layer.momentum, FRACTION),
        "eps": number("epsilon", layer.epsilon, NON_NEGATIVE),
        "unbiased_running_var": layer.unbiased_running_var,
        "axis_name": layer.axis_name,
        "backend": layer.backend,
    }


def channel_axes(axis: Any, x: jax.Array) -> tuple[int, ...]:
    axes = np.ravel(axis).tolist()
    if not axes or not all(isinstance(i, int) and -x.ndim <= i < x.ndim for i in axes):
        raise ValueError(f"axis must name the channel axes in x's shape {x.shape}, got {axis!r}.")
    return tuple(sorted({i % x.ndim for i in axes}))


def mask_for(x: jax.Array, mask: ArrayLike | None) -> Any:
    """As in flax, a mask may have any dtype, and broadcasts from the right."""
    return (
        None if mask is None else boolean_mask("mask", jnp.array(mask, bool, ndmin=x.ndim), x.shape)
    )


def widened(stats: Any) -> BatchNormStats:
    return BatchNormStats(*(jnp.asarray(x, compute_dtype(x.dtype)) for x in stats))


def normalize(
    x: jax.Array,
    affine: Affine,
    running: Any,
    *,
    training: bool,
    axes: tuple[int, ...],
    dtype: Any,
    mask: ArrayLike | None,
    **options: Any,
) -> tuple[jax.Array, BatchNormStats]:
    """`batch_norm` with any channel axes, y in `dtype`, and flax's meaning of a mask."""
    x, mask = x.astype(jnp.promote_types(x.dtype, dtype)), mask_for(x, mask)
    running = BatchNormStats(*running) if training else widened(running)
    if len(axes) == 1 and x.ndim > 1:
        y, running = _on_one_axis(x, affine, running, training, mask, axis=axes[0], **options)
        return y.astype(dtype), running

    last = range(-len(axes), 0)
    shape = jnp.moveaxis(x, axes, last).shape

    def merged(array: jax.Array) -> jax.Array:
        moved = jnp.moveaxis(jnp.broadcast_to(array, x.shape), axes, last)
        return moved.reshape(1, *shape[: -len(axes)], math.prod(shape[-len(axes) :]))

    affine, running = jax.tree.map(jnp.ravel, (affine, running))
    y, running = _on_one_axis(
        merged(x), affine, running, training, jax.tree.map(merged, mask), **options
    )
    running = jax.tree.map(lambda vector: vector.reshape(shape[-len(axes) :]), running)
    return jnp.moveaxis(y.reshape(shape), last, axes).astype(dtype), running


def _on_one_axis(
    x: jax.Array, affine: Affine, running: BatchNormStats, training: bool, mask: Any, **options: Any
) -> tuple[Any, ...]:
    if mask is None:
        return batch_norm(x, *affine, running, training=training, **options)
    # Masked positions are normalized too, so a NaN there would reach every gradient.
    x = jnp.where(mask | jnp.isfinite(x), x, 0)
    if not training:
        return batch_norm(x, *affine, running, training=False, **options)
    y, running, batch = batch_norm(
        x, *affine, running, training=True, mask=mask, return_batch_stats=True, **options
    )
    padding, _ = batch_norm(x, *affine, batch, training=False, **options)
    return jnp.where(mask, y, padding), running
