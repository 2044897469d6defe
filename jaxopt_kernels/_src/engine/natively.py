"""Steps leaves in a rule's kernel. This is the Python side of native/ffi/leaves.h."""

import dataclasses
import enum
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_kernels._src.backend import cuda, library
from jaxopt_kernels._src.backend.placement import Layout, Placement
from jaxopt_kernels._src.base.arguments import is_known
from jaxopt_kernels._src.base.collectives import axis_names, marked_varying, varying_axes
from jaxopt_kernels._src.base.types import Axes, Scalar, Split
from jaxopt_kernels._src.engine.leaves import Step, SteppedLeaf, StoredLeaf, Summary
from jaxopt_kernels._src.rows.terms import values_of
from jaxopt_kernels._src.storage import rounding

# XLA's compile time grows faster than the square of the number of arrays that one call overwrites.
MAX_LEAVES = 64


class _Phase(enum.IntEnum):
    WHOLE = 0
    MEASURE = 1
    FINISH = 2


def obstacle(step: Step, leaf: StoredLeaf, placement: Placement) -> str | None:
    """Why no kernel can step this leaf, or None."""
    is_sparse = leaf.grad_ids is not None
    if not step.rule.has_kernel:
        return f"{step.rule.name} has no kernel."
    if leaf.dtype.kind == "c":
        return "it is complex."
    if leaf.ranges and leaf.dtype == np.float64:
        return "it is float64, and its state is in 8 bits."
    if leaf.by_row and leaf.has_ratio:
        return "its ratio is by row."
    if leaf.by_row and leaf.scales_slices:
        return "its state is by row, and its lr_scale is a vector."
    if leaf.by_row and is_sparse and not leaf.is_lazy:
        return "its state is by row, and its gradient is a RowSparse outside lazy_rows."
    if placement.layout in (Layout.EXPLICIT, Layout.AUTOMATIC):
        if is_sparse:
            return f"its gradient is a RowSparse, and its arrays {placement.layout.value}."
        if leaf.by_row or leaf.is_lazy:
            return f"it has state by row, and its arrays {placement.layout.value}."
    if not set(axis_names(step.axis_name)) <= set(placement.mesh.manual_axes):
        return f"axis_name={step.axis_name!r} does not name axes of a shard_map or pmap."
    return None


def run(
    step: Step,
    leaves: Sequence[StoredLeaf],
    splits: list[Split] | None = None,
    *,
    other_sums: jax.Array | None = None,
) -> tuple[list[SteppedLeaf], Summary]:
    """`on_xla.run`, in one call for all leaves, or in two with the sums exchanged between them."""
    sum_axes = [
        (step.sum_axes(leaf) if splits is None else sum(splits[i], ())) if leaf.has_ratio else ()
        for i, leaf in enumerate(leaves)
    ]
    # A leaf's results differ between shards if any of its operands does, but for its summed ratio.
    varying = [varying_axes(step, leaf) for leaf in leaves]
    in_ratio = step.rule, step.clip, step.skip, step.t, step.weight_decay
    ratios_vary = [
        tuple(a for a in varying_axes(in_ratio, leaf) if a not in axes) if leaf.has_ratio else ()
        for leaf, axes in zip(leaves, sum_axes, strict=True)
    ]
    run_phase = functools.partial(_run_phase, step, splits)
    if any(sum_axes) or other_sums is not None:
        measured, (sums, *_) = run_phase(_Phase.MEASURE, leaves)
        pairs = zip(leaves, measured, strict=True)
        leaves = [dataclasses.replace(old, slots=new.slots) for old, new in pairs]
        sums = _summed(sums, sum_axes, varying)
        sums = sums if other_sums is None else sums + other_sums
        stepped, summary = run_phase(_Phase.FINISH, leaves, sums)
    else:
        stepped, summary = run_phase(_Phase.WHOLE, leaves)
    needed = list(map(marked_varying, summary.needed_ratios, ratios_vary))
    logged = marked_varying(summary.logged_ratios, sum(ratios_vary, ()))
    if (squares := summary.squared_changes) is not None:
        axes = [sum(splits[i], ()) if splits else step.sum_axes(x) for i, x in enumerate(leaves)]
        squares = totals(squares, axes, varying)
    return list(map(marked_varying, stepped, varying)), Summary(logged, needed, squares)


def totals(sums: jax.Array, sum_axes: list[Axes], varying: list[Axes]) -> jax.Array:
    """`_summed`, marked as differing along the axes that it is not summed over."""
    pairs = zip(varying, sum_axes, strict=True)
    unsummed = [a for own, axes in pairs for a in own if a not in axes]
    return marked_varying(_summed(sums, sum_axes, varying), unsummed)


def _summed(sums: jax.Array, sum_axes: list[Axes], varying: list[Axes]) -> jax.Array:
    """Each leaf's row of sums, added up over the axes that split it."""
    for axes in dict.fromkeys(filter(None, sum_axes)):
        rows = np.flatnonzero([own == axes for own in sum_axes])
        unmarked = tuple(a for a in axes if a in varying[rows[0]])
        sums = sums.at[rows].set(lax.psum(marked_varying(sums[rows], unmarked), axes))
    return sums


def _run_phase(
    step: Step,
    splits: list[Split] | None,
    phase: _Phase,
    leaves: Sequence[StoredLeaf],
    *sums: jax.Array,
) -> tuple[list[SteppedLeaf], Summary]:
    measures, by_row = phase is _Phase.MEASURE, leaves[0].by_row
    return call(
        f"jk_{step.rule.name}",
        dataclasses.replace(step, apply=step.apply and not measures),
        leaves,
        splits=splits,
        shared=sums,
        options={"phase": phase, "by_row": by_row, **step.rule.form()},
        by_terms=by_row or leaves[0].is_lazy,
        for_updates=not step.apply and not measures,
        sums_changes=step.sums_changes and not measures,
        summary_shape=(2,) if measures else (),
        sums=2 * any(leaf.has_ratio for leaf in leaves),
    )


def call(
    kernel: str,
    step: Step,
    leaves: Sequence[StoredLeaf],
    *,
    splits: list[Split] | None = None,
    shared: Sequence[jax.Array],
    options: Mapping[str, int],
    by_terms: bool,
    for_updates: bool = False,
    sums_changes: bool = False,
    summary_shape: tuple[int, ...],
    sums: int,
) -> tuple[list[SteppedLeaf], Summary]:
    """Calls a kernel that overwrites the leaves' slots and, if the step is applied, their weights.

    Args:
        kernel: Its symbol.
        step: What the leaves share.
        leaves: At most `MAX_LEAVES`.
        splits: How each leaf is split, if the kernel is run on the shards of a mesh.
        shared: The kernel's own operands.
        options: Its own options.
        by_terms: Whether it goes over the terms of each gradient, rather than over elements.
        for_updates: Whether it returns what `on_xla.with_updates` needs.
        sums_changes: Whether it returns each leaf's sum of squared changes.
        summary_shape: The shape of what it returns for each leaf in place of the logged ratio.
        sums: How many sums it takes over each leaf.
    """
    dtype = step.t.dtype
    scales = [1.0 if leaf.scales_slices else leaf.lr_scale for leaf in leaves]
    scaled = not all(is_known(scale, 1) for scale in scales)
    operands = [] if step.noise_key is None else [step.noise_key]
    operands += [jnp.asarray(scales, dtype), *shared] if scaled else shared
    results: list[library.Shaped] = [jax.ShapeDtypeStruct((len(leaves), *summary_shape), dtype)]
    results += [jax.ShapeDtypeStruct((len(leaves),), dtype)] * sums_changes
    in_place, flags, returned = {}, [], []
    for i, leaf in enumerate(leaves):
        weight, slots = jax.tree.leaves(leaf.weight), jax.tree.leaves(leaf.slots)
        for k, array in enumerate(weight + slots):
            if step.apply or k >= len(weight):
                in_place[len(operands)] = len(results)
                results.append(array)
            operands.append(array)
        starts = _run_starts(step, leaf, splits[i] if splits else None)
        grad = leaf.terms.operands() if by_terms else [leaf.grad_ids, values_of(leaf.grad)]
        scale = jnp.asarray(leaf.lr_scale) if leaf.scales_slices else None
        operands += [x for x in (*grad, starts, scale) if x is not None]

        change = ratio = None
        if for_updates and leaf.rounds_slots:
            results.append(change := jax.ShapeDtypeStruct(leaf.param.shape, dtype))
        elif for_updates and leaf.has_ratio:
            results.append(ratio := jax.ShapeDtypeStruct((), dtype))
        returned.append((leaf.weight if step.apply else None, leaf.slots, change, ratio))
        bits = (
            *(len(weight) > 1, leaf.grad_ids is not None and not by_terms, leaf.decays),
            *(leaf.has_ratio, leaf.is_clipped, step.rounds_clipped, starts is not None),
            *(change is not None, ratio is not None, leaf.by_row, by_terms, leaf.scales_slices),
            sums_changes,
        )
        flags.append(sum(bit << position for position, bit in enumerate(bits)))

    salts = [rounding.salt(leaf.path) for leaf in leaves]
    tables = [leaf.terms for leaf in leaves if by_terms]
    sizes = [leaf.param.size for leaf in leaves if not by_terms]
    summary, *arrays = library.call(
        kernel,
        operands,
        results,
        numbers=_numbers(step),
        dtype=dtype,
        options={
            "apply": step.apply,
            "scaled": scaled,
            "flags": flags,
            "terms": [n for terms in tables for n in terms.layout()],
            **({} if step.noise_key is None else {"salts": salts}),
            **options,
        },
        in_place=in_place,
        work=cuda.Work(tables=tables, sizes=sizes, sums=sums + sums_changes),
    )
    squares = arrays.pop(0) if sums_changes else None
    parts = jax.tree.unflatten(jax.tree.structure(returned), arrays)
    stepped = [SteppedLeaf(slots, weight=weight, change=x) for weight, slots, x, _ in parts]
    return stepped, Summary(
        logged_ratios=summary, needed_ratios=[ratio for *_, ratio in parts], squared_changes=squares
    )


def _numbers(step: Step) -> dict[str, Scalar]:
    skip = 0.0 if step.skip is None else step.skip.astype(step.t.dtype)
    numbers = step.rule.at(step.t).numbers()
    numbers |= {"lr": step.lr, "weight_decay": step.weight_decay, "skip": skip}
    if step.clip is not None:
        numbers |= {"clip_shrink": step.clip.shrink, "clip_factor": step.clip.factor}
    return numbers


def _run_starts(step: Step, leaf: StoredLeaf, split: Split | None) -> jax.Array | None:
    """For the noise, the index in the whole leaf at which each run of elements at hand starts.

    A run is a shard from its last split axis on, and at most a row if only some are at hand.
    """
    if step.noise_key is None:
        return None
    noise = step.noise(leaf)
    split = (noise.row_axes,) if split is None else split
    ranks = [axis for axis, over in enumerate(split) if over] + [1] * (noise.ids is not None)
    return rounding.whole_index(noise.shape, split, max(ranks), noise.ids) if ranks else None
