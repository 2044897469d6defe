"""Which of an optimizer's weights PyTorch did not train. Where that is unclear, the user says."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxopt_kernels._src.torch_import.groups import Group
from jaxopt_kernels._src.torch_import.names import as_in_model


def frozen_names(
    frozen: Collection[str] | None,
    optimizer: Any,
    groups: list[Group],
    parameters: Mapping[str, Any],
    weights: Collection[str],
) -> set[str]:
    live = {name: parameters[name] for g in groups for name in g.names if name in parameters}
    for entry, group in zip(getattr(optimizer, "param_groups", ()), groups, strict=False):
        live |= zip(group.names, entry["params"], strict=True)
    known = {name for name, param in live.items() if not param.requires_grad}
    if frozen is not None:
        listed = [frozen] if isinstance(frozen, str) else frozen
        return known | set(as_in_model("frozen", listed, weights).values())
    signs = []
    if never := [name for name in _never_stepped(groups) if name not in known]:
        signs.append(f"never {never}")
    # An optimizer's own parameters show that those which are behind are being trained.
    behind = [] if hasattr(optimizer, "param_groups") else _behind(groups)
    if behind := [name for name in behind if name not in known]:
        signs.append(f"{behind} fewer times, so they stopped early or started late")
    if signs:
        raise ValueError(
            f"PyTorch has stepped other weights, but {', and '.join(signs)}. List those that "
            "should stay as they are in frozen=, or pass frozen=[] to train them all from now on."
        )
    return known


def _never_stepped(groups: list[Group]) -> list[str]:
    stepped = {name for group in groups for name in group.stepped}
    idle = [name for g in groups if g.buffer_names for name in g.names if name not in stepped]
    return idle if stepped else []


def _behind(groups: list[Group]) -> list[str]:
    # Lamb counts for a whole group, whether or not its weights move.
    steps = {name: n for g in groups if g.kind != "Lamb" for name, n in g.steps.items()}
    latest = max(steps.values(), default=0)
    return [name for name, count in steps.items() if 0 < count < latest]
