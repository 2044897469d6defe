"""RMSProp, plain and centered."""

from typing import Any, NamedTuple

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.arguments import BELOW_ONE, NON_NEGATIVE, Scalar, flag, number
from jaxopt_kernels._src.base.collectives import AxisName
from jaxopt_kernels._src.base.masks import Mask, guard_mask_functions
from jaxopt_kernels._src.base.numerics import after, divide, sqrt, square
from jaxopt_kernels._src.engine.optimizer import LearningRate, Optimizer
from jaxopt_kernels._src.engine.rule import Kernel, Leaf, Move, Rule, Slot, Step, leafwise
from jaxopt_kernels._src.optimizers.momentum import Velocity


class RMSPropState(NamedTuple):
    """The state of `rmsprop`.

    `nu` is s: the mean square or, when centered, the variance. `mu` is the mean gradient, None
    unless centered. `trace` is the velocity, None without momentum.
    """

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    consecutive_skips: jax.Array
    master: Any
    nu: Any
    mu: Any
    trace: Any


class _Hyper(NamedTuple):
    decay: Scalar
    eps: Scalar
    centered: bool
    eps_in_sqrt: bool
    velocity: Velocity | None


def _equations(h: _Hyper, step: Step, leaf: Leaf) -> Move:
    g, s, rho = leaf.plus_decay(leaf.grad), leaf.slots["nu"], h.decay
    if h.centered:
        # The recurrence of ms - mg², without that subtraction's cancellation.
        mg = leaf.slots["mu"]
        leaf = leaf.store(step, nu=rho * s + rho * (1 - rho) * square(g - mg))
        leaf = leaf.store(step, mu=after(leaf.slots["nu"], rho * mg + (1 - rho) * g))
    else:
        leaf = leaf.store(step, nu=rho * s + (1 - rho) * square(g))
    s = leaf.slots["nu"]
    d = sqrt(s + h.eps) if h.eps_in_sqrt else sqrt(s) + h.eps
    scaled = divide(g, d, h.eps)
    if h.velocity is None:
        return Move(-step.lr * scaled, leaf)
    return h.velocity.move(step, leaf, scaled)


def _kernel_numbers(h: _Hyper, step: Step) -> list[Scalar]:
    eps = (h.eps, 0.0) if h.eps_in_sqrt else (0.0, h.eps)
    flags = float(h.centered), float(h.velocity is not None)
    velocity = h.velocity or Velocity(0.0, nesterov=False, lr_in_momentum=False)
    return [h.decay, 1 - h.decay, *eps, *flags, *velocity.kernel_numbers(step)]


def _finish(h: _Hyper, step: Step, leaves: list[Leaf], _: jax.Array) -> list[Move]:
    return [_equations(h, step, leaf) for leaf in leaves]


@guard_mask_functions
def rmsprop(
    learning_rate: LearningRate,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    *,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    centered: bool = False,
    eps_in_sqrt: bool = True,
    initial_scale: ArrayLike = 0.0,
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
    """RMSProp: s = decay·s + (1 - decay)·g²; p -= lr·g / √(s + eps), where g = grad + wd·p.

    Args:
        learning_rate: A number, or a schedule of the number of steps applied so far.
        decay: The share of the running averages that is kept.
        eps: Keeps the denominator above 0. With eps = 0, 0/0 is 0.
        momentum: If given, the scaled gradient goes through `momentum`'s rule with this β.
        nesterov: As in `momentum`.
        centered: Make s the running variance of g rather than its mean square.
        eps_in_sqrt: If False, divide by √s + eps, as PyTorch does.
        initial_scale: The value at which s starts.
        lr_in_momentum: As in `momentum`.
        weight_decay: wd, added to the gradient.
        weight_decay_mask: The leaves that decay, as in `momentum`.
        skip_nonfinite: Skip a step whose gradients hold an inf or a NaN.
        master_weights: Step 16-bit parameters through a float32 copy.
        state_dtype: The dtype in which state is stored. By default, float32 or wider.
        stochastic_rounding: Round 16-bit state, and 16-bit parameters without a master, so that
            small steps count on average. With masters and float32 state, there is nothing to round.
        seed: Chooses the noise of stochastic rounding.
        axis_name: The `shard_map` axis over which leaves are split.
        backend: "xla", or "auto" for a native CPU kernel where there is one.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, params = jk.rmsprop(1.0, decay=0.75, eps=0.0), jnp.zeros(1)
    >>> params, state = jk.step(tx, jnp.ones(1), tx.init(params), params)
    >>> params.tolist()
    [-2.0]
    """
    flags = flag("nesterov", nesterov), flag("lr_in_momentum", lr_in_momentum)
    velocity = (
        None if momentum is None else Velocity(number("momentum", momentum, BELOW_ONE), *flags)
    )
    hyper = _Hyper(
        decay=number("decay", decay, BELOW_ONE),
        eps=number("eps", eps, NON_NEGATIVE),
        centered=flag("centered", centered),
        eps_in_sqrt=flag("eps_in_sqrt", eps_in_sqrt),
        velocity=velocity,
    )
    slots = {
        "nu": Slot(number("initial_scale", initial_scale, NON_NEGATIVE), real=True),
        "mu": Slot() if centered else None,
        "trace": None if velocity is None else Slot(),
    }
    # XLA makes a pass for each slot, so with one slot a kernel has nothing to save in `update`.
    kernel = Kernel("jk_rmsprop", _kernel_numbers, _finish if centered or velocity else None)
    return Optimizer(
        Rule("rmsprop", leafwise(_equations), hyper, RMSPropState, slots, kernel=kernel),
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
