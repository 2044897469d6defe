"""Folding batch norm into the linear layer before it, for inference."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.arguments import NON_NEGATIVE, as_dtype, number
from jaxopt_kernels._src.base.arrays import real_array
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.norm.batch_norm import BatchNormStats, as_stats
from jaxopt_kernels._src.norm.normalize import gain_and_shift

_AXES = (
    "Pass the axis of its output channels: axis=-1 in flax, axis=0 in equinox and PyTorch, but "
    "axis=1 for PyTorch's ConvTranspose, one group at a time, and axis=-2 for flax's with "
    "transpose_kernel."
)


def fold_batch_norm(
    kernel: ArrayLike,
    kernel_bias: ArrayLike | None,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    stats: BatchNormStats,
    *,
    eps: ArrayLike = 1e-5,
    axis: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The weights of one convolution or dense layer that does the work of the batch norm after it.

    With k = scale / √(var + eps), the kernel becomes k·kernel and its bias becomes
    k·(kernel_bias - mean) + bias. See Jacob et al., "Quantization and training of neural networks
    for efficient integer-arithmetic-only inference" (2018).

    Args:
        kernel: The weights of the convolution or dense layer.
        kernel_bias: That layer's bias, or None. It may have further axes of length 1.
        scale: Batch norm's scale, or None.
        bias: Batch norm's bias, or None.
        stats: Batch norm's running statistics.
        eps: Batch norm's eps.
        axis: The kernel's axis of output channels: -1 in flax, and 0 in equinox and PyTorch. It is
            1 for PyTorch's `ConvTranspose`, and -2 for flax's with `transpose_kernel`. By default
            it is -1, and a kernel is refused if its first or a spatial axis is as long as that.

    Returns:
        The new kernel and bias, with the shapes and dtypes of the old ones. If there was no bias,
            the new one is a vector in the kernel's dtype. For equinox, whose convolutions need
            another shape, use `interop.equinox.fold_batch_norm`.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> stats = jk.BatchNormStats(mean=jnp.array([1.0]), var=jnp.array([4.0]))
    >>> kernel, bias = jk.fold_batch_norm(jnp.array([[2.0], [6.0]]), None, None, None, stats, eps=0)
    >>> kernel.tolist(), bias.tolist()
    ([[1.0], [3.0]], [-0.5])
    """
    kernel, stats = _floats("kernel", kernel), as_stats(stats)
    if axis is None:
        _refuse_ambiguous(kernel.shape, stats.mean.size)
        axis = -1
    if not hasattr(axis, "__index__") or not -kernel.ndim <= axis < kernel.ndim:
        raise ValueError(
            f"axis must be the index of the output channels in the kernel's shape {kernel.shape}, "
            f"got {axis!r}."
        )
    channels, wide = kernel.shape[axis], compute_dtype(kernel.dtype, stats.var.dtype)

    def vector(name: str, value: ArrayLike) -> jax.Array:
        array = real_array(name, value)
        if array.size != channels or channels not in array.shape:
            raise ValueError(
                f"{name} has shape {array.shape}, but the kernel of shape {kernel.shape} has "
                f"{channels} channels on axis {axis}. Is this the batch norm that follows the "
                f"layer? {_AXES}"
            )
        return array.astype(wide).ravel()

    mean, var = vector("stats.mean", stats.mean), vector("stats.var", stats.var)
    numbers = (
        None if scale is None else vector("scale", scale),
        None if bias is None else vector("bias", bias),
        jnp.asarray(as_dtype(number("eps", eps, NON_NEGATIVE), wide), wide),
    )
    gain, shift = gain_and_shift(var, numbers)
    old_bias = _floats(
        "kernel_bias", jnp.zeros(channels, kernel.dtype) if kernel_bias is None else kernel_bias
    )
    new_bias = gain * (vector("kernel_bias", old_bias) - mean) + shift
    others = [i for i in range(kernel.ndim) if i != axis % kernel.ndim]
    new_kernel = kernel.astype(wide) * jnp.expand_dims(gain, others)
    return new_kernel.astype(kernel.dtype), new_bias.reshape(old_bias.shape).astype(old_bias.dtype)


def _refuse_ambiguous(shape: tuple[int, ...], channels: int) -> None:
    # A flax convolution often has as many inputs as outputs, and keeps them on axis -2.
    rivals = shape[:-2] if len(shape) > 2 else shape[:-1]
    if channels > 1 and channels in rivals and shape[-1] == channels:
        raise ValueError(
            f"The {channels} channels could lie on axis {rivals.index(channels)} or on the last "
            f"axis of the kernel of shape {shape}. {_AXES}"
        )


def _floats(name: str, value: ArrayLike) -> jax.Array:
    array = real_array(name, value)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(jnp.float32)
