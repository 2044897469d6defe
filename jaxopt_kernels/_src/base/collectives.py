"""Arrays that are split over the mapped axis that `axis_name` names."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# One axis name, a tuple of them, or None.
AxisName = Hashable


def split_axes(axis_name: AxisName, *arrays: jax.Array) -> tuple[Hashable, ...]:
    """Those of the named axes over which any of the arrays is split rather than replicated."""
    names = _names(axis_name)
    varying = frozenset().union(*map(_varying, arrays))
    # vmap, pmap and check_vma=False mark nothing as varying, not even the index along the axis.
    # There, everything counts as split.
    return tuple(name for name in names if name in varying or not _varying(lax.axis_index(name)))


def shard_index(axis_name: AxisName, x: jax.Array) -> Any:
    """Which shard this is, where x is known to be split. It is 0 wherever x may be replicated."""
    axes = tuple(name for name in _names(axis_name) if name in _varying(x))
    return lax.axis_index(axes) if axes else 0


def _names(axis_name: AxisName) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _varying(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def any_shard(flag: jax.Array, axis_name: AxisName) -> jax.Array:
    axes = split_axes(axis_name, flag)
    return lax.psum(flag.astype(jnp.int32), axes) > 0 if axes else flag
