"""The dtypes that arrays are stored in, and those that arithmetic runs in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def is_16_bit(dtype: DTypeLike | None) -> bool:
    return dtype in (jnp.float16, jnp.bfloat16)


@functools.cache
def compute_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The narrowest dtype from float32 up that holds all the floating-point ones given."""
    wide = [d for d in dtypes if jnp.issubdtype(d, jnp.inexact) and np.dtype(d).itemsize >= 4]
    return np.result_type(np.float32, *wide)


@functools.cache
def real_dtype(dtype: DTypeLike) -> np.dtype:
    return jnp.finfo(dtype).dtype


def negative_zero(dtype: DTypeLike) -> np.ndarray:
    """The update that changes no bit: adding +0.0 would turn a parameter's -0.0 into +0.0."""
    return np.negative(np.zeros((), dtype))


def has_no_gradient(x: object) -> bool:
    """Whether this is what `jax.grad(allow_int=True)` gives for an integer or a PRNG key."""
    return getattr(x, "dtype", None) == jax.dtypes.float0
