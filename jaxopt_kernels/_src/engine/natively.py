"""Steps leaves in a rule's kernel. This is the Python side of native/ffi/leaves.h."""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_kernels._src.backend import cuda, library
from jaxopt_kernels._src.backend.placement import Layout, Placement
from jaxopt_kernels._src.base.arguments import is_known
from jaxopt_kernels._src.base.collectives import axis_names, marked_varying, varying_axes
from jaxopt_kernels._src.base.types import Axes, AxisName, Scalar, Split
from jaxopt_kernels._src.engine import rounding
from jaxopt_kernels._src.engine.idling import FACTORS, Form
from jaxopt_kernels._src.engine.operands import Outcome, Ratios, Step, Stored, Table, Visit

# XLA's compile time grows faster than the square of the number of arrays that one call overwrites.
MAX_LEAVES = 64


class _Phase(enum.IntEnum):
    WHOLE = 0
    MEASURE = 1
    FINISH = 2
    CATCH_UP = 3  # Is a kernel of its own: native/ffi/catch_up.h.


def obstacle(leaf: Stored, placement: Placement, axis_name: AxisName) -> str | None:
    """Why the kernel cannot step this leaf, or None."""
    if leaf.dtype.kind == "c":
        return "it is complex."
    is_sparse = leaf.grad_ids is not None
    if leaf.traits.by_row and leaf.traits.has_ratio:
        return "its ratio is by row."
    if leaf.traits.by_row and leaf.scales_slices:
        return "its state is by row, and its lr_scale is a vector."
    if leaf.traits.by_row and is_sparse and not isinstance(leaf, Table):
        return "its state is by row, and its gradient is a RowSparse outside lazy_rows."
    if placement.layout in (Layout.EXPLICIT, Layout.AUTOMATIC):
        if is_sparse:
            return f"its gradient is a RowSparse, and its arrays {placement.layout.value}."
        if leaf.traits.by_row or isinstance(leaf, Table):
            return f"it has state by row, and its arrays {placement.layout.value}."
    if not set(axis_names(axis_name)) <= set(placement.mesh.manual_axes):
        return f"axis_name={axis_name!r} does not name axes of a shard_map or pmap."
    return None


def run(
    step: Step,
    leaves: list[Stored],
    splits: list[Split] | None = None,
    *,
    idle_sums: jax.Array | None = None,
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
    if any(sum_axes) or idle_sums is not None:
        measured, (sums, _) = call(_Phase.MEASURE, slots)
        slots = [outcome.slots for outcome in measured]
        sums = _summed(sums, sum_axes, varying)
        outcomes, ratios = call(
            _Phase.FINISH, slots, sums if idle_sums is None else sums + idle_sums
        )
    else:
        outcomes, ratios = call(_Phase.WHOLE, slots)
    needed = list(map(marked_varying, ratios.needed, ratios_vary))
    logged = marked_varying(ratios.logged, tuple(dict.fromkeys(sum(ratios_vary, ()))))
    return list(map(marked_varying, outcomes, varying)), Ratios(logged, needed)


def catch_up(
    step: Step, leaves: list[Stored], visit: Visit
) -> tuple[list[Outcome], jax.Array | None]:
    """`on_xla.catch_up`, for the listed rows of all leaves in one call."""
    idling, call = step.rule.idling(), _Call(step, leaves, None)
    assert idling is not None
    call.options["form"] = idling.form | Form.GIVES_PRODUCTS * visit.measures
    call.options["slots"] = len(step.rule.slots())
    if call.options["scaled"]:  # The history has the rates.
        call.shared.pop()
    steps = jnp.stack([visit.steps, visit.steps if visit.stamp is None else visit.stamp])
    outcomes, (products, _) = call(
        _Phase.CATCH_UP, [leaf.slots for leaf in leaves], steps, visit.history
    )
    varying = [varying_axes(step.skip, step.noise_key, visit, leaf) for leaf in leaves]
    outcomes = list(map(marked_varying, outcomes, varying))
    if not visit.measures:
        return outcomes, None
    sum_axes = list(map(step.sum_axes, leaves))
    unsummed = [
        a for own, axes in zip(varying, sum_axes, strict=True) for a in own if a not in axes
    ]
    products = _summed(products, sum_axes, varying)
    return outcomes, marked_varying(products, tuple(dict.fromkeys(unsummed)))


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
        scales = [1.0 if leaf.scales_slices else leaf.lr_scale for leaf in leaves]
        scaled = not all(is_known(scale, 1) for scale in scales)
        self.options: dict[str, int | Sequence[int]] = {"scaled": scaled, **step.rule.form()}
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
                _run_starts(*leaf.extent, split) for leaf, split in zip(leaves, splits, strict=True)
            ]
        if scaled:
            self.shared.append(jnp.asarray(scales, self.dtype))

    def __call__(
        self, phase: _Phase, slots: list[tuple[jax.Array, ...]], *shared: jax.Array
    ) -> tuple[list[Outcome], Ratios]:
        count, measures = len(self.leaves), phase is _Phase.MEASURE
        apply, updates = self.step.apply and not measures, not self.step.apply and not measures
        catches_up, by_row = phase is _Phase.CATCH_UP, self.leaves[0].traits.by_row
        has_terms = catches_up or by_row or isinstance(self.leaves[0], Table)
        operands, in_place, flags = [*self.shared, *shared], {}, []
        summary_shape = (FACTORS, FACTORS) if catches_up else (2,) if measures else ()
        results: list[library.Shaped] = [self._array((count, *summary_shape))]
        expected = []
        for leaf, own_slots, starts in zip(self.leaves, slots, self.run_starts, strict=True):
            weights = [leaf.param] if leaf.master is None else [leaf.param, leaf.master]
            row_steps = [leaf.row_steps] if catches_up and leaf.row_steps is not None else []
            for k, array in enumerate([*weights, *own_slots, *row_steps]):
                if apply or k >= len(weights):
                    in_place[len(operands)] = len(results)
                    results.append(array)
                operands.append(array)
            grad = leaf.terms.operands() if has_terms else [leaf.grad_ids, leaf.grad_values]
            operands += [x for x in (*grad, starts) if x is not None]
            if leaf.scales_slices:
                operands.append(jnp.asarray(leaf.lr_scale))
            change = updates and leaf.rounds_slots
            ratio = updates and not change and leaf.traits.has_ratio
            results += [self._array(leaf.param.shape)] * change + [self._array(())] * ratio
            expected.append((change, ratio))
            flags.append(_flags(leaf, starts is not None, change, ratio, has_terms))
        tables = [leaf.terms for leaf in self.leaves if has_terms]
        measured = [leaf for leaf in self.leaves if leaf.traits.has_ratio]
        sums = FACTORS * (FACTORS + 1) // 2 if catches_up else 2 * bool(measured)
        summary, *arrays = library.call(
            "jk_catch_up" if catches_up else f"jk_{self.step.rule.name}",
            operands,
            results,
            numbers=self.numbers,
            dtype=self.dtype,
            options={
                **self.options,
                "apply": apply,
                "phase": phase,
                "by_row": by_row,
                "flags": flags,
                "terms": [n for terms in tables for n in terms.layout()],
            },
            in_place=in_place,
            work=cuda.Work(tables, [x.param.size for x in measured if not has_terms], sums),
            cpu_only=any(leaf.scales_slices for leaf in self.leaves),
        )

        rest, outcomes, ratios = iter(arrays), [], []
        for leaf, (change, ratio) in zip(self.leaves, expected, strict=True):
            param = next(rest) if apply else None
            master = next(rest) if apply and leaf.master is not None else None
            new_slots = tuple(next(rest) for _ in leaf.slots)
            new_steps = next(rest) if catches_up else None
            outcomes.append(
                Outcome(new_slots, master, param, next(rest) if change else None, new_steps)
            )
            ratios.append(next(rest) if ratio else None)
        return outcomes, Ratios(summary, ratios)

    def _array(self, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, self.dtype)


def _run_starts(shape: tuple[int, ...], ids: jax.Array | None, split: Split) -> jax.Array | None:
    """Consecutive in the whole leaf are a block's row, and a shard from its last split axis on."""
    if ids is not None:
        return rounding.whole_index(shape, split, 1, ids)
    split_at = [axis for axis, over in enumerate(split) if over]
    return rounding.whole_index(shape, split, split_at[-1]) if split_at else None


def _flags(
    leaf: Stored, has_runs: bool, wants_change: bool, wants_ratio: bool, has_terms: bool
) -> int:
    traits, is_sparse = leaf.traits, leaf.grad_ids is not None and not has_terms
    bits = (
        *(leaf.master is not None, is_sparse, traits.decays, traits.has_ratio),
        *(traits.is_clipped, traits.rounds_clipped, has_runs, wants_change, wants_ratio),
        *(traits.by_row, has_terms, leaf.scales_slices),
    )
    return sum(bit << position for position, bit in enumerate(bits))
