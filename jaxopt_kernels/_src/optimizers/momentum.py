"""Gradient descent with momentum."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.arguments import BELOW_ONE, FRACTION, POSITIVE, flag, is_known, number
from jaxopt_kernels._src.base.masks import guard_mask_functions
from jaxopt_kernels._src.base.pytrees import pytree
from jaxopt_kernels._src.base.types import AxisName, Mask, Params, Scalar, Scales
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import Options
from jaxopt_kernels._src.engine.rule import Leaf, Slot
from jaxopt_kernels._src.tables.idling import Coasting, IdlingRule, Rates


class MomentumState(NamedTuple):
    """The state of `momentum`. `trace` is the velocity v."""

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    consecutive_skips: jax.Array
    master: Params
    trace: Params


class Velocity(NamedTuple):
    """The momentum rule, which RMSProp applies too."""

    beta: Scalar
    nesterov: bool
    lr_in_momentum: bool
    damping: Scalar = 1.0

    def advanced(self, leaf: Leaf, g: jax.Array) -> jax.Array:
        push = self._push(leaf, g)
        return self.beta * leaf.slots["trace"] + (
            push if is_known(self.damping, 1) else self.damping * push
        )

    def change(self, leaf: Leaf, gradient: Callable[[Leaf], jax.Array]) -> jax.Array:
        v = leaf.slots["trace"]
        heading = self.beta * v + self._push(leaf, gradient(leaf)) if self.nesterov else v
        return heading if self.lr_in_momentum else -leaf.lr * heading

    def idle_step(self, p: jax.Array, v: jax.Array, rates: Rates) -> tuple[jax.Array, jax.Array]:
        """The change and the next velocity, where the decay is all of the gradient."""
        g = rates.weight_decay * p
        leaf = Leaf(p, g, None, {"trace": v}, lr=rates.lr, weight_decay=0.0, by_row=False)
        v = self.advanced(leaf, g)
        return self.change(dataclasses.replace(leaf, slots={"trace": v}), lambda _: g), v

    def _push(self, leaf: Leaf, g: jax.Array) -> jax.Array:
        return -leaf.lr * g if self.lr_in_momentum else g


@pytree
class Momentum(IdlingRule):
    name = "momentum"
    state_type = MomentumState
    has_kernel = True

    velocity: Velocity
    batch_size: Scalar
    dampening: Scalar

    def at(self, t: jax.Array) -> Self:
        if is_known(self.dampening, 0):
            return self
        damping = jnp.where(t > 1, 1 - self.dampening, jnp.ones_like(t))
        return dataclasses.replace(self, velocity=self.velocity._replace(damping=damping))

    def slots(self) -> dict[str, Slot]:
        return {"trace": Slot(lambda leaf: self.velocity.advanced(leaf, self._gradient(leaf)))}

    def change(self, leaf: Leaf) -> jax.Array:
        return self.velocity.change(leaf, self._gradient)

    def numbers(self) -> dict[str, Scalar]:
        return {"batch_size": self.batch_size, **self.velocity._asdict()}

    def idling(self) -> Coasting:
        return Coasting(self.velocity.idle_step)

    def _gradient(self, leaf: Leaf) -> jax.Array:
        return leaf.plus_decay(
            leaf.grad if is_known(self.batch_size, 1) else leaf.grad / self.batch_size
        )


@guard_mask_functions
def momentum(
    learning_rate: optax.ScalarOrSchedule,
    beta: ArrayLike = 0.9,
    *,
    batch_size: ArrayLike = 1,
    nesterov: bool = False,
    dampening: ArrayLike = 0.0,
    lr_in_momentum: bool = True,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    skip_nonfinite: bool = False,
    master_weights: bool = True,
    master_dtype: DTypeLike | None = None,
    state_dtype: DTypeLike | None = None,
    stochastic_rounding: bool = True,
    seed: ArrayLike = 0,
    axis_name: AxisName = None,
    backend: str = "auto",
    max_grad_norm: ArrayLike | None = None,
    lr_scale: Scales = None,
) -> optax.GradientTransformationExtraArgs:
    """Momentum: v = β·v - lr·g; p += v, where g = grad / batch_size + wd·p.

    See Sutskever et al., "On the importance of initialization and momentum in deep learning"
    (2013).

    The arguments from `skip_nonfinite` on are the same for every optimizer. See `adamw`.

    Args:
        learning_rate: A number, or a schedule of the number of steps applied so far.
        beta: β, the share of the velocity that is kept.
        batch_size: Divides the gradient, for gradients that are summed over a batch.
        nesterov: Look ahead: p += β·v - lr·g.
        dampening: From the second step on, the g that enters v is scaled by 1 - dampening.
        lr_in_momentum: If False, v = β·v + g; p -= lr·v, as in PyTorch and `optax.sgd`.
            The two forms differ whenever the rate changes.
        weight_decay: wd, added to the gradient: a number, or a schedule like the rate's.
        weight_decay_mask: The leaves that decay: a pytree (or prefix) of booleans, or a function
            of the params that returns one. By default, all.

    Returns:
        A transformation whose state is a `MomentumState`.

    >>> import jax.numpy as jnp, optax, jaxopt_kernels as jk
    >>> tx, params = jk.momentum(0.25, beta=0.5), jnp.zeros(1)
    >>> state = tx.init(params)
    >>> for _ in range(2):
    ...     updates, state = tx.update(jnp.ones(1), state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> params.tolist()
    [-0.625]
    """
    options = Options.among(locals())
    velocity = Velocity(
        beta=number("beta", beta, BELOW_ONE),
        nesterov=flag("nesterov", nesterov),
        lr_in_momentum=flag("lr_in_momentum", lr_in_momentum),
    )
    rule = Momentum(
        velocity,
        batch_size=number("batch_size", batch_size, POSITIVE),
        dampening=number("dampening", dampening, FRACTION),
    )
    return Optimizer(rule, options).transformation()
