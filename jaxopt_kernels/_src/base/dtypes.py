"""The dtypes that arithmetic runs in, and float32 masters for 16-bit parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_kernels._src.base.sharding import sharded_like


def is_16_bit(dtype: Any) -> bool:
    return dtype in (jnp.float16, jnp.bfloat16)


def compute_dtype(*dtypes: Any) -> np.dtype:
    """The narrowest dtype from float32 up that holds all the floating-point ones given."""
    wide = [d for d in dtypes if jnp.issubdtype(d, jnp.inexact) and np.dtype(d).itemsize >= 4]
    return np.result_type(np.float32, *wide)


def real_dtype(dtype: Any) -> np.dtype:
    return jnp.finfo(dtype).dtype


def negative_zero(dtype: Any) -> np.ndarray:
    """The update that changes no bit: adding +0.0 would turn a parameter's -0.0 into +0.0."""
    return np.negative(np.zeros((), dtype))


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint16)


def trusted_weights(master: jax.Array, param: jax.Array) -> jax.Array:
    """The master where it still casts to the parameter; elsewhere the parameter was edited."""
    param = sharded_like(param, master)
    current = _bits(master.astype(param.dtype)) == _bits(param)
    return jnp.where(current, master, param.astype(master.dtype))


@jax.custom_jvp
def update_towards(master: jax.Array, param: jax.Array) -> jax.Array:
    """The float32 update that takes a 16-bit parameter to its master's cast."""
    bits = _bits(master.astype(param.dtype))
    # Widened by way of its bits, since XLA may drop a cast that is followed by its inverse.
    magnitude = lax.bitcast_convert_type(bits & 0x7FFF, param.dtype).astype(master.dtype)
    rounded = jnp.where(bits > 0x7FFF, -magnitude, magnitude)
    wide = sharded_like(param, master).astype(master.dtype)
    return jnp.where(rounded == wide, negative_zero(master.dtype), rounded - wide)


@update_towards.defjvp
def _update_towards_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    master_dot, param_dot = tangents
    return update_towards(*primals), master_dot - param_dot.astype(master_dot.dtype)
