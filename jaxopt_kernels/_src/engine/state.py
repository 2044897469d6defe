"""Makes an optimizer's state, and reads one back with checks."""

import jax
import jax.numpy as jnp

from jaxopt_kernels._src.base.dtypes import real_dtype
from jaxopt_kernels._src.base.types import Scalar, State
from jaxopt_kernels._src.engine.options import Options
from jaxopt_kernels._src.engine.rule import Rule, Slot
from jaxopt_kernels._src.step.skipping import SKIP_COUNTERS
from jaxopt_kernels._src.step.trees import ArrayType, ParamTree
from jaxopt_kernels._src.storage import formats as storage

_COUNTERS = ("count", *SKIP_COUNTERS)
LOGGED_RATIOS = "trust_ratio"


def initial(rule: Rule, options: Options, tree: ParamTree, by_row: list[bool]) -> State:
    fields = dict.fromkeys(rule.state_type._fields)
    fields |= {name: jnp.zeros((), jnp.int32) for name in _COUNTERS}
    fields["master"] = storage.initial_masters(tree, options.master_weights)
    for name, slot in rule.slots().items():
        pairs = zip(tree.leaves, _slot_types(slot, options, tree, by_row), strict=True)
        fields[name] = tree.field([full(*pair, slot.initial) for pair in pairs])
    if LOGGED_RATIOS in fields:
        # Never empty: orbax refuses to save an array without elements.
        fields[LOGGED_RATIOS] = jnp.zeros(max(len(tree.leaves), 1), jnp.float32)
    return rule.state_type(**fields)


def read_slots(
    rule: Rule, options: Options, tree: ParamTree, by_row: list[bool], state: State
) -> list[tuple[jax.Array, ...]]:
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
    return list(zip(*fields, strict=True))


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


def full(param: jax.Array, like: ArrayType, value: Scalar) -> jax.Array:
    # Under jit, only a data dependence gives the result its parameter's sharding.
    model = jnp.real(param)
    if like.shape != param.shape:
        model = jnp.expand_dims(model.sum(range(1, param.ndim)), range(1, len(like.shape)))
    return jnp.where(False, model.astype(like.dtype), jnp.asarray(value, like.dtype))
