"""The smooth L1 loss and its gradient: by element on XLA, and with kernels for the sum."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxopt_kernels._src.backend import dispatch, library
from jaxopt_kernels._src.backend.choice import Chooser, with_transpose
from jaxopt_kernels._src.backend.placement import placement_of
from jaxopt_kernels._src.base.arguments import NON_NEGATIVE, number
from jaxopt_kernels._src.base.arrays import boolean_mask, real_array
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import PyTree

# Below this, XLA's temporary stays in cache, and XLA can fuse what produces the predictions.
_MIN_NATIVE_SIZE = 2**16
_SUBJECT = "smooth L1"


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
        loss = _total(x, y, width)
    else:
        d = _difference(x, y)
        factors = None if weights is None else _broadcast_weights(weights, d)
        if where is not None:
            selected = jnp.broadcast_to(boolean_mask("where", where, d.shape), d.shape)
            d, factors = jax.tree.map(lambda a: jnp.where(selected, a, 0), (d, factors))
            count = jnp.maximum(jnp.sum(selected, dtype=d.dtype), 1)
        loss = _loss(d, width) if factors is None else _loss(d, width) * factors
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
    d = _difference(x, y)
    upstream = _like_predictions("cotangent", cotangent, d.shape)
    return (upstream.astype(d.dtype) * _slope(d, width)).astype(dtype)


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


def _difference(x: jax.Array, y: jax.Array) -> jax.Array:
    wide = compute_dtype(jnp.result_type(x, y, float))
    return x.astype(wide) - y.astype(wide)


def _slope(d: jax.Array, beta: jax.Array) -> jax.Array:
    quadratic = jnp.abs(d) < beta
    return jnp.where(quadratic, d / jnp.where(beta > 0, beta, 1), jnp.sign(d))


@jax.custom_jvp
def _loss(d: jax.Array, beta: jax.Array) -> jax.Array:
    size = jnp.abs(d)
    return jnp.where(size < beta, 0.5 * d * _slope(d, beta), size - 0.5 * beta)


@functools.partial(_loss.defjvp, symbolic_zeros=True)
def _loss_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    gradient = _slope(*primals)
    terms = zip(tangents, (gradient, -0.5 * gradient * gradient), strict=True)
    moving = [dot * factor for dot, factor in terms if not isinstance(dot, SymbolicZero)]
    return _loss(*primals), functools.reduce(jnp.add, moving)


def _total(x: jax.Array, y: jax.Array, beta: jax.Array) -> jax.Array:
    """The summed loss. XLA's CPU code would first write out every element's."""
    fits = x.dtype in library.FLOATS and (x.dtype, x.shape) == (y.dtype, y.shape)
    native = fits and dispatch.use_native("auto", _SUBJECT, placement_of([x, y, beta]))
    if native and x.size >= _MIN_NATIVE_SIZE:
        return _native_total(x, y, beta)
    return _xla_total(x, y, beta)


def _xla_total(x: jax.Array, y: jax.Array, beta: jax.Array) -> jax.Array:
    return _loss(_difference(x, y), beta).sum()


@jax.custom_jvp
def _native_total(*args: jax.Array) -> jax.Array:
    def in_kernel(x: jax.Array, y: jax.Array, beta: jax.Array) -> jax.Array:
        return library.call(
            "jk_smooth_l1_sum", [x, y], [beta], numbers={"beta": beta}, dtype=beta.dtype
        )[0]

    return dispatch.call("auto", _SUBJECT, in_kernel, _xla_total, *args)


@_native_total.defjvp
def _native_total_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    def in_kernel(x: jax.Array, y: jax.Array, beta: jax.Array, cotangent: jax.Array) -> jax.Array:
        numbers, options = {"beta": beta, "cotangent": cotangent}, {"sizes": (1, 1, x.size)}
        return library.call(
            "jk_smooth_l1_grad", [x, y], [x], numbers=numbers, dtype=beta.dtype, options=options
        )[0]

    def on_xla(x: jax.Array, y: jax.Array, beta: jax.Array, cotangent: jax.Array) -> jax.Array:
        return (cotangent * _slope(_difference(x, y), beta)).astype(x.dtype)

    def pull_back(args: PyTree, cotangent: jax.Array, wanted: list[bool]) -> PyTree:
        dx = dispatch.call("auto", _SUBJECT, in_kernel, on_xla, *args, cotangent)
        d_beta = cotangent * jax.grad(_xla_total, 2)(*args) if wanted[2] else 0.0
        return dx, -dx if wanted[1] else 0.0, d_beta

    def push_forward(args: PyTree, dots: PyTree) -> jax.Array:
        return jax.jvp(_xla_total, args, dots)[1]

    return _native_total(*primals), with_transpose(
        Chooser(), push_forward, pull_back, primals, tangents
    )
