"""Makes an optimizer's state, reads one with checks, and writes a step into it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_kernels._src.base.dtypes import compute_dtype, real_dtype
from jaxopt_kernels._src.base.sharding import full_beside
from jaxopt_kernels._src.base.types import Params, PyTree, State
from jaxopt_kernels._src.engine.groups import Work
from jaxopt_kernels._src.engine.options import Options
from jaxopt_kernels._src.engine.rule import Rule, Slot
from jaxopt_kernels._src.step.skipping import SKIP_COUNTERS
from jaxopt_kernels._src.step.trees import CONVERT_IT, ArrayType, ParamTree
from jaxopt_kernels._src.storage import blocks
from jaxopt_kernels._src.storage.blocks import Quantized
from jaxopt_kernels._src.storage.formats import Format, Plain
from jaxopt_kernels._src.storage.no_master import no_master

_COUNTERS = ("count", *SKIP_COUNTERS)
LOGGED_RATIOS = "trust_ratio"


def slot_names(state: State) -> list[str]:
    others = *_COUNTERS, "master", LOGGED_RATIOS
    return [x for x in state._fields if x not in others and getattr(state, x) is not None]


def initial(rule: Rule, options: Options, tree: ParamTree, by_row: list[bool]) -> State:
    slots = rule.slots()

    def of_leaf(param: jax.Array, in_mask: bool) -> Sequence[Format]:
        types = [_slot_type(x, options, param, in_mask) for x in slots.values()]
        values = [x.initial for x in slots.values()]
        if any(map(_ranges_type, types)):
            return blocks.filled(param, values, [x.dtype for x in types])
        return [Plain(full_beside(param, *like, x)) for like, x in zip(types, values, strict=True)]

    fields = dict.fromkeys(rule.state_type._fields)
    fields |= {name: jnp.zeros((), jnp.int32) for name in _COUNTERS}
    fields["master"] = tree.initial_masters(options.precision)
    by_leaf = list(map(of_leaf, tree.leaves, by_row))
    for k, name in enumerate(slots):
        fields[name] = tree.field([x[k].array for x in by_leaf])
        if options.state_dtype == np.int8:
            ranges = [no_master() if x[k].beside is None else x[k].beside for x in by_leaf]
            fields[name] = Quantized(fields[name], tree.field(ranges))
    if LOGGED_RATIOS in fields:
        # Never empty: orbax refuses to save an array without elements.
        fields[LOGGED_RATIOS] = jnp.zeros(max(len(tree.leaves), 1), jnp.float32)
    return rule.state_type(**fields)


def read_slots(
    rule: Rule, options: Options, tree: ParamTree, by_row: list[bool], state: State
) -> list[tuple[Format, ...]]:
    """Each leaf's slots, in the rule's order."""
    slots = rule.slots()
    for name in (x for x in slot_names(state) if x not in slots):
        raise ValueError(
            f"state.{name} is set, but these options of {rule.name} do not use it. "
            "Pass the options that the state was made with, or call init again."
        )

    def arrays(name: str) -> list[tuple[jax.Array, jax.Array | None]]:
        field, pairs = getattr(state, name), zip(tree.leaves, by_row, strict=True)
        types = [_slot_type(slots[name], options, *pair) for pair in pairs]
        if field is not None and isinstance(field, Quantized) != (options.state_dtype == np.int8):
            raise ValueError(
                f"state.{name} is {'a' if isinstance(field, Quantized) else 'no'} jk.Quantized, "
                f"but state_dtype is {options.state_dtype}. Restore a checkpoint with the init of "
                f"the transformation that saved it as the target. {CONVERT_IT}"
            )
        if not isinstance(field, Quantized):
            return [(x, None) for x in tree.slot(name, field, types)]
        codes = tree.slot(f"{name}.codes", field.codes, types)
        ranges = tree.slot(f"{name}.ranges", field.ranges, list(map(_ranges_type, types)))
        return list(zip(codes, ranges, strict=True))

    return [options.precision.formats_of(x) for x in zip(*map(arrays, slots), strict=True)]


def written(work: Work, state: State) -> tuple[Params, State]:
    """The results, and the state with the leaves that were stepped but the old counters."""
    tree, stepped = work.tree, work.stepped

    def field(old: PyTree, new: dict[int, Format], part: str) -> PyTree:
        if isinstance(old, Quantized):
            return Quantized(field(old.codes, new, "array"), field(old.ranges, new, "beside"))
        leaves = enumerate(tree.flatten("state", old, ""))
        return tree.field([getattr(new[i], part) if i in new else x for i, x in leaves])

    fields = {
        name: field(getattr(state, name), {i: x.slots[k] for i, x in stepped.items()}, "array")
        for k, name in enumerate(work.step.rule.slots())
    }
    if state.master is not None:
        weights = {i: x.weight for i, x in stepped.items() if x.weight}
        fields["master"] = field(state.master, weights, "beside")
    results = (work.result(i) if i in stepped else x for i, x in enumerate(tree.leaves))
    return tree.structure.unflatten(results), state._replace(**fields)


def _slot_type(slot: Slot, options: Options, param: jax.Array, in_row_mask: bool) -> ArrayType:
    shape = param.shape[:1] if slot.by_row and in_row_mask else param.shape
    wide = compute_dtype(param.dtype)
    dtype = real_dtype(wide) if slot.squares else wide
    if options.state_dtype == np.int8:
        if wide.kind != "c" and blocks.ranges_shape(shape):
            dtype = np.dtype(np.uint8 if slot.squares else np.int8)
    elif options.state_dtype is not None and dtype.kind != "c":
        dtype = options.state_dtype
    return ArrayType(shape, dtype)


def _ranges_type(codes: ArrayType) -> ArrayType | None:
    shape = blocks.ranges_shape(codes.shape) if codes.dtype.itemsize == 1 else None
    return None if shape is None else ArrayType(shape, blocks.RANGES)
