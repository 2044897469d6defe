"""LAMB: Adam's direction, scaled for each layer to the size of its weights."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.backend.xla_cpu import fused_sums
from jaxopt_kernels._src.base.arguments import (
    BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Scalar,
    number,
    optional_number,
)
from jaxopt_kernels._src.base.collectives import AxisName, split_axes
from jaxopt_kernels._src.base.masks import Mask, guard_mask_functions
from jaxopt_kernels._src.base.numerics import divide, one_minus_power, sqrt, square
from jaxopt_kernels._src.engine.optimizer import LearningRate, Optimizer
from jaxopt_kernels._src.engine.rule import Kernel, Leaf, Move, Rule, Slot, Step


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


def _equations(h: _Hyper, step: Step, leaves: list[Leaf]) -> list[Move]:
    debias = _debias(h, step)
    advanced, squares = [], []
    for leaf in (x.shielded(step) for x in leaves):
        m = h.b1 * leaf.slots["mu"] + (1 - h.b1) * leaf.grad
        v = h.b2 * leaf.slots["nu"] + (1 - h.b2) * square(leaf.rereading().grad)
        leaf = leaf.store(step, mu=m, nu=v)
        m, v = leaf.slots["mu"], leaf.slots["nu"]
        u = leaf.plus_decay(divide(m * debias[0], sqrt(v * debias[1]) + h.eps, h.eps))
        advanced.append(leaf)
        squares.append((square(leaf.param), square(u)))
    tables = [leaf.grad_ids is not None for leaf in leaves]
    squared_norms = fused_sums(squares, list(map(_is_sliced, leaves)), tables)
    ratios = [_trust_ratio(h, step, *pair) for pair in zip(advanced, squared_norms, strict=True)]
    return _moves(h, step, advanced, ratios)


def _moves(h: _Hyper, step: Step, leaves: list[Leaf], ratios: Iterable[Scalar]) -> list[Move]:
    """The second pass, from the new moments."""
    debias = _debias(h, step)
    root_debias = jnp.sqrt(debias[1])
    moves = []
    for leaf, r in zip(leaves, ratios, strict=True):
        # u again, with its root taken differently: XLA would store an equal expression between
        # the two passes, which costs more than computing it twice.
        m, v = leaf.slots["mu"], leaf.slots["nu"]
        u = leaf.plus_decay(divide(m * debias[0], sqrt(v) * root_debias + h.eps, h.eps))
        moves.append(Move(-step.lr * r * u, leaf, _logged(step, leaf, r)))
    return moves


def _debias(h: _Hyper, step: Step) -> tuple[jax.Array, jax.Array]:
    return 1 / one_minus_power(h.b1, step.t), 1 / one_minus_power(h.b2, step.t)


def _is_sliced(leaf: Leaf) -> bool:
    return leaf.masks["per_slice_mask"] and leaf.param.ndim > 0


def _trust_ratio(h: _Hyper, step: Step, leaf: Leaf, squared_norms: tuple[jax.Array, ...]) -> Scalar:
    """r, shaped to scale the leaf."""
    if not leaf.masks["trust_ratio_mask"] or leaf.param.size == 0:
        return 1.0
    shards = split_axes(step.axis_name, leaf.param, leaf.grad_values)
    pp, uu = squared_norms if _is_sliced(leaf) else lax.psum(squared_norms, shards)
    usable = (pp > 0) & (uu > 0)
    r = jnp.sqrt(jnp.where(usable, pp, 1)) / jnp.sqrt(jnp.where(usable, uu, 1))
    if h.min_ratio is not None or h.max_ratio is not None:
        r = jnp.clip(r, h.min_ratio, h.max_ratio)
    return jnp.expand_dims(r, range(1, leaf.param.ndim)) if _is_sliced(leaf) else r


def _logged(step: Step, leaf: Leaf, r: Scalar) -> Scalar:
    if not jnp.ndim(r):
        return r
    return lax.pmean(jnp.mean(r), split_axes(step.axis_name, leaf.param, leaf.grad_values))


def _kernel_numbers(h: _Hyper, step: Step) -> list[Scalar]:
    low = 0.0 if h.min_ratio is None else h.min_ratio
    high = math.inf if h.max_ratio is None else h.max_ratio
    return [h.b1, 1 - h.b1, h.b2, 1 - h.b2, *_debias(h, step), h.eps, low, high, step.lr]


_KERNEL = Kernel(
    "jk_lamb",
    _kernel_numbers,
    finish=_moves,
    selecting_mask="trust_ratio_mask",
    excluding_mask="per_slice_mask",
)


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
    state_dtype: DTypeLike | None = None,
    stochastic_rounding: bool = False,
    seed: ArrayLike = 0,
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
        state_dtype: The dtype in which state is stored. By default, float32 or wider.
        stochastic_rounding: Round 16-bit state, and 16-bit parameters without a master, so that
            small steps count on average. With masters and float32 state, there is nothing to round.
        seed: Chooses the noise of stochastic rounding.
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
        kernel=_KERNEL,
    )
    return Optimizer(
        rule,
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
