"""Prepares an optimizer's gradients: merges rows, and finds the clipping and the finite check."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.placement import placement_of
from jaxopt_kernels._src.base import origins
from jaxopt_kernels._src.base.arguments import is_known
from jaxopt_kernels._src.base.collectives import split_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype, is_16_bit
from jaxopt_kernels._src.base.types import AxisName, Grads, Path, Skip
from jaxopt_kernels._src.engine.options import Options
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.row_sparse import RowSparse, for_step, is_sparse, merged
from jaxopt_kernels._src.rows.terms import Terms
from jaxopt_kernels._src.step import norms
from jaxopt_kernels._src.step.norms import Clip, Norm
from jaxopt_kernels._src.step.trees import ParamTree


class Gradient(NamedTuple):
    values: jax.Array  # In 16 bits, or in the dtype of the leaf's arithmetic.
    ids: jax.Array | None
    is_clipped: bool = False  # Whether the `Clip` has yet to scale it.
    terms: Terms | None = None  # For a lazy step. These values stand in for its own.
    is_merged: bool = False  # Whether those are as `merge` leaves them.

    @property
    def addends(self) -> jax.Array | Terms:
        if self.terms is None or self.is_merged:
            return self.values
        return dataclasses.replace(self.terms, values=self.values)


class Prepared(NamedTuple):
    leaves: list[Gradient]
    nonfinite: Skip  # None unless it was asked for.
    clip: Clip | None = None
    rounds_clipped: bool = False


def prepare(tree: ParamTree, grads: Grads, options: Options, *, lazy: bool) -> Prepared:
    leaves = []
    for path, param, grad in zip(tree.paths, tree.leaves, tree.grads(grads), strict=True):
        if options.max_grad_norm is not None:
            check_split(options.axis_name, path, param, grad)
        if not is_sparse(grad):
            leaves.append(Gradient(grad, None))
        elif lazy:
            leaves.append(_for_lazy_step(grad, options))
        else:
            ids, values = merged(grad, options.backend)
            leaves.append(Gradient(values, ids))
    arrays = [(path, leaf.addends) for path, leaf in zip(tree.paths, leaves, strict=True)]
    if options.max_grad_norm is None or is_known(options.max_grad_norm, math.inf):
        if options.skip_nonfinite:
            norms.require_whole(arrays, options.axis_name, "the optimizer", "The finite check")
        return _unclipped(tree, leaves, options)

    norms.require_whole(arrays, options.axis_name, "the optimizer", "The norm")
    norm = norms.norm_of(arrays, options.axis_name, options.backend)
    clip = norms.clip_to(options.max_grad_norm, norm)
    # A gradient that is wider than its leaf may fit only once it is clipped.
    leaves = [
        leaf._replace(is_clipped=True)
        if _fits(leaf.values, param)
        else leaf._replace(values=clip.scale(leaf.values))
        for leaf, param in zip(leaves, tree.leaves, strict=True)
    ]
    nonfinite = _spoiled(norm.shrunk, clip) if options.skip_nonfinite else None
    return Prepared(_cast(tree, leaves), nonfinite, clip)


def _for_lazy_step(grad: RowSparse, options: Options) -> Gradient:
    """Kernels merge as they read. On XLA, the norm or the finite check shares the step's merge."""
    terms = for_step(grad)
    is_read_twice = options.max_grad_norm is not None or options.skip_nonfinite
    if is_read_twice and options.backend != "native":
        placement, layouts = placement_of(terms.operands()), dispatch.REPLICATED
        if not dispatch.use_native(options.backend, "the merging of rows", placement, layouts):
            ids, sums = rows.merge(terms, "xla")
            return Gradient(sums, ids, terms=Terms(ids, sums, terms.num_rows), is_merged=True)
    return Gradient(terms.values, terms.ids, terms=terms)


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


def _unclipped(tree: ParamTree, leaves: list[Gradient], options: Options) -> Prepared:
    """Gradients that come straight from `clip_by_global_norm` are traded for those it was given."""
    first, clip, traded = None, None, set()
    for i, (leaf, param) in enumerate(zip(leaves, tree.leaves, strict=True)):
        origin = origins.recall(leaf.values, origins.Kind.CLIPPED)
        if origin is None or not _steps_alike(leaf.values, param):
            continue
        first = first or origin
        if origin.parts[1] is first.parts[1]:
            traded.add(id(leaf.values))
            leaves[i], clip = (
                Gradient(origin.parts[0], None, is_clipped=True),
                Clip(*origin.parts[2:]),
            )
    leaves, nonfinite = _cast(tree, leaves), None
    if options.skip_nonfinite:
        if (
            first
            and first.detail == (len(traded), options.axis_name)
            and len(traded) == len(leaves)
        ):
            nonfinite = _spoiled(first.parts[1], Clip(*first.parts[2:]))
        else:
            arrays = [(path, leaf.addends) for path, leaf in zip(tree.paths, leaves, strict=True)]
            nonfinite = norms.any_nonfinite(arrays, options.backend)
            nonfinite = nonfinite if clip is None else nonfinite | jnp.isnan(clip.factor)
    return Prepared(leaves, nonfinite, clip, rounds_clipped=True)


def _spoiled(shrunk_sum: jax.Array, clip: Clip) -> jax.Array:
    """Whether any clipped gradient is not finite. A traced limit may be NaN too."""
    return ~jnp.isfinite(shrunk_sum) | jnp.isnan(clip.factor)


def _fits(grad: jax.Array, param: jax.Array) -> bool:
    return compute_dtype(grad.dtype, param.dtype) == compute_dtype(param.dtype)


def _steps_alike(grad: jax.Array, param: jax.Array) -> bool:
    """Whether the step would scale and round this gradient just as clipping does."""
    wide = compute_dtype(param.dtype)
    return grad.dtype == wide or (is_16_bit(grad.dtype) and wide == jnp.float32)


def _cast(tree: ParamTree, leaves: list[Gradient]) -> list[Gradient]:
    return [
        leaf
        if leaf.values.dtype == dtype or is_16_bit(leaf.values.dtype)
        else leaf._replace(values=leaf.values.astype(dtype))
        for leaf, dtype in zip(leaves, tree.compute_dtypes(), strict=True)
    ]
