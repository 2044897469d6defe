"""Reads a PyTorch optimizer's parameter groups, and says which weight each entry belongs to."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxopt_kernels._src.torch_import.flattened import is_flattened, unflattened
from jaxopt_kernels._src.torch_import.kinds import KINDS, check_step, read_options
from jaxopt_kernels._src.torch_import.names import as_in_model
from jaxopt_kernels._src.torch_import.tensors import address, has_memory, local, to_number, widened


class Group(NamedTuple):
    """One parameter group, in Python numbers and NumPy arrays."""

    kind: str
    options: dict[str, Any]  # Under PyTorch's names.
    initial_lr: float | None  # Set by a scheduler.
    names: list[str]
    buffers: dict[str, dict[str, np.ndarray]]  # By weight, for those that have them.
    steps: dict[str, int]  # By weight. SGD counts none.

    @property
    def buffer_names(self) -> set[str]:
        optional = {"momentum_buffer": "momentum", "grad_avg": "centered"}
        return KINDS[self.kind].buffers | {k for k, x in optional.items() if self.options.get(x)}

    @property
    def stepped(self) -> set[str]:
        # Adagrad makes its sums before the first step.
        return {name for name in self.buffers if self.kind != "Adagrad" or self.steps[name]}

    @property
    def has_trust_ratio(self) -> bool:
        return self.kind == "Lamb" and any(map(self.options.get, ["weight_decay", "always_adapt"]))


def read_groups(optimizer: Any, tensors: dict[str, Any], names: Any) -> list[Group]:
    check_step(optimizer)
    saved = optimizer.state_dict() if hasattr(optimizer, "state_dict") else optimizer
    saved = unflattened(saved) if is_flattened(saved) else saved
    if not isinstance(saved, Mapping) or "param_groups" not in saved:
        found = f"keys {list(saved)[:8]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise TypeError(
            "optimizer must be a PyTorch optimizer or its state_dict(), which has 'state' and "
            f"'param_groups'; got {found}. From a whole checkpoint, pass the optimizer's entry."
        )
    entries = saved["param_groups"]
    kinds = [
        read_options(f"param_groups[{i}]", entry, optimizer) for i, entry in enumerate(entries)
    ]
    names = _weight_names(names, _own_names(optimizer, entries, tensors), entries, tensors)
    # Formats other than PyTorch's own turn the integer keys into strings.
    state = {str(key): value for key, value in saved.get("state", {}).items()}
    if strays := state.keys() - {str(key) for entry in entries for key in entry["params"]}:
        raise ValueError(
            f"optimizer['state'] has the key {min(strays)!r}, which no group's 'params' lists. "
            "Pass the state_dict() as PyTorch returned it."
        )
    groups = []
    for i, members in enumerate(names):
        entry = entries[i]
        initial_lr = to_number(entry["initial_lr"]) if "initial_lr" in entry else None
        held = [state.get(str(key), {}) for key in entry["params"]]
        # Lamb has one count for the group.
        steps = [int(to_number(entry.get("step", x.get("step", 0)))) for x in held]
        group = Group(*kinds[i], initial_lr, members, {}, dict(zip(members, steps, strict=True)))
        for name, buffers in zip(members, held, strict=True):
            if arrays := _buffers(group, name, buffers, tuple(np.shape(tensors[name]))):
                group.buffers[name] = arrays
        groups.append(group)
    # torch.distributed.checkpoint does not save an empty dictionary.
    if "state" not in saved and any(group.buffer_names for group in groups):
        raise ValueError(
            "optimizer has 'param_groups' but no 'state'. Pass all of its state_dict(); if it has "
            "taken no step, set 'state' to {}."
        )
    return groups


def _own_names(optimizer: Any, entries: Sequence[Any], tensors: dict[str, Any]) -> list[Any] | None:
    if hasattr(optimizer, "param_groups"):
        found = _by_address(optimizer.param_groups, tensors)
        if not any(None in group for group in found):
            return found
    # torch.distributed.checkpoint writes names in place of positions.
    for key in ("params", "param_names"):
        found = [entry.get(key, entry["params"]) for entry in entries]
        if all(isinstance(name, str) and not name.isdigit() for group in found for name in group):
            return found
    return None


def _weight_names(
    given: Any, own: list[Any] | None, entries: Sequence[Any], tensors: Mapping[str, Any]
) -> list[list[str]]:
    if given is None and own is None:
        raise ValueError(
            "This optimizer state knows its parameters by position only. Pass the optimizer itself "
            "and the model that it steps; or pass names=, with a list for each parameter group in "
            "the order that the optimizer got them. For an optimizer of model.parameters(), that "
            "is [name for name, _ in model.named_parameters()]."
        )
    lists = _checked_names(own if given is None else given, entries, tensors)
    if own is not None:
        listed, known = ([str(name) for x in groups for name in x] for groups in (lists, own))
        if listed != known and set(listed) == set(known):
            raise ValueError(
                f"names has the optimizer's own names in another order than {own}. Give names in "
                "the order that the optimizer got its parameters, or leave it out."
            )
    return lists


def _by_address(groups: Sequence[Any], tensors: dict[str, Any]) -> list[list[str | None]]:
    """Each parameter's name, or None. A tied one has its first name, as in `named_parameters`."""
    params = {id(param): param for group in groups for param in group["params"]}
    names = {id(x): name for name, x in reversed(tensors.items()) if id(x) in params}
    free = collections.defaultdict(list)
    for name, tensor in tensors.items():
        if hasattr(tensor, "data_ptr") and id(tensor) not in params:
            free[address(tensor)].append(name)
    users = collections.Counter(map(address, params.values()))
    for key, param in params.items():
        # Of two parameters at one address, only empty ones may be mistaken for each other.
        is_clear = (users[address(param)] == 1 and has_memory(local(param))) or not param.numel()
        if key not in names and is_clear and free[address(param)]:
            names[key] = free[address(param)].pop(0)
    return [[names.get(id(param)) for param in group["params"]] for group in groups]


def _checked_names(names: Any, entries: Sequence[Any], tensors: Mapping[str, Any]) -> list[Any]:
    names = names if isinstance(names, str | set | frozenset) else list(names)
    lists = [names] if all(isinstance(name, str) for name in names) else names
    if any(isinstance(x, str | set | frozenset) for x in lists):
        raise TypeError("names must hold lists of names, whose order matters.")
    lists = [list(x) for x in lists]
    sizes, expected = [len(x) for x in lists], [len(entry["params"]) for entry in entries]
    if sizes != expected:
        raise ValueError(
            f"names must have one list for each parameter group, of lengths {expected}; got "
            f"{sizes}. Leave out buffers, a tied weight's second name, and what the optimizer was "
            "not given."
        )
    spelled = as_in_model("The optimizer", (name for x in lists for name in x), tensors)
    lists, seen = [[spelled[name] for name in x] for x in lists], set()
    for name in (name for x in lists for name in x):
        if name in seen:
            raise ValueError(
                f"{name!r} is listed twice. Correct names; or, if PyTorch got it twice, it took "
                "two steps at a time there, which cannot be matched."
            )
        seen.add(name)
    return lists


def _buffers(group: Group, name: str, held: Mapping[str, Any], shape: Any) -> dict[str, np.ndarray]:
    present = {key for key, value in held.items() if value is not None} - {"step"}
    # An option that was switched off leaves its buffer behind.
    spare = {"momentum_buffer", "square_avg", "grad_avg", "max_exp_avg_sq"}
    if unknown := sorted(present - group.buffer_names - spare):
        raise ValueError(
            f"The state of {name!r} has {unknown}, unknown to {group.kind}, and cannot be matched."
        )
    if present and group.kind in ("Adam", "Adagrad") and held.get("step") is None:
        raise ValueError(f"The state of {name!r} lacks 'step'. Pass all of the state_dict().")
    if present and (missing := sorted(group.buffer_names - present)):
        raise ValueError(
            f"The state of {name!r} lacks {missing}, which its group's options need. Pass the "
            "options that the state was made with."
        )
    arrays = {key: widened(held[key]) for key in present & group.buffer_names}
    for key, array in arrays.items():
        if array.shape != shape:
            raise ValueError(
                f"{name!r} has shape {shape}, but the {key} in its place has shape {array.shape}. "
                "Give names in the order that the optimizer got its parameters, and model in "
                "PyTorch's layout; transposing belongs in convert."
            )
    return arrays
