"""Reading a batch's own statistics from a model that returns only running ones.

A layer returns (1 - r)·running + r·batch. From 0 that is r·batch, and from far away it shows r.
From 1 it shows whether the batch depends on where the running statistics start.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_kernels._src.base.types import PyTree
from jaxopt_kernels._src.norm.applications import layers_applied_once

_FAR = 2.0**100
# In units of the dtype's eps. Below it, the rounding of 1 - r is more than 3e-4 of r.
_MIN_RATE = 800


class Layer(NamedTuple):
    name: str
    positions: tuple[int, int]  # Of its mean and variance among the leaves.


# For the position of each mean and variance, its new value from each start.
Results = dict[int, np.ndarray]


class Model:
    """A function that moves running statistics, and which of its layers have been seen to train."""

    def __init__(self, update: Callable[[PyTree, PyTree], PyTree], stats: PyTree) -> None:
        self.update, self.layers = update, _layers(stats)
        self.structure: PyTree = jax.tree.structure(stats)
        self.leaves = jax.tree.leaves(stats)
        for i in _positions(self.layers):
            self.leaves[i] = jnp.asarray(self.leaves[i])
        # A NaN would not be seen to move.
        self.training = {
            layer
            for layer in self.layers
            if not all(jnp.isfinite(self.leaves[i]).all() for i in layer.positions)
        }

    def measure(self, batch: PyTree) -> dict[Layer, list[np.ndarray]]:
        """The mean and variance that each training layer sees, with NaN for a channel it skips."""
        applied = self._applied(batch)
        results = self._probe(batch, self.training)
        while found := self._moved(results, self.training) - self.training:
            self.training |= found
            results = self._probe(batch, self.training)
        # A layer moves only from 0 if its rate is tiny, or the batch has its running statistics.
        if applied - self.training:
            probed = self.training | applied
            if found := self._moved(self._probe(batch, probed), probed) & (applied - self.training):
                self.training |= found
                results = self._probe(batch, self.training)
        return {
            layer: [_of_the_batch(layer, results[i], self.leaves[i].dtype) for i in layer.positions]
            for layer in self.layers
            if layer in self.training
        }

    def _run(self, given: dict[int, jax.Array], batch: PyTree) -> list[jax.Array]:
        # `update` may donate what it is given.
        leaves = [given[i] if i in given else _copied(x) for i, x in enumerate(self.leaves)]
        new = self.update(self.structure.unflatten(leaves), batch)
        if jax.tree.structure(new) != self.structure:
            raise ValueError(
                f"update must return the new statistics alone, as {self.structure}; it "
                f"returned {jax.tree.structure(new)}."
            )
        return jax.tree.leaves(new)

    def _applied(self, batch: PyTree) -> set[Layer]:
        positions = {layer.name: layer.positions[1] for layer in self.layers}

        def run(variances: list[jax.Array]) -> list[jax.Array]:
            new = self._run(dict(zip(positions.values(), variances, strict=True)), batch)
            return [new[i] for i in positions.values()]

        names = layers_applied_once(run, {name: self.leaves[i] for name, i in positions.items()})
        return {layer for layer in self.layers if layer.name in names}

    def _probe(self, batch: PyTree, probed: Collection[Layer]) -> Results:
        """The new statistics from each start, in one pass over the batch.

        Layers that are not probed start from their own: a frozen one normalizes by them.
        """

        def run(start: jax.Array) -> dict[int, jax.Array]:
            olds = {i: self.leaves[i] for i in _positions(probed)}
            starts = {i: jnp.zeros_like(x) + start.astype(x.dtype) for i, x in olds.items()}
            new = self._run(starts, batch)
            return {i: new[i] for i in _positions(self.layers)}

        results = jax.vmap(run)(jnp.array([0, 1, _FAR]))
        return {i: np.asarray(x, np.float64) for i, x in results.items()}

    def _moved(self, results: Results, probed: Collection[Layer]) -> set[Layer]:
        return {
            layer
            for layer in self.layers
            for i in layer.positions
            if np.any(results[i][0] != (0 if layer in probed else np.asarray(self.leaves[i])))
        }


def _of_the_batch(layer: Layer, results: np.ndarray, dtype: jnp.dtype) -> np.ndarray:
    from_zero, from_one, from_far = results
    with np.errstate(invalid="ignore"):
        kept = (from_far - from_zero) / _FAR
        if np.any(abs(from_one - from_zero - kept) > 1e-3 * (1 + abs(from_zero))):
            raise ValueError(
                f"The inputs of the layer of {layer.name} depend on statistics that are being "
                "measured. A layer that trains must not also normalize by its running statistics "
                "in that pass: run it in training mode alone, or freeze it."
            )
        if np.any((1 - kept < _MIN_RATE * jnp.finfo(dtype).eps) & (from_zero != 0)):
            raise ValueError(
                f"The momentum of the layer of {layer.name} is so near to 1 that {dtype} loses the "
                "batch's share in its statistics. Give update a model with a momentum of at most "
                "0.9999, or an update_rate of at least 1e-4. The result does not depend on which."
            )
        return from_zero / (1 - kept)


def _layers(stats: PyTree) -> list[Layer]:
    paths, leaves = [], jax.tree.leaves(stats)
    groups: dict[str, dict[str, int]] = {}
    for i, (path, _) in enumerate(jax.tree.leaves_with_path(stats)):
        paths.append(f"stats{keystr(path)}")
        # An nnx variable holds its array in `value`.
        name = keystr(path, simple=True, separator="/").removesuffix("/value")
        group, _, field = name.rpartition("/")
        groups.setdefault(group, {})[field] = i
    layers = []
    for group, fields in groups.items():
        if "mean" in fields and "var" in fields:
            layers.append(Layer(f"stats/{group}".rstrip("/"), (fields["mean"], fields["var"])))
        elif any("mean" in field or "var" in field for field in fields):
            raise _not_statistics(f"{group or 'its top level'} has {list(fields)}")
    if not layers:
        raise _not_statistics("it has none")
    for i in _positions(layers):
        if jnp.result_type(leaves[i]) not in (jnp.float32, jnp.float64):
            raise TypeError(
                f"{paths[i]} is {jnp.result_type(leaves[i])}. Cast the running means and variances "
                "to float32."
            )
    return layers


def _not_statistics(finding: str) -> ValueError:
    return ValueError(
        f"stats must hold a mean and a var for each layer, but {finding}. Pass the running "
        "statistics as BatchNormStats, or as flax keeps them. For equinox, use "
        "interop.equinox.reestimate_batch_norm."
    )


def _positions(layers: Collection[Layer]) -> list[int]:
    return [i for layer in layers for i in layer.positions]


def _copied(leaf: PyTree) -> PyTree:
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf
