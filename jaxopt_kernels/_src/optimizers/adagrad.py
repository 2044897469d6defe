"""Adagrad, by element or by row."""

from typing import NamedTuple

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.arguments import NON_NEGATIVE, flag, number
from jaxopt_kernels._src.base.masks import guard_mask_functions
from jaxopt_kernels._src.base.numerics import square
from jaxopt_kernels._src.base.pytrees import pytree
from jaxopt_kernels._src.base.types import AxisName, Mask, Params, Scalar, Scales
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import NamedMask, Options
from jaxopt_kernels._src.engine.rule import Leaf, Slot
from jaxopt_kernels._src.optimizers.rmsprop import DECAY_IS_SCALED, RootScaling
from jaxopt_kernels._src.tables.idling import IdlingRule


class AdagradState(NamedTuple):
    """The state of `adagrad`. `sum_of_squares` is s, a vector for a leaf in `rowwise_mask`."""

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    consecutive_skips: jax.Array
    master: Params
    sum_of_squares: Params


@pytree
class Adagrad(IdlingRule):
    name = "adagrad"
    state_type = AdagradState
    has_kernel = True

    initial: Scalar
    root: RootScaling

    def slots(self) -> dict[str, Slot]:
        return {
            "sum_of_squares": Slot(self._sum_of_squares, self.initial, squares=True, by_row=True)
        }

    def change(self, leaf: Leaf) -> jax.Array:
        return -leaf.lr * self.root.scaled(leaf.plus_decay(leaf.grad), leaf.slots["sum_of_squares"])

    def numbers(self) -> dict[str, Scalar]:
        return self.root.numbers()

    def idling(self) -> None:
        return None

    def why_not_catch_up(self, decays: bool) -> str | None:
        return DECAY_IS_SCALED if decays else None

    def _sum_of_squares(self, leaf: Leaf) -> jax.Array:
        return leaf.slots["sum_of_squares"] + leaf.pooled(square(leaf.plus_decay(leaf.grad)))


@guard_mask_functions
def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_in_sqrt: bool = True,
    rowwise_mask: Mask = None,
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
    """Adagrad: s += g²; p -= lr·g / √(s + eps), where g = grad + wd·p, as in `optax.adagrad`.

    See Duchi, Hazan and Singer, "Adaptive subgradient methods for online learning and stochastic
    optimization" (2011).

    The arguments from `skip_nonfinite` on are the same for every optimizer. See `adamw`.

    Args:
        learning_rate: A number, or a schedule of the number of steps applied so far.
        initial_accumulator_value: The value at which s starts.
        eps: Keeps the denominator above 0. With eps = 0, 0/0 is 0.
        eps_in_sqrt: If False, divide by √s + eps, as PyTorch does.
        rowwise_mask: The leaves that keep one s for each slice of axis 0, which gains that row's
            mean g²: a pytree (or prefix) of booleans, or a function of the params that returns
            one. By default, none.
        weight_decay: wd, added to the gradient: a number, or a schedule like the rate's.
        weight_decay_mask: The leaves that decay. By default, all.

    Returns:
        A transformation whose state is an `AdagradState`.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, table = jk.adagrad(1.0, 0.0, 0.0, rowwise_mask=True), jnp.zeros((1, 4))
    >>> table, state = jk.step(tx, jnp.array([[4.0, 0, 0, 0]]), tx.init(table), table)
    >>> table.tolist(), state.sum_of_squares.tolist()
    ([[-2.0, 0.0, 0.0, 0.0]], [4.0])
    """
    options = Options.among(locals())
    rule = Adagrad(
        number("initial_accumulator_value", initial_accumulator_value, NON_NEGATIVE),
        RootScaling(number("eps", eps, NON_NEGATIVE), flag("eps_in_sqrt", eps_in_sqrt)),
    )
    rows = NamedMask.checked("rowwise_mask", rowwise_mask, default=False)
    return Optimizer(rule, options, row_mask=rows).transformation()
