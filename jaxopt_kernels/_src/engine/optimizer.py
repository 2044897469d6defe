"""Turns a rule's equations into an optax transformation, whose step is begin, leaves, finish."""

import dataclasses
from collections.abc import Callable

from jax.tree_util import keystr

from jaxopt_kernels._src.base.arguments import is_known
from jaxopt_kernels._src.base.collectives import require_axis_name
from jaxopt_kernels._src.base.dtypes import compute_dtype, real_dtype
from jaxopt_kernels._src.base.types import Grads, Params, Skip, State
from jaxopt_kernels._src.engine import gradients
from jaxopt_kernels._src.engine import state as states
from jaxopt_kernels._src.engine.gradients import Gradients
from jaxopt_kernels._src.engine.groups import Work
from jaxopt_kernels._src.engine.leaves import Step, StoredLeaf
from jaxopt_kernels._src.engine.options import NamedMask, Options
from jaxopt_kernels._src.engine.rule import Rule
from jaxopt_kernels._src.rows.row_sparse import RowSparse
from jaxopt_kernels._src.rows.terms import RowTerms, values_of
from jaxopt_kernels._src.step import lr_scales, members, skipping
from jaxopt_kernels._src.step.members import Member
from jaxopt_kernels._src.step.stepper import Call, Result, Stepper
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.storage.formats import unless_skipped


@dataclasses.dataclass(eq=False, repr=False)
class Optimizer(Stepper):
    """All around the equations: checks, schedules, masks, clipping, precision and skipping."""

    rule: Rule
    options: Options
    ratio_mask: NamedMask = dataclasses.field(default=NamedMask())  # The leaves with a trust ratio.
    row_mask: NamedMask = dataclasses.field(default=NamedMask())  # Those that have things by row.

    def __post_init__(self) -> None:
        self.name, self.backend = self.rule.name, self.options.backend

    def init(self, params: Params) -> State:
        tree = ParamTree(params, in_device_memory=True)
        has_rows = tree.leaves and any(slot.by_row for slot in self.rule.slots().values())
        by_row = self.row_mask.resolve(params) if has_rows else [False] * len(tree.leaves)
        lr_scales.check_vectors(self.options.lr_scale, tree)
        return states.initial(self.rule, self.options, tree, by_row)

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        work = self.begin(grads, state, params, call)
        work.step_whole(work.leaves)
        return self.finish(work, grads, state, call)

    def begin(
        self,
        grads: Grads,
        state: State,
        params: Params,
        call: Call,
        read_sparse: Callable[[RowSparse, Options], RowTerms] = gradients.merged_terms,
    ) -> Work:
        """All that needs the whole tree: the checks, the norm, and whether to skip."""
        self.require_params(grads, params)
        self.require_state(state, self.rule.state_type)
        options, tree = self.options, ParamTree(params)
        if call.is_checked:
            options = dataclasses.replace(options, skip_nonfinite=False)
        prepared = gradients.prepare(tree, grads, options, read_sparse)
        skip = skipping.should_skip(call.skip_update, prepared.nonfinite, options.axis_name)
        work = self.work_on(tree, state, prepared, options, skip=skip, apply=call.apply)
        work.step = dataclasses.replace(work.step, sums_changes=call.squared_changes is not None)
        for i, path in enumerate(tree.paths):
            if path in call.stepped:
                del work.leaves[i]
                work.record([i], *call.stepped[path])
        return work

    def work_on(
        self,
        tree: ParamTree,
        state: State,
        grads: Gradients,
        options: Options,
        *,
        skip: Skip,
        apply: bool,
    ) -> Work:
        """The next step of the leaves that have a gradient."""
        leaves, count = self._leaves(tree, state, grads, options), skipping.counter(state, "count")
        stored = (x for leaf in leaves.values() for x in (leaf.weight, *leaf.slots))
        step = Step(
            rule=self.rule,
            lr=options.rate(count),
            weight_decay=options.decay(count),
            t=count.astype(real_dtype(compute_dtype(*{x.dtype for x in leaves.values()}))) + 1,
            clip=grads.clip,
            skip=skip,
            noise_key=options.precision.noise_key(count, stored),
            apply=apply,
            rounds_clipped=grads.rounds_clipped,
            axis_name=options.axis_name,
        )
        return Work(tree, step, leaves, self.backend)

    def finish(self, work: Work, grads: Grads, state: State, call: Call) -> Result:
        """The results and the new state, once every leaf has been stepped."""
        skip, (results, new) = work.step.skip, states.written(work, state)
        fields = skipping.next_skip_counters(skip, state)
        fields["count"] = skipping.next_count(skip, skipping.counter(state, "count"))
        if work.stepped and states.LOGGED_RATIOS in state._fields:
            logged = getattr(state, states.LOGGED_RATIOS)
            fields[states.LOGGED_RATIOS] = unless_skipped(skip, work.logged_ratios(), logged)
        if call.squared_changes is not None:
            call.squared_changes.extend(x.squared_changes for x in work.summaries)
        members.announce(*self.members(), grads=grads, params=work.tree.params, updates=results)
        return results, new._replace(**fields)

    def members(self) -> list[Member]:
        options = self.options
        return [Member(options.skip_nonfinite, options.precision, options.axis_name)]

    def decays(self, params: Params) -> list[bool]:
        is_on = not is_known(self.options.weight_decay, 0)
        return [is_on and x for x in self.options.weight_decay_mask.resolve(params)]

    def _leaves(
        self, tree: ParamTree, state: State, grads: Gradients, options: Options
    ) -> dict[int, StoredLeaf]:
        weights = tree.weights(state.master, options.precision)
        in_row_mask = self.row_mask.resolve(tree.params)
        slots = states.read_slots(self.rule, options, tree, in_row_mask, state)
        decays, ratios = self.decays(tree.params), self.ratio_mask.resolve(tree.params)
        scales = lr_scales.resolve(options.lr_scale, tree)
        leaves = {}
        for i, grad in grads.by_leaf.items():
            param, path = tree.leaves[i], tree.paths[i]
            has_ratio = ratios[i] and param.size > 0
            pools = any(x.array.ndim < param.ndim for x in slots[i])
            by_row = pools or (has_ratio and in_row_mask[i] and param.ndim > 0)
            if has_ratio and not by_row:
                what = f"The trust ratio of params{keystr(path)}"
                require_axis_name(options.axis_name, self.name, what, param, values_of(grad))
            leaves[i] = StoredLeaf(
                weight=weights[i],
                slots=slots[i],
                grad=grad,
                lr_scale=scales[i],
                path=path,
                decays=decays[i],
                has_ratio=has_ratio,
                by_row=by_row,
                is_clipped=i in grads.to_clip,
            )
        return leaves
