"""flax's boxes around arrays: `nnx.Variable` and `linen.Partitioned`.

A box is a pytree node whose annotations count as structure. So two trees of the same model may
differ in whether they have boxes, and in what those say. They are known by their methods, because
flax is optional.
"""

import itertools
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxopt_kernels._src.base.types import PyTree

_NNX_ANNOTATIONS = ("out_sharding", "optimizer_sharding")


def is_variable(node: object) -> bool:
    return hasattr(type(node), "get_metadata") and hasattr(type(node), "get_value")


def is_box(node: object) -> bool:
    return is_variable(node) or hasattr(type(node), "replace_boxed")


def unboxed(tree: PyTree) -> PyTree:
    """The tree with each box replaced by what it holds."""

    def content(node: PyTree) -> PyTree:
        children = jax.tree.leaves(node, lambda x: x is not node) if is_box(node) else []
        return unboxed(children[0]) if len(children) == 1 else node

    return jax.tree.map(content, tree, is_leaf=is_box)


def annotated_where_alike(tree: PyTree, params: PyTree) -> PyTree:
    """The tree with each box's sharding cut to the first axes that are as its parameter's."""

    def cut(node: Any, param: Any) -> PyTree:
        shape = getattr(unboxed(node), "shape", None) if is_box(node) else None
        if shape is None:
            return node
        pairs = zip(shape, unboxed(param).shape, strict=False)
        rank = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if is_variable(node):
            given = node.get_metadata()
            return node.copy(**{k: _first(given[k], rank) for k in _NNX_ANNOTATIONS if k in given})
        return node.replace(names=_first(node.names, rank)) if hasattr(node, "names") else node

    return jax.tree.map(cut, tree, params, is_leaf=lambda x: x is None or is_box(x))


def _first(sharding: Any, rank: int) -> Any:
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_first(sharding.spec, rank))
    if isinstance(sharding, jax.P):
        return sharding.update(partitions=sharding[:rank])
    return sharding[:rank] if isinstance(sharding, tuple | list) else sharding
