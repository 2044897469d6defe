"""Smooth L1 and its derivative, by element."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxopt_kernels._src.base.dtypes import compute_dtype


def difference(x: jax.Array, y: jax.Array) -> jax.Array:
    wide = compute_dtype(jnp.result_type(x, y, float))
    return x.astype(wide) - y.astype(wide)


def slope(d: jax.Array, beta: jax.Array) -> jax.Array:
    quadratic = jnp.abs(d) < beta
    return jnp.where(quadratic, d / jnp.where(beta > 0, beta, 1), jnp.sign(d))


@jax.custom_jvp
def loss(d: jax.Array, beta: jax.Array) -> jax.Array:
    size = jnp.abs(d)
    return jnp.where(size < beta, 0.5 * d * slope(d, beta), size - 0.5 * beta)


@functools.partial(loss.defjvp, symbolic_zeros=True)
def _loss_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    gradient = slope(*primals)
    terms = zip(tangents, (gradient, -0.5 * gradient * gradient), strict=True)
    moving = [dot * factor for dot, factor in terms if not isinstance(dot, SymbolicZero)]
    return loss(*primals), functools.reduce(jnp.add, moving)
