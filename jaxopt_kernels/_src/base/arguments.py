"""Checks on the numbers and flags that users pass."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxopt_kernels._src.base.types import Scalar


class Range(NamedTuple):
    wording: str
    low: float
    high: float
    includes_high: bool = False


def _above(bound: float) -> float:
    return math.nextafter(bound, math.inf)


NON_NEGATIVE = Range("finite and at least 0", 0, math.inf)
POSITIVE = Range("finite and above 0", _above(0), math.inf)
BELOW_ONE = Range("at least 0 and below 1", 0, 1)
FRACTION = Range("between 0 and 1", 0, 1, includes_high=True)
NORM_LIMIT = Range("finite and above 0, or inf for no clipping", _above(0), math.inf, True)
# A schedule that ends at 0 can miss it by a rounding error.
SCHEDULED = NON_NEGATIVE._replace(low=-1e-6)
NO_FLOAT16_STATE = (
    "float16 loses whatever is below 6e-8, such as the mean square of a gradient of 1e-4, and the "
    "steps then have the wrong length. state_dtype=jnp.bfloat16 takes the same memory. To go on "
    "from a saved float16 state, restore it with tx.init(params) as the target, and cast it: "
    "state = optax.tree.cast_like(state, tx.init(params))."
)


def number(name: str, value: Any, allowed: Range) -> Scalar:
    """Checks a scalar's type and, unless it is traced, its range."""
    traced = isinstance(value, jax.core.Tracer)
    array = value if traced else np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if array.shape != ():
        raise ValueError(
            f"{name} must be a scalar, got shape {array.shape}. Use jax.vmap to try several values."
        )
    _require_32_bits(name, array.dtype)
    # inject_hyperparams makes every number complex when a parameter is.
    if traced:
        return jnp.real(array)
    if array.imag != 0:
        raise ValueError(f"{name} must be real, got {value}.")
    known = float(array.real)
    at_high = allowed.includes_high and known == allowed.high
    if not (allowed.low <= known < allowed.high or at_high):
        raise ValueError(f"{name} must be {allowed.wording}, got {known}.")
    return known


def vector(name: str, value: jax.Array | np.ndarray, allowed: Range) -> jax.Array | np.ndarray:
    """`number`, for each element."""
    if not jnp.issubdtype(value.dtype, jnp.number):
        raise TypeError(f"{name} must hold numbers, got {value.dtype}.")
    _require_32_bits(name, value.dtype)
    if isinstance(value, jax.core.Tracer):
        return jnp.real(value)
    array = np.asarray(value)
    for i in (array.argmin(), array.argmax(), abs(array.imag).argmax()) if array.size else ():
        number(f"{name}[{i}]", array[i], allowed)
    return array.real


def _require_32_bits(name: str, dtype: np.dtype) -> None:
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise TypeError(
            f"{name} has dtype {dtype}, too coarse for a hyper-parameter (0.999 is 1 in "
            "bfloat16). Pass it as float32; under optax.inject_hyperparams, set "
            "hyperparam_dtype=jnp.float32."
        )


def optional_number(name: str, value: Any, allowed: Range) -> Scalar | None:
    return None if value is None else number(name, value, allowed)


def flag(name: str, value: object) -> bool:
    """Checks an option that decides which program is traced."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"{name} must be True or False, got {value!r}. It cannot be traced: under jax.jit, "
            "list it in static_argnames."
        )
    return bool(value)


def _dtype(name: str, value: Any) -> np.dtype:
    if isinstance(value, jax.Array | np.ndarray | np.generic | float):
        raise TypeError(
            f"{name} must be a dtype, not a number. optax.inject_hyperparams takes a type such as "
            f"jnp.bfloat16 for a schedule: pass it static_args='{name}'."
        )
    return jax.dtypes.canonicalize_dtype(value)


def state_dtype(value: Any) -> np.dtype | None:
    if value is None:
        return None
    if (dtype := _dtype("state_dtype", value)) == jnp.float16:
        raise TypeError(f"state_dtype must not be float16. {NO_FLOAT16_STATE}")
    if dtype not in (np.int8, jnp.bfloat16, np.float32, np.float64):
        raise TypeError(
            f"state_dtype must be None, int8, bfloat16, float32 or float64, got {dtype}."
        )
    return dtype


def master_dtype(value: Any) -> np.dtype:
    dtype = _dtype("master_dtype", np.float32 if value is None else value)
    if dtype not in (np.int8, np.int16, np.float32):
        raise TypeError(
            f"master_dtype must be None, int8, int16 or float32, got {dtype}. For no master at "
            "all, pass master_weights=False."
        )
    return dtype


def seed(value: object) -> jax.Array | np.ndarray:
    """Checks a seed, and returns it as a uint32."""
    traced = isinstance(value, jax.core.Tracer)
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    is_integer = array.shape == () and jnp.issubdtype(array.dtype, jnp.integer)
    if not is_integer or not (traced or 0 <= int(array) < 2**32):
        raise ValueError(
            f"seed must be an integer from 0 to 2**32 - 1, got {value!r}. From a PRNG key, make "
            "one with jax.random.bits(key)."
        )
    return array.astype(np.uint32)


def is_known(value: object, constant: float) -> bool:
    return isinstance(value, float) and value == constant


def as_dtype(value: Scalar, dtype: DTypeLike) -> Scalar:
    """Casts a traced number, so that it cannot promote the arrays it meets."""
    return value.astype(dtype) if isinstance(value, jax.Array) else value
