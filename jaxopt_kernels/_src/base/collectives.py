"""Arrays that are split over the mapped axis that `axis_name` names."""

from collections.abc import Collection, Hashable

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.base.types import Axes, AxisName, PyTree


def split_axes(axis_name: AxisName, *arrays: PyTree) -> Axes:
    """Those of the named axes over which any of the arrays is split rather than replicated."""
    names = axis_names(axis_name)
    varying = varying_axes(*arrays) if names else ()
    # vmap, pmap and check_vma=False mark nothing as varying, not even the index along the axis.
    # There, everything counts as split.
    return tuple(
        name for name in names if name in varying or not varying_axes(lax.axis_index(name))
    )


def surely_split_axes(axis_name: AxisName, x: jax.Array) -> Axes:
    """Those of the named axes over which x is known to be split."""
    return tuple(name for name in axis_names(axis_name) if name in varying_axes(x))


def require_axis_name(axis_name: AxisName, owner: str, what: str, *arrays: PyTree) -> None:
    """Refuses to take `what` on each shard alone, unless `axis_name` says that this is meant."""
    if axis_name is None and (axes := varying_axes(*arrays)):
        name = axes[0] if len(axes) == 1 else axes
        raise ValueError(
            f"{what} would cover only one shard, because the array differs along {name!r} of the "
            f"shard_map. Pass {owner} axis_name={name!r} to cover all shards, or axis_name=() if "
            "they are independent."
        )


def bound_axes(axis_name: AxisName) -> AxisName:
    """`axis_name`, less the axes that nothing around this call maps over."""

    def is_bound(name: Hashable) -> bool:
        try:
            lax.axis_size(name)
        except NameError:
            return False
        return True

    return None if axis_name is None else tuple(filter(is_bound, axis_names(axis_name)))


def axis_names(axis_name: AxisName) -> Axes:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def varying_axes(*trees: PyTree) -> Axes:
    """The axes of the enclosing `shard_map` over which any of these arrays differs."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    arrays = [x for x in jax.tree.leaves(trees) if isinstance(x, jax.Array)] if manual else []
    varying = {axis for x in arrays for axis in jax.typeof(x).manual_axis_type.varying}
    return tuple(axis for axis in manual if axis in varying)


def marked_varying(tree: PyTree, axes: Collection[Hashable]) -> PyTree:
    """The arrays, declared to differ over these axes wherever JAX takes them for replicated."""

    def marked(x: jax.Array) -> jax.Array:
        missing = tuple(dict.fromkeys(a for a in axes if a not in varying_axes(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(marked, tree) if axes else tree


def any_shard(flag: jax.Array, axis_name: AxisName) -> jax.Array:
    axes = split_axes(axis_name, flag)
    return lax.psum(flag.astype(jnp.int32), axes) > 0 if axes else flag
