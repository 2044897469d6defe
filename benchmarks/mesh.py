"""A LAMB step on parameters that are split over two devices."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding

from benchmarks.harness import Workload
from benchmarks.machine import AUTO
from benchmarks.optimizers import by_step, jax_contender, our_lamb
from benchmarks.shapes import BERT, RESNET
from benchmarks.targets import Target

KINDS = {
    "automatic axes": AxisType.Auto,
    "explicit axes": AxisType.Explicit,
    "shard_map": AxisType.Explicit,
}


def _split(mesh: Mesh, x: np.ndarray) -> jax.Array:
    """Along its first axis of even length."""
    axis = next(i for i, length in enumerate(x.shape) if length % 2 == 0)
    return jax.device_put(x, NamedSharding(mesh, jax.P(*[None] * axis, "i")))


def _by_shard_map(mesh: Mesh, tx: optax.GradientTransformation, carry: Any, grads: Any) -> Any:
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (carry, grads))
    step = functools.partial(by_step, tx)
    return jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[0])(carry, grads)


def _workload(tree: str, kind: str) -> Workload:
    mesh = jax.make_mesh((2,), ("i",), (KINDS[kind],), devices=jax.devices()[:2])
    manual = kind == "shard_map"
    make = functools.partial(our_lamb, axis_name="i" if manual else None)
    how = functools.partial(_by_shard_map, mesh) if manual else by_step
    row = functools.partial(jax_contender, tree, how=how, place=functools.partial(_split, mesh))
    xla = row('jk.step, "xla"', make(backend="xla"))
    ours = row("jk.step", make(backend=AUTO), Target(1.5, xla.name))
    return Workload("LAMB on two devices", None, [xla, ours], f"{tree}, {kind}", compact=True)


def workloads() -> Iterator[Workload]:
    if jax.device_count() > 1:
        yield from (_workload(tree, kind) for tree in (RESNET, BERT) for kind in KINDS)
