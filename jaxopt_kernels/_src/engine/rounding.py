"""Rounding to 16 bits without bias.

The noise is a hash of the seed, the step, the array and the element's index. Unlike `jax.random`,
that is cheap enough to fuse into the step, and depends on no setting or version of JAX.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_kernels._src.base.sharding import sharded_like


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: each bit of the input flips about half of the output's."""
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


def fold_in(key: Any, *numbers: Any) -> jax.Array:
    """A new uint32 key for each sequence of integers."""
    for number in numbers:
        key = _mix(_mix(jnp.uint32(key) + np.uint32(0x9E3779B9)) ^ jnp.uint32(number))
    return key


def noise_like(x: jax.Array, key: jax.Array, shard: Any = 0) -> jax.Array:
    """32 random bits for each element. `shard` is x's place among equal slices of axis 0."""
    index = jnp.uint32(shard)
    for axis, size in enumerate(x.shape):
        shape = [size if i == axis else 1 for i in range(x.ndim)]
        index = index * np.uint32(size % 2**32) + lax.broadcasted_iota(np.uint32, shape, axis)
    return _mix(_mix(index ^ key) + key)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def round_stochastically(dtype: Any, x: jax.Array, noise: jax.Array) -> jax.Array:
    """Float32 x, moved to one of its two neighbours in `dtype` so that the mean is x."""
    info = jnp.finfo(dtype)
    dropped, size = 23 - info.nmant, jnp.abs(x)
    # Subnormals have the spacing of the smallest normal numbers, so they are rounded up there.
    lift = jnp.where(size < 2.0**-14, np.float32(2.0**-14), 0) if dtype == jnp.float16 else 0
    bits = lax.bitcast_convert_type(size + lift, np.uint32) + (noise >> (32 - dropped))
    rounded = lax.bitcast_convert_type(bits >> dropped << dropped, np.float32) - lift
    return jnp.where(jnp.isnan(x), x, jnp.copysign(sharded_like(rounded, x), x))


@round_stochastically.defjvp
def _round_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return round_stochastically(dtype, *primals), tangents[0]
