"""Steps leaves in a rule's kernel. This is the Python side of native/ffi/leaves.h."""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_kernels._src.backend import library
from jaxopt_kernels._src.backend.placement import Layout, Placement
from jaxopt_kernels._src.base.arguments import is_known
from jaxopt_kernels._src.base.collectives import axis_names, marked_varying, varying_axes
from jaxopt_kernels._src.base.types import Axes, AxisName, Scalar, Split
from jaxopt_kernels._src.engine import rounding
from jaxopt_kernels._src.engine.operands import Outcome, Ratios, Step, Stored

# XLA's compile time grows faster than the square of the number of arrays that one call overwrites.
MAX_LEAVES = 64


class _Phase(enum.IntEnum):
    WHOLE = 0
    MEASURE = 1
    FINISH = 2


def obstacle(leaf: Stored, placement: Placement, axis_name: AxisName) -> str | None:
    """Why the kernel cannot step this leaf, or None."""
    if leaf.dtype.kind == "c":
        return "it is complex."
    if leaf.traits.by_row:
        return "its ratio or its state is by row."
    if leaf.grad_ids is not None and placement.layout in (Layout.EXPLICIT, Layout.AUTOMATIC):
        return f"its gradient is a RowSparse, and its arrays {placement.layout.value}."
    if not set(axis_names(axis_name)) <= set(placement.mesh.manual_axes):
        return f"axis_name={axis_name!r} does not name axes of a shard_map or pmap."
    return None


def run(
    step: Step, leaves: list[Stored], splits: list[Split] | None
) -> tuple[list[Outcome], Ratios]:
    """`on_xla.run`, in one call for all leaves, or in two with the sums exchanged between them."""
    sum_axes = [
        (step.sum_axes(leaf) if splits is None else sum(splits[i], ()))
        if leaf.traits.has_ratio
        else ()
        for i, leaf in enumerate(leaves)
    ]
    call = _Call(step, leaves, splits)
    # A leaf's results differ between shards if any of its operands does, but for its summed ratio.
    varying = [varying_axes(step, leaf) for leaf in leaves]
    ratios_vary = [
        tuple(
            a
            for a in varying_axes(step.rule, step.clip, step.skip, step.t, step.weight_decay, leaf)
            if a not in axes
        )
        if leaf.traits.has_ratio
        else ()
        for leaf, axes in zip(leaves, sum_axes, strict=True)
    ]
    slots = [leaf.slots for leaf in leaves]
    if any(sum_axes):
        measured, (sums, _) = call(_Phase.MEASURE, slots)
        slots = [outcome.slots for outcome in measured]
        outcomes, ratios = call(_Phase.FINISH, slots, _summed(sums, sum_axes, varying))
    else:
        outcomes, ratios = call(_Phase.WHOLE, slots)
    needed = list(map(marked_varying, ratios.needed, ratios_vary))
    logged = marked_varying(ratios.logged, tuple(dict.fromkeys(sum(ratios_vary, ()))))
    return list(map(marked_varying, outcomes, varying)), Ratios(logged, needed)


def _summed(sums: jax.Array, sum_axes: list[Axes], varying: list[Axes]) -> jax.Array:
    """Each leaf's row of sums, added up over the axes that split it."""
    for axes in dict.fromkeys(filter(None, sum_axes)):
        rows = np.flatnonzero([own == axes for own in sum_axes])
        unmarked = tuple(a for a in axes if a in varying[rows[0]])
        sums = sums.at[rows].set(lax.psum(marked_varying(sums[rows], unmarked), axes))
    return sums


class _Call:
    def __init__(self, step: Step, leaves: list[Stored], splits: list[Split] | None) -> None:
        self.step, self.leaves, self.dtype = step, leaves, step.t.dtype
        self.numbers: dict[str, Scalar] = step.rule.at(step.t).numbers() | {
            "lr": step.lr,
            "weight_decay": step.weight_decay,
            "skip": 0.0 if step.skip is None else step.skip.astype(self.dtype),
        }
        if step.clip is not None:
            self.numbers |= {"clip_shrink": step.clip.shrink, "clip_factor": step.clip.factor}
        scaled = not all(is_known(leaf.lr_scale, 1) for leaf in leaves)
        self.options: dict[str, int | Sequence[int]] = {"scaled": scaled}
        self.shared: list[jax.Array] = []
        self.run_starts: list[jax.Array | None] = [None] * len(leaves)
        if step.noise_key is not None:
            names = "param", *step.rule.slots()
            self.options["salts"] = [
                rounding.salt(x.traits.path_hash, name) for x in leaves for name in names
            ]
            self.shared.append(step.noise_key)
            splits = splits or [(noise.row_axes,) for noise in map(step.noise, leaves) if noise]
            self.run_starts = [
                _run_starts(leaf.param.shape, split)
                for leaf, split in zip(leaves, splits, strict=True)
            ]
        if scaled:
            self.shared.append(jnp.asarray([leaf.lr_scale for leaf in leaves], self.dtype))

    def __call__(
        self, phase: _Phase, slots: list[tuple[jax.Array, ...]], *sums: jax.Array
    ) -> tuple[list[Outcome], Ratios]:
        count, measures = len(self.leaves), phase is _Phase.MEASURE
        apply, updates = self.step.apply and not measures, not self.step.apply and not measures
        operands, in_place, flags = [*self.shared, *sums], {}, []
        results: list[library.Shaped] = [self._array((count, 2) if measures else (count,))]
        expected = []
        for leaf, own_slots, starts in zip(self.leaves, slots, self.run_starts, strict=True):
            weights = [leaf.param] if leaf.master is None else [leaf.param, leaf.master]
            for k, array in enumerate([*weights, *own_slots]):
                if apply or k >= len(weights):
                    in_place[len(operands)] = len(results)
                    results.append(array)
                operands.append(array)
            operands += [x for x in (leaf.grad_ids, leaf.grad_values, starts) if x is not None]
            change = updates and leaf.rounds_slots
            ratio = updates and not change and leaf.traits.has_ratio
            results += [self._array(leaf.param.shape)] * change + [self._array(())] * ratio
            expected.append((change, ratio))
            flags.append(_flags(leaf, starts is not None, change, ratio))
        summary, *arrays = library.call(
            f"jk_{self.step.rule.name}",
            operands,
            results,
            numbers=self.numbers,
            dtype=self.dtype,
            options=self.options | {"apply": apply, "phase": phase, "flags": flags},
            in_place=in_place,
        )

        rest, outcomes, ratios = iter(arrays), [], []
        for leaf, (change, ratio) in zip(self.leaves, expected, strict=True):
            param = next(rest) if apply else None
            master = next(rest) if apply and leaf.master is not None else None
            new_slots = tuple(next(rest) for _ in leaf.slots)
            outcomes.append(Outcome(new_slots, master, param, next(rest) if change else None))
            ratios.append(next(rest) if ratio else None)
        return outcomes, Ratios(summary, ratios)

    def _array(self, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, self.dtype)


def _run_starts(shape: tuple[int, ...], split: Split) -> jax.Array | None:
    """From its last split axis on, a shard's elements are consecutive in the whole leaf."""
    split_at = [axis for axis, over in enumerate(split) if over]
    return rounding.whole_index(shape, split, split_at[-1]) if split_at else None


def _flags(leaf: Stored, has_runs: bool, wants_change: bool, wants_ratio: bool) -> int:
    traits = leaf.traits
    bits = (
        *(leaf.master is not None, leaf.grad_ids is not None, traits.decays, traits.has_ratio),
        *(traits.is_clipped, traits.rounds_clipped, has_runs, wants_change, wants_ratio),
    )
    return sum(bit << position for position, bit in enumerate(bits))
