"""The smooth L1 loss and its gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxopt_kernels._src.backend import dispatch, library
from jaxopt_kernels._src.backend.choice import with_transpose
from jaxopt_kernels._src.base.arguments import NON_NEGATIVE, number
from jaxopt_kernels._src.base.arrays import boolean_mask, real_array
from jaxopt_kernels._src.base.dtypes import compute_dtype

# Below this, XLA's temporary stays in cache, and XLA can fuse what produces the predictions.
_MIN_NATIVE_SIZE = 2**16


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
    count: Any = max(x.size, 1)
    if where is None and reduction != "none":
        loss = _total(x, y, width)
    else:
        d = _difference(x, y)
        if where is not None:
            selected = jnp.broadcast_to(boolean_mask("where", where, d.shape), d.shape)
            d = jnp.where(selected, d, 0)
            count = jnp.maximum(jnp.sum(selected, dtype=d.dtype), 1)
        loss = _loss(d, width) if reduction == "none" else _loss(d, width).sum()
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
    d = _difference(x, y)
    upstream = _like_predictions("cotangent", cotangent, d.shape)
    return (upstream.astype(d.dtype) * _slope(d, width)).astype(dtype)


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
) -> tuple[jax.Array, jax.Array, jax.Array, Any]:
    """Both arrays, β in the dtype to compute in, and the dtype to return."""
    x = real_array("predictions", predictions)
    y = _like_predictions("targets", targets, x.shape)
    dtype = jnp.result_type(x, y, float)
    return x, y, jnp.asarray(number("beta", beta, NON_NEGATIVE), compute_dtype(dtype)), dtype


def _difference(x: jax.Array, y: jax.Array) -> jax.Array:
    wide = compute_dtype(jnp.result_type(x, y, float))
    return x.astype(wide) - y.astype(wide)


def _total(x: jax.Array, y: jax.Array, beta: jax.Array) -> jax.Array:
    """The summed loss. XLA's CPU code would first write out every element's."""
    fits = x.dtype in library.FLOATS and (x.dtype, x.shape) == (y.dtype, y.shape)
    if dispatch.use_native("auto", (x, y, beta), applies=fits) and x.size >= _MIN_NATIVE_SIZE:
        return _native_total(x, y, beta)
    return _xla_total(x, y, beta)


def _xla_total(x: jax.Array, y: jax.Array, beta: jax.Array) -> jax.Array:
    return _loss(_difference(x, y), beta).sum()


@jax.custom_jvp
def _native_total(*args: jax.Array) -> jax.Array:
    def in_kernel(x: jax.Array, y: jax.Array, beta: jax.Array) -> jax.Array:
        return library.call("jk_smooth_l1_sum", [x, y, beta], [beta])[0]

    return dispatch.call("auto", in_kernel, _xla_total, *args)


@_native_total.defjvp
def _native_total_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    def in_kernel(x: jax.Array, *others: jax.Array) -> jax.Array:
        return library.call("jk_smooth_l1_grad", [x, *others], [x], [1, 1, x.size])[0]

    def on_xla(x: jax.Array, y: jax.Array, beta: jax.Array, cotangent: jax.Array) -> jax.Array:
        return (cotangent * _slope(_difference(x, y), beta)).astype(x.dtype)

    def pull_back(args: Any, cotangent: jax.Array, wanted: list[bool]) -> Any:
        dx = dispatch.call("auto", in_kernel, on_xla, *args, cotangent)
        d_beta = cotangent * jax.grad(_xla_total, 2)(*args) if wanted[2] else 0.0
        return dx, -dx if wanted[1] else 0.0, d_beta

    def push_forward(args: Any, dots: Any) -> jax.Array:
        return jax.jvp(_xla_total, args, dots)[1]

    return _native_total(*primals), with_transpose(push_forward, pull_back, primals, tangents)


def _slope(d: jax.Array, beta: jax.Array) -> jax.Array:
    quadratic = jnp.abs(d) < beta
    return jnp.where(quadratic, d / jnp.where(beta > 0, beta, 1), jnp.sign(d))


@jax.custom_jvp
def _loss(d: jax.Array, beta: jax.Array) -> jax.Array:
    size = jnp.abs(d)
    return jnp.where(size < beta, 0.5 * d * _slope(d, beta), size - 0.5 * beta)


@functools.partial(_loss.defjvp, symbolic_zeros=True)
def _loss_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    slope = _slope(*primals)
    terms = zip(tangents, (slope, -0.5 * slope * slope), strict=True)
    moving = [dot * factor for dot, factor in terms if not isinstance(dot, SymbolicZero)]
    return _loss(*primals), functools.reduce(jnp.add, moving)
