"""What XLA and the kernels alike are given for a step, and what they return."""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax
import numpy as np

from jaxopt_kernels._src.base.arguments import as_dtype
from jaxopt_kernels._src.base.collectives import split_axes, surely_split_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype, real_dtype
from jaxopt_kernels._src.base.pytrees import pytree, static
from jaxopt_kernels._src.base.types import Axes, AxisName, Path, Scalar, Skip, Updates
from jaxopt_kernels._src.engine.rule import Rule
from jaxopt_kernels._src.rows.terms import RowTerms, values_of
from jaxopt_kernels._src.step.norms import Clip
from jaxopt_kernels._src.storage.blocks import Blocks
from jaxopt_kernels._src.storage.formats import Format
from jaxopt_kernels._src.storage.rounding import Noise


@pytree
class StoredLeaf:
    """One parameter with its gradient and state, as they came in. A `Leaf` is loaded from it."""

    weight: Format
    slots: tuple[Format, ...]  # In the rule's order.
    grad: jax.Array | RowTerms  # In 16 bits, or in the dtype of the leaf's arithmetic.
    lr_scale: Scalar  # Or a vector along axis 0.
    path: Path = static()
    decays: bool = static()
    has_ratio: bool = static()
    by_row: bool = static()  # Its ratio, or its slots that can be, are by slice of axis 0.
    is_clipped: bool = static()  # The step's `clip` has yet to scale its gradient.

    is_lazy: ClassVar[bool] = False  # Whether only the rows that its gradient lists are stepped.

    @property
    def param(self) -> jax.Array:
        return self.weight.array

    @property
    def dtype(self) -> np.dtype:
        """The dtype of its arithmetic."""
        return compute_dtype(self.param.dtype)

    @property
    def grad_ids(self) -> jax.Array | None:
        return self.grad.ids if isinstance(self.grad, RowTerms) else None

    @property
    def terms(self) -> RowTerms:
        """Its gradient by rows. On a shard, it has the shard's number of them."""
        if isinstance(self.grad, RowTerms):
            return dataclasses.replace(self.grad, num_rows=len(self.param))
        return RowTerms(None, self.grad, len(self.param))

    @property
    def has_gradient(self) -> jax.Array | bool:
        """Whether a row at hand has a gradient, rather than being there only to catch up."""
        return True

    @property
    def scales_slices(self) -> bool:
        return np.ndim(self.lr_scale) > 0

    @property
    def rounds_slots(self) -> bool:
        """Whether stored slots differ from those that the step goes on from."""
        return any(x.array.dtype not in (self.dtype, real_dtype(self.dtype)) for x in self.slots)

    @property
    def ranges(self) -> list[jax.Array]:
        """Those of its slots, if they are in 8-bit blocks."""
        return [x.ranges for x in self.slots if isinstance(x, Blocks)]

    @property
    def extent(self) -> tuple[tuple[int, ...], jax.Array | None]:
        """The shape of the whole parameter and, if this has only some rows, their ids."""
        return self.param.shape, None


@pytree
class SteppedLeaf:
    """A leaf after a step. Unless that is applied, its parameter has yet to move."""

    slots: tuple[Format, ...]
    weight: Format | None = None
    change: jax.Array | None = None  # Given if it is needed and does not follow from stored slots.
    update: Updates = None  # Once `on_xla.with_updates` has made it.


@pytree
class Step:
    """What all leaves share."""

    rule: Rule
    lr: Scalar
    weight_decay: Scalar
    t: jax.Array  # The step's number, from 1, in the real dtype of its arithmetic.
    clip: Clip | None
    skip: Skip
    noise_key: jax.Array | None
    apply: bool  # Whether parameters move here. Otherwise the caller asks for updates.
    rounds_clipped: bool  # To the gradient's own dtype, as `clip_by_global_norm` does.
    axis_name: AxisName = static()
    sums_changes: bool = static(default=False)  # Only if it is applied.

    def in_dtype(self, dtype: np.dtype) -> Self:
        numbers = {x: getattr(self, x) for x in ("rule", "lr", "weight_decay", "t", "clip")}
        return dataclasses.replace(self, **jax.tree.map(lambda x: as_dtype(x, dtype), numbers))

    def sum_axes(self, leaf: StoredLeaf) -> Axes:
        return split_axes(self.axis_name, leaf.param, values_of(leaf.grad))

    def noise(self, leaf: StoredLeaf) -> Noise:
        (shape, ids), axes = leaf.extent, surely_split_axes(self.axis_name, leaf.param)
        return Noise(self.noise_key, leaf.path, shape, row_axes=axes, ids=ids)


class Summary(NamedTuple):
    """What a step has found in a group of leaves."""

    logged_ratios: jax.Array  # For each leaf: its ratio, the mean of its rows' ratios, or 1.
    # Each leaf's ratio where an update needs it. Slices of the logged ones would make XLA compile
    # a different loop for every leaf.
    needed_ratios: list[jax.Array | None]
    squared_changes: jax.Array | None  # For each leaf, if the step sums them. Before rounding.
