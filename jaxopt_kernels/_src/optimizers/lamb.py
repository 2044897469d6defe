"""LAMB: Adam's direction, scaled for each layer to the size of its weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.arguments import NON_NEGATIVE, POSITIVE, optional_number
from jaxopt_kernels._src.base.masks import guard_mask_functions
from jaxopt_kernels._src.base.numerics import square
from jaxopt_kernels._src.base.pytrees import pytree
from jaxopt_kernels._src.base.types import AxisName, Mask, Params, Scalar, Scales
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import NamedMask, Options
from jaxopt_kernels._src.engine.rule import Leaf
from jaxopt_kernels._src.optimizers.adamw import AdamW, Moments


class LambState(NamedTuple):
    """The state of `lamb`.

    `mu` and `nu` are the moments m and v. `trust_ratio` is for logging: each leaf's last r, in
    tree order, and the mean r of a per-slice leaf.
    """

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    consecutive_skips: jax.Array
    master: Params
    mu: Params
    nu: Params
    trust_ratio: jax.Array


@pytree
class Lamb(AdamW):
    """AdamW, in which the engine multiplies a leaf's rate by its ratio."""

    name = "lamb"
    state_type = LambState

    min_ratio: Scalar | None
    max_ratio: Scalar | None

    def measure(self, leaf: Leaf) -> tuple[jax.Array, ...]:
        return square(leaf.param), square(self.direction(leaf))

    def ratio(self, *sums: jax.Array) -> jax.Array:
        pp, uu = sums
        usable = (pp > 0) & (uu > 0)
        r = jnp.sqrt(jnp.where(usable, pp, 1)) / jnp.sqrt(jnp.where(usable, uu, 1))
        if self.min_ratio is None and self.max_ratio is None:
            return r
        return jnp.clip(r, self.min_ratio, self.max_ratio)

    def numbers(self) -> dict[str, Scalar]:
        bounds = {"min_ratio": self.min_ratio, "max_ratio": self.max_ratio}
        return super().numbers() | {name: x for name, x in bounds.items() if x is not None}


@guard_mask_functions
def lamb(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-6,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    trust_ratio_mask: Mask = None,
    min_trust_ratio: ArrayLike | None = None,
    max_trust_ratio: ArrayLike | None = None,
    per_slice_mask: Mask = None,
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
    """LAMB: u = m̂ / (√v̂ + eps) + wd·p; p -= lr·r·u, with the trust ratio r = ‖p‖ / ‖u‖.

    m̂ and v̂ are Adam's bias-corrected moments. Each leaf has its own r, which is 1 unless both
    norms are above 0. See You et al., "Large batch optimization for deep learning: training BERT in
    76 minutes" (2020).

    The arguments from `skip_nonfinite` on are the same for every optimizer. See `adamw`.

    Args:
        learning_rate: A number, or a schedule of the number of steps applied so far.
        b1: The share of m that is kept.
        b2: The share of v that is kept.
        eps: Keeps the denominator above 0. With eps = 0, 0/0 is 0.
        weight_decay: wd: a number, or a schedule like the rate's.
        weight_decay_mask: The leaves that decay: a pytree (or prefix) of booleans, or a function
            of the params that returns one. By default, all.
        trust_ratio_mask: The leaves that get a trust ratio; the others have r = 1. By default, all.
        min_trust_ratio: A lower bound on r.
        max_trust_ratio: An upper bound on r.
        per_slice_mask: The leaves that get one r for each slice of axis 0, such as stacked layers
            or the rows of a table. By default, none.

    Returns:
        A transformation whose state is a `LambState`.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, params = jk.lamb(0.1), jnp.array([3.0, 4.0])
    >>> params, state = jk.step(tx, jnp.ones(2), tx.init(params), params)
    >>> print(f"{params[0]:.3f} {params[1]:.3f}, r = {state.trust_ratio[0]:.3f}")
    2.646 3.646, r = 3.536
    """
    options = Options.among(locals())
    low = optional_number("min_trust_ratio", min_trust_ratio, NON_NEGATIVE)
    high = optional_number("max_trust_ratio", max_trust_ratio, POSITIVE)
    if isinstance(low, float) and isinstance(high, float) and low > high:
        raise ValueError(f"min_trust_ratio ({low}) must not exceed max_trust_ratio ({high}).")
    return Optimizer(
        Lamb(Moments.checked(b1, b2, eps), low, high),
        options,
        ratio_mask=NamedMask.checked("trust_ratio_mask", trust_ratio_mask, default=True),
        row_mask=NamedMask.checked("per_slice_mask", per_slice_mask, default=False),
    ).transformation()
