"""Steps leaves while the backward pass still runs, where nothing needs the whole gradient."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.base.arguments import is_known
from jaxopt_kernels._src.base.pytrees import pytree, static
from jaxopt_kernels._src.base.types import Params, Path, PyTree, State
from jaxopt_kernels._src.engine.groups import Work
from jaxopt_kernels._src.engine.leaves import SteppedLeaf, StoredLeaf, Summary
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.rows.row_sparse import by_path
from jaxopt_kernels._src.sparse_grad import ordering
from jaxopt_kernels._src.step import members, norms, skipping
from jaxopt_kernels._src.step.norms import Norm
from jaxopt_kernels._src.step.stepper import Call
from jaxopt_kernels._src.storage.blocks import Blocks
from jaxopt_kernels._src.tables.catch_up import CatchingUp
from jaxopt_kernels._src.trainer.backward import ByLeaf, Taker, never, with_layer
from jaxopt_kernels._src.trainer.plan import Plan
from jaxopt_kernels._src.transforms.partition import Partition, part
from jaxopt_kernels._src.transforms.skip_together import SkipTogether


@pytree
class _Layer(StoredLeaf):
    """One slice of a stack, which is rounded with the noise that it has in the whole."""

    index: jax.Array
    stack_length: int = static()

    @property
    def extent(self) -> tuple[tuple[int, ...], jax.Array | None]:
        return (self.stack_length, *self.param.shape[1:]), self.index


_ONE: Any = np.ones(1, np.float32)


class _Found(NamedTuple):
    ratios: ByLeaf
    summaries: list[Summary]
    norm: Norm | None


class EarlyStep(Taker):
    """Begins each optimizer's step before any gradient exists. The ordinary step finishes it."""

    def __init__(
        self, plan: Plan, state: State, params: Params, call: Call, split_stacks: Collection[Path]
    ) -> None:
        """`split_stacks` has leaves whose axis 0 is split, though their type may not say so."""
        self._paths, self._call, self._split_stacks = list(by_path(params)), call, split_stacks
        index = {path: i for i, path in enumerate(self._paths)}
        self._leaves: dict[int, tuple[Work, StoredLeaf]] = {}
        optimizers = () if _may_skip(plan, state) else _optimizers(plan.tx, state, params)
        for optimizer, own_state, own in optimizers:
            work = optimizer.begin(own, own_state, own, call)  # The params stand in for gradients.
            leaves = [x for x in work.leaves.values() if x.path not in plan.tables]
            self._leaves |= {index[x.path]: (work, x) for x in leaves}
        self.held = {i: (x.weight, x.slots) for i, (_, x) in self._leaves.items()}
        self.stepped: dict[Path, Any] = {}  # For `Call.stepped`.
        self.norms: list[Norm] = []

    def goes_by_layer(self, index: int) -> bool:
        _, leaf = self._leaves[index]
        is_split = any(jax.typeof(x).sharding.spec[0] for x in jax.tree.leaves(self.held[index]))
        is_split |= leaf.path in self._split_stacks  # Each layer would gather all of its state.
        return not is_split and (leaf.by_row or not leaf.has_ratio)

    def weight_in(self, held: PyTree) -> jax.Array:
        return held[0].array

    def take(
        self, held: ByLeaf, grads: ByLeaf, *, layer: jax.Array | None, wait: jax.Array | None
    ) -> tuple[ByLeaf, _Found]:
        by_work: dict[Work, dict[int, StoredLeaf]] = {}
        for i, (weight, slots) in held.items():
            work, leaf = self._leaves[i]
            now = dataclasses.replace(leaf, weight=weight, slots=slots, grad=grads[i])
            by_work.setdefault(work, {})[i] = now if layer is None else _sliced(now, leaf, layer)
        new, found = ByLeaf(), _Found({}, [], None)
        for whole, leaves in by_work.items():
            step = whole.step
            if wait is not None:
                step = dataclasses.replace(step, skip=skipping.should_skip(wait, step.skip))
            work = Work(whole.tree, step, leaves, whole.backend)
            work.step_whole(work.leaves)
            new |= {i: (x.weight, x.slots) for i, x in work.stepped.items()}
            if any(x.has_ratio for x in leaves.values()):
                found.ratios.update(zip(sorted(leaves), work.logged_ratios(), strict=True))
            found.summaries.extend(work.summaries)
        if self._call.squared_changes is not None:
            arrays = [(self._paths[i], x) for i, x in grads.items()]
            found = found._replace(norm=norms.norm_of(arrays, None, "auto"))
        return new, found

    def put_back(self, held: ByLeaf, slices: ByLeaf, layer: jax.Array, wait: jax.Array) -> ByLeaf:
        """XLA copies a whole stack in each iteration, unless a write waits for its readers."""
        pairs = map(self._leaves.__getitem__, held)
        groups = [x for work, leaf in pairs for x in work.groups({0: leaf}, work.placement)]
        backend = "xla" if any(x.backend == "xla" for x in groups) else "auto"
        forms = _put_after_kernels, _put_in_turn
        args = held, slices, layer, wait
        return dispatch.call(backend, "a layer", *forms, *args, layouts=dispatch.BY_LEAF)

    def keep(self, held: ByLeaf, found: _Found, *, by_layer: bool) -> None:
        for i, (weight, slots) in held.items():
            ratio = found.ratios[i].mean()[None] if i in found.ratios else _ONE
            summary = Summary(logged_ratios=ratio, needed_ratios=[None], squared_changes=None)
            self.stepped[self._paths[i]] = [SteppedLeaf(slots, weight=weight)], summary
        if self._call.squared_changes is not None and found.norm is not None:
            self._call.squared_changes.extend(x.squared_changes for x in found.summaries)
            self.norms.append(jax.tree.map(jnp.sum, found.norm))


def _put_after_kernels(held: PyTree, slices: PyTree, layer: jax.Array, wait: jax.Array) -> PyTree:
    """A kernel's results lie in memory, so these are plain copies, whose index waits."""
    return with_layer(held, slices, layer + wait.astype(layer.dtype))


def _put_in_turn(held: ByLeaf, slices: ByLeaf, layer: jax.Array, wait: jax.Array) -> ByLeaf:
    """XLA fuses the step into each write. A weight reads its slots, and a slot the earlier ones."""
    new = {}
    for i, stacks in held.items():
        if any(isinstance(x, Blocks) for x in stacks[1]):  # Codes and ranges read each other.
            new[i] = _put_after_kernels(stacks, _written_out(slices[i], wait), layer, wait)
            continue
        (arrays, structure), parts = jax.tree.flatten(stacks), jax.tree.leaves(slices[i])
        count, flag = len(jax.tree.leaves(stacks[0])), wait
        for k in [*range(count), *reversed(range(count, len(arrays)))]:
            arrays[k] = with_layer(arrays[k], ordering.after([flag], parts[k]), layer)
            flag = never(arrays[k])
        new[i] = jax.tree.unflatten(structure, arrays)
    return new


def _written_out(tree: PyTree, false: jax.Array) -> PyTree:
    """The arrays, which XLA must put in memory. Its CPU code heeds no barrier, but does a loop."""

    def through_a_loop(tree: PyTree) -> PyTree:
        return lax.while_loop(lambda _: false, optax.tree.zeros_like, tree)

    return lax.platform_dependent(tree, cpu=through_a_loop, default=lax.optimization_barrier)


def _sliced(leaf: StoredLeaf, stack: StoredLeaf, layer: jax.Array) -> _Layer:
    fields = dict(vars(leaf))
    if leaf.scales_slices:
        fields["lr_scale"] = lax.dynamic_index_in_dim(jnp.asarray(leaf.lr_scale), layer)
    return _Layer(**fields, index=layer[None], stack_length=len(stack.param))


def _may_skip(plan: Plan, state: State) -> bool:
    """Whether a member may find a reason to skip. One that optax hides is taken to."""
    return (
        any(x.skips_nonfinite for x in plan.members)
        or len(skipping.counting_nodes(state)) > len(plan.members)
        or bool(members.parts_of_type(state, optax.ApplyIfFiniteState))
    )


def _optimizers(
    tx: optax.GradientTransformation, state: State, params: Params
) -> Iterator[tuple[Optimizer, State, Params]]:
    """Those that get the gradients as they are, and clip none."""
    own = tx.update
    if isinstance(own, Optimizer):
        limit = own.options.max_grad_norm
        if limit is None or is_known(limit, math.inf):
            yield own, state, params
    elif isinstance(own, CatchingUp):
        yield from _optimizers(own.optimizer.transformation(), state.inner_state, params)
    elif isinstance(own, SkipTogether):
        yield from _optimizers(own.tx, state.inner_state, params)
    elif isinstance(own, Partition) and own.max_grad_norm is None:
        labels = own.labels_of(params)
        for label, member in own.transforms.items():
            inner = state.inner_states[label].inner_state
            yield from _optimizers(member, inner, part(labels, [label], params))
