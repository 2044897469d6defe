"""Prepares an optimizer's gradients: merges rows, and finds the clipping and the finite check."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxopt_kernels._src.base import origins
from jaxopt_kernels._src.base.arguments import is_known
from jaxopt_kernels._src.base.collectives import split_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype, is_16_bit
from jaxopt_kernels._src.base.types import AxisName, Grads, Path, Skip
from jaxopt_kernels._src.engine.options import Options
from jaxopt_kernels._src.rows.row_sparse import RowSparse, is_sparse, merged
from jaxopt_kernels._src.rows.terms import RowTerms, values_of, with_values
from jaxopt_kernels._src.step import norms
from jaxopt_kernels._src.step.norms import Clip, Norm
from jaxopt_kernels._src.step.trees import ParamTree

ByLeaf: TypeAlias = dict[int, jax.Array | RowTerms]


class Gradients(NamedTuple):
    by_leaf: ByLeaf
    nonfinite: Skip = None  # None unless it was asked for.
    clip: Clip | None = None
    to_clip: Collection[int] = ()  # The leaves that `clip` has yet to scale.
    rounds_clipped: bool = False


def merged_terms(grad: RowSparse, options: Options) -> RowTerms:
    return RowTerms(*merged(grad, options.backend), grad.num_rows, is_merged=True)


def prepare(
    tree: ParamTree,
    grads: Grads,
    options: Options,
    read_sparse: Callable[[RowSparse, Options], RowTerms],
) -> Gradients:
    leaves: ByLeaf = {}
    for i, grad in enumerate(tree.grads(grads)):
        if options.max_grad_norm is not None:
            check_split(options.axis_name, tree.paths[i], tree.leaves[i], grad)
        leaves[i] = read_sparse(grad, options) if is_sparse(grad) else grad
    arrays = _arrays(tree, leaves)
    if options.max_grad_norm is None or is_known(options.max_grad_norm, math.inf):
        if options.skip_nonfinite:
            norms.require_whole(arrays, options.axis_name, "the optimizer", "The finite check")
        return _unclipped(tree, leaves, options)

    norms.require_whole(arrays, options.axis_name, "the optimizer", "The norm")
    norm = norms.norm_of(arrays, options.axis_name, options.backend)
    clip = norms.clip_to(options.max_grad_norm, norm)
    # A gradient that is wider than its leaf may fit only once it is clipped.
    fitting = {i for i, x in leaves.items() if _fits(x, tree.leaves[i])}
    leaves = {
        i: x if i in fitting else with_values(x, clip.scale(values_of(x)))
        for i, x in leaves.items()
    }
    nonfinite = spoiled(norm.shrunk, clip) if options.skip_nonfinite else None
    return Gradients(_cast(tree, leaves), nonfinite=nonfinite, clip=clip, to_clip=fitting)


def note_clipped(
    pairs: list[tuple[jax.Array, jax.Array]], norm: Norm, clip: Clip, scope: tuple[int, AxisName]
) -> None:
    """Lets an optimizer later in the chain scale each gradient as it reads it.

    `pairs` holds each dense gradient, clipped and as given. `scope` is the number of leaves in the
    norm, and its `axis_name`.
    """
    for clipped, given in pairs:
        origins.remember(clipped, origins.Kind.CLIPPED, given, norm.shrunk, *clip, detail=scope)


def check_split(
    axis_name: AxisName, path: Path, param: jax.Array, grad: jax.Array | RowSparse
) -> None:
    if isinstance(grad, RowSparse) and set(split_axes(axis_name, *jax.tree.leaves(grad))) - set(
        split_axes(axis_name, param)
    ):
        raise ValueError(
            f"The RowSparse at grads{keystr(path)} is split over {axis_name!r}, but "
            "its table is not, so shards may share ids and their norms do not add. Use "
            "jk.sparse_value_and_grad, which joins them, or lax.all_gather with tiled=True."
        )


def _unclipped(tree: ParamTree, leaves: ByLeaf, options: Options) -> Gradients:
    """Gradients that come straight from `clip_by_global_norm` are traded for those it was given."""
    first, traded = None, {}
    for i, grad in leaves.items():
        origin = origins.recall(grad, origins.Kind.CLIPPED)
        if origin is not None and _steps_alike(grad, tree.leaves[i]):
            first = first or origin
            if origin.parts[1] is first.parts[1]:
                traded[i] = origin.parts[0]
    count = len({id(leaves[i]) for i in traded})
    rounds = any(is_16_bit(leaves[i].dtype) for i in traded)
    clip = None if first is None else Clip(*first.parts[2:])
    leaves, nonfinite = _cast(tree, leaves | traded), None
    if options.skip_nonfinite:
        if first and clip and first.detail == (count, options.axis_name) and count == len(leaves):
            nonfinite = spoiled(first.parts[1], clip)
        else:
            nonfinite = norms.any_nonfinite(_arrays(tree, leaves), options.backend)
            nonfinite = nonfinite if clip is None else nonfinite | jnp.isnan(clip.factor)
    return Gradients(leaves, nonfinite=nonfinite, clip=clip, to_clip=traded, rounds_clipped=rounds)


def spoiled(shrunk_sum: jax.Array, clip: Clip) -> jax.Array:
    """Whether any clipped gradient is not finite. A traced limit may be NaN too."""
    return ~jnp.isfinite(shrunk_sum) | jnp.isnan(clip.factor)


def _fits(grad: jax.Array | RowTerms, param: jax.Array) -> bool:
    return compute_dtype(grad.dtype, param.dtype) == compute_dtype(param.dtype)


def _steps_alike(grad: jax.Array | RowTerms, param: jax.Array) -> bool:
    """Whether the step would scale and round this gradient just as clipping does."""
    wide = compute_dtype(param.dtype)
    return grad.dtype == wide or (is_16_bit(grad.dtype) and wide == jnp.float32)


def _arrays(tree: ParamTree, leaves: ByLeaf) -> norms.Arrays:
    return [
        (tree.paths[i], x.values if isinstance(x, RowTerms) and x.is_merged else x)
        for i, x in leaves.items()
    ]


def _cast(tree: ParamTree, leaves: ByLeaf) -> ByLeaf:
    dtypes = tree.compute_dtypes()
    return {
        i: x
        if x.dtype == dtypes[i] or is_16_bit(x.dtype)
        else with_values(x, values_of(x).astype(dtypes[i]))
        for i, x in leaves.items()
    }
