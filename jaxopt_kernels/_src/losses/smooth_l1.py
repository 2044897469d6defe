"""The smooth L1 loss and its gradient."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.arguments import NON_NEGATIVE, number
from jaxopt_kernels._src.base.arrays import boolean_mask, real_array
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.losses import formula
from jaxopt_kernels._src.losses.total import total


@jax.named_scope("smooth_l1_loss")
def smooth_l1_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    beta: ArrayLike = 1.0,
    *,
    reduction: str = "none",
    where: ArrayLike | None = None,
) -> jax.Array:
    """d²/(2β) where |d| < β, and |d| - β/2 elsewhere, for d = predictions - targets.

    It is computed in float32 or wider, and returned in the inputs' dtype.

    Args:
        predictions: An array of any shape.
        targets: An array of the same shape, or a scalar.
        beta: β, where the loss turns from quadratic to linear. 0 gives the L1 loss.
        reduction: "none", "mean" or "sum".
        where: Booleans that select the elements that count, with the predictions' rank and
            broadcast to their shape. The others give no loss and no gradient, even if they are
            NaN. The mean of no elements is 0.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> jk.smooth_l1_loss(jnp.array([0.5, -3.0]), 0.0).tolist()
    [0.125, 2.5]
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}.")
    x, y, width, dtype = _checked(predictions, targets, beta)
    count: int | jax.Array = max(x.size, 1)
    if where is None and reduction != "none":
        loss = total(x, y, width)
    else:
        d = formula.difference(x, y)
        if where is not None:
            selected = jnp.broadcast_to(boolean_mask("where", where, d.shape), d.shape)
            d = jnp.where(selected, d, 0)
            count = jnp.maximum(jnp.sum(selected, dtype=d.dtype), 1)
        loss = formula.loss(d, width) if reduction == "none" else formula.loss(d, width).sum()
    return (loss / count if reduction == "mean" else loss).astype(dtype)


@jax.named_scope("smooth_l1_grad")
def smooth_l1_grad(
    predictions: ArrayLike, targets: ArrayLike, cotangent: ArrayLike, beta: ArrayLike = 1.0
) -> jax.Array:
    """The gradient for `predictions`: cotangent·d/β where |d| < β, else cotangent·sign(d).

    The gradient for `targets` is its negative. `cotangent` is the gradient for the unreduced loss:
    an array of the predictions' shape, or a scalar.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> jk.smooth_l1_grad(jnp.array([0.5, -3.0]), 0.0, 1.0).tolist()
    [0.5, -1.0]
    """
    x, y, width, dtype = _checked(predictions, targets, beta)
    d = formula.difference(x, y)
    upstream = _like_predictions("cotangent", cotangent, d.shape)
    return (upstream.astype(d.dtype) * formula.slope(d, width)).astype(dtype)


def _like_predictions(name: str, value: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    array = real_array(name, value)
    if array.shape not in (shape, ()):
        raise ValueError(
            f"{name} has shape {array.shape}, but predictions has shape {shape}. They must match, "
            f"unless {name} is a scalar: reshape one, or broadcast it yourself."
        )
    return array


def _checked(
    predictions: ArrayLike, targets: ArrayLike, beta: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array, jnp.dtype]:
    """Both arrays, β in the dtype to compute in, and the dtype to return."""
    x = real_array("predictions", predictions)
    y = _like_predictions("targets", targets, x.shape)
    dtype = jnp.result_type(x, y, float)
    return x, y, jnp.asarray(number("beta", beta, NON_NEGATIVE), compute_dtype(dtype)), dtype
