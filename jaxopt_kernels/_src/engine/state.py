"""Makes an optimizer's state, reads one with checks, and writes a step into it."""

import jax.numpy as jnp

from jaxopt_kernels._src.base.dtypes import real_dtype
from jaxopt_kernels._src.base.sharding import full_beside
from jaxopt_kernels._src.base.types import Params, PyTree, State
from jaxopt_kernels._src.engine.groups import Work
from jaxopt_kernels._src.engine.options import Options
from jaxopt_kernels._src.engine.rule import Rule, Slot
from jaxopt_kernels._src.step.skipping import SKIP_COUNTERS
from jaxopt_kernels._src.step.trees import ArrayType, ParamTree
from jaxopt_kernels._src.storage.formats import Format

_COUNTERS = ("count", *SKIP_COUNTERS)
LOGGED_RATIOS = "trust_ratio"


def initial(rule: Rule, options: Options, tree: ParamTree, by_row: list[bool]) -> State:
    fields = dict.fromkeys(rule.state_type._fields)
    fields |= {name: jnp.zeros((), jnp.int32) for name in _COUNTERS}
    fields["master"] = tree.initial_masters(options.precision)
    for name, slot in rule.slots().items():
        pairs = zip(tree.leaves, _slot_types(slot, options, tree, by_row), strict=True)
        fields[name] = tree.field([full_beside(x, *like, slot.initial) for x, like in pairs])
    if LOGGED_RATIOS in fields:
        # Never empty: orbax refuses to save an array without elements.
        fields[LOGGED_RATIOS] = jnp.zeros(max(len(tree.leaves), 1), jnp.float32)
    return rule.state_type(**fields)


def read_slots(
    rule: Rule, options: Options, tree: ParamTree, by_row: list[bool], state: State
) -> list[tuple[Format, ...]]:
    """Each leaf's slots, in the rule's order."""
    slots = rule.slots()
    for name in state._fields:
        if (
            name not in (*_COUNTERS, "master", LOGGED_RATIOS, *slots)
            and getattr(state, name) is not None
        ):
            raise ValueError(
                f"state.{name} is set, but these options of {rule.name} do not use it. "
                "Pass the options that the state was made with, or call init again."
            )
    fields = [
        tree.slot(name, getattr(state, name), _slot_types(slot, options, tree, by_row))
        for name, slot in slots.items()
    ]
    return [tuple(map(options.precision.format_of, own)) for own in zip(*fields, strict=True)]


def written(work: Work, state: State) -> tuple[Params, State]:
    """The results, and the state with the leaves that were stepped but the old counters."""
    tree, stepped = work.tree, work.stepped

    def field(name: str, new: dict[int, PyTree]) -> PyTree:
        old = tree.flatten(name, getattr(state, name), "")
        return tree.field([new.get(i, x) for i, x in enumerate(old)])

    fields = {
        name: field(name, {i: x.slots[k].array for i, x in stepped.items()})
        for k, name in enumerate(work.step.rule.slots())
    }
    if state.master is not None:
        masters = {i: x.weight.beside for i, x in stepped.items() if x.weight}
        fields["master"] = field("master", masters)
    results = (work.result(i) if i in stepped else x for i, x in enumerate(tree.leaves))
    return tree.structure.unflatten(results), state._replace(**fields)


def _slot_types(
    slot: Slot, options: Options, tree: ParamTree, by_row: list[bool]
) -> list[ArrayType]:
    types = []
    for param, wide, in_mask in zip(tree.leaves, tree.compute_dtypes(), by_row, strict=True):
        dtype = real_dtype(wide) if slot.real else wide
        if options.state_dtype is not None and dtype.kind != "c":
            dtype = options.state_dtype
        types.append(ArrayType(param.shape[:1] if slot.by_row and in_mask else param.shape, dtype))
    return types
