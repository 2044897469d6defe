"""Adam with decoupled weight decay."""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.arguments import BELOW_ONE, NON_NEGATIVE, number
from jaxopt_kernels._src.base.masks import guard_mask_functions
from jaxopt_kernels._src.base.numerics import divide, one_minus_power, sqrt, square
from jaxopt_kernels._src.base.pytrees import pytree
from jaxopt_kernels._src.base.types import AxisName, Mask, Params, Scalar, Scales
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import Options
from jaxopt_kernels._src.engine.rule import Leaf, Slot
from jaxopt_kernels._src.tables.idling import AdamIdling, IdlingRule


class AdamWState(NamedTuple):
    """The state of `adamw`. `mu` and `nu` are the moments m and v."""

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    consecutive_skips: jax.Array
    master: Params
    mu: Params
    nu: Params


class Moments(NamedTuple):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    # m̂ = debias1·m and v̂ = debias2·v.
    debias1: Scalar = 1.0
    debias2: Scalar = 1.0

    @classmethod
    def checked(cls, b1: ArrayLike, b2: ArrayLike, eps: ArrayLike) -> "Moments":
        return cls(
            number("b1", b1, BELOW_ONE),
            number("b2", b2, BELOW_ONE),
            number("eps", eps, NON_NEGATIVE),
        )


@pytree
class AdamW(IdlingRule):
    name = "adamw"
    state_type: ClassVar[type] = AdamWState
    has_kernel = True

    moments: Moments

    def at(self, t: jax.Array) -> Self:
        h = self.moments
        h = h._replace(debias1=1 / one_minus_power(h.b1, t), debias2=1 / one_minus_power(h.b2, t))
        return dataclasses.replace(self, moments=h)

    def slots(self) -> dict[str, Slot]:
        b1, b2 = self.moments.b1, self.moments.b2
        return {
            "mu": Slot(lambda leaf: b1 * leaf.slots["mu"] + (1 - b1) * leaf.grad),
            "nu": Slot(
                lambda leaf: b2 * leaf.slots["nu"] + (1 - b2) * square(leaf.grad), squares=True
            ),
        }

    def direction(self, leaf: Leaf) -> jax.Array:
        """u = m̂ / (√v̂ + eps) + wd·p."""
        h, m, v = self.moments, leaf.slots["mu"], leaf.slots["nu"]
        return leaf.plus_decay(divide(m * h.debias1, sqrt(v * h.debias2) + h.eps, h.eps))

    def change(self, leaf: Leaf) -> jax.Array:
        return -leaf.lr * self.direction(leaf)

    def numbers(self) -> dict[str, Scalar]:
        h = self.moments
        return {"one_minus_b1": 1 - h.b1, "one_minus_b2": 1 - h.b2, **h._asdict()}

    def idling(self) -> AdamIdling:
        return AdamIdling(**self.moments._asdict())

    def why_not_catch_up(self, decays: bool) -> str | None:
        b1, b2, eps = self.moments[:3]
        if not isinstance(eps, float):
            return (
                "eps is traced, so it could change while a row is idle. Pass a number; under "
                "optax.inject_hyperparams, list it in static_args."
            )
        if isinstance(b1, float) and isinstance(b2, float) and b1 > b2:
            return (
                f"with b1 ({b1}) above b2 ({b2}), m outlasts v in an idle row, and its steps have "
                "no short form. Make b2 at least b1."
            )
        return None


@guard_mask_functions
def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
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
    """AdamW: p -= lr·(m̂ / (√v̂ + eps) + wd·p), with the numbers of `optax.adamw`.

    m̂ and v̂ are the bias-corrected running means of g and g². With `weight_decay=0` it is Adam. See
    Loshchilov and Hutter, "Decoupled weight decay regularization" (2019).

    The arguments from `skip_nonfinite` on are the same for every optimizer.

    Args:
        learning_rate: A number, or a schedule of the number of steps applied so far.
        b1: The share of m that is kept.
        b2: The share of v that is kept.
        eps: Keeps the denominator above 0. With eps = 0, 0/0 is 0.
        weight_decay: wd: a number, or a schedule like the rate's.
        weight_decay_mask: The leaves that decay: a pytree (or prefix) of booleans, or a function
            of the params that returns one. By default, all.
        skip_nonfinite: Skip a step whose gradients hold an inf or a NaN.
        master_weights: Step 16-bit parameters through a float32 copy.
        master_dtype: For bfloat16 parameters, keep only what they lack of that copy: int16 for all
            of it, or int8 for 8 more bits. By default, the whole copy.
        state_dtype: bfloat16, or int8 for a `Quantized` state. By default, float32 or wider.
        stochastic_rounding: Round 16-bit state, and 16-bit parameters without a master, so that
            small steps count on average. If False, round to nearest, which loses them.
        seed: Chooses the noise of stochastic rounding.
        axis_name: The `shard_map` axis over which leaves are split, and norms summed. () says that
            the shards are independent.
        backend: "auto" for a native kernel where one applies, "xla" for none, or "native" to raise
            where none does.
        max_grad_norm: Clip the gradients to this global norm first, without writing them.
        lr_scale: Multiplies each leaf's rate: a pytree (or prefix) of numbers, or a function of the
            params that returns one. A vector has a number for each slice of axis 0, as for stacked
            layers. At 0 a leaf or slice keeps its bits, and only its state advances.

    Returns:
        A transformation whose state is an `AdamWState`.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, params = jk.adamw(0.25, weight_decay=0.5), jnp.array([2.0, 4.0])
    >>> params, state = jk.step(tx, jnp.ones(2), tx.init(params), params)
    >>> print(f"{params[0]:.3f} {params[1]:.3f}")
    1.500 3.250
    """
    options = Options.among(locals())
    return Optimizer(AdamW(Moments.checked(b1, b2, eps)), options).transformation()
