"""Follows PyTorch's weights through the user's `convert` to the leaves that they become."""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxopt_kernels._src.torch_import.resume import FROZEN
from jaxopt_kernels._src.torch_import.tensors import is_inexact

Convert = Callable[[dict[str, Any]], Any]


class Layout:
    """`sources[i]` names the weights that make up leaf i, whose path is `paths[i]`."""

    def __init__(self, convert: Convert, weights: Mapping[str, Any]) -> None:
        self._convert = convert
        self._shapes = {name: tuple(np.shape(x)) for name, x in weights.items()}
        # Integer buffers are no parameters, so `convert` gets only those that it asks for by name.
        self._hidden = {name for name, x in weights.items() if not is_inexact(x)}
        # Each weight is filled with a mark of its own, which arithmetic or a narrower dtype spoils.
        marks = np.sqrt(np.arange(len(weights)) + np.pi).astype(np.float32)
        owners = dict(zip(marks.tolist(), weights, strict=True))
        self.structure: Any
        keyed, self.structure = jax.tree.flatten_with_path(
            self.convert(dict(zip(weights, marks, strict=True)))
        )
        self.paths = [f"params{keystr(path)}" for path, _ in keyed]
        self.sources: list[list[str]] = []
        self.used: collections.Counter[str] = collections.Counter()  # Elements, by weight.
        for path, (_, leaf) in zip(self.paths, keyed, strict=True):
            counts = _value_counts(np.asarray(leaf))
            counts.pop(0, None)  # Padding is as right for a buffer as for a weight.
            if not counts.keys() <= owners.keys():
                raise ValueError(
                    f"convert must only rename, transpose, reshape, split and join the arrays that "
                    f"it is given, since it is applied to the optimizer's buffers too; but {path} "
                    "is computed, cast, or taken from elsewhere. To cast, pass param_dtype."
                )
            self.sources.append([owners[mark] for mark in counts])
            self.used.update({owners[mark]: count for mark, count in counts.items()})

    def needs(self, name: str) -> bool:
        """Whether the params may hold some of this weight. An empty one leaves no mark."""
        return name in self.used or 0 in self._shapes[name]

    def convert(self, values: Mapping[str, Any]) -> Any:
        """The user's pytree of `values`, with zeros for the weights that it lacks."""
        arrays = {
            name: np.broadcast_to(values.get(name, np.float32(0)), shape)
            for name, shape in self._shapes.items()
            if name not in self._hidden
        }
        try:
            return self._convert(arrays)
        except (AttributeError, KeyError, TypeError) as error:
            if asked_for := self._hidden & set(map(str, error.args)):
                self._hidden -= asked_for
                return self.convert(values)
            error.add_note(
                "convert gets a dictionary of NumPy arrays, without batch norm's buffers: "
                "import_batch_norm reads those."
            )
            if self._hidden:
                error.add_note(f"Nor does it get {sorted(self._hidden)}, unless it asks by name.")
            raise


def check_trained(
    layout: Layout, weights: Mapping[str, np.ndarray], trained: Collection[str]
) -> None:
    """Refuses weights that would not be stepped as they were in PyTorch."""
    for name, used in layout.used.items():
        weight = weights[name]
        if name in trained and np.iscomplexobj(weight):
            raise TypeError(
                f"{name!r} is complex, which cannot be matched: PyTorch's gradient is the "
                "conjugate of JAX's, and its adaptive optimizers scale the two parts separately."
            )
        if name in trained and weight.itemsize == 1:
            raise TypeError(f"{name!r} is {weight.dtype}, too narrow to train. List it in frozen=.")
        if name in trained and used > weight.size:
            raise ValueError(
                f"convert uses {name!r} more than once, and the copies would drift apart. Keep a "
                "tied weight in one leaf, and use that leaf in each place in the model."
            )


def check_untied(
    layout: Layout,
    weights: Mapping[str, np.ndarray],
    parameters: Mapping[str, Any],
    trained: Collection[str],
    held: set[str],
) -> None:
    """Refuses to freeze a leaf that is, or may be, a trained weight under its second name."""
    first_names = {id(parameters[name]): name for name in trained if name in parameters}
    # Saving may part tied weights, so without the parameters themselves only their values tell.
    copies = [name for name in trained if name not in parameters]
    twins = {}
    for name in (name for name in layout.used if name not in trained):
        if first := first_names.get(id(parameters.get(name))):
            raise ValueError(
                f"{name!r} is tied to {first!r}, and a leaf of its own would not be trained. Let "
                f"convert use only {first!r}, and use that leaf in each place in the model."
            )
        equal = (x for x in copies if np.array_equal(weights[x], weights[name]))
        if name not in held and (twin := next(equal, None)):
            twins[name] = twin
    if twins:
        raise ValueError(
            f"{list(twins)} are not in the optimizer, but equal {list(twins.values())}, which are. "
            "If they are tied, convert must use only the latter; if not, list the former in "
            "frozen=, or pass the module itself, which shows its ties."
        )


def check_whole(layout: Layout, weights: Mapping[str, np.ndarray], names: Collection[str]) -> None:
    """Refuses to split or join weights that have a trust ratio, which is taken for each leaf."""
    places = collections.Counter(name for sources in layout.sources for name in sources)
    for path, sources in zip(layout.paths, layout.sources, strict=True):
        for name in (name for name in sources if name in names):
            if len(sources) > 1 or places[name] > 1 or layout.used[name] < weights[name].size:
                raise ValueError(
                    f"Lamb takes one trust ratio for all of {name!r}, but {path} is not that whole "
                    "weight alone. Let convert keep it as one leaf, and split or join in the model."
                )


def leaf_labels(layout: Layout, label_of: Mapping[str, str]) -> list[str]:
    labels = []
    for path, sources in zip(layout.paths, layout.sources, strict=True):
        found = {name: label_of.get(name, FROZEN) for name in sources}
        if len(set(found.values())) > 1:
            raise ValueError(
                f"convert joins weights that are stepped differently in {path}: {found}. Give "
                "them leaves of their own."
            )
        labels.append(next(iter(found.values()), FROZEN))
    if set(labels) <= {FROZEN}:
        raise ValueError("convert must return params that hold a weight which is not frozen.")
    return labels


def _value_counts(array: np.ndarray) -> dict[Any, int]:
    if array.size and array.min() == array.max():  # The usual case needs no sort.
        return {array.min().item(): array.size}
    values, counts = np.unique(array, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))
