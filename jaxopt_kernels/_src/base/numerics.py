"""Arithmetic that stays finite at zero, in value and in derivative."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._src.base.types import Scalar


def square(x: jax.Array) -> jax.Array:
    """|x|², which is real."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """A square root whose derivative at 0 is 0."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = sqrt(*primals)
    return root, tangents[0] * divide_or_zero(0.5, root)


def divide_or_zero(numerator: Scalar, denominator: jax.Array) -> jax.Array:
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def divide(numerator: jax.Array, denominator: jax.Array, eps: Scalar) -> jax.Array:
    """Divides by something that holds `eps`. Only an eps that may be 0 pays for 0/0 = 0."""
    if isinstance(eps, float) and eps >= np.finfo(np.float32).tiny:
        return numerator / denominator
    return divide_or_zero(numerator, denominator)


def one_minus_power(base: Scalar, exponent: jax.Array) -> jax.Array:
    """1 - base**exponent. Written directly, it loses four digits for a base of 0.999."""
    if isinstance(base, float):
        return -jnp.expm1(exponent * math.log(base)) if base else jnp.ones_like(exponent)
    small = base < 0.5
    near_one = -jnp.expm1(exponent * jnp.log(jnp.where(small, 0.5, base)))
    return jnp.where(small, 1 - base**exponent, near_one)
