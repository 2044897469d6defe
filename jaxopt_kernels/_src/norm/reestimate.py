"""Measuring a model's batch norm statistics afresh over a data set."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_kernels._src.base.types import PyTree

# A layer returns (1 - r)·running + r·batch. From 0 that is r·batch, and from this it shows r.
_FAR = 2.0**60
# The positions of a layer's mean and variance among the leaves.
Layer = tuple[int, int]


def reestimate_batch_norm(
    update: Callable[[PyTree, PyTree], PyTree],
    stats: PyTree,
    batches: Iterable[PyTree],
    *,
    weight: Callable[[PyTree], float] | None = None,
) -> PyTree:
    """Each layer's mean and variance over all the batches, in place of its running statistics.

    Use it when the running statistics do not belong to the weights, as after averaging weights. The
    layers may have any momentum below 1, and may be flax's own. The variance includes that between
    the batches' means. See Wu and Johnson, "Rethinking 'batch' in BatchNorm" (2021).

    Args:
        update: `update(stats, batch)` runs the model in training mode, and returns its new running
            statistics. It must apply each layer once, so pass two views of the data as two
            batches. It is called under `jax.vmap`. Jit it for speed.
        stats: The running statistics: a pytree of `BatchNormStats`, flax linen's "batch_stats", or
            the `nnx.BatchStat` state of an nnx model.
        batches: The data, which is read once.
        weight: A function that says how many samples a batch has. By default, the length of the
            batch's arrays. Pass one if batches are masked, or differ along other axes.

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
    model = _Model(update, stats)
    # A NaN would not be seen to move.
    pools = {
        x: _Pool() for x in model.layers if not all(jnp.isfinite(model.leaves[i]).all() for i in x)
    }
    for batch in batches:
        size = float(weight(batch)) if weight else _length(batch)
        if not 0 <= size < math.inf:
            raise ValueError(f"weight must return the number of samples in a batch, got {size}.")
        results = model.probe(batch, pools)
        while found := [x for x in model.layers if x not in pools and model.has_moved(x, results)]:
            pools |= {layer: _Pool() for layer in found}
            results = model.probe(batch, pools)
        for layer, pool in pools.items():
            pool.add(size, *(_of_the_batch(results[i]) for i in layer))
    if not any(np.any(pool.weight) for pool in pools.values()):
        raise ValueError(
            "No batch moved the statistics. batches must hold a finite batch, and update must run "
            "the model in training mode and return the new statistics."
        )
    leaves = list(model.leaves)
    for layer, pool in pools.items():
        for i, new in zip(layer, (pool.mean, pool.var), strict=True):
            leaves[i] = jnp.where(pool.weight > 0, new.astype(leaves[i].dtype), leaves[i])
    return model.structure.unflatten(leaves)


class _Model:
    def __init__(self, update: Callable[[PyTree, PyTree], PyTree], stats: PyTree) -> None:
        self.update, self.layers = update, _layers(stats)
        self.leaves = list(map(jnp.asarray, jax.tree.leaves(stats)))
        self.structure: PyTree = jax.tree.structure(stats)

    def probe(self, batch: PyTree, training: Collection[Layer]) -> list[np.ndarray]:
        """The new statistics, from 0 and from far away, in one pass over the batch.

        Only layers known to train can be given those: a frozen one would normalize by them.
        """
        probed = {i for layer in training for i in layer}

        def run(start: jax.Array) -> list[jax.Array]:
            starts = [
                jnp.zeros_like(x) + start.astype(x.dtype) if i in probed else jnp.copy(x)
                for i, x in enumerate(self.leaves)
            ]
            new = self.update(self.structure.unflatten(starts), batch)
            if jax.tree.structure(new) != self.structure:
                raise ValueError(
                    f"update must return the new statistics alone, as {self.structure}; it "
                    f"returned {jax.tree.structure(new)}."
                )
            return jax.tree.leaves(new)

        return [np.asarray(x, np.float64) for x in jax.vmap(run)(jnp.array([0, _FAR]))]

    def has_moved(self, layer: Layer, results: list[np.ndarray]) -> bool:
        return not all(np.array_equal(results[i][0], self.leaves[i]) for i in layer)


@dataclasses.dataclass
class _Pool:
    """The moments of the batches so far, by channel."""

    weight: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(()))
    mean: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(()))
    var: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(()))

    def add(self, size: float, mean: np.ndarray, var: np.ndarray) -> None:
        usable = np.isfinite(mean) & np.isfinite(var) & (size > 0)
        self.weight = self.weight + size * usable
        share = size * usable / np.where(usable, self.weight, 1)
        gap, var = np.where(usable, mean - self.mean, 0), np.where(usable, var, 0)
        self.mean = self.mean + share * gap
        self.var = (1 - share) * (self.var + share * gap**2) + share * var


def _of_the_batch(results: np.ndarray) -> np.ndarray:
    """NaN where the batch left a channel as it was."""
    from_zero, from_far = results
    with np.errstate(invalid="ignore"):
        return from_zero / (1 - (from_far - from_zero) / _FAR)


def _layers(stats: PyTree) -> list[Layer]:
    found: dict[str, dict[str, int]] = {}
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(stats)):
        if jnp.result_type(leaf) not in (jnp.float32, jnp.float64):
            raise TypeError(
                f"stats{keystr(path)} is {jnp.result_type(leaf)}. Pass only the running means and "
                "variances, in float32 or float64."
            )
        # An nnx variable holds its array in `value`.
        name = keystr(path, simple=True, separator="/").removesuffix("/value")
        layer, _, field = name.rpartition("/")
        found.setdefault(layer, {})[field] = i
    for layer, fields in found.items():
        if fields.keys() != {"mean", "var"}:
            raise ValueError(
                f"stats must hold a mean and a var for each layer, but {layer or 'its top level'} "
                f"has {list(fields)}. Pass only the running statistics, as BatchNormStats or as "
                "flax keeps them. For equinox, use interop.equinox.reestimate_batch_norm."
            )
    return [(fields["mean"], fields["var"]) for fields in found.values()]


def _length(batch: PyTree) -> int:
    lengths = {len(x) for x in jax.tree.leaves(batch) if np.ndim(x)}
    if len(lengths) != 1:
        raise ValueError(
            f"The arrays of a batch have the lengths {sorted(lengths)}, so its size is unclear. "
            "Pass weight=, a function that returns it."
        )
    return lengths.pop()
