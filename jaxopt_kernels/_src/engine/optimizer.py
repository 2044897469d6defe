"""Turns a rule's equations into an optax transformation."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_kernels._src.base.arguments import as_dtype, is_known
from jaxopt_kernels._src.base.collectives import bound_axes, require_axis_name
from jaxopt_kernels._src.base.types import AxisName, Grads, Params, PyTree, Scalar, Skip, State
from jaxopt_kernels._src.engine import gradients, groups
from jaxopt_kernels._src.engine import state as states
from jaxopt_kernels._src.engine.gradients import Gradient, Prepared
from jaxopt_kernels._src.engine.leaves import Outcome, Step, Stored, Table, Traits
from jaxopt_kernels._src.engine.options import NamedMask, Options
from jaxopt_kernels._src.engine.rule import Rule
from jaxopt_kernels._src.step import lr_scales, members, skipping
from jaxopt_kernels._src.step.norms import Clip
from jaxopt_kernels._src.step.stepper import Call, Result, Stepper
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.storage import formats as storage
from jaxopt_kernels._src.storage import rounding
from jaxopt_kernels._src.tables import listed_rows as tables
from jaxopt_kernels._src.tables.history import Past

_NO_LEAF = NamedMask()


class Lag(NamedTuple):
    """How far the rows of the tables that catch up are behind."""

    row_steps: list[jax.Array | None]  # For each leaf. None if it does not catch up.
    past: Past | None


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
        lr_scales.check_vectors(self.options.lr_scale, params, tree)
        return states.initial(self.rule, self.options, tree, by_row)

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        return self.advance(grads, state, params, call, None)[:2]

    def advance(
        self, grads: Grads, state: State, params: Params, call: Call, lag: Lag | None
    ) -> tuple[Params, State, Lag]:
        """`run`. With a lag, of a `RowSparse` gradient's table only the listed rows step."""
        self.require_params(grads, params)
        self.require_state(state, self.rule.state_type)
        options, tree, count = self.options, ParamTree(params), skipping.counter(state, "count")
        prepared = gradients.prepare(tree, grads, options, lazy=lag is not None)
        lag = lag or Lag([None] * len(tree.leaves), None)
        leaves = self._leaves(tree, params, prepared, state, lag)
        skip = skipping.should_skip(call.skip_update, prepared.nonfinite, options.axis_name)
        step_in = self._steps(
            leaves, count, options.rate(count), prepared.clip, skip, call.apply, options.axis_name
        )
        results, state, lag, ratios = self._run_leaves(
            groups.step, step_in, tree, dict(enumerate(leaves)), state, lag
        )
        fields = skipping.next_skip_counters(skip, state)
        fields["count"] = skipping.next_count(skip, count)
        if ratios is not None and states.LOGGED_RATIOS in state._fields:
            logged = getattr(state, states.LOGGED_RATIOS)
            fields[states.LOGGED_RATIOS] = skipping.unless_skipped(skip, ratios, logged)
        how = members.Rounding(options.stochastic_rounding, options.seed, options.axis_name)
        members.announce(options.skip_nonfinite, how, grads=grads, params=params, updates=results)
        return results, state._replace(**fields), lag

    def catch_up(
        self, state: State, params: Params, lag: Lag, listed: dict[int, jax.Array | None]
    ) -> tuple[Params, State, Lag]:
        """Catches up the listed rows of some leaves, or every row if all their ids are None."""
        tree = ParamTree(params)
        grads = [
            Gradient(jnp.zeros((0, *x.shape[1:]), x.dtype), listed.get(i))
            for i, x in enumerate(tree.leaves)
        ]
        leaves = self._leaves(tree, params, Prepared(grads, None), state, lag)
        chosen, count = {i: leaves[i] for i in listed}, skipping.counter(state, "count")
        # Outside the steps' `shard_map`, the tables are whole.
        axis_name = bound_axes(self.options.axis_name)
        step_in = self._steps(list(chosen.values()), count, 0.0, None, None, True, axis_name)
        return self._run_leaves(tables.catch_up, step_in, tree, chosen, state, lag)[:3]

    def _steps(
        self,
        leaves: list[Stored],
        count: jax.Array,
        lr: Scalar,
        clip: Clip | None,
        skip: Skip,
        apply: bool,
        axis_name: AxisName,
    ) -> Callable[[np.dtype], Step]:
        options, weight_decay = self.options, self.options.decay(count)
        is_noisy = options.stochastic_rounding and any(x.is_rounded for x in leaves)
        key = rounding.step_key(options.seed, count) if is_noisy else None

        @functools.cache
        def step_in(dtype: np.dtype) -> Step:
            cast = functools.partial(as_dtype, dtype=dtype)
            rule, rate, decay, scale = jax.tree.map(cast, (self.rule, lr, weight_decay, clip))
            t = count.astype(dtype) + 1
            return Step(rule, rate, decay, t, scale, skip, key, apply, axis_name)

        return step_in

    def _run_leaves(
        self,
        run_group: groups.RunGroup,
        step_in: Callable[[np.dtype], Step],
        tree: ParamTree,
        leaves: dict[int, Stored],
        state: State,
        lag: Lag,
    ) -> tuple[Params, State, Lag, jax.Array | None]:
        """The results, with what else the leaves have changed, and their ratios."""
        places = np.cumsum([x is not None for x in lag.row_steps]) - 1
        outcomes, ratios, past = groups.run(
            run_group,
            step_in,
            list(leaves.values()),
            [f"{self.name} on params{keystr(tree.paths[i])}" for i in leaves],
            self.backend,
            lag.past,
            [None if lag.row_steps[i] is None else int(places[i]) for i in leaves],
        )
        new = dict(zip(leaves, outcomes, strict=True))

        def with_new(old: list[PyTree], part: Callable[[Outcome], PyTree]) -> list[PyTree]:
            return [part(new[i]) if i in new else x for i, x in enumerate(old)]

        def field(name: str, part: Callable[[Outcome], PyTree]) -> PyTree:
            return tree.field(with_new(tree.flatten(name, getattr(state, name), ""), part))

        def slot(k: int) -> Callable[[Outcome], jax.Array]:
            return lambda x: x.slots[k]

        fields = {name: field(name, slot(k)) for k, name in enumerate(self.rule.slots())}
        if state.master is not None:
            fields["master"] = field("master", lambda x: x.master)
        results = with_new(tree.leaves, lambda x: x.change if x.param is None else x.param)
        lag = Lag(with_new(lag.row_steps, lambda x: x.row_steps), past)
        return tree.structure.unflatten(results), state._replace(**fields), lag, ratios

    def _leaves(
        self, tree: ParamTree, params: Params, prepared: Prepared, state: State, lag: Lag
    ) -> list[Stored]:
        options = self.options
        masters = tree.masters(state.master, storage.master_dtypes(tree, options.master_weights))
        in_row_mask = self.row_mask.resolve(params)
        slots = states.read_slots(self.rule, options, tree, in_row_mask, state)
        decays, ratios = self.decays(params), self.ratio_mask.resolve(params)
        scales = lr_scales.resolve(options.lr_scale, params, tree)
        leaves: list[Stored] = []
        for i, (param, grad) in enumerate(zip(tree.leaves, prepared.leaves, strict=True)):
            has_ratio = ratios[i] and param.size > 0
            pools = any(x.ndim < param.ndim for x in slots[i])
            traits = Traits(
                decays=decays[i],
                has_ratio=has_ratio,
                by_row=pools or (has_ratio and in_row_mask[i] and param.ndim > 0),
                is_clipped=grad.is_clipped,
                rounds_clipped=prepared.rounds_clipped,
                path_hash=rounding.path_hash(tree.paths[i]),
            )
            if has_ratio and not traits.by_row:
                what = f"The trust ratio of params{keystr(tree.paths[i])}"
                require_axis_name(options.axis_name, self.name, what, param, grad.values)
            if grad.terms or lag.row_steps[i] is not None:
                lr_scales.require_number(tree.paths[i], scales[i])
            parts = slots[i], masters[i], param, grad.values, grad.ids, scales[i], traits
            if terms := grad.terms:
                form = terms.sources, terms.weights, terms.columns, grad.is_merged
                leaves.append(Table(*parts, lag.row_steps[i], *form))
            elif lag.row_steps[i] is not None:
                leaves.append(Table(*parts, lag.row_steps[i], None, None, None, False))
            else:
                leaves.append(Stored(*parts, None))
        return leaves

    def decays(self, params: Params) -> list[bool]:
        is_on = not is_known(self.options.weight_decay, 0)
        return [is_on and x for x in self.options.weight_decay_mask.resolve(params)]
