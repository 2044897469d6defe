"""A layer that stands in for `flax.nnx.BatchNorm`. Importing this module imports flax."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.base.arguments import FRACTION, NON_NEGATIVE, flag, number
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.norm.batch_norm import BatchNormStats, batch_norm, batch_statistics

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
        self._options()

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Normalizes x and, unless the running average is used, moves the running statistics."""
        training = self._is_training(use_running_average)
        running = BatchNormStats(self.mean[...], self.var[...])
        scale, bias = (None if p is None else p[...] for p in (self.scale, self.bias))
        inputs, mean, var, scale, bias = self.promote_dtype(
            (jnp.asarray(x), *running, scale, bias), dtype=self.dtype
        )
        dtype = self.dtype or jnp.result_type(*jax.tree.leaves((inputs, scale, bias)))
        inputs, shape = inputs.astype(jnp.promote_types(inputs.dtype, dtype)), inputs.shape
        options = self._options()
        if inputs.ndim == 1:  # One sample, as under vmap with an axis_name.
            inputs, options["axis"] = inputs[None], -1

        if training:
            batch = {"mask": _at_rank(mask, inputs.ndim), "axis_name": self.axis_name}
            y, running = batch_norm(inputs, scale, bias, running, training=True, **batch, **options)
            self.mean[...], self.var[...] = running
            if mask is None:
                return y.reshape(shape).astype(dtype)
            # flax normalizes the masked positions too, where `batch_norm` gives 0.
            mean, var = batch_statistics(inputs, axis=options["axis"], **batch)
        stats = BatchNormStats(*(s.astype(compute_dtype(s.dtype)) for s in (mean, var)))
        y, _ = batch_norm(inputs, scale, bias, stats, training=False, **options)
        return y.reshape(shape).astype(dtype)

    def _is_training(self, use_running_average: bool | None) -> bool:
        choice = self.use_running_average if use_running_average is None else use_running_average
        if choice is None:
            raise ValueError(
                "use_running_average is not set. Pass it to the constructor or to the call, or "
                "set it with model.train(), model.eval() or nnx.view."
            )
        return not choice

    def _options(self) -> dict[str, Any]:
        """`batch_norm`'s arguments, read at each call because attributes can be set later."""
        if self.axis_index_groups is not None:
            raise ValueError(
                "axis_index_groups is not supported. Give the groups a mesh axis of their own and "
                "pass it as axis_name, or keep nnx.BatchNorm for this layer."
            )
        return {
            "update_rate": 1 - number("momentum", self.momentum, FRACTION),
            "eps": number("epsilon", self.epsilon, NON_NEGATIVE),
            "axis": self.axis,
            "unbiased_running_var": self.unbiased_running_var,
            "backend": self.backend,
        }


def _at_rank(mask: ArrayLike | None, rank: int) -> Any:
    """flax lets a mask broadcast from the right."""
    return None if mask is None else jnp.array(mask, ndmin=rank)
