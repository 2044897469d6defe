"""Checks on the arrays that losses and layers are given."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def real_array(name: str, value: ArrayLike) -> jax.Array:
    array = jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise TypeError(
            f"{name} must be real, got {array.dtype}. Pass its real and imaginary parts separately."
        )
    return array


def boolean_mask(name: str, value: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """The mask, with the rank of `shape`. A lower rank could line up with the wrong axes."""
    mask = jnp.asarray(value)
    if mask.dtype != bool:
        raise TypeError(
            f"{name} must be boolean, got {mask.dtype}. It selects and does not weight: "
            f"pass `{name} != 0`."
        )
    if mask.ndim == 0:
        return mask.reshape((1,) * len(shape))
    if mask.ndim != len(shape) or any(
        m not in (1, n) for m, n in zip(mask.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {mask.shape}, but must have the rank of shape {shape} and broadcast "
            f"to it. Give it an axis of length 1 wherever it repeats, as in {name}[..., None]."
        )
    return mask
