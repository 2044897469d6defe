"""Checks on the ids that users pass, and a form of them that refuses arithmetic."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def checked_ids(ids: Any, num_rows: int, *, end_is_padding: bool = True) -> jax.Array:
    """As int32. A traced id outside the table becomes `num_rows`, and a known one raises."""
    traced = is_traced(ids)
    # Known ids are checked in NumPy, where 64 bits have not yet been cut to 32.
    ids = integers("ids", jnp.asarray(ids) if traced else np.asarray(ids))
    if traced:
        return within(ids, -1, num_rows)
    highest = num_rows if end_is_padding else num_rows - 1
    if (outside := ids[(ids < -1) | (ids > highest)]).size:
        raise ValueError(
            f"ids holds {outside[0]}, which is outside a table of {num_rows} rows. Ids are never "
            f"wrapped: use 0 to {num_rows - 1}, and -1 for padding."
        )
    return jnp.asarray(ids.astype(np.int32))


def is_traced(ids: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(ids))


def integers(name: str, array: Any) -> Any:
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {array.dtype}. Cast them with .astype(int).")
    return array


def within(ids: jax.Array, low: int, end: int) -> jax.Array:
    """The ids as int32, with `end` in place of those below `low` or from `end` on."""
    narrow = ids.astype(jnp.int32)
    inside = (narrow >= low) & (narrow < end)
    if ids.dtype != narrow.dtype:
        inside &= (narrow.astype(ids.dtype) == ids) & ((narrow < 0) == (ids < 0))
    return lax.select(inside, narrow, lax.full_like(narrow, end))


def hidden(first: jax.Array, second: jax.Array | None = None) -> jax.Array:
    """Pairs of 32-bit words as PRNG keys, which still pass through every transformation."""
    first = first.astype(jnp.uint32)
    words = [first, jnp.zeros_like(first) if second is None else second]
    return jax.random.wrap_key_data(jnp.stack(words, -1), impl="threefry2x32")


def revealed(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first words as int32, and the second."""
    first, second = jnp.unstack(jax.random.key_data(keys), axis=-1)
    return first.astype(jnp.int32), second


def are_hidden(keys: object) -> bool:
    return isinstance(keys, jax.Array) and jnp.issubdtype(keys.dtype, jax.dtypes.prng_key)
