"""Cuts a batch into micro-batches, and finds each one's share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.collectives import axis_names
from jaxopt_kernels._src.base.types import Path

Batch = tuple[Any, ...]


class Shares(NamedTuple):
    """Each micro-batch's weight, over their total."""

    each: jax.Array  # All 0 if the step is void.
    is_void: jax.Array  # The weights are all 0, or they are not valid.
    is_valid: jax.Array  # None is negative or not finite.


def split(batch: Batch, count: int) -> Batch:
    """The batch with a new axis 0 of length `count` on each array."""
    arrays = {at: x for at, x in jax.tree.leaves_with_path(batch) if x.ndim and not _is_raw_key(x)}
    lengths, runs = {len(x): path for path, x in arrays.items()}, _runs([*arrays.values()], count)
    if len(lengths) > 1:
        (a, first), (b, second), *_ = lengths.items()
        raise ValueError(
            f"micro_batches splits axis 0 of every array, but batch{keystr(first)} has {a} "
            f"examples and batch{keystr(second)} has {b}. Give each array an axis 0 of examples. "
            "Let the loss close over one that all examples share."
        )

    if not jax.tree.leaves(batch):
        raise ValueError("micro_batches and weight need a batch: call trainer.step(run, *batch).")

    def pieces(path: Path, x: jax.Array) -> jax.Array:
        if _is_raw_key(x) and set(lengths) <= {2}:
            raise ValueError(
                f"batch{keystr(path)} is two uint32s, which may be a PRNG key or two examples. "
                "Make a key with jax.random.key, or cast examples to int32."
            )
        if _is_raw_key(x) or (not x.ndim and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)):
            return jax.random.split(x, count)
        return _examples(path, x, count, runs) if x.ndim else lax.broadcast(x, (count,))

    return jax.tree.map_with_path(pieces, batch)


def _is_raw_key(x: jax.Array) -> bool:
    return x.shape == (2,) and x.dtype == jnp.uint32


def _shard_count(x: jax.Array) -> int:
    sharding = jax.typeof(x).sharding
    return math.prod(sharding.mesh.shape[axis] for axis in axis_names(sharding.spec[0]))


def _runs(arrays: list[jax.Array], count: int) -> int:
    """Into how many runs of examples a batch falls, such that no device's shard ends inside one."""
    runs = math.lcm(*map(_shard_count, arrays))
    for x in arrays:  # On automatic axes, a type does not say which of them split it.
        mesh = jax.typeof(x).sharding.mesh
        devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        runs = math.lcm(runs, math.gcd(len(x) // count, _shard_count(x) * devices))
    return runs


def _examples(path: Path, x: jax.Array, count: int, runs: int) -> jax.Array:
    """Each micro-batch takes a part of every run, so that each device keeps its examples."""
    if not len(x) or len(x) % (count * _shard_count(x)):
        multiple = count * _shard_count(x)
        raise ValueError(
            f"batch{keystr(path)} has {len(x)} examples, which do not divide into {count} "
            f"micro_batches{' on each device' * (multiple > count)}. Pad the batch to a multiple "
            f"of {multiple}, mask the padding in the loss, and pass weight= to count each "
            "micro-batch's true examples."
        )
    sharding, size = jax.typeof(x).sharding, len(x) // count
    first, *others = sharding.spec

    def reshaped(y: jax.Array, shape: tuple[int, ...], *spec: Any) -> jax.Array:
        placed = sharding.update(spec=jax.P(*spec, *others)) if any(sharding.spec) else None
        return lax.reshape(y, (*shape, *x.shape[1:]), out_sharding=placed)

    blocks = reshaped(x, (runs, count, size // runs), first, None, None)
    return reshaped(blocks.swapaxes(0, 1), (count, size), None, first)


def shares(weight: Callable[..., Any], stacked: Batch) -> Shares:
    def of_one(batch: Batch) -> jax.Array:
        value = jnp.asarray(weight(*batch), jnp.float32)
        if value.ndim:
            raise ValueError(
                f"weight must return one number for a micro-batch, got shape {value.shape}. Sum it."
            )
        return value

    weights = jax.vmap(of_one)(stacked)
    total = weights.sum()
    is_valid = (weights >= 0).all() & jnp.isfinite(total)
    is_void = ~is_valid | (total == 0)
    each = jnp.where(is_void, 0, weights / jnp.where(is_void, 1, total))
    return Shares(each=each, is_void=is_void, is_valid=is_valid)
