"""Skipping all of a transformation, or none of it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._src.base.arguments import flag
from jaxopt_kernels._src.base.sharding import split_like_params
from jaxopt_kernels._src.base.types import AxisName, Grads, Params, State
from jaxopt_kernels._src.step import members, norms, skipping
from jaxopt_kernels._src.step.members import Member
from jaxopt_kernels._src.step.stepper import Call, Result, Wrapper


class SkipTogetherState(NamedTuple):
    """The state of `skip_together`: the optimizers' two skip counters, and `tx`'s state."""

    skipped: jax.Array
    consecutive_skips: jax.Array
    inner_state: State


def skip_together(
    tx: optax.GradientTransformation, *, skip_nonfinite: bool = True, axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    """Skips the whole of `tx` when `skip_update` is true, or a gradient holds an inf or a NaN.

    A skipped step changes no bit of the params or of `tx`'s state, its schedules and counts
    included. `step` skips as a whole without it. This adds the check, and serves `tx.update` too.

    Args:
        tx: Any optax transformation.
        skip_nonfinite: If False, only `skip_update` skips.
        axis_name: The `shard_map` axis over which leaves are split. Its shards skip together.
            With (), each skips alone.

    Returns:
        A transformation whose state is a `SkipTogetherState`.

    >>> import jax.numpy as jnp, optax, jaxopt_kernels as jk
    >>> tx, params = jk.skip_together(optax.adamw(0.1)), jnp.ones(2)
    >>> params, state = jk.step(tx, jnp.array([1.0, jnp.nan]), tx.init(params), params)
    >>> params.tolist(), int(state.skipped)
    ([1.0, 1.0], 1)
    """
    return SkipTogether(tx, flag("skip_nonfinite", skip_nonfinite), axis_name).transformation()


@dataclasses.dataclass(eq=False, repr=False)
class SkipTogether(Wrapper):
    skip_nonfinite: bool
    axis_name: AxisName

    name = "skip_together"

    def init(self, params: Params) -> SkipTogetherState:
        inner_state = split_like_params(self.inner.init(params), params)
        return SkipTogetherState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), inner_state)

    def members(self) -> list[Member]:
        return [Member(self.skip_nonfinite, axis_name=self.axis_name), *super().members()]

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        self.require_state(state, SkipTogetherState)
        members.announce(self.members()[0])
        nonfinite = None
        if self.skip_nonfinite and not call.is_checked:
            nonfinite = norms.finds_nonfinite(grads, self.axis_name, self.name, self.backend)
        skip = skipping.should_skip(call.skip_update, nonfinite, self.axis_name)
        result, inner_state = self.run_inner(grads, state.inner_state, params, call, skip)
        inner_state = skipping.uncounted(skip, inner_state, state.inner_state)
        return result, state._replace(
            inner_state=inner_state, **skipping.next_skip_counters(skip, state)
        )
