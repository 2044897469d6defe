"""Finds a weight by name, although PyTorch's wrappers put their own attributes into some names."""

import collections
import difflib
from collections.abc import Collection, Iterable

# Of torch.compile, activation checkpointing and FSDP.
_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
# DistributedDataParallel's is "module", which a model may also call a layer, so it goes last.
_IGNORED_IN_TURN: tuple[frozenset[str], ...] = (frozenset(), _WRAPPERS, _WRAPPERS | {"module"})


def unwrapped(name: str, wrappers: Collection[str] = _WRAPPERS) -> str:
    *path, last = str(name).split(".")
    return ".".join([*(part for part in path if part not in wrappers), last])


def as_in_model(argument: str, names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """For each of `names`, the one in `known` that it stands for."""
    names = list(names)
    for wrappers in _IGNORED_IN_TURN:
        spellings = collections.defaultdict(list)
        for name in known:
            spellings[unwrapped(name, wrappers)].append(name)
        found = {name: spellings[unwrapped(name, wrappers)] for name in names}
        if all(len(matches) == 1 for matches in found.values()):
            return {name: matches[0] for name, matches in found.items()}
    name, matches = min((x for x in found.items() if len(x[1]) != 1), key=lambda x: len(x[1]))
    if matches:
        problem = f"which may stand for any of {matches}."
    else:
        close = difflib.get_close_matches(str(name), list(known), n=1)
        hint = f" The closest is {close[0]!r}." if close else ""
        problem = f"which is not a weight of model.{hint}"
    keyword = "frozen" if argument == "frozen" else "names"
    raise ValueError(
        f"{argument} has {name!r}, {problem} Pass {keyword}= as model's state_dict() spells them."
    )
