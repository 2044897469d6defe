"""How a float32 change reaches a stored parameter: through its master, or by rounding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_kernels._src.base.dtypes import compute_dtype, is_16_bit, negative_zero
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import PyTree, Skip
from jaxopt_kernels._src.step.skipping import unless_skipped, update_unless_skipped
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.storage.no_master import no_master
from jaxopt_kernels._src.storage.rounding import Noise


class Moved(NamedTuple):
    result: PyTree  # The new parameter if the change is applied, and otherwise its update.
    master: jax.Array | None


def master_dtypes(tree: ParamTree, master_weights: bool) -> list[np.dtype | None]:
    wide = np.dtype(np.float32) if master_weights else None
    return [wide if is_16_bit(param.dtype) else None for param in tree.leaves]


def initial_masters(tree: ParamTree, master_weights: bool) -> PyTree:
    """A float32 copy at each 16-bit leaf and None at the others; or None if there is no copy."""
    dtypes = master_dtypes(tree, master_weights)
    # optax.tree.map_params finds param-shaped fields by passing a tree without leaves.
    if dtypes and all(dtype is None for dtype in dtypes):
        return None
    pairs, blank = zip(tree.leaves, dtypes, strict=True), no_master()
    return tree.structure.unflatten(blank if d is None else param.astype(d) for param, d in pairs)


def weights(param: jax.Array, master: jax.Array | None = None) -> jax.Array:
    """The parameter in float32 or wider.

    That is the master where it still casts to the parameter. Elsewhere the parameter was edited.
    """
    if master is None:
        return param.astype(compute_dtype(param.dtype))
    param = sharded_like(param, master)
    current = _bits(master.astype(param.dtype)) == _bits(param)
    return jnp.where(current, master, param.astype(master.dtype))


def move(
    param: jax.Array,
    master: jax.Array | None,
    change: jax.Array,
    *,
    noise: Noise | None,
    skip: Skip,
    apply: bool,
) -> Moved:
    goal = None
    if master is not None:
        goal = master = unless_skipped(skip, weights(param, master) + change, master)
    elif noise is not None and is_16_bit(param.dtype):
        goal = noise.rounded(weights(param) + change, param.dtype, "param")
    if apply:
        new = param + change.astype(param.dtype) if goal is None else goal.astype(param.dtype)
        return Moved(unless_skipped(skip, new, param), master)
    update = change.astype(param.dtype) if goal is None else _towards(goal, param)
    return Moved(update_unless_skipped(skip, update), master)


def stored_slot(
    new: jax.Array, old: jax.Array, name: str, *, noise: Noise | None, skip: Skip
) -> jax.Array:
    """A slot's new value, which already allows for `skip`, in the shape and dtype of the old."""
    new = new.reshape(old.shape)
    if new.dtype == old.dtype:
        return new
    if noise is not None and is_16_bit(old.dtype):
        new = noise.rounded(new, old.dtype, name)
    return unless_skipped(skip, new.astype(old.dtype), old)


def update_towards(new: jax.Array, param: jax.Array) -> jax.Array:
    """The update, in float32 or wider, that takes a parameter to a new value of its own dtype."""
    if is_16_bit(param.dtype):
        return _towards(new.astype(jnp.float32), param)
    return jnp.where(new == param, negative_zero(param.dtype), new - param)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint16)


@jax.custom_jvp
def _towards(master: jax.Array, param: jax.Array) -> jax.Array:
    """The float32 update that takes a 16-bit parameter to its master's cast."""
    bits = _bits(master.astype(param.dtype))
    # Widened by way of its bits, since XLA may drop a cast that is followed by its inverse.
    magnitude = lax.bitcast_convert_type(bits & 0x7FFF, param.dtype).astype(master.dtype)
    rounded = jnp.where(bits > 0x7FFF, -magnitude, magnitude)
    wide = sharded_like(param, master).astype(master.dtype)
    return jnp.where(rounded == wide, negative_zero(master.dtype), rounded - wide)


@_towards.defjvp
def _towards_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    master_dot, param_dot = tangents
    return _towards(*primals), master_dot - param_dot.astype(master_dot.dtype)
