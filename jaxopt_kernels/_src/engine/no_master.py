"""What a tree of masters holds for a leaf that has none."""

import dataclasses
import functools
import sys

import jax

from jaxopt_kernels._src.base.types import Path, PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoMaster:
    """None, for an nnx variable under a mesh, where `nnx.eval_shape` asks each for its sharding.

    It has no leaves, and orbax and flax save it as None.
    """

    sharding = jax.P()


def no_master(path: Path) -> NoMaster | None:
    in_variable = path[-1:] == (jax.tree_util.GetAttrKey("value"),) and "flax.nnx" in sys.modules
    return _saved_as_none() if in_variable and not jax.sharding.get_abstract_mesh().empty else None


def keeping_blanks(old: PyTree, new: PyTree) -> PyTree:
    """The new masters, with each `NoMaster` of the old in place of a None."""
    return jax.tree.map(lambda x, y: y if x is None else x, new, old, is_leaf=lambda x: x is None)


@functools.cache
def _saved_as_none() -> NoMaster:
    from flax import serialization

    serialization.register_serialization_state(NoMaster, lambda _: None, lambda blank, _: blank)
    return NoMaster()
