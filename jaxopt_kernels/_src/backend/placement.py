"""Where a call's arrays lie, as far as tracing can tell."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType


class Layout(enum.Enum):
    """Each value completes the sentence "The arrays ..."."""

    WHOLE = "are on no mesh"
    MANUAL = "are the shards of a shard_map or pmap"
    EXPLICIT = "are on a mesh with explicit axes"
    AUTOMATIC = "are on a mesh with automatic axes"
    MIXED = "are on several meshes, or on one with several kinds of axes"
    PARTIAL_SUMS = "have reduced or unreduced axes"
    SYMBOLIC = "have symbolic shapes"
    HOST = "are in host memory"


_LAYOUTS = {
    frozenset(): Layout.WHOLE,
    frozenset([AxisType.Manual]): Layout.MANUAL,
    frozenset([AxisType.Explicit]): Layout.EXPLICIT,
    frozenset([AxisType.Auto]): Layout.AUTOMATIC,
}


class Placement(NamedTuple):
    layout: Layout
    mesh: AbstractMesh


def placement_of(arrays: Sequence[jax.Array]) -> Placement:
    types = [jax.typeof(x) for x in arrays]
    mesh = jax.sharding.get_abstract_mesh()
    if any(not isinstance(n, int) for x in types for n in x.shape):
        return Placement(Layout.SYMBOLIC, mesh)
    if any(x.memory_space == jax.memory.Space.Host for x in types):
        return Placement(Layout.HOST, mesh)
    if not mesh.manual_axes:
        meshes = {m for m in (mesh, *(x.sharding.mesh for x in types)) if not m.empty}
        if len(meshes) > 1:
            return Placement(Layout.MIXED, mesh)
        mesh = meshes.pop() if meshes else mesh
    if any(x.sharding.spec.reduced or x.sharding.spec.unreduced for x in types):
        return Placement(Layout.PARTIAL_SUMS, mesh)
    return Placement(_LAYOUTS.get(frozenset(mesh.axis_types), Layout.MIXED), mesh)
