"""LAMB: Adam's direction, scaled for each layer to the size of its weights."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxopt_kernels._src.core.arguments import (
    BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Scalar,
    number,
    optional_number,
)
from jaxopt_kernels._src.core.collectives import AxisName, split_axes
from jaxopt_kernels._src.core.driver import LearningRate, Optimizer
from jaxopt_kernels._src.core.kernels import Kernel, run_on_leaves
from jaxopt_kernels._src.core.masks import Mask, guard_mask_functions
from jaxopt_kernels._src.core.numerics import divide, one_minus_power, sqrt, square
from jaxopt_kernels._src.core.reductions import fused_sums
from jaxopt_kernels._src.core.rule import Leaf, Move, Rule, Slot, Step
from jaxopt_kernels._src.native.lamb_moments import lamb_moments


class LambState(NamedTuple):
    """The state of `lamb`.

    `mu` and `nu` are the moments m and v. `trust_ratio` is for logging: each leaf's last r, in
    tree order, and the mean r of a per-slice leaf.
    """

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    consecutive_skips: jax.Array
    master: Any
    mu: Any
    nu: Any
    trust_ratio: jax.Array


class _Hyper(NamedTuple):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    min_ratio: Scalar | None
    max_ratio: Scalar | None


# A leaf's new state, with its |p|² and |u|².
_Measured = tuple[dict[str, jax.Array], tuple[jax.Array, ...]]


def _equations(h: _Hyper, step: Step, leaves: list[Leaf]) -> list[Move]:
    debias = 1 / one_minus_power(h.b1, step.t), 1 / one_minus_power(h.b2, step.t)
    measured = run_on_leaves(_FIRST_PASS, (h, debias), step, leaves)
    root_debias = jnp.sqrt(debias[1])
    moves = []
    for old, (slots, squared_norms) in zip(leaves, measured, strict=True):
        leaf = dataclasses.replace(old, slots=slots)
        r, logged = _trust_ratio(h, step, leaf, squared_norms)
        # u again, with its root taken differently: XLA would store an equal expression between
        # the two passes, which costs more than computing it twice.
        u = leaf.plus_decay(
            divide(slots["mu"] * debias[0], sqrt(slots["nu"]) * root_debias + h.eps, h.eps)
        )
        moves.append(Move(-step.lr * r * u, leaf, logged))
    return moves


def _moments_and_norms(numbers: Any, step: Step, leaves: list[Leaf]) -> list[_Measured]:
    h, debias = numbers
    slots, squares = [], []
    for leaf in (x.shielded(step) for x in leaves):
        m = h.b1 * leaf.slots["mu"] + (1 - h.b1) * leaf.grad
        v = h.b2 * leaf.slots["nu"] + (1 - h.b2) * square(leaf.rereading().grad)
        new = leaf.store(step, mu=m, nu=v).slots
        u = leaf.plus_decay(
            divide(new["mu"] * debias[0], sqrt(new["nu"] * debias[1]) + h.eps, h.eps)
        )
        slots.append(new)
        squares.append((square(leaf.param), square(u)))
    return list(zip(slots, fused_sums(squares, list(map(_is_sliced, leaves))), strict=True))


def _moments_and_norms_natively(numbers: Any, step: Step, leaves: list[Leaf]) -> list[_Measured]:
    h, debias = numbers
    moments, squared_norms = lamb_moments(
        skip=False if step.skip is None else step.skip,
        coefficients=[h.b1, 1 - h.b1, h.b2, 1 - h.b2, *debias, h.eps],
        decays=[leaf.weight_decay for leaf in leaves],
        leaves=[(x.param, x.grad_values, x.slots["mu"], x.slots["nu"]) for x in leaves],
        ids=[leaf.grad_ids for leaf in leaves],
    )
    return [({"mu": m, "nu": v}, tuple(squared_norms[i])) for i, (m, v) in enumerate(moments)]


def _is_sliced(leaf: Leaf) -> bool:
    return leaf.masks["per_slice_mask"] and leaf.param.ndim > 0


_FIRST_PASS = Kernel(
    xla=_moments_and_norms,
    native=_moments_and_norms_natively,
    handles=lambda leaf: not _is_sliced(leaf),
)


def _trust_ratio(
    h: _Hyper, step: Step, leaf: Leaf, squared_norms: tuple[jax.Array, ...]
) -> tuple[Scalar, Scalar]:
    """r, shaped to scale the leaf, and the one number that is logged for it."""
    if not leaf.masks["trust_ratio_mask"] or leaf.param.size == 0:
        return 1.0, 1.0
    shards = split_axes(step.axis_name, leaf.param, leaf.grad_values)
    pp, uu = squared_norms if _is_sliced(leaf) else lax.psum(squared_norms, shards)
    usable = (pp > 0) & (uu > 0)
    r = jnp.sqrt(jnp.where(usable, pp, 1)) / jnp.sqrt(jnp.where(usable, uu, 1))
    if h.min_ratio is not None or h.max_ratio is not None:
        r = jnp.clip(r, h.min_ratio, h.max_ratio)
    if _is_sliced(leaf):
        return jnp.expand_dims(r, range(1, leaf.param.ndim)), lax.pmean(r.mean(), shards)
    return r, r


@guard_mask_functions
def lamb(
    learning_rate: LearningRate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-6,
    *,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mask: Mask = None,
    trust_ratio_mask: Mask = None,
    min_trust_ratio: ArrayLike | None = None,
    max_trust_ratio: ArrayLike | None = None,
    per_slice_mask: Mask = None,
    skip_nonfinite: bool = False,
    master_weights: bool = True,
    axis_name: AxisName = None,
    backend: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """LAMB: u = m̂ / (√v̂ + eps) + wd·p; p -= lr·r·u, with the trust ratio r = ‖p‖ / ‖u‖.

    m̂ and v̂ are Adam's bias-corrected moments. Each leaf has its own r, which is 1 unless both
    norms are above 0.

    Args:
        learning_rate: A number, or a schedule of the number of steps applied so far.
        b1: The share of m that is kept.
        b2: The share of v that is kept.
        eps: Keeps the denominator above 0. With eps = 0, 0/0 is 0.
        weight_decay: wd.
        weight_decay_mask: The leaves that decay: a pytree (or prefix) of booleans, or a function
            of the params that returns one. By default, all.
        trust_ratio_mask: The leaves that get a trust ratio; the others have r = 1. By default, all.
        min_trust_ratio: A lower bound on r.
        max_trust_ratio: An upper bound on r.
        per_slice_mask: The leaves that get one r for each slice of axis 0, such as stacked layers
            or the rows of a table. By default, none.
        skip_nonfinite: Skip a step whose gradients hold an inf or a NaN.
        master_weights: Step 16-bit parameters through a float32 copy.
        axis_name: The `shard_map` axis over which leaves are split, and norms summed.
        backend: "xla", or "auto" for a native CPU kernel where there is one.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, params = jk.lamb(0.1), jnp.array([3.0, 4.0])
    >>> params, state = jk.step(tx, jnp.ones(2), tx.init(params), params)
    >>> print(f"{params[0]:.3f} {params[1]:.3f}, r = {state.trust_ratio[0]:.3f}")
    2.646 3.646, r = 3.536
    """
    low = optional_number("min_trust_ratio", min_trust_ratio, NON_NEGATIVE)
    high = optional_number("max_trust_ratio", max_trust_ratio, POSITIVE)
    if isinstance(low, float) and isinstance(high, float) and low > high:
        raise ValueError(f"min_trust_ratio ({low}) must not exceed max_trust_ratio ({high}).")
    hyper = _Hyper(
        b1=number("b1", b1, BELOW_ONE),
        b2=number("b2", b2, BELOW_ONE),
        eps=number("eps", eps, NON_NEGATIVE),
        min_ratio=low,
        max_ratio=high,
    )
    rule = Rule(
        "lamb",
        _equations,
        hyper,
        LambState,
        slots={"mu": Slot(), "nu": Slot(real=True)},
        masks={
            "trust_ratio_mask": (trust_ratio_mask, True),
            "per_slice_mask": (per_slice_mask, False),
        },
        logged_field="trust_ratio",
        has_kernel=True,
    )
    return Optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        skip_nonfinite=skip_nonfinite,
        master_weights=master_weights,
        axis_name=axis_name,
        backend=backend,
    ).transformation()
