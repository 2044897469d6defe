"""Fits `lr_scale` to the leaves: a number for each, or a vector along its axis 0."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.collectives import varying_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype, real_dtype
from jaxopt_kernels._src.base.masks import resolve_scales
from jaxopt_kernels._src.base.types import Path, Scalar, Scales
from jaxopt_kernels._src.step.trees import ParamTree

_NOT_LAZY = "A table that lazy_rows steps by its listed rows takes only a number."


def resolve(scales: Scales, tree: ParamTree) -> list[Scalar]:
    """Each leaf's number, or its vector in the dtype of its arithmetic."""
    triples = zip(tree.paths, tree.leaves, resolve_scales(scales, tree.params), strict=True)
    return [_fitted(*triple) for triple in triples]


def check_vectors(scales: Scales, tree: ParamTree) -> None:
    """For `init`. `lazy_rows` calls that on a longer table, before it gathers rows for a chain."""
    if tree.leaves and any(map(np.ndim, jax.tree.leaves(scales))):
        resolve(scales, tree)


def require_number(path: Path, scale: Scalar) -> None:
    if np.ndim(scale):
        raise ValueError(
            f"lr_scale has a vector for params{keystr(path)}. {_NOT_LAZY} Give it one, or step it "
            "without lazy_rows."
        )


def _fitted(path: Path, param: jax.Array, scale: Scalar | np.ndarray) -> Scalar:
    if not isinstance(scale, np.ndarray) and not np.ndim(scale):
        return scale
    vector = jnp.asarray(scale, real_dtype(compute_dtype(param.dtype)))
    if vector.shape == param.shape[:1]:
        return vector
    # Along several axes, nothing tells in which order the shards lie.
    axes = varying_axes(param)
    if param.ndim and len(axes) == 1 and len(vector) == len(param) * lax.axis_size(axes):
        return lax.dynamic_slice_in_dim(vector, lax.axis_index(axes) * len(param), len(param))
    is_mapped = bool(jax.sharding.get_abstract_mesh().manual_axes)
    raise ValueError(
        f"lr_scale has {len(vector)} numbers for params{keystr(path)}, which has shape "
        f"{param.shape}. A vector needs one for each slice of axis 0. "
        + "Split it as that axis is, and build the optimizer inside the shard_map. " * is_mapped
        + _NOT_LAZY
    )
