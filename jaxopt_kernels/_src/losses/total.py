"""The summed smooth L1 loss, with kernels for it and for its gradient."""

import jax

from jaxopt_kernels._src.backend import dispatch, library
from jaxopt_kernels._src.backend.choice import Chooser, with_transpose
from jaxopt_kernels._src.backend.placement import placement_of
from jaxopt_kernels._src.base.types import PyTree
from jaxopt_kernels._src.losses.formula import difference, loss, slope

# Below this, XLA's temporary stays in cache, and XLA can fuse what produces the predictions.
_MIN_NATIVE_SIZE = 2**16
_SUBJECT = "smooth L1"


def total(x: jax.Array, y: jax.Array, beta: jax.Array) -> jax.Array:
    """The summed loss. XLA's CPU code would first write out every element's."""
    fits = x.dtype in library.FLOATS and (x.dtype, x.shape) == (y.dtype, y.shape)
    native = fits and dispatch.use_native("auto", _SUBJECT, placement_of([x, y, beta]))
    if native and x.size >= _MIN_NATIVE_SIZE:
        return _native_total(x, y, beta)
    return _xla_total(x, y, beta)


def _xla_total(x: jax.Array, y: jax.Array, beta: jax.Array) -> jax.Array:
    return loss(difference(x, y), beta).sum()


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
        return (cotangent * slope(difference(x, y), beta)).astype(x.dtype)

    def pull_back(args: PyTree, cotangent: jax.Array, wanted: list[bool]) -> PyTree:
        dx = dispatch.call("auto", _SUBJECT, in_kernel, on_xla, *args, cotangent)
        d_beta = cotangent * jax.grad(_xla_total, 2)(*args) if wanted[2] else 0.0
        return dx, -dx if wanted[1] else 0.0, d_beta

    def push_forward(args: PyTree, dots: PyTree) -> jax.Array:
        return jax.jvp(_xla_total, args, dots)[1]

    return _native_total(*primals), with_transpose(
        Chooser(), push_forward, pull_back, primals, tangents
    )
