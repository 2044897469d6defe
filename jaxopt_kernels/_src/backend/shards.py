"""Runs a kernel on each shard of leaves that a mesh splits, with nothing gathered.

The kernel is `kernel(shared, leaves, splits) -> (a pytree for each leaf, summary)`. The arrays of
one leaf, given or returned, are split alike as far as they have its axes. All others are
replicated, so the kernel must sum its summary over the axes that `splits` names for each leaf.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxopt_kernels._src.backend.choice import Operands
from jaxopt_kernels._src.base.sharding import axes_by_dimension, fitting, shard_count
from jaxopt_kernels._src.base.types import PyTree

ByLeaf: TypeAlias = tuple[list[PyTree], PyTree]
Kernel: TypeAlias = Callable[..., ByLeaf]
# For each array, the index of the leaf whose axes it has, or None if it is replicated.
Owners: TypeAlias = list[int | None]


def owners(shared: PyTree, leaves: list[PyTree]) -> Owners:
    found: Owners = [None] * len(Operands(shared).arrays)
    for i, leaf in enumerate(leaves):
        found += [i if x.ndim else None for x in Operands(leaf).arrays]
    return found


def on_explicit_axes(
    mesh: AbstractMesh, kernel: Kernel, shared: PyTree, leaves: list[PyTree]
) -> ByLeaf:
    """The arrays of a leaf must already be sharded alike."""
    operands, owned = Operands((shared, leaves)), owners(shared, leaves)
    given = [jax.typeof(x).sharding for x in operands.arrays]
    shardings = leaf_shardings(mesh, len(leaves), owned, given, operands.arrays)
    splits = list(map(axes_by_dimension, shardings))
    return jax.shard_map(
        lambda *arrays: kernel(*operands.rebuild(arrays), splits),
        mesh=mesh,
        in_specs=tuple(x.spec for x in array_shardings(mesh, owned, shardings, operands.arrays)),
        out_specs=([x.spec for x in shardings], jax.P()),
        check_vma=False,
    )(*operands.arrays)


def leaf_shardings(
    mesh: Mesh | AbstractMesh,
    count: int,
    owned: Owners,
    given: list[NamedSharding],
    arrays: Sequence[jax.Array | jax.ShapeDtypeStruct],
) -> list[NamedSharding]:
    """Each leaf is split as its most finely split array is, where that divides all of them."""
    chosen = [NamedSharding(mesh, jax.P())] * count
    for i, sharding in zip(owned, given, strict=True):
        if i is None or not any(sharding.spec):
            continue
        shapes = [x.shape for k, x in zip(owned, arrays, strict=True) if k == i]
        sharding = fitting(sharding.update(spec=jax.P(*sharding.spec[: len(shapes[0])])), shapes)
        if not any(chosen[i].spec) or shard_count(sharding) > shard_count(chosen[i]):
            chosen[i] = sharding
    return chosen


def array_shardings(
    mesh: Mesh | AbstractMesh,
    owned: Owners,
    by_leaf: list[NamedSharding],
    arrays: Sequence[jax.Array | jax.ShapeDtypeStruct],
) -> tuple[NamedSharding, ...]:
    return tuple(
        NamedSharding(mesh, jax.P())
        if i is None
        else by_leaf[i].update(spec=jax.P(*by_leaf[i].spec[: x.ndim]))
        for i, x in zip(owned, arrays, strict=True)
    )
