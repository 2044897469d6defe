"""What an optimizer's equations are given, and what they return."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax

from jaxopt_kernels._src.base.arguments import Scalar, is_known
from jaxopt_kernels._src.base.collectives import AxisName
from jaxopt_kernels._src.base.masks import Mask
from jaxopt_kernels._src.engine.skipping import Skip, unless_skipped
from jaxopt_kernels._src.rows import operations as rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """What all leaves share in one step. Its numbers have the leaves' real dtype."""

    lr: Scalar
    weight_decay: Scalar
    t: jax.Array
    skip: Skip
    noise_key: jax.Array | None  # None unless rounding is stochastic.
    axis_name: AxisName = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One parameter with its gradient and state, all in float32 or wider."""

    param: jax.Array
    # A dense gradient, without ids; or the merged rows of a sparse one.
    grad_values: jax.Array
    grad_ids: jax.Array | None
    slots: dict[str, jax.Array]
    weight_decay: Scalar
    masks: dict[str, bool]
    reading: int = 0  # See `rereading`.
    # New state that is already known, and that `store` takes in place of what it is given.
    settled: dict[str, jax.Array] = dataclasses.field(default_factory=dict)

    @property
    def grad(self) -> jax.Array:
        """The dense gradient. For a sparse one it is a look-up, which XLA fuses into one reader."""
        if self.grad_ids is None:
            return self.grad_values
        return rows.spread(self.grad_ids, self.grad_values, self.param, self.reading)

    def rereading(self) -> Self:
        """This leaf for another pass. XLA would write out a look-up that two passes share."""
        return dataclasses.replace(self, reading=self.reading + 1)

    def plus_decay(self, x: jax.Array) -> jax.Array:
        """x + wd·p."""
        return x if is_known(self.weight_decay, 0) else x + self.weight_decay * self.param

    def shielded(self, step: Step) -> Self:
        """This leaf without a skipped step's gradient, whose NaN would reach every derivative."""
        return dataclasses.replace(self, grad_values=unless_skipped(step.skip, self.grad_values, 0))

    def store(self, step: Step, **slots: jax.Array) -> Self:
        """This leaf with new state, or with the old if the step is skipped.

        Go on from the result's slots, not from the values passed in. Otherwise XLA computes them
        again from the old state, and copies that state to keep it readable.
        """
        kept = {name: unless_skipped(step.skip, x, self.slots[name]) for name, x in slots.items()}
        return dataclasses.replace(
            self, slots=self.slots | {n: self.settled.get(n, kept[n]) for n in kept}
        )


class Move(NamedTuple):
    """The outcome for one leaf: p += change. `log` is its entry in the rule's logged vector."""

    change: jax.Array
    leaf: Leaf
    log: Scalar | None = None


class Slot(NamedTuple):
    """A state field shaped like the params. A `real` one is real for complex leaves too."""

    initial: Scalar = 0.0
    real: bool = False


Equations = Callable[[Any, Step, list[Leaf]], list[Move]]


class Kernel(NamedTuple):
    """A rule's native form. `step` runs wholly in it; `update` uses it to advance the state."""

    name: str
    numbers: Callable[[Any, Step], list[Scalar]]  # From the rule's `hyper`, in the C++'s order.
    # The moves of leaves with settled slots, given the kernel's log. None where XLA is as fast.
    finish: Callable[[Any, Step, list[Leaf], jax.Array], list[Move]] | None = None
    selecting_mask: str | None = None  # Passed to the kernel.
    excluding_mask: str | None = None  # Leaves for XLA.


class Rule(NamedTuple):
    """An optimizer, less everything that optimizers share."""

    name: str
    equations: Equations
    hyper: Any  # A pytree of checked numbers and flags: the equations' first argument.
    state_type: Any
    slots: Mapping[str, Slot | None]  # None for a field that these options leave unused.
    masks: Mapping[str, tuple[Mask, bool]] = {}  # Each with the value that None stands for.
    logged_field: str | None = None
    kernel: Kernel | None = None


def leafwise(equations: Callable[[Any, Step, Leaf], Move]) -> Equations:
    """Applies elementwise equations to each leaf."""

    def move(hyper: Any, step: Step, leaf: Leaf) -> Move:
        if leaf.grad_ids is not None:
            # Each slot is a pass over the table, so each gets its own reading of the gradient. The
            # equations are traced again for each, and only that slot's part of them stays live.
            for name in leaf.slots:
                stored = equations(hyper, step, leaf).leaf.slots[name]
                leaf = dataclasses.replace(leaf.rereading(), settled=leaf.settled | {name: stored})
        return equations(hyper, step, leaf)

    return lambda hyper, step, leaves: [move(hyper, step, x.shielded(step)) for x in leaves]
