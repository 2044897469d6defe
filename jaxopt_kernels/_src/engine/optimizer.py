"""Turns a rule's equations into an optax transformation."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.placement import Layout, Placement, placement_of
from jaxopt_kernels._src.base.arguments import as_dtype, is_known
from jaxopt_kernels._src.base.dtypes import real_dtype
from jaxopt_kernels._src.base.masks import resolve_scales
from jaxopt_kernels._src.base.sharding import shard_count, sharded_like
from jaxopt_kernels._src.base.types import Grads, Params, State
from jaxopt_kernels._src.engine import gradients, natively, on_xla, rounding, skipping, storage
from jaxopt_kernels._src.engine import state as states
from jaxopt_kernels._src.engine.operands import Step, Stored, Traits
from jaxopt_kernels._src.engine.options import NamedMask, Options
from jaxopt_kernels._src.engine.rule import Rule
from jaxopt_kernels._src.engine.transformation import Call, Result, Stepper
from jaxopt_kernels._src.engine.trees import ParamTree

_NO_LEAF = NamedMask()


class _Stepped(NamedTuple):
    result: jax.Array
    master: jax.Array | None
    slots: tuple[jax.Array, ...]


class Optimizer(Stepper):
    """All around the equations: checks, schedules, masks, clipping, precision and skipping."""

    def __init__(
        self,
        rule: Rule,
        options: Options,
        *,
        ratio_mask: NamedMask = _NO_LEAF,
        row_mask: NamedMask = _NO_LEAF,
    ) -> None:
        self.rule, self.options = rule, options
        self.ratio_mask, self.row_mask = ratio_mask, row_mask
        self.name, self.backend = rule.name, options.backend

    def init(self, params: Params) -> State:
        tree = ParamTree(params, in_device_memory=True)
        has_rows = tree.leaves and any(slot.by_row for slot in self.rule.slots().values())
        by_row = self.row_mask.resolve(params) if has_rows else [False] * len(tree.leaves)
        return states.initial(self.rule, self.options, tree, by_row)

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        self.require_params(grads, params)
        self.require_state(state, self.rule.state_type)
        options, tree, count = self.options, ParamTree(params), skipping.counter(state, "count")
        prepared = gradients.prepare(tree, grads, options)
        leaves = self._leaves(tree, params, prepared, state)
        skip = skipping.should_skip(call.skip_update, prepared.nonfinite, options.axis_name)
        key = rounding.step_key(options.seed, count) if options.stochastic_rounding else None
        numbers = self.rule, options.rate(count), options.weight_decay

        @functools.cache
        def step_in(dtype: np.dtype) -> Step:
            cast = functools.partial(as_dtype, dtype=dtype)
            rule, lr, decay, clip = jax.tree.map(cast, (*numbers, prepared.clip))
            return Step(
                rule,
                lr,
                decay,
                count.astype(dtype) + 1,
                clip,
                skip,
                key,
                call.apply,
                options.axis_name,
            )

        placement = placement_of([x for x in jax.tree.leaves(leaves) if isinstance(x, jax.Array)])
        reshards = placement.mesh.explicit_axes and placement.layout is not Layout.PARTIAL_SUMS
        if reshards:
            leaves = list(map(_sharded_alike, leaves))
        by_index: dict[int, _Stepped] = {}
        logs = []
        for (dtype, batch), members in self._groups(tree, leaves, placement, call.apply).items():
            backend = "xla" if batch is None else self.backend
            stepped, log = _step(
                backend,
                self._subject(tree, members[0]),
                step_in(dtype),
                [leaves[i] for i in members],
            )
            by_index.update(zip(members, stepped, strict=True))
            logs.append(log.astype(jnp.float32))
        stepped = [by_index[i] for i in range(len(leaves))]

        unflatten = tree.structure.unflatten
        fields = skipping.next_skip_counters(skip, state) | {
            "count": skipping.next_count(skip, count)
        }
        if state.master is not None:
            fields["master"] = unflatten(x.master for x in stepped)
        for k, name in enumerate(self.rule.slots()):
            fields[name] = unflatten(x.slots[k] for x in stepped)
        if logs and states.LOGGED_RATIOS in state._fields:
            log, order = jnp.concatenate(logs), np.argsort(list(by_index))
            log = log if (np.diff(order) == 1).all() else log[order]
            fields[states.LOGGED_RATIOS] = skipping.unless_skipped(
                skip, log, getattr(state, states.LOGGED_RATIOS)
            )
        results = [x.result for x in stepped]
        if reshards:
            results = list(map(sharded_like, results, tree.leaves))
        return unflatten(results), state._replace(**fields)

    def _leaves(
        self, tree: ParamTree, params: Params, prepared: gradients.Prepared, state: State
    ) -> list[Stored]:
        options = self.options
        masters = tree.masters(state.master, storage.master_dtypes(tree, options.master_weights))
        in_row_mask = self.row_mask.resolve(params)
        slots = states.read_slots(self.rule, options, tree, in_row_mask, state)
        decays, ratios = options.weight_decay_mask.resolve(params), self.ratio_mask.resolve(params)
        scales = resolve_scales(options.lr_scale, params)
        leaves = []
        for i, (param, grad) in enumerate(zip(tree.leaves, prepared.leaves, strict=True)):
            has_ratio = ratios[i] and param.size > 0
            pools = any(x.ndim < param.ndim for x in slots[i])
            traits = Traits(
                decays=decays[i] and not is_known(options.weight_decay, 0),
                has_ratio=has_ratio,
                by_row=pools or (has_ratio and in_row_mask[i] and param.ndim > 0),
                is_clipped=grad.is_clipped,
                rounds_clipped=prepared.rounds_clipped,
                path_hash=rounding.path_hash(tree.paths[i]) if options.stochastic_rounding else 0,
            )
            leaves.append(
                Stored(slots[i], masters[i], param, grad.values, grad.ids, scales[i], traits)
            )
        return leaves

    def _groups(
        self, tree: ParamTree, leaves: list[Stored], placement: Placement, apply: bool
    ) -> dict[tuple[np.dtype, int | None], list[int]]:
        """The leaves that share a precision and a call of the kernel, which is None on XLA."""
        # XLA makes a pass for each slot, so with one slot a kernel has nothing to save in `update`.
        gains = apply or len(self.rule.slots()) > 1 or self.options.stochastic_rounding
        native = (gains or self.backend == "native") and bool(leaves)
        native = native and dispatch.use_native(
            self.backend, self._subject(tree, 0), placement, dispatch.BY_LEAF
        )
        groups: dict[tuple[np.dtype, int | None], list[int]] = {}
        for i, leaf in enumerate(leaves):
            call = i // natively.MAX_LEAVES if native else None
            if native and (reason := natively.obstacle(leaf, placement, self.options.axis_name)):
                dispatch.fall_back(self.backend, self._subject(tree, i), reason)
                call = None
            groups.setdefault((real_dtype(leaf.dtype), call), []).append(i)
        return groups

    def _subject(self, tree: ParamTree, i: int) -> str:
        return f"{self.name} on params{keystr(tree.paths[i])}"


def _step(
    backend: str, subject: str, step: Step, leaves: list[Stored]
) -> tuple[list[_Stepped], jax.Array]:
    outcomes, ratios = dispatch.call_by_leaf(
        backend, subject, natively.run, on_xla.run, step, leaves
    )
    if step.apply:
        return [_Stepped(x.param, x.master, x.slots) for x in outcomes], ratios.logged
    moves = on_xla.updates(step, leaves, outcomes, ratios)
    return [
        _Stepped(*move, x.slots) for move, x in zip(moves, outcomes, strict=True)
    ], ratios.logged


def _sharded_alike(leaf: Stored) -> Stored:
    """On explicit axes, a leaf steps where its state lies, unless its parameter is split finer."""
    candidates = [x for x in (*leaf.slots, leaf.param) if x.shape == leaf.param.shape]
    model = max(candidates, key=lambda x: (shard_count(s := jax.typeof(x).sharding), any(s.spec)))
    slots, master, param = jax.tree.map(
        lambda x: sharded_like(x, model), (leaf.slots, leaf.master, leaf.param)
    )
    grad = sharded_like(leaf.grad_values, model) if leaf.grad_ids is None else leaf.grad_values
    return dataclasses.replace(leaf, slots=slots, master=master, param=param, grad_values=grad)
