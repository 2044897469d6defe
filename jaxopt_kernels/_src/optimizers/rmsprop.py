"""RMSProp, plain and centered."""

from typing import NamedTuple

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.arguments import BELOW_ONE, NON_NEGATIVE, flag, number
from jaxopt_kernels._src.base.masks import guard_mask_functions
from jaxopt_kernels._src.base.numerics import divide, sqrt, square
from jaxopt_kernels._src.base.pytrees import pytree
from jaxopt_kernels._src.base.types import AxisName, Mask, Params, Scalar, Scales
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import Options
from jaxopt_kernels._src.engine.rule import Leaf, Slot
from jaxopt_kernels._src.optimizers.momentum import Velocity
from jaxopt_kernels._src.tables.idling import Coasting, Fading, IdlingRule

DECAY_IS_SCALED = (
    "its weight_decay enters the sum of squares, so each idle row would move in a way of its own. "
    "Leave the table out of weight_decay_mask, or use jk.adamw, whose decay is decoupled."
)


class RMSPropState(NamedTuple):
    """The state of `rmsprop`.

    `nu` is s: the mean square or, when centered, the variance. `mu` is the mean gradient, None
    unless centered. `trace` is the velocity, None without momentum.
    """

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    consecutive_skips: jax.Array
    master: Params
    nu: Params
    mu: Params
    trace: Params


class RootScaling(NamedTuple):
    """Dividing by the root of a sum of squares, which Adagrad does too."""

    eps: Scalar
    eps_in_sqrt: bool

    def scaled(self, g: jax.Array, s: jax.Array) -> jax.Array:
        return divide(g, sqrt(s + self.eps) if self.eps_in_sqrt else sqrt(s) + self.eps, self.eps)

    def numbers(self) -> dict[str, Scalar]:
        inside, outside = (self.eps, 0.0) if self.eps_in_sqrt else (0.0, self.eps)
        return {"eps_inside": inside, "eps_outside": outside}


@pytree
class RMSProp(IdlingRule):
    name = "rmsprop"
    state_type = RMSPropState
    has_kernel = True

    rho: Scalar
    initial_scale: Scalar
    centered: bool
    root: RootScaling
    velocity: Velocity | None

    def slots(self) -> dict[str, Slot]:
        slots = {
            "nu": Slot(
                self._variance if self.centered else self._mean_square,
                self.initial_scale,
                squares=True,
            )
        }
        if self.centered:
            slots["mu"] = Slot(self._mean, read_by="nu")
        if velocity := self.velocity:
            slots["trace"] = Slot(lambda leaf: velocity.advanced(leaf, self._scaled(leaf)))
        return slots

    def change(self, leaf: Leaf) -> jax.Array:
        if self.velocity is None:
            return -leaf.lr * self._scaled(leaf)
        return self.velocity.change(leaf, self._scaled)

    def numbers(self) -> dict[str, Scalar]:
        velocity = self.velocity or Velocity(0.0, nesterov=False, lr_in_momentum=False)
        return {
            "rho": self.rho,
            "one_minus_rho": 1 - self.rho,
            **self.root.numbers(),
            **velocity._asdict(),
        }

    def form(self) -> dict[str, int]:
        return {"centered": self.centered, "has_velocity": self.velocity is not None}

    def idling(self) -> Fading:
        return Fading(self.rho, self.velocity and Coasting(self.velocity.idle_step))

    def why_not_catch_up(self, decays: bool) -> str | None:
        return DECAY_IS_SCALED if decays else None

    def _mean_square(self, leaf: Leaf) -> jax.Array:
        return self.rho * leaf.slots["nu"] + (1 - self.rho) * square(leaf.plus_decay(leaf.grad))

    def _variance(self, leaf: Leaf) -> jax.Array:
        """The recurrence of the mean square less mg², without that subtraction's cancellation."""
        deviation = leaf.plus_decay(leaf.grad) - leaf.slots["mu"]
        return self.rho * leaf.slots["nu"] + self.rho * (1 - self.rho) * square(deviation)

    def _mean(self, leaf: Leaf) -> jax.Array:
        return self.rho * leaf.slots["mu"] + (1 - self.rho) * leaf.plus_decay(leaf.grad)

    def _scaled(self, leaf: Leaf) -> jax.Array:
        return self.root.scaled(leaf.plus_decay(leaf.grad), leaf.slots["nu"])


@guard_mask_functions
def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    *,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    centered: bool = False,
    eps_in_sqrt: bool = True,
    initial_scale: ArrayLike = 0.0,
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
    """RMSProp: s = decay·s + (1 - decay)·g²; p -= lr·g / √(s + eps), where g = grad + wd·p.

    The centered form is from Graves, "Generating sequences with recurrent neural networks" (2013).

    The arguments from `skip_nonfinite` on are the same for every optimizer. See `adamw`.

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
        weight_decay: wd, added to the gradient: a number, or a schedule like the rate's.
        weight_decay_mask: The leaves that decay, as in `momentum`.

    Returns:
        A transformation whose state is a `RMSPropState`.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, params = jk.rmsprop(1.0, decay=0.75, eps=0.0), jnp.zeros(1)
    >>> params, state = jk.step(tx, jnp.ones(1), tx.init(params), params)
    >>> params.tolist()
    [-2.0]
    """
    options = Options.among(locals())
    flags = flag("nesterov", nesterov), flag("lr_in_momentum", lr_in_momentum)
    rule = RMSProp(
        rho=number("decay", decay, BELOW_ONE),
        initial_scale=number("initial_scale", initial_scale, NON_NEGATIVE),
        centered=flag("centered", centered),
        root=RootScaling(number("eps", eps, NON_NEGATIVE), flag("eps_in_sqrt", eps_in_sqrt)),
        velocity=None
        if momentum is None
        else Velocity(number("momentum", momentum, BELOW_ONE), *flags),
    )
    return Optimizer(rule, options).transformation()
