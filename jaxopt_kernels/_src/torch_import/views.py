"""Parameters that are views of one memory, such as a weight and its transpose.

PyTorch steps each by its own gradient and state, in place, so the memory gets all their steps.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.types import Grads, Params, State
from jaxopt_kernels._src.torch_import.groups import Group
from jaxopt_kernels._src.torch_import.layout import Layout
from jaxopt_kernels._src.torch_import.matches import Transformation
from jaxopt_kernels._src.torch_import.tensors import has_memory


def tied(
    tx: Transformation,
    params: Params,
    layout: Layout,
    tensors: Mapping[str, Any],
    groups: list[Group],
    held: set[str],
) -> Transformation:
    """`tx`, in which each view of a memory moves by the sum of the views' steps."""
    group_of = {name: group for group in groups for name in group.names}
    relevant = (group_of.keys() - held) | layout.used.keys()
    tensors = {name: x for name, x in tensors.items() if name in relevant}
    _check_arrays_apart(tensors, group_of.keys() - held)
    for names in _overlapping(tensors):
        trained, kept = group_of.keys() & set(names) - held, layout.used.keys() & set(names)
        if not trained or len(trained | kept) < 2:
            continue
        leaves = [i for i, sources in enumerate(layout.sources) if kept & set(sources)]
        obstacles = {
            "convert leaves one out": bool(trained - kept),
            "they have weight decay or a trust ratio": len(trained) > 1
            and any(
                group_of[x].options["weight_decay"] or group_of[x].has_trust_ratio for x in trained
            ),
            "they have 16 bits": any(is_16_bit(jax.tree.leaves(params)[i].dtype) for i in leaves),
        }
        if reason := next((reason for reason, applies in obstacles.items() if applies), None):
            raise ValueError(
                f"{names} share their memory, so PyTorch adds up their steps. That cannot be "
                f"matched if {reason}. To train one of them alone, list the others in frozen= and "
                "leave them out in convert."
            )
        before = min(tensors[name].storage_offset() for name in names) - 1
        # Counted from 1, since the elements of other weights get 0.
        places = jax.tree.leaves(layout.convert({x: _places(tensors[x]) - before for x in names}))
        tx = _adding_steps(tx, {i: np.asarray(places[i], np.int32) for i in leaves})
    return tx


def _check_arrays_apart(tensors: Mapping[str, Any], trained: set[str]) -> None:
    arrays = [name for name, x in tensors.items() if isinstance(x, np.ndarray)]
    for a, b in itertools.combinations(arrays, 2):
        if (a in trained or b in trained) and np.shares_memory(tensors[a], tensors[b]):
            raise ValueError(
                f"The NumPy arrays {a!r} and {b!r} share their memory. If they did in PyTorch, "
                "pass the tensors themselves, and each will get both steps; if not, copy one."
            )


def _overlapping(tensors: Mapping[str, Any]) -> Iterator[list[str]]:
    """The names of each set of tensors that have elements in common."""
    storages = collections.defaultdict(list)
    for name, x in tensors.items():
        if has_memory(x) and x.numel():
            storages[x.device, x.untyped_storage().data_ptr()].append(name)
    for names in (names for names in storages.values() if len(names) > 1):
        places = {name: _places(tensors[name]) for name in names}
        users = np.zeros(1 + max(x.max() for x in places.values()), np.int16)
        for place in places.values():
            users[place] += 1
        yield [name for name, place in places.items() if (users[place] > 1).any()]


def _places(tensor: Any) -> np.ndarray:
    """Where each element lies in the tensor's storage."""
    steps = zip(np.indices(tuple(tensor.shape), sparse=True), tensor.stride(), strict=True)
    return np.asarray(tensor.storage_offset() + sum(i * stride for i, stride in steps))


def _adding_steps(tx: Transformation, places: dict[int, np.ndarray]) -> Transformation:
    size = 1 + max(int(x.max()) for x in places.values())

    def update(grads: Grads, state: State, params: Params = None, **extra: Any) -> Any:
        updates, state = tx.update(grads, state, params, **extra)
        leaves, structure = jax.tree.flatten(updates)
        total: Any = sum(
            jnp.zeros(size, leaves[i].dtype).at[place].add(leaves[i]) for i, place in places.items()
        )
        for i, place in places.items():
            leaves[i] = jnp.where(place > 0, total[place], leaves[i])
        return jax.tree.unflatten(structure, leaves), state

    return Transformation(tx.init, update)
