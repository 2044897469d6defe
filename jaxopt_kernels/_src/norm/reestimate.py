"""Measuring a model's batch norm statistics afresh over a data set."""

import math
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._src.base.types import PyTree
from jaxopt_kernels._src.norm.probing import Model


def reestimate_batch_norm(
    update: Callable[[PyTree, PyTree], PyTree],
    stats: PyTree,
    batches: Iterable[PyTree],
    *,
    weight: Callable[[PyTree], float] | None = None,
) -> PyTree:
    """Each layer's mean and variance over all the batches, in place of its running statistics.

    Use it when the running statistics do not belong to the weights, as after averaging weights. The
    layers may be flax's own, with any momentum up to 0.9999. The variance includes that between the
    batches' means. See Wu and Johnson, "Rethinking 'batch' in BatchNorm" (2021).

    Args:
        update: `update(stats, batch)` runs the model in training mode, and returns its new running
            statistics. A layer that it applies twice is refused: pass two views of the data as two
            batches. It is called under `jax.vmap`. Jit it for speed.
        stats: The running statistics: a pytree of `BatchNormStats`, flax linen's "batch_stats", or
            the `nnx.BatchStat` state of an nnx model. Other members, such as those of flax's
            `SpectralNorm`, are kept.
        batches: The data, which is read once.
        weight: A function that says how many samples a batch has. By default, the length of the
            batch's arrays. Masked batches need one, and so do those that differ along other axes.

    Returns:
        A tree like `stats`. A layer that `update` never moves, such as a frozen one, keeps its
            statistics. A batch for which a channel is not finite does not count for that channel.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> def update(stats, x):
    ...     return jk.batch_norm(x, None, None, stats, training=True)[1]
    >>> batches = [jnp.array([[0.0], [2.0]]), jnp.array([[4.0], [6.0]])]
    >>> mean, var = jk.reestimate_batch_norm(update, jk.batch_norm_init(1), batches)
    >>> print(f"{mean[0]:.3f} {var[0]:.3f}")
    3.000 5.000
    """
    model = Model(update, stats)
    pools = {layer: _Pool() for layer in model.layers}
    for batch, size in _with_sizes(batches, weight):
        for layer, moments in model.measure(batch).items():
            pools[layer].add(size, *moments)
    if not any(np.any(pool.weight) for pool in pools.values()):
        raise ValueError(
            "No batch moved the statistics. batches must hold a finite batch, and update must run "
            "the model in training mode, with a momentum below 1, and return the new statistics."
        )
    leaves = list(model.leaves)
    for layer, pool in pools.items():
        for i, new in zip(layer.positions, (pool.mean, pool.var), strict=True):
            leaves[i] = jnp.where(pool.weight > 0, new.astype(leaves[i].dtype), leaves[i])
    return model.structure.unflatten(leaves)


class _Pool:
    """The moments of the batches so far, by channel."""

    def __init__(self) -> None:
        self.weight, self.mean, self.var = (np.zeros(()) for _ in range(3))

    def add(self, size: float, mean: np.ndarray, var: np.ndarray) -> None:
        usable = np.isfinite(mean) & np.isfinite(var) & (size > 0)
        self.weight = self.weight + size * usable
        share = size * usable / np.where(usable, self.weight, 1)
        gap, var = np.where(usable, mean - self.mean, 0), np.where(usable, var, 0)
        self.mean = self.mean + share * gap
        self.var = (1 - share) * (self.var + share * gap**2) + share * var


def _with_sizes(
    batches: Iterable[PyTree], weight: Callable[[PyTree], float] | None
) -> Iterator[tuple[PyTree, float]]:
    first = None
    for batch in batches:
        size = float(weight(batch)) if weight else _length(batch)
        if not 0 <= size < math.inf:
            raise ValueError(f"weight must return the number of samples in a batch, got {size}.")
        sample = [np.shape(x)[1:] for x in jax.tree.leaves(batch) if np.ndim(x)]
        first = first or sample
        if not weight and sample != first:
            raise ValueError(
                f"One batch has samples of the shapes {first} and another of {sample}, so their "
                "lengths do not say how much each counts. Pass weight=, a function that returns a "
                "batch's number of positions, such as its length times that of its sequences."
            )
        yield batch, size


def _length(batch: PyTree) -> int:
    lengths = {len(x) for x in jax.tree.leaves(batch) if np.ndim(x)}
    if len(lengths) != 1:
        raise ValueError(
            f"The arrays of a batch have the lengths {sorted(lengths)}, so its size is unclear. "
            "Pass weight=, a function that returns it."
        )
    return lengths.pop()
