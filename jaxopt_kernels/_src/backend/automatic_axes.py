"""Runs a kernel on each shard under automatic mesh axes, through `custom_partitioning`.

Called while tracing, that would bind the user's whole program to one concrete mesh, even on a
platform where no kernel runs. So it is called while lowering, in a context that is given the
devices by hand. The plain alternative, leaving such meshes to XLA, makes LAMB four times
as slow.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jaxopt_kernels._src.backend import library, shards
from jaxopt_kernels._src.backend.choice import Context, Flat, Lowered
from jaxopt_kernels._src.backend.shards import Kernel, Owners
from jaxopt_kernels._src.base.sharding import axes_by_dimension
from jaxopt_kernels._src.base.types import PyTree


class _Callbacks:
    """Keeps callbacks alive for the compiler. A serialized executable no longer needs them."""

    def __init__(self) -> None:
        self.kept: list[object] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()


@dataclasses.dataclass(frozen=True)
class OnAutomaticAxes:
    """Only the compiler knows how these leaves are split, so it calls back for the kernel."""

    mesh: AbstractMesh
    kernel: Kernel
    rebuild: Callable[[Sequence[jax.Array]], PyTree]
    owned: Owners
    leaf_count: int

    def obstacle(self, platform: str) -> str | None:
        if not getattr(jax.config, "jax_use_shardy_partitioner", True):
            return "automatic axes need the Shardy partitioner, which is turned off."
        if len(library.devices(platform)) < self.mesh.size:
            return "its mesh has more devices than there are."
        return None

    def lower(self, context: Context, values: Lowered, whole: Flat, platform: str) -> Lowered:
        # JAX has seen no custom partitioning, and so has not looked up the devices.
        module, devices = context.module_context, library.devices(platform)[: self.mesh.size]
        without_devices: Any = module.axis_context
        axes = dataclasses.replace(
            without_devices, device_assignment=tuple(devices), abstract_mesh=self.mesh
        )
        callbacks = _Callbacks()
        module.add_keepalive(callbacks)
        module = module.replace(axis_context=axes, keepalives=callbacks.kept)
        context = context.replace(module_context=module)
        return mlir.lower_fun(lambda *arrays: self._call(whole, arrays, platform))(context, *values)

    def _call(self, whole: Flat, arrays: Sequence[jax.Array], platform: str) -> list[jax.Array]:
        kernel = library.calling(library.BUILDS[platform], self.kernel)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        by_leaf, summary = jax.eval_shape(lambda *xs: kernel(*self.rebuild(xs), None), *shapes)
        results = jax.tree.leaves((by_leaf, summary))
        returned: Owners = [
            i if x.ndim else None for i, leaf in enumerate(by_leaf) for x in jax.tree.leaves(leaf)
        ]
        returned += [None] * len(jax.tree.leaves(summary))
        owned = [None, *self.owned]

        def partition(devices: Mesh, args: Sequence[jax.ShapeDtypeStruct], _: object) -> tuple:
            mesh = Mesh(devices.devices, devices.axis_names)
            given = [_named(mesh, x.sharding, x.shape) for x in args]
            shardings = shards.leaf_shardings(mesh, self.leaf_count, owned, given, args)
            splits = list(map(axes_by_dimension, shardings))

            def on_shard(_: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
                return tuple(jax.tree.leaves(kernel(*self.rebuild(arrays), splits)))

            return (
                mesh,
                on_shard,
                shards.array_shardings(mesh, returned, shardings, results),
                shards.array_shardings(mesh, owned, shardings, args),
            )

        args = [_fingerprint(whole, shapes, platform), *arrays]
        # The function itself only gives the results' types: `partition` replaces it.
        call = custom_partitioning(lambda *_: tuple(jnp.zeros(x.shape, x.dtype) for x in results))
        call.def_partition(
            partition,
            decode_shardings=False,
            sharding_rule=f"{_factors('in', owned, args)} -> {_factors('out', returned, results)}",
        )
        return list(call(*args))


def _fingerprint(whole: Flat, shapes: list[jax.ShapeDtypeStruct], platform: str) -> jax.Array:
    """Tells calls apart in JAX's compilation cache, which sees nothing of a callback's program."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        program = jax.jit(whole).trace(*shapes).lower(lowering_platforms=(platform,)).as_text()
    return jnp.asarray(np.frombuffer(hashlib.sha256(program.encode()).digest(), np.uint32))


def _factors(side: str, owned: Owners, arrays: Sequence[jax.Array]) -> str:
    """One side of a sharding rule, in which a leaf's arrays share the axes that are as long."""
    names = [f"{side}{k}" if i is None else f"leaf{i}" for k, i in enumerate(owned)]
    pairs = zip(names, arrays, strict=True)
    factors = ([f"{name}_{d}_{n}" for d, n in enumerate(x.shape)] for name, x in pairs)
    return ", ".join(map(" ".join, factors))


def _named(mesh: Mesh, sharding: Sharding, shape: tuple[int, ...]) -> NamedSharding:
    """The compiler's sharding in the mesh's axes, less any split that is uneven or does not fit."""
    tiles = sharding.devices_indices_map((mesh.size,) * len(shape))
    origin, spec = tiles[mesh.devices.flat[0]], []
    used: set[str] = set()
    for dimension, length in enumerate(shape):
        strides = {}
        for k, axis in enumerate(mesh.axis_names):
            neighbour = tiles[np.roll(mesh.devices, -1, k).flat[0]]
            if neighbour[dimension] != origin[dimension] and axis not in used:
                strides[axis] = neighbour[dimension].start
        axes = tuple(sorted(strides, key=strides.__getitem__, reverse=True))
        even = length and length % np.prod([mesh.shape[axis] for axis in axes]) == 0
        spec.append(axes if axes and even else None)
        used.update(axes)
    return NamedSharding(mesh, jax.P(*spec))
