"""Reads a PyTorch optimizer's parameter groups, and says which weight each entry belongs to."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxopt_kernels._src.base.arguments import BELOW_ONE, FRACTION, NON_NEGATIVE, number
from jaxopt_kernels.interop._tensors import to_numpy, widened

_OPTIONS = {
    "SGD": {"lr", "momentum", "weight_decay", "dampening", "nesterov"},
    "RMSprop": {"lr", "momentum", "weight_decay", "alpha", "eps", "centered"},
}
_RANGES = {"lr": NON_NEGATIVE, "weight_decay": NON_NEGATIVE, "eps": NON_NEGATIVE}
_RANGES |= {"momentum": BELOW_ONE, "alpha": BELOW_ONE, "dampening": FRACTION}
# Labels, choices of implementation, and what rate schedulers note down.
_HARMLESS = {"params", "param_names", "name", "foreach", "fused", "capturable", "differentiable"}
_HARMLESS |= {"initial_lr", "max_lr", "min_lr", "swa_lr", "lr_scale"}


class Group(NamedTuple):
    """One parameter group, in Python numbers and NumPy arrays."""

    kind: str
    options: dict[str, Any]  # Under PyTorch's names.
    initial_lr: float | None  # Set by a scheduler.
    names: list[str]
    buffers: dict[str, dict[str, np.ndarray]]  # By weight, for those that have been stepped.
    steps: int  # As counted by RMSprop.

    @property
    def buffer_names(self) -> set[str]:
        used = {
            "momentum_buffer": self.options["momentum"] > 0,
            "square_avg": self.kind == "RMSprop",
            "grad_avg": self.options.get("centered"),
        }
        return {name for name, is_used in used.items() if is_used}


def read_groups(optimizer: Any, tensors: dict[str, Any], names: Any) -> list[Group]:
    saved = optimizer.state_dict() if hasattr(optimizer, "state_dict") else optimizer
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        found = f"keys {list(saved)[:8]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise TypeError(
            "optimizer must be a PyTorch optimizer or its state_dict(), which has 'state' and "
            f"'param_groups'; got {found}. From a whole checkpoint, pass the optimizer's entry."
        )
    entries = saved["param_groups"]
    kinds = [_kind(f"param_groups[{i}]", entry) for i, entry in enumerate(entries)]
    if names is None:
        names = _own_names(optimizer, entries, tensors)
    # Formats other than PyTorch's own turn the integer keys into strings.
    state = {str(key): value for key, value in saved["state"].items()}
    if strays := state.keys() - {str(key) for entry in entries for key in entry["params"]}:
        raise ValueError(
            f"optimizer['state'] has the key {min(strays)!r}, which no group's 'params' lists. "
            "Pass the state_dict() as PyTorch returned it."
        )
    groups = []
    for i, members in enumerate(_checked_names(names, entries, tensors)):
        entry = entries[i]
        options = {
            key: _option(f"param_groups[{i}]", key, entry.get(key, False))
            for key in _OPTIONS[kinds[i]] | {"maximize"}
        }
        initial_lr = _scalar(entry["initial_lr"]) if "initial_lr" in entry else None
        held = [state.get(str(key), {}) for key in entry["params"]]
        steps = max((int(_scalar(x.get("step", 0))) for x in held), default=0)
        group = Group(kinds[i], options, initial_lr, members, {}, steps)
        for name, buffers in zip(members, held, strict=True):
            if arrays := _buffers(group, name, buffers, tuple(np.shape(tensors[name]))):
                group.buffers[name] = arrays
        groups.append(group)
    return groups


def without_gradient(optimizer: Any, groups: list[Group]) -> set[str]:
    """The weights with `requires_grad=False`, which only the optimizer itself can show."""
    return {
        name
        for live, group in zip(getattr(optimizer, "param_groups", ()), groups, strict=False)
        for param, name in zip(live["params"], group.names, strict=True)
        if not param.requires_grad
    }


def check_name(argument: str, name: Any, tensors: Mapping[str, Any], fix: str = "") -> None:
    if name not in tensors:
        close = difflib.get_close_matches(str(name), list(tensors), n=1)
        hint = f" The closest is {close[0]!r}." if close else ""
        raise ValueError(f"{argument} has {name!r}, which is not a weight of model.{hint}{fix}")


def _scalar(value: Any) -> float:
    return float(to_numpy(value).item())


def _option(where: str, key: str, value: Any) -> Any:
    if key not in _RANGES:
        return bool(value)
    return number(f"{where}[{key!r}]", _scalar(value), _RANGES[key])


def _kind(where: str, entry: Mapping[str, Any]) -> str:
    kind = next((kind for kind, keys in _OPTIONS.items() if keys <= entry.keys()), None)
    if kind is None:
        family = " ('betas' belongs to the Adam family)" if "betas" in entry else ""
        raise ValueError(
            f"Only torch.optim.SGD and RMSprop can be imported, and {where} has the options of "
            f"neither: {sorted(entry.keys() - _HARMLESS)}{family}."
        )
    if "max_momentum" in entry:
        raise ValueError(
            f"{where} has 'max_momentum': a scheduler cycles the momentum (cycle_momentum=True), "
            "which cannot be matched. To hold it where it is, delete that key and 'base_momentum'."
        )
    if unknown := sorted(entry.keys() - _OPTIONS[kind] - _HARMLESS - {"maximize"}):
        raise ValueError(
            f"{where} has {unknown}, unknown to torch.optim.{kind}, and cannot be matched. Delete "
            "a key from the group if it has no effect on the step."
        )
    return kind


def _own_names(optimizer: Any, entries: Sequence[Any], tensors: dict[str, Any]) -> list[Any]:
    if hasattr(optimizer, "param_groups"):
        # Reversed, so that a tied weight has its first name, as in `named_parameters`.
        owners = {_address(x): k for k, x in reversed(tensors.items()) if hasattr(x, "data_ptr")}
        found = [[owners.get(_address(p)) for p in g["params"]] for g in optimizer.param_groups]
        if not any(None in group for group in found):
            return found
    # torch.distributed.checkpoint writes names in place of positions.
    found = [entry.get("param_names", entry["params"]) for entry in entries]
    if all(isinstance(name, str) and not name.isdigit() for group in found for name in group):
        return found
    raise ValueError(
        "This optimizer state knows its parameters by position only. Pass the optimizer itself "
        "and the model that it steps; or pass names=, with a list for each parameter group in the "
        "order that the optimizer got them. For an optimizer of model.parameters(), that is "
        "[name for name, _ in model.named_parameters()]."
    )


def _address(tensor: Any) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tuple(tensor.shape)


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
    seen = set()
    for name in (name for x in lists for name in x):
        check_name("The optimizer", name, tensors, " Pass names= as the model spells them.")
        if name in seen:
            raise ValueError(
                f"{name!r} is listed twice. Correct names; or, if PyTorch got it twice, it took "
                "two steps at a time there, which cannot be matched."
            )
        seen.add(name)
    return lists


def _buffers(group: Group, name: str, held: Mapping[str, Any], shape: Any) -> dict[str, np.ndarray]:
    present = {key for key, value in held.items() if value is not None} - {"step"}
    if unknown := sorted(present - {"momentum_buffer", "square_avg", "grad_avg"}):
        raise ValueError(
            f"The state of {name!r} has {unknown}, unknown to torch.optim.{group.kind}, and "
            "cannot be matched."
        )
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
