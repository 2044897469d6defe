"""Gradient descent with momentum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.arguments import (
    BELOW_ONE,
    FRACTION,
    POSITIVE,
    Scalar,
    flag,
    is_known,
    number,
)
from jaxopt_kernels._src.base.collectives import AxisName
from jaxopt_kernels._src.base.masks import Mask, guard_mask_functions
from jaxopt_kernels._src.engine.optimizer import LearningRate, Optimizer
from jaxopt_kernels._src.engine.rule import Kernel, Leaf, Move, Rule, Slot, Step, leafwise


class MomentumState(NamedTuple):
    """The state of `momentum`. `trace` is the velocity v."""

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    consecutive_skips: jax.Array
    master: Any
    trace: Any


class Velocity(NamedTuple):
    """The momentum rule, which RMSProp applies too."""

    beta: Scalar
    nesterov: bool
    lr_in_momentum: bool
    dampening: Scalar = 0.0

    def move(self, step: Step, leaf: Leaf, g: jax.Array) -> Move:
        push = -step.lr * g if self.lr_in_momentum else g
        damped = push if is_known(self.dampening, 0) else self._damping(step) * push
        leaf = leaf.store(step, trace=self.beta * leaf.slots["trace"] + damped)
        v = leaf.slots["trace"]
        heading = self.beta * v + push if self.nesterov else v
        change = heading if self.lr_in_momentum else -step.lr * heading
        return Move(change, leaf)

    def kernel_numbers(self, step: Step) -> list[Scalar]:
        push, pace = (-step.lr, 1.0) if self.lr_in_momentum else (1.0, -step.lr)
        return [self.beta, push, self._damping(step), float(self.nesterov), pace]

    def _damping(self, step: Step) -> Scalar:
        return 1.0 if is_known(self.dampening, 0) else jnp.where(step.t > 1, 1 - self.dampening, 1)


class _Hyper(NamedTuple):
    batch_size: Scalar
    velocity: Velocity


def _equations(h: _Hyper, step: Step, leaf: Leaf) -> Move:
    g = leaf.grad if is_known(h.batch_size, 1) else leaf.grad / h.batch_size
    return h.velocity.move(step, leaf, leaf.plus_decay(g))


_KERNEL = Kernel("jk_momentum", lambda h, step: [h.batch_size, *h.velocity.kernel_numbers(step)])


@guard_mask_functions
def momentum(
    learning_rate: LearningRate,
    beta: ArrayLike = 0.9,
    *,
    batch_size: ArrayLike = 1,
    nesterov: bool = False,
    dampening: ArrayLike = 0.0,
    lr_in_momentum: bool = True,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: Mask = None,
    skip_nonfinite: bool = False,
    master_weights: bool = True,
    state_dtype: DTypeLike | None = None,
    stochastic_rounding: bool = False,
    seed: ArrayLike = 0,
    axis_name: AxisName = None,
    backend: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Momentum: v = β·v - lr·g; p += v, where g = grad / batch_size + wd·p.

    Args:
        learning_rate: A number, or a schedule of the number of steps applied so far.
        beta: β, the share of the velocity that is kept.
        batch_size: Divides the gradient, for gradients that are summed over a batch.
        nesterov: Look ahead: p += β·v - lr·g.
        dampening: From the second step on, the g that enters v is scaled by 1 - dampening.
        lr_in_momentum: If False, v = β·v + g; p -= lr·v, as in PyTorch and `optax.sgd`.
            The two forms differ whenever the rate changes.
        weight_decay: wd, added to the gradient.
        weight_decay_mask: The leaves that decay: a pytree (or prefix) of booleans, or a function
            of the params that returns one. By default, all.
        skip_nonfinite: Skip a step whose gradients hold an inf or a NaN.
        master_weights: Step 16-bit parameters through a float32 copy.
        state_dtype: The dtype in which state is stored. By default, float32 or wider.
        stochastic_rounding: Round 16-bit state, and 16-bit parameters without a master, so that
            small steps count on average. With masters and float32 state, there is nothing to round.
        seed: Chooses the noise of stochastic rounding.
        axis_name: The `shard_map` axis over which leaves are split.
        backend: "xla", or "auto" for a native CPU kernel where there is one.

    >>> import jax.numpy as jnp, optax, jaxopt_kernels as jk
    >>> tx, params = jk.momentum(0.25, beta=0.5), jnp.zeros(1)
    >>> state = tx.init(params)
    >>> for _ in range(2):
    ...     updates, state = tx.update(jnp.ones(1), state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> params.tolist()
    [-0.625]
    """
    velocity = Velocity(
        beta=number("beta", beta, BELOW_ONE),
        nesterov=flag("nesterov", nesterov),
        lr_in_momentum=flag("lr_in_momentum", lr_in_momentum),
        dampening=number("dampening", dampening, FRACTION),
    )
    hyper = _Hyper(number("batch_size", batch_size, POSITIVE), velocity)
    slots = {"trace": Slot()}
    return Optimizer(
        Rule("momentum", leafwise(_equations), hyper, MomentumState, slots, kernel=_KERNEL),
        learning_rate,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        skip_nonfinite=skip_nonfinite,
        master_weights=master_weights,
        state_dtype=state_dtype,
        stochastic_rounding=stochastic_rounding,
        seed=seed,
        axis_name=axis_name,
        backend=backend,
    ).transformation()
