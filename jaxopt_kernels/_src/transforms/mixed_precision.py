"""Master weights and stochastic rounding for any transformation."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.sharding import split_like_params
from jaxopt_kernels._src.base.types import Grads, Params, Path, PyTree, State
from jaxopt_kernels._src.rows.row_sparse import is_sparse
from jaxopt_kernels._src.step import members, norms, skipping
from jaxopt_kernels._src.step.stepper import Call, Result, Wrapper
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.storage import widening
from jaxopt_kernels._src.storage.formats import Format, Plain
from jaxopt_kernels._src.storage.precision import Precision
from jaxopt_kernels._src.storage.rounding import Noise


class MixedPrecisionState(NamedTuple):
    """The state of `mixed_precision`: the count of applied steps, masters, and `tx`'s state."""

    steps: jax.Array
    master: Params
    inner_state: State


def mixed_precision(
    tx: optax.GradientTransformation,
    *,
    master_weights: bool = True,
    master_dtype: DTypeLike | None = None,
    stochastic_rounding: bool = True,
    seed: ArrayLike = 0,
) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` in float32 for 16-bit params, and turns its updates into 16-bit steps.

    `tx` sees float32 params and gradients, so its state is float32 too. Its updates reach the
    params as those of this library's optimizers do. So any optimizer, and any scaling that follows
    it in a chain, is right inside this wrapper. `skip_update` works whatever `tx` is. See
    Micikevicius et al., "Mixed precision training" (2018).

    Args:
        tx: Any optax transformation.
        master_weights: Step 16-bit parameters through a float32 copy, which `master_params` reads.
        master_dtype: int16 or int8, to keep only what bfloat16 lacks of that copy. See `adamw`.
        stochastic_rounding: Without masters, round each step so that small ones count on average.
        seed: Chooses the noise of stochastic rounding.

    Returns:
        A transformation whose state is a `MixedPrecisionState`.

    >>> import jax.numpy as jnp, optax, jaxopt_kernels as jk
    >>> tx, params = jk.mixed_precision(optax.sign_sgd(2.0**-10)), jnp.ones((), jnp.bfloat16)
    >>> params, state = jk.step(tx, 1.0, tx.init(params), params)
    >>> float(params), float(jk.master_params(state, params))
    (1.0, 0.9990234375)
    """
    return MixedPrecision(tx, Precision.among(locals())).transformation()


@dataclasses.dataclass(eq=False, repr=False)
class MixedPrecision(Wrapper):
    precision: Precision

    name = "mixed_precision"

    def init(self, params: Params) -> MixedPrecisionState:
        tree = ParamTree(params, allow_frozen=True, in_device_memory=True)
        # Not the masters themselves: a state that kept them could not be donated.
        wide = tree.structure.unflatten(widening.wide_param(Plain(x)) for x in tree.leaves)
        masters = tree.initial_masters(self.precision)
        inner_state = split_like_params(self.inner.init(wide), wide)
        return MixedPrecisionState(jnp.zeros((), jnp.int32), masters, inner_state)

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        self.require_params(grads, params)
        self.require_state(state, MixedPrecisionState)
        tree, skip = ParamTree(params, allow_frozen=True), skipping.should_skip(call.skip_update)
        weights, unflatten = tree.weights(state.master, self.precision), tree.structure.unflatten
        narrow = {
            at: x for at, x in zip(tree.paths, weights, strict=True) if is_16_bit(x.array.dtype)
        }
        updates, inner_state = self.run_inner(
            jax.tree.map(widening.wide_gradient, grads, is_leaf=is_sparse),
            state.inner_state,
            unflatten(map(widening.wide_param, weights)),
            call._replace(apply=False, sources={**call.sources, **narrow}, squared_changes=None),
            skip,
        )
        if call.squared_changes is not None:
            call.squared_changes.append(norms.squared(updates, members.axes_of(self.members())))
        steps, idle = skipping.counter(state, "steps"), skip
        if skipping.counting_nodes(inner_state):  # What is inside may have skipped by itself.
            found = skipping.has_counted(inner_state, state.inner_state)
            idle = found if skip is None else skip | found

        key = self.precision.noise_key(steps, weights)
        changes = tree.flatten("updates", updates, "tx must return an update for each parameter.")

        def move(path: Path, old: Format, change: PyTree) -> tuple[PyTree, Format]:
            if path not in narrow:
                return widening.added(old.array, change) if call.apply else change, old
            noise = Noise(key, path, old.array.shape)
            return widening.moved(old, change, noise, skip, apply=call.apply, backend=self.backend)

        moves = list(map(move, tree.paths, weights, changes))
        results = unflatten(result for result, _ in moves)
        member = members.Member(precision=self.precision)
        members.announce(member, grads=grads, params=params, updates=results)
        master = None if state.master is None else unflatten(new.beside for _, new in moves)
        return results, MixedPrecisionState(skipping.next_count(idle, steps), master, inner_state)

    def catch_up(
        self, state: State, params: Params, rows: PyTree, outer: Precision | None = None
    ) -> tuple[Params, State]:
        return super().catch_up(state, params, rows, outer or self.precision)

    def check_inner_state(self, state: State) -> None:
        """It is shown float32, so any 16-bit state in it was asked for by name."""
