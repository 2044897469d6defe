"""The optimizer state that torch.distributed.checkpoint writes when it is told to flatten.

Its keys are "state.<weight>.<buffer>" and "param_groups.<weight>.<option>", so groups are lost.
"""

from collections.abc import Mapping
from typing import Any


def is_flattened(saved: Any) -> bool:
    if not isinstance(saved, Mapping):
        return False
    sections = {key.partition(".")[0] if str(key).count(".") > 1 else None for key in saved}
    return sections - {"state"} == {"param_groups"}


def unflattened(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The usual `state_dict()`, in which weights with equal options make up a group."""
    sections: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in saved.items():
        section, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        if field != "param_names":
            sections[section].setdefault(name, {})[field] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, options in sections["param_groups"].items():
        exact = repr(sorted((key, _plain(value)) for key, value in options.items()))
        groups.setdefault(exact, options | {"params": []})["params"].append(name)
    return {"state": sections["state"], "param_groups": list(groups.values())}


def _plain(value: Any) -> Any:
    """Python's own numbers, since an array prints only some of its digits."""
    if isinstance(value, list | tuple):
        return [_plain(x) for x in value]
    return value.tolist() if hasattr(value, "tolist") else value
