"""What an optimizer's equations are given, and what they return."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.base.arguments import is_known
from jaxopt_kernels._src.base.types import Scalar, State
from jaxopt_kernels._src.rows import operations as rows


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One parameter with its gradient and state, all in float32 or wider."""

    param: jax.Array
    # A dense gradient, without ids; or the merged rows of a sparse one.
    grad_values: jax.Array
    grad_ids: jax.Array | None
    slots: dict[str, jax.Array]  # One that is by row has length 1 on every other axis.
    lr: Scalar  # With the leaf's `lr_scale` and, once it is known, its trust ratio.
    weight_decay: Scalar
    by_row: bool
    # XLA would write out a look-up that two passes share, so the engine numbers them.
    reading: int = 0

    @property
    def grad(self) -> jax.Array:
        """The dense gradient. For a sparse one it is a look-up, which XLA fuses into one reader."""
        if self.grad_ids is None:
            return self.grad_values
        return rows.spread(self.grad_ids, self.grad_values, self.param, self.reading)

    def plus_decay(self, x: jax.Array) -> jax.Array:
        """x + wd·p."""
        return x if is_known(self.weight_decay, 0) else x + self.weight_decay * self.param

    def pooled(self, x: jax.Array) -> jax.Array:
        """x itself or, if this leaf's state is by row, each row's mean."""
        if not self.by_row:
            return x
        return jnp.sum(x, range(1, x.ndim), keepdims=True) / max(x.size // max(len(x), 1), 1)


class Slot(NamedTuple):
    """A field of the state that has an array for each parameter."""

    equation: Callable[[Leaf], jax.Array]  # Its next value. The slots before it have theirs.
    initial: Scalar = 0.0
    # Whether it is real and never negative. In 8 bits, the slot before it is kept over its root.
    squares: bool = False
    by_row: bool = False  # Whether the leaves in the rule's row mask keep one value for each row.
    read_by: str | None = None  # An earlier slot, never negative, that needs this one's old value.


class Rule(abc.ABC):
    """An optimizer's equations. A subclass is a `pytree` of its checked numbers and flags.

    A step has three phases. The slots advance. A leaf that has a trust ratio is measured, and the
    engine adds the sums up across shards. Then each parameter moves.
    """

    name: ClassVar[str]
    state_type: ClassVar[type[State]]
    has_kernel: ClassVar[bool] = False  # Whether the C++ lists a rule of this name.

    @abc.abstractmethod
    def slots(self) -> Mapping[str, Slot]:
        """The fields of the state that these options use, in the order in which they advance."""

    @abc.abstractmethod
    def change(self, leaf: Leaf) -> jax.Array:
        """What is added to the parameter, once the slots have advanced."""

    def numbers(self) -> dict[str, Scalar]:
        """What its kernel's arithmetic asks for."""
        return {}

    def form(self) -> dict[str, int]:
        """The options that say which of its kernels is meant, if it has several."""
        return {}

    def at(self, t: jax.Array) -> Self:
        """This rule with the numbers of step t = 1, 2, ..., which all leaves share."""
        return self

    def measure(self, leaf: Leaf) -> tuple[jax.Array, ...]:
        """The arrays whose sums give the trust ratio."""
        raise NotImplementedError

    def ratio(self, *sums: jax.Array) -> jax.Array:
        raise NotImplementedError
