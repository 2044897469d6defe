"""Meshes of simulated CPU devices, and what a compiled program sends between them."""

import math
import re

import jax
from jax.sharding import AxisType

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


def make_mesh(kind="Auto", **sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    kinds = (AxisType[kind],) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=devices)


def sharded(function, mesh, in_specs, out_specs, **options):
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    )


def collectives(compiled):
    """The kind of each collective, and the bytes of its result on one device."""
    return [
        (kind, sum(_bytes(*array) for array in _ARRAY.findall(result)))
        for result, kind in _COLLECTIVE.findall(compiled.as_text())
    ]


def exchanged(compiled):
    return sum(size for _, size in collectives(compiled))


def _bytes(bits, dimensions):
    return int(bits or 8) // 8 * math.prod(int(n) for n in dimensions.split(",") if n)
