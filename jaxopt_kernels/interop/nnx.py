"""A layer that stands in for `flax.nnx.BatchNorm`. Importing this module imports flax."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.base.arguments import flag
from jaxopt_kernels._src.norm import layer_parts

__all__ = ["BatchNorm"]


class BatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm`, computed by `jk.batch_norm`.

    Arguments, attributes and state are flax's: `momentum` is the share of the running statistics
    that is kept, and a `mask` selects what the statistics count without zeroing the output.
    The variance is free of cancellation whatever `use_fast_variance` says, and a channel whose
    batch is empty or not finite keeps its running statistics. `axis_index_groups` is refused.

    Args:
        num_features: The number of channels.
        unbiased_running_var: Feed the running variance with var·n/(n - 1), as PyTorch does.
        backend: As in `jk.batch_norm`.
        **kwargs: Those of `nnx.BatchNorm`, `rngs` included.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> from jaxopt_kernels.interop.nnx import BatchNorm
    >>> layer = BatchNorm(1, momentum=0.75, rngs=nnx.Rngs(0))
    >>> print(layer(jnp.array([[1.0], [3.0]])).ravel().round(3), layer.mean[...])
    [-1.  1.] [0.5]
    """

    def __init__(
        self,
        num_features: int,
        *,
        unbiased_running_var: bool = False,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(num_features, **kwargs)
        self.unbiased_running_var = flag("unbiased_running_var", unbiased_running_var)
        dispatch.check_backend(backend)
        self.backend = backend
        layer_parts.flax_options(self)

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Normalizes x and, unless the running average is used, moves the running statistics."""
        training = self._is_training(use_running_average)
        running = self.mean[...], self.var[...]
        scale, bias = (None if p is None else p[...] for p in (self.scale, self.bias))
        # The statistics stay wide: float16 cannot hold the variance of values above 256.
        inputs, _, _, scale, bias = self.promote_dtype(
            (jnp.asarray(x), *running, scale, bias), dtype=self.dtype
        )
        axes = layer_parts.channel_axes(self.axis, inputs)
        if len(axes) > 1:
            raise ValueError(
                f"axis is {self.axis}, but the statistics of an nnx layer have one axis. Reshape x "
                "so that its channels lie on one."
            )
        y, running = layer_parts.normalize(
            inputs,
            (scale, bias),
            running,
            training=training,
            axes=axes,
            dtype=self.dtype or jnp.result_type(*jax.tree.leaves((inputs, scale, bias))),
            mask=mask,
            **layer_parts.flax_options(self),
        )
        if training:
            self.mean[...], self.var[...] = running
        return y

    def _is_training(self, use_running_average: bool | None) -> bool:
        choice = self.use_running_average if use_running_average is None else use_running_average
        if choice is None:
            raise ValueError(
                "use_running_average is not set. Pass it to the constructor or to the call, or "
                "set it with model.train(), model.eval() or nnx.view."
            )
        return not choice
