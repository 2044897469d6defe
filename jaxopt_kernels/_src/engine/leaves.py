"""What both back ends are given for a step, and what they return."""

import dataclasses
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxopt_kernels._src.base.collectives import split_axes, surely_split_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype, is_16_bit, real_dtype
from jaxopt_kernels._src.base.types import Axes, AxisName, Scalar, Skip
from jaxopt_kernels._src.engine.rule import Rule, pytree
from jaxopt_kernels._src.rows.terms import Columns, Terms
from jaxopt_kernels._src.step.norms import Clip
from jaxopt_kernels._src.storage.rounding import Noise


class Traits(NamedTuple):
    """What is known of a leaf while it is traced."""

    decays: bool
    has_ratio: bool
    by_row: bool  # Its ratio, or its slots that can be, are by slice of axis 0.
    is_clipped: bool  # The step's `clip` has yet to scale its gradient.
    rounds_clipped: bool  # And then to round it to its own dtype, as `clip_by_global_norm` does.
    path_hash: int


@pytree
class Stored:
    """One parameter with its gradient and state, in the dtypes that they came in."""

    slots: tuple[jax.Array, ...]  # In the rule's order.
    master: jax.Array | None
    param: jax.Array
    grad_values: jax.Array
    grad_ids: jax.Array | None
    lr_scale: Scalar  # Or a vector along axis 0.
    traits: Traits = dataclasses.field(metadata={"static": True})
    row_steps: jax.Array | None  # If it catches up, the step that each row stands at.

    @property
    def dtype(self) -> np.dtype:
        """The dtype of its arithmetic."""
        return compute_dtype(self.param.dtype)

    @property
    def scales_slices(self) -> bool:
        return np.ndim(self.lr_scale) > 0

    @property
    def is_rounded(self) -> bool:
        """Whether it keeps anything in 16 bits alone."""
        kept = *self.slots, self.param if self.master is None else self.master
        return any(is_16_bit(x.dtype) for x in kept)

    @property
    def rounds_slots(self) -> bool:
        """Whether stored slots differ from those that the step goes on from."""
        return any(x.dtype not in (self.dtype, real_dtype(self.dtype)) for x in self.slots)

    @property
    def extent(self) -> tuple[tuple[int, ...], jax.Array | None]:
        """The shape of the whole parameter and, if this has only some rows, their ids."""
        return self.param.shape, None

    @property
    def terms(self) -> Terms:
        return Terms(self.grad_ids, self.grad_values, len(self.param))

    @property
    def has_gradient(self) -> jax.Array | bool:
        """Whether a row at hand has a gradient, rather than being there only to catch up."""
        return len(self.grad_values) > 0

    def after(self, new: "Outcome") -> Self:
        assert new.param is not None
        return dataclasses.replace(
            self, slots=new.slots, master=new.master, param=new.param, row_steps=new.row_steps
        )


@pytree
class Table(Stored):
    """A parameter of which only the rows that its gradient lists are worked on."""

    sources: jax.Array | None
    weights: jax.Array | None
    columns: Columns | None = dataclasses.field(metadata={"static": True})
    is_merged: bool = dataclasses.field(metadata={"static": True})

    def listing(self, ids: jax.Array) -> Self:
        return dataclasses.replace(self, grad_ids=ids, is_merged=False)

    @property
    def terms(self) -> Terms:
        return Terms(
            self.grad_ids,
            self.grad_values,
            len(self.param),
            self.sources,
            self.weights,
            self.columns,
        )


@pytree
class Block(Stored):
    """The listed rows of a table, gathered, and followed by rows of zeros."""

    ids: jax.Array
    table_rows: int = dataclasses.field(metadata={"static": True})
    sources: jax.Array | None  # If it catches up: 0, 1, 2, ..., but -1 at a row without a gradient.

    @property
    def has_gradient(self) -> jax.Array | bool:
        return self.sources is None or self.sources >= 0

    @property
    def terms(self) -> Terms:
        return Terms(None, self.grad_values, len(self.param), self.sources)

    @property
    def extent(self) -> tuple[tuple[int, ...], jax.Array | None]:
        return (self.table_rows, *self.param.shape[1:]), self.ids


@pytree
class Step:
    """What all leaves of one precision share. Its numbers have their real dtype."""

    rule: Rule
    lr: Scalar
    weight_decay: Scalar
    t: jax.Array
    clip: Clip | None
    skip: Skip
    noise_key: jax.Array | None  # None unless something is rounded stochastically.
    apply: bool  # Whether parameters move here. Otherwise the caller asks for updates.
    axis_name: AxisName = dataclasses.field(metadata={"static": True})

    def sum_axes(self, leaf: Stored) -> Axes:
        return split_axes(self.axis_name, leaf.param, leaf.grad_values)

    def noise(self, leaf: Stored) -> Noise | None:
        if self.noise_key is None:
            return None
        axes = surely_split_axes(self.axis_name, leaf.param)
        return Noise(self.noise_key, leaf.traits.path_hash, axes, *leaf.extent)


class Outcome(NamedTuple):
    """A leaf after a step. Unless that is applied, only its slots have moved."""

    slots: tuple[jax.Array, ...]
    master: jax.Array | None = None
    param: jax.Array | None = None
    change: jax.Array | None = None  # Given if it is needed and does not follow from stored slots.
    row_steps: jax.Array | None = None


class Visit(NamedTuple):
    """What is asked of the listed rows of some tables, each of which has a history."""

    steps: jax.Array  # A row that stands at an earlier step catches up to this one.
    stamp: jax.Array | None  # The step that they are then said to stand at. None: all are there.
    history: jax.Array
    measures: bool  # Whether to sum the products that they have once they have caught up.


class Ratios(NamedTuple):
    logged: jax.Array  # One for each leaf: its ratio, the mean of its rows' ratios, or 1.
    # Each leaf's ratio where an update needs it. Slices of `logged` would make XLA compile a
    # different loop for every leaf.
    needed: list[jax.Array | None]
