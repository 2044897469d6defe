"""A layer that stands in for `flax.linen.BatchNorm`. Importing this module imports flax."""

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.norm import layer_parts

__all__ = ["BatchNorm"]


class BatchNorm(linen.BatchNorm):
    """`linen.BatchNorm`, computed by `jk.batch_norm`.

    Arguments and variables are flax's: `momentum` is the share of the running statistics that is
    kept, and a `mask` selects what the statistics count without zeroing the output. Statistics are
    in float32 or wider and free of cancellation, whatever `force_float32_reductions` and
    `use_fast_variance` say. A channel whose batch is empty or not finite keeps its running
    statistics. `axis_index_groups` is refused.

    Attributes:
        unbiased_running_var: Feed the running variance with var·n/(n - 1), as PyTorch does.
        backend: As in `jk.batch_norm`.

    >>> import jax, jax.numpy as jnp
    >>> from jaxopt_kernels.interop.linen import BatchNorm
    >>> layer, x = BatchNorm(use_running_average=False, momentum=0.75), jnp.array([[1.0], [3.0]])
    >>> y, new = layer.apply(layer.init(jax.random.key(0), x), x, mutable="batch_stats")
    >>> print(y.ravel().round(3), new["batch_stats"]["mean"])
    [-1.  1.] [0.5]
    """

    unbiased_running_var: bool = False
    backend: str = "auto"

    @linen.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Normalizes x and, unless the running average is used, moves the running statistics."""
        training = not linen.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        x, options = jnp.asarray(x), layer_parts.flax_options(self)
        axes = layer_parts.channel_axes(self.axis, x)
        shape = [x.shape[i] for i in axes]
        wide = jnp.float32 if self.force_float32_reductions else compute_dtype(self.param_dtype)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, wide)
        var = self.variable("batch_stats", "var", jnp.ones, shape, wide)
        scale = bias = None
        if self.use_scale:
            scale = self.param("scale", self.scale_init, shape, self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)
        if self.is_initializing():  # The mapped axis need not exist yet.
            options["axis_name"] = None
        y, running = layer_parts.normalize(
            x,
            (scale, bias),
            (mean.value, var.value),
            training=training,
            axes=axes,
            dtype=self.dtype or jnp.result_type(*jax.tree.leaves((x, scale, bias)), float),
            mask=mask,
            **options,
        )
        if training and not self.is_initializing():
            mean.value, var.value = running
        return y
