"""The PyTorch optimizers that can be imported: how each is recognized, and what is refused."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxopt_kernels._src.base.arguments import BELOW_ONE, FRACTION, NON_NEGATIVE, NORM_LIMIT, number
from jaxopt_kernels._src.torch_import.tensors import to_number

_IMPORTABLE = "torch.optim's SGD, RMSprop, Adam, AdamW and Adagrad, and timm's Lamb and RMSpropTF"


class Kind(NamedTuple):
    keys: set[str]  # Every group has them, and together they mark the optimizer.
    switches: set[str]  # Off where a group lacks them.
    buffers: set[str]  # Beside those that `momentum` and `centered` call for.


_RMSPROP = {"momentum", "alpha", "eps", "centered"}
_TIMM = {"caution", "decoupled_decay", "corrected_weight_decay"}
_MOMENTS = {"exp_avg", "exp_avg_sq"}
# RMSpropTF has all of RMSprop's keys, so it comes first. AdamW is Adam with a switch.
KINDS = {
    "SGD": Kind({"momentum", "dampening", "nesterov"}, {"maximize"}, set()),
    "RMSpropTF": Kind({*_RMSPROP, "lr_in_momentum"}, _TIMM, {"square_avg"}),
    "RMSprop": Kind(_RMSPROP, {"maximize"}, {"square_avg"}),
    "Adam": Kind({"betas", "eps", "amsgrad"}, {"maximize", "decoupled_weight_decay"}, _MOMENTS),
    "Adagrad": Kind({"lr_decay", "initial_accumulator_value", "eps"}, {"maximize"}, {"sum"}),
    "Lamb": Kind(
        {"betas", "eps", "bias_correction", "grad_averaging", "max_grad_norm", "always_adapt"},
        {"trust_clip", *_TIMM},
        _MOMENTS,
    ),
}
_TIMMS_KINDS = ("RMSpropTF", "Lamb")
_COMMON = {"lr", "weight_decay"}
_RANGES = dict.fromkeys([*_COMMON, "eps", "lr_decay", "initial_accumulator_value"], NON_NEGATIVE)
_RANGES |= {"momentum": BELOW_ONE, "alpha": BELOW_ONE, "dampening": FRACTION}
# Labels, choices of implementation, and what rate schedulers note down.
_HARMLESS = {"params", "param_names", "name", "foreach", "fused", "capturable", "differentiable"}
_HARMLESS |= {"initial_lr", "max_lr", "min_lr", "swa_lr", "lr_scale", "max_lr_snapshot"}
# Settings that give an equation which this library does not have.
_UNMATCHED = {"amsgrad": True, "caution": True, "bias_correction": False, "grad_averaging": False}


def check_step(optimizer: Any) -> None:
    """Refuses an object whose `step` is its own: its groups may look like those of another."""
    if not callable(step := getattr(optimizer, "step", None)):
        return
    if hooks := _step_hooks(optimizer):
        raise ValueError(
            f"The optimizer runs the step hooks {hooks}, whose effect cannot be imported. Remove "
            "them, or pass optimizer.state_dict(), with names=. If one changes the weights or the "
            "gradients, do the same in your training step."
        )
    step = inspect.unwrap(step)
    name = _name(step)
    owner = name.removesuffix(".step").rpartition(".")[2]
    if owner in _TIMMS_KINDS:  # Often copied into a project, so its module may be any.
        is_known = [cls.__name__ for cls in type(optimizer).__mro__].count(owner) == 1
    else:
        is_known = owner in (*KINDS, "AdamW") and step.__module__.startswith("torch.optim.")
    if not is_known:
        raise TypeError(
            f"{type(optimizer).__name__} takes its steps by {step.__module__}.{name}, which "
            f"cannot be matched. Only {_IMPORTABLE} can be imported. If its steps are exactly "
            "those of one of them, pass optimizer.state_dict(), with names=."
        )


def _step_hooks(optimizer: Any) -> list[str]:
    shared = sys.modules.get("torch.optim.optimizer")
    hooks: list[Any] = []
    for when in ("pre", "post"):
        hooks += getattr(optimizer, f"_optimizer_step_{when}_hooks", {}).values()
        for_all = getattr(shared, f"_global_optimizer_{when}_hooks", {}).values()
        # The profiler's only counts steps.
        hooks += [x for x in for_all if getattr(x, "__module__", None) != "torch.profiler"]
    return [_name(hook) for hook in hooks]


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def read_options(
    where: str, entry: Mapping[str, Any], optimizer: Any
) -> tuple[str, dict[str, Any]]:
    """A group's kind, and its options under PyTorch's names."""
    kind = _kind(where, entry)
    keys = _COMMON | KINDS[kind].keys | KINDS[kind].switches
    if unknown := sorted(entry.keys() - keys - _HARMLESS - ({"step"} if kind == "Lamb" else set())):
        raise ValueError(
            f"{where} has {unknown}, unknown to {kind}, and cannot be matched. Delete a key from "
            "the group if it has no effect on the step."
        )
    entry = dict(entry)
    if kind == "Lamb" and hasattr(optimizer, "defaults"):  # Lamb never reads its groups' limits.
        entry["max_grad_norm"] = optimizer.defaults["max_grad_norm"]
    options = {key: _option(f"{where}[{key!r}]", key, entry.get(key, False)) for key in keys}
    if kind == "Adam" and options["weight_decay"] and "decoupled_weight_decay" not in entry:
        options["decoupled_weight_decay"] = _is_adamw(where, optimizer)
    unmatched = _UNMATCHED | ({"decoupled_decay": True} if options["weight_decay"] else {})
    for key, value in unmatched.items():
        if options.get(key) is value:
            raise ValueError(
                f"{where} has {key}={value}, a form of {kind} that cannot be matched. To go on "
                f"with different steps, set {key} to {not value} in the group."
            )
    return kind, options


def _kind(where: str, entry: Mapping[str, Any]) -> str:
    kind = next((name for name, x in KINDS.items() if _COMMON | x.keys <= entry.keys()), None)
    if kind is None:
        family = " It may be another of the Adam family." if "betas" in entry else ""
        raise ValueError(
            f"Only {_IMPORTABLE} can be imported, and {where} has the options of none of them: "
            f"{sorted(entry.keys() - _HARMLESS)}.{family}"
        )
    if "max_momentum" in entry:
        raise ValueError(
            f"{where} has 'max_momentum': a scheduler cycles the momentum (cycle_momentum=True), "
            "which cannot be matched. To hold it where it is, delete that key and 'base_momentum'."
        )
    return kind


def _option(name: str, key: str, value: Any) -> Any:
    if key == "betas":
        return tuple(number(name, to_number(beta), BELOW_ONE) for beta in value)
    if key == "max_grad_norm":
        return None if value is None else number(name, to_number(value), NORM_LIMIT)
    return number(name, to_number(value), _RANGES[key]) if key in _RANGES else bool(value)


def _is_adamw(where: str, optimizer: Any) -> bool:
    classes = [cls.__name__ for cls in type(optimizer).__mro__]
    if not {"Adam", "AdamW"} & set(classes):
        raise ValueError(
            f"{where} has no 'decoupled_weight_decay', so it may be Adam's or AdamW's, which decay "
            "differently. Set that key in each group: True for AdamW, and False for Adam."
        )
    return "AdamW" in classes
