"""The smooth L1 loss and its gradient."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.arguments import NON_NEGATIVE, number
from jaxopt_kernels._src.base.arrays import boolean_mask, real_array
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.base.sharding import sharded_like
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
    weights: ArrayLike | None = None,
) -> jax.Array:
    """d²/(2β) where |d| < β, and |d| - β/2 elsewhere, for d = predictions - targets.

    See Girshick, "Fast R-CNN" (2015).

    Args:
        predictions: An array of any shape.
        targets: An array of the same shape, or a scalar.
        beta: β, where the loss turns from quadratic to linear. 0 gives the L1 loss.
        reduction: "none", "mean" or "sum".
        where: Booleans that select the elements that count, with the predictions' rank and
            broadcast to their shape. The others give no loss and no gradient, even if they are
            NaN. The mean of no elements is 0.
        weights: Factors for the elements' losses, which broadcast to the predictions' shape: one
            for each element, say, or for each coordinate on the last axis. "mean" still divides by
            the number of elements that count, those of weight 0 included.

    Returns:
        The loss, computed in float32 or wider and given in the dtype of predictions and targets.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> jk.smooth_l1_loss(jnp.array([0.5, -3.0]), 0.0).tolist()
    [0.125, 2.5]
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}.")
    x, y, width, dtype = _checked(predictions, targets, beta)
    count: int | jax.Array = max(x.size, 1)
    if where is None and weights is None and reduction != "none":
        loss = total(x, y, width)
    else:
        d = formula.difference(x, y)
        factors = None if weights is None else _broadcast_weights(weights, d)
        if where is not None:
            selected = jnp.broadcast_to(boolean_mask("where", where, d.shape), d.shape)
            d, factors = jax.tree.map(lambda a: jnp.where(selected, a, 0), (d, factors))
            count = jnp.maximum(jnp.sum(selected, dtype=d.dtype), 1)
        loss = formula.loss(d, width) if factors is None else formula.loss(d, width) * factors
        loss = loss if reduction == "none" else loss.sum()
    return (loss / count if reduction == "mean" else loss).astype(dtype)


@jax.named_scope("smooth_l1_grad")
def smooth_l1_grad(
    predictions: ArrayLike, targets: ArrayLike, cotangent: ArrayLike, beta: ArrayLike = 1.0
) -> jax.Array:
    """The gradient for `predictions`: cotangent·d/β where |d| < β, else cotangent·sign(d).

    Args:
        predictions: As in `smooth_l1_loss`.
        targets: As in `smooth_l1_loss`.
        cotangent: The gradient for the unreduced loss, times any weights: an array of the
            predictions' shape, or a scalar.
        beta: As in `smooth_l1_loss`.

    Returns:
        An array of the predictions' shape. The gradient for `targets` is its negative.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> jk.smooth_l1_grad(jnp.array([0.5, -3.0]), 0.0, 1.0).tolist()
    [0.5, -1.0]
    """
    x, y, width, dtype = _checked(predictions, targets, beta)
    d = formula.difference(x, y)
    upstream = _like_predictions("cotangent", cotangent, d.shape)
    return (upstream.astype(d.dtype) * formula.slope(d, width)).astype(dtype)


def _broadcast_weights(weights: ArrayLike, d: jax.Array) -> jax.Array:
    array = real_array("weights", weights)
    sizes = zip(array.shape[::-1], d.shape[::-1], strict=False)
    if array.ndim > d.ndim or any(ours not in (1, theirs) for ours, theirs in sizes):
        raise ValueError(
            f"weights has shape {array.shape}, which does not broadcast to the predictions' shape "
            f"{d.shape}. Shapes line up from the last axis: for one weight a row, pass "
            "weights[..., None]."
        )
    return sharded_like(jnp.broadcast_to(array.astype(d.dtype), d.shape), d)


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
