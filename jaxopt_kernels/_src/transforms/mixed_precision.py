"""Master weights and stochastic rounding for any transformation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base import arguments
from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.types import Grads, Params, Path, PyTree, State
from jaxopt_kernels._src.rows.row_sparse import is_sparse
from jaxopt_kernels._src.step import members, skipping
from jaxopt_kernels._src.step.stepper import Call, Result, Wrapper
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.storage import formats as storage
from jaxopt_kernels._src.storage import rounding, widening
from jaxopt_kernels._src.storage.rounding import Noise
from jaxopt_kernels._src.tables.state_layout import split_like_params


class MixedPrecisionState(NamedTuple):
    """The state of `mixed_precision`: the count of applied steps, masters, and `tx`'s state."""

    steps: jax.Array
    master: Params
    inner_state: State


def mixed_precision(
    tx: optax.GradientTransformation,
    *,
    master_weights: bool = True,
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
    return MixedPrecision(tx, master_weights, stochastic_rounding, seed).transformation()


class MixedPrecision(Wrapper):
    name = "mixed_precision"

    def __init__(
        self,
        tx: optax.GradientTransformation,
        master_weights: bool,
        stochastic: bool,
        seed: ArrayLike,
    ) -> None:
        super().__init__(tx)
        self.master_weights = arguments.flag("master_weights", master_weights)
        self.stochastic = arguments.flag("stochastic_rounding", stochastic)
        self.seed = arguments.seed(seed)

    def init(self, params: Params) -> MixedPrecisionState:
        tree = ParamTree(params, allow_frozen=True, in_device_memory=True)
        # Not the masters themselves: a state that kept them could not be donated.
        wide = tree.structure.unflatten(widening.wide_param(param, None) for param in tree.leaves)
        masters = storage.initial_masters(tree, self.master_weights)
        inner_state = split_like_params(self.inner.init(wide), wide)
        return MixedPrecisionState(jnp.zeros((), jnp.int32), masters, inner_state)

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        self.require_params(grads, params)
        self.require_state(state, MixedPrecisionState)
        tree, skip = ParamTree(params, allow_frozen=True), skipping.should_skip(call.skip_update)
        masters = tree.masters(state.master, storage.master_dtypes(tree, self.master_weights))
        unflatten = tree.structure.unflatten
        updates, inner_state = self.run_inner(
            jax.tree.map(widening.wide_gradient, grads, is_leaf=is_sparse),
            state.inner_state,
            unflatten(map(widening.wide_param, tree.leaves, masters)),
            call._replace(apply=False),
            skip,
        )
        steps, idle = skipping.counter(state, "steps"), skip
        if skipping.counting_nodes(inner_state):  # What is inside may have skipped by itself.
            found = skipping.has_counted(inner_state, state.inner_state)
            idle = found if skip is None else skip | found

        rounds = self.stochastic and not self.master_weights
        key = rounding.step_key(self.seed, steps) if rounds else None
        changes = tree.flatten("updates", updates, "tx must return an update for each parameter.")

        def move(path: Path, param: jax.Array, master: PyTree, change: PyTree) -> storage.Moved:
            if not is_16_bit(param.dtype):
                return storage.Moved(widening.added(param, change) if call.apply else change, None)
            noise = None if key is None else Noise(key, rounding.path_hash(path), (), param.shape)
            return widening.moved(
                param,
                master,
                change,
                noise=noise,
                skip=skip,
                apply=call.apply,
                backend=self.backend,
            )

        moves = list(map(move, tree.paths, tree.leaves, masters, changes))
        results = unflatten(x.result for x in moves)
        how = members.Rounding(self.stochastic, self.seed)
        members.announce(False, how, grads=grads, params=params, updates=results)
        master = None if state.master is None else unflatten(x.master for x in moves)
        return results, MixedPrecisionState(skipping.next_count(idle, steps), master, inner_state)

    def check_inner_state(self, state: State) -> None:
        """It is shown float32, so any 16-bit state in it was asked for by name."""
