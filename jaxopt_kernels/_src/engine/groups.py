"""The middle of a step: its leaves are sorted into groups, each of which runs in one call."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.placement import Layout, Placement, placement_of
from jaxopt_kernels._src.base.dtypes import real_dtype
from jaxopt_kernels._src.base.sharding import fitting, shard_count, sharded_like, sharded_like_rows
from jaxopt_kernels._src.base.types import PyTree
from jaxopt_kernels._src.engine import natively, on_xla
from jaxopt_kernels._src.engine.leaves import Step, SteppedLeaf, StoredLeaf, Summary
from jaxopt_kernels._src.step.trees import ParamTree


class Group(NamedTuple):
    indices: list[int]  # In the tree.
    step: Step  # In the dtype of their arithmetic.
    subject: str  # What an error calls it.
    backend: str  # "xla" if no kernel can step them.


class Work:
    """A step that has begun. Its leaves may be stepped in any grouping, each of them once."""

    def __init__(
        self, tree: ParamTree, step: Step, leaves: dict[int, StoredLeaf], backend: str
    ) -> None:
        self.tree, self.step, self.backend = tree, step, backend
        arrays = [x for x in jax.tree.leaves(leaves) if isinstance(x, jax.Array)]
        self.placement = placement = placement_of(arrays)
        self._reshards = (
            placement.mesh.explicit_axes and placement.layout is not Layout.PARTIAL_SUMS
        )
        self._in_blocks = {i: x for i, x in leaves.items() if self._reshards and x.ranges}
        self.leaves = {i: _sharded_alike(x) if self._reshards else x for i, x in leaves.items()}
        self.stepped: dict[int, SteppedLeaf] = {}
        self.summaries: list[Summary] = []  # In the order of `stepped`.

    def step_whole(self, leaves: Mapping[int, StoredLeaf]) -> None:
        """Steps every element of these leaves."""
        for group in self.groups(leaves, self.placement):
            step, own = group.step, [leaves[i] for i in group.indices]
            stepped, summary = dispatch.call_by_leaf(
                group.backend, group.subject, natively.run, on_xla.run, step, own
            )
            if not step.apply:
                stepped = on_xla.with_updates(step, own, stepped, summary)
            self.record(group.indices, stepped, summary)

    def groups(self, leaves: Mapping[int, StoredLeaf], placement: Placement) -> list[Group]:
        if not leaves:
            return []
        step, backend = self.step, self.backend
        subjects = {i: f"{step.rule.name} on params{keystr(x.path)}" for i, x in leaves.items()}
        # XLA makes a pass for each slot, so with one slot a kernel has nothing to save in `update`.
        gains = step.apply or len(step.rule.slots()) > 1 or step.noise_key is not None
        native = (gains or backend == "native") and dispatch.use_native(
            backend, subjects[min(leaves)], placement, dispatch.BY_LEAF
        )
        alike: dict[tuple[np.dtype, bool, bool, bool], list[int]] = {}
        for i, leaf in leaves.items():
            if reason := native and natively.obstacle(step, leaf, placement):
                dispatch.fall_back(backend, subjects[i], reason)
            kind = real_dtype(leaf.dtype), native and not reason, leaf.by_row, leaf.scales_slices
            alike.setdefault(kind, []).append(i)
        groups = []
        for (dtype, has_kernel, *_), indices in alike.items():
            size, own = natively.MAX_LEAVES if has_kernel else len(indices), step.in_dtype(dtype)
            groups += [
                Group(
                    indices=indices[at : at + size],
                    step=own,
                    subject=subjects[indices[at]],
                    backend=backend if has_kernel else "xla",
                )
                for at in range(0, len(indices), size)
            ]
        return groups

    def record(
        self, indices: Sequence[int], stepped: Sequence[SteppedLeaf], summary: Summary | None
    ) -> None:
        for i, new in zip(indices, stepped, strict=True):
            self.stepped[i] = _as_given(new, self._in_blocks[i]) if i in self._in_blocks else new
        self.summaries += [summary] if summary else []

    def result(self, i: int) -> PyTree:
        """A stepped leaf's new parameter or its update, sharded as the parameter was given."""
        new = self.stepped[i]
        assert new.weight is not None
        result = new.weight.array if new.update is None else new.update
        is_dense = isinstance(result, jax.Array)
        return sharded_like(result, self.tree.leaves[i]) if self._reshards and is_dense else result

    def logged_ratios(self) -> jax.Array:
        """Each leaf's, in the order of the tree."""
        ratios = jnp.concatenate([x.logged_ratios.astype(jnp.float32) for x in self.summaries])
        order = np.argsort(list(self.stepped))
        return ratios if (np.diff(order) == 1).all() else ratios[order]


def _sharded_alike(leaf: StoredLeaf) -> StoredLeaf:
    """On explicit axes, a leaf steps where its state lies, unless its parameter is split finer.

    A split that cuts through its blocks is undone for the step.
    """
    candidates = [x.array for x in (*leaf.slots, leaf.weight) if x.array.shape == leaf.param.shape]
    model = max(candidates, key=lambda x: (shard_count(s := jax.typeof(x).sharding), any(s.spec)))
    parts = {"slots": leaf.slots, "weight": leaf.weight, "grad": leaf.grad}
    if leaf.grad_ids is not None:
        del parts["grad"]
    if leaf.ranges and any((sharding := jax.typeof(model).sharding).spec):
        model = jax.reshard(model, whole := fitting(sharding, [x.shape for x in leaf.ranges]))
        parts["slots"] = jax.reshard(leaf.slots, whole)
    scale = leaf.lr_scale
    if isinstance(scale, jax.Array) and scale.ndim:
        scale = sharded_like_rows(scale, model)
    parts = jax.tree.map(lambda x: sharded_like(x, model), parts)
    return dataclasses.replace(leaf, **parts, lr_scale=scale)


def _as_given(new: SteppedLeaf, old: StoredLeaf) -> SteppedLeaf:
    weight, slots = jax.tree.map(sharded_like, (new.weight, new.slots), (old.weight, old.slots))
    return dataclasses.replace(new, weight=weight, slots=slots)
