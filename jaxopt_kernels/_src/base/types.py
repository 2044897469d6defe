"""Names for the values that the library passes around."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import jax

# Python's types cannot describe a pytree, so these say what one holds.
PyTree: TypeAlias = Any
Params: TypeAlias = PyTree
Grads: TypeAlias = PyTree  # Shaped like the params. A table's may be a `RowSparse`.
Updates: TypeAlias = PyTree
State: TypeAlias = PyTree
# A pytree (or prefix) of booleans, a function of the params that returns one, or None.
Mask: TypeAlias = PyTree
Scales: TypeAlias = PyTree  # The same, of numbers and vectors.
Path: TypeAlias = tuple[Hashable, ...]

# A checked number is a Python float when its value is known, so that an option that is off can
# leave nothing in the traced program.
Scalar: TypeAlias = float | jax.Array
# A boolean scalar, or None when the step is known to be applied.
Skip: TypeAlias = jax.Array | None

AxisName: TypeAlias = Hashable  # One axis name, a tuple of them, or None.
Axes: TypeAlias = tuple[Hashable, ...]
# For each dimension of an array, from the first, the mesh axes over which it is split.
Split: TypeAlias = tuple[Axes, ...]
