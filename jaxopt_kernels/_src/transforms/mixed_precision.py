"""Master weights and stochastic rounding for any transformation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base import arguments, origins
from jaxopt_kernels._src.base.dtypes import is_16_bit, negative_zero
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import Grads, Params, PyTree, Skip, State
from jaxopt_kernels._src.engine import rounding, skipping, storage
from jaxopt_kernels._src.engine.transformation import Call, Result, Wrapper, apply_updates
from jaxopt_kernels._src.engine.trees import ParamTree
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.row_sparse import RowSparse, is_sparse, mapped, merged


class MixedPrecisionState(NamedTuple):
    """The state of `mixed_precision`: the count of applied steps, masters, and `tx`'s state."""

    steps: jax.Array
    master: Params
    inner_state: State


def mixed_precision(
    tx: optax.GradientTransformation,
    *,
    master_weights: bool = True,
    stochastic_rounding: bool = False,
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
        wide = tree.structure.unflatten(_weights(param, None) for param in tree.leaves)
        masters = storage.initial_masters(tree, self.master_weights)
        return MixedPrecisionState(jnp.zeros((), jnp.int32), masters, self.inner.init(wide))

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        self.require_params(grads, params)
        self.require_state(state, MixedPrecisionState)
        tree, skip = ParamTree(params, allow_frozen=True), skipping.should_skip(call.skip_update)
        masters = tree.masters(state.master, storage.master_dtypes(tree, self.master_weights))
        unflatten = tree.structure.unflatten
        wide = unflatten(map(_weights, tree.leaves, masters))
        grads = jax.tree.map(_widened, grads, is_leaf=is_sparse)
        updates, inner_state = self.run_inner(
            grads, state.inner_state, wide, call._replace(apply=False), skip
        )
        steps, idle = skipping.counter(state, "steps"), skip
        if runs := skipping.skip_counters(
            inner_state
        ):  # What is inside may have skipped by itself.
            all_skipped = jnp.all(jnp.stack(runs) > 0)
            idle = all_skipped if skip is None else skip | all_skipped

        key = rounding.step_key(self.seed, steps) if self.stochastic else None
        changes = tree.flatten("updates", updates, "tx must return an update for each parameter.")
        moves = []
        for path, param, master, change in zip(
            tree.paths, tree.leaves, masters, changes, strict=True
        ):
            noise = (
                None
                if key is None
                else rounding.Noise(key, rounding.path_hash(path), (), param.shape)
            )
            moves.append(self._move(param, master, change, noise, skip, call.apply))
        master = None if state.master is None else unflatten(move.master for move in moves)
        return unflatten(move.result for move in moves), MixedPrecisionState(
            skipping.next_count(idle, steps), master, inner_state
        )

    def _move(
        self,
        param: jax.Array,
        master: jax.Array | None,
        change: PyTree,
        noise: rounding.Noise | None,
        skip: Skip,
        apply: bool,
    ) -> storage.Moved:
        if not is_16_bit(param.dtype):
            return storage.Moved(apply_updates(param, change) if apply else change, None)
        if not is_sparse(change):
            result, master = storage.move(
                param, master, jnp.asarray(change, jnp.float32), noise=noise, skip=skip, apply=apply
            )
            return storage.Moved(sharded_like(result, param), master)

        ids, sums = merged(change, self.backend)
        sums = jnp.where(sums == 0, negative_zero(jnp.float32), sums.astype(jnp.float32))
        listed_master = None if master is None else rows.take(master, ids, self.backend)
        moved = storage.move(
            rows.take(param, ids, self.backend),
            listed_master,
            sums,
            noise=noise and noise._replace(ids=ids),
            skip=skip,
            apply=apply,
        )
        if master is not None and moved.master is not None:
            master = rows.put(master, ids, moved.master, self.backend)
        if apply:
            return storage.Moved(rows.put_params(param, ids, moved.result, self.backend), master)
        return storage.Moved(RowSparse(ids, moved.result, len(param)), master)


def _weights(param: jax.Array, master: jax.Array | None) -> jax.Array:
    """What `tx` sees. A `lazy_rows` anywhere inside it widens only the rows that it reads."""
    if not is_16_bit(param.dtype):
        return param
    parts = [param] if master is None else [param, master]
    wide = storage.weights(*parts)
    origins.remember(wide, origins.Kind.ELEMENTWISE, *parts, detail=storage.weights)
    return wide


def _widened(grad: PyTree) -> PyTree:
    if is_sparse(grad):
        return mapped(grad, _widened)
    dtype = getattr(grad, "dtype", None)
    return (
        jnp.asarray(grad, jnp.float32)
        if dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        else grad
    )
