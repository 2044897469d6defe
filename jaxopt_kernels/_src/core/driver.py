"""Turns a rule's equations into an optax transformation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_kernels._src.core import arguments, precision
from jaxopt_kernels._src.core.arguments import NON_NEGATIVE, Scalar, as_dtype
from jaxopt_kernels._src.core.collectives import AxisName
from jaxopt_kernels._src.core.masks import Mask, check_mask, resolve_mask
from jaxopt_kernels._src.core.rule import Leaf, Move, Rule, Slot, Step
from jaxopt_kernels._src.core.skipping import (
    Skip,
    advance_counters,
    should_skip,
    unless_skipped,
    update_unless_skipped,
)
from jaxopt_kernels._src.core.trees import ParamTree
from jaxopt_kernels._src.native import dispatch
from jaxopt_kernels._src.row_sparse import is_sparse, merged

LearningRate = ArrayLike | Callable[[Any], ArrayLike]
# From a parameter, its change, its new master (or None) and the skip flag, that leaf's result.
Finish = Callable[[jax.Array, jax.Array, jax.Array | None, Skip], jax.Array]


class Optimizer:
    """Everything around the equations: checks, schedules, masks, precision and skipping."""

    def __init__(
        self,
        rule: Rule,
        learning_rate: LearningRate,
        *,
        weight_decay: ArrayLike,
        weight_decay_mask: Mask,
        skip_nonfinite: bool,
        master_weights: bool,
        axis_name: AxisName,
        backend: str,
    ) -> None:
        self.rule = rule
        self.learning_rate = (
            learning_rate
            if callable(learning_rate)
            else arguments.number("learning_rate", learning_rate, NON_NEGATIVE)
        )
        self.weight_decay = arguments.number("weight_decay", weight_decay, NON_NEGATIVE)
        self.masks = {"weight_decay_mask": (weight_decay_mask, True), **rule.masks}
        for name, (mask, _) in self.masks.items():
            check_mask(name, mask)
        self.skip_nonfinite = arguments.flag("skip_nonfinite", skip_nonfinite)
        self.master_weights = arguments.flag("master_weights", master_weights)
        self.axis_name = axis_name
        dispatch.check_backend(backend, has_kernel=rule.has_kernel)
        self.backend = backend

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    def init(self, params: Any) -> Any:
        tree = ParamTree(params)
        fields: dict[str, Any] = dict.fromkeys(self.rule.state_type._fields)
        for name in ("count", "skipped", "consecutive_skips"):
            fields[name] = jnp.zeros((), jnp.int32)
        for name, slot in self.rule.slots.items():
            if slot is not None:
                fill = functools.partial(_full_like, value=slot.initial)
                fields[name] = tree.structure.unflatten(
                    map(fill, tree.leaves, _slot_dtypes(slot, tree))
                )
        dtypes = self._master_dtypes(tree)
        # optax.tree.map_params finds param-shaped fields by passing a tree without leaves.
        if not dtypes or any(dtype is not None for dtype in dtypes):
            fields["master"] = tree.structure.unflatten(
                None if dtype is None else param.astype(dtype)
                for param, dtype in zip(tree.leaves, dtypes, strict=True)
            )
        if self.rule.logged_field:
            # Never empty: orbax refuses to save an array without elements.
            fields[self.rule.logged_field] = jnp.zeros(max(len(tree.leaves), 1), jnp.float32)
        return self.rule.state_type(**fields)

    def update(
        self, updates: Any, state: Any, params: Any = None, *, skip_update: Any = False, **_: Any
    ) -> tuple[Any, Any]:
        with jax.named_scope(self.rule.name):
            return self._run(updates, state, params, skip_update, _as_update)

    def step(
        self, grads: Any, state: Any, params: Any, *, skip_update: Any = False, **_: Any
    ) -> tuple[Any, Any]:
        with jax.named_scope(self.rule.name):
            return self._run(grads, state, params, skip_update, _as_param)

    def _run(
        self, grads: Any, state: Any, params: Any, skip_update: Any, finish: Finish
    ) -> tuple[Any, Any]:
        self._check_call(grads, state, params)
        tree = ParamTree(params)
        masters = tree.slot("master", state.master, self._master_dtypes(tree))
        leaves = self._leaves(tree, params, tree.grads(grads), masters, state)
        checked = [leaf.grad_values for leaf in leaves] if self.skip_nonfinite else None
        skip = should_skip(skip_update, checked, self.axis_name)
        moves = self._solve(leaves, jnp.asarray(state.count), skip)

        masters = [
            None if old is None else unless_skipped(skip, move.leaf.param + move.change, old)
            for old, move in zip(masters, moves, strict=True)
        ]
        fields: dict[str, Any] = advance_counters(skip, state)
        if state.master is not None:
            fields["master"] = tree.structure.unflatten(masters)
        for name, slot in self.rule.slots.items():
            if slot is not None:
                fields[name] = tree.structure.unflatten(move.leaf.slots[name] for move in moves)
        if (name := self.rule.logged_field or "") and moves:
            log = jnp.stack([jnp.asarray(move.log, jnp.float32) for move in moves])
            fields[name] = unless_skipped(skip, log, getattr(state, name))
        results = [
            finish(param, move.change, master, skip)
            for param, move, master in zip(tree.leaves, moves, masters, strict=True)
        ]
        return tree.structure.unflatten(results), state._replace(**fields)

    def _check_call(self, grads: Any, state: Any, params: Any) -> None:
        if params is None and grads is not None:
            raise ValueError(
                f"{self.rule.name} needs the parameters: call tx.update(grads, state, params)."
            )
        if not isinstance(state, self.rule.state_type):
            raise TypeError(
                f"state must be the {self.rule.state_type.__name__} that {self.rule.name}'s init "
                f"returned, got {type(state).__name__}. The order is (grads, state, params)."
            )
        for name, slot in self.rule.slots.items():
            if slot is None and getattr(state, name) is not None:
                raise ValueError(
                    f"state.{name} is set, but these options of {self.rule.name} do not use it. "
                    "Pass the options that the state was made with, or call init again."
                )

    def _master_dtypes(self, tree: ParamTree) -> list[Any]:
        return [
            dtype if self.master_weights and precision.is_16_bit(param.dtype) else None
            for param, dtype in zip(tree.leaves, tree.compute_dtypes(), strict=True)
        ]

    def _leaves(
        self, tree: ParamTree, params: Any, grads: list[Any], masters: list[Any], state: Any
    ) -> list[Leaf]:
        slots = {
            name: tree.slot(name, getattr(state, name), _slot_dtypes(slot, tree))
            for name, slot in self.rule.slots.items()
            if slot is not None
        }
        masks = {
            name: resolve_mask(name, mask, params, default)
            for name, (mask, default) in self.masks.items()
        }
        decayed = masks.pop("weight_decay_mask")
        leaves = []
        for i, (param, dtype) in enumerate(zip(tree.leaves, tree.compute_dtypes(), strict=True)):
            master = masters[i]
            weights = param if master is None else precision.trusted_weights(master, param)
            decay = self.weight_decay if decayed[i] else 0.0
            ids, values = (
                merged(grads[i], self.backend) if is_sparse(grads[i]) else (None, grads[i])
            )
            leaf = Leaf(
                param=weights.astype(dtype),
                grad_values=values.astype(dtype),
                grad_ids=ids,
                slots={name: arrays[i] for name, arrays in slots.items()},
                weight_decay=as_dtype(decay, precision.real_dtype(dtype)),
                masks={name: values[i] for name, values in masks.items()},
                converted=param.dtype != dtype or (ids is None and values.dtype != dtype),
            )
            leaves.append(leaf)
        return leaves

    def _solve(self, leaves: list[Leaf], count: jax.Array, skip: Skip) -> list[Move]:
        """Runs the equations once for each precision in the tree."""
        lr = self.learning_rate
        if callable(lr):
            lr = arguments.number("The learning_rate schedule's value", lr(count), NON_NEGATIVE)
        groups: dict[Any, list[int]] = {}
        for i, leaf in enumerate(leaves):
            groups.setdefault(precision.real_dtype(leaf.param.dtype), []).append(i)
        moves: dict[int, Move] = {}
        for dtype, members in groups.items():
            hyper = jax.tree.map(functools.partial(as_dtype, dtype=dtype), self.rule.hyper)
            t = count.astype(dtype) + 1
            step = Step(as_dtype(lr, dtype), t, skip, self.axis_name, self.backend)
            solved = self.rule.equations(hyper, step, [leaves[i] for i in members])
            moves.update(zip(members, solved, strict=True))
        return [moves[i] for i in range(len(leaves))]


def own_optimizer(tx: optax.GradientTransformation) -> Optimizer | None:
    owner = getattr(tx.update, "__self__", None)
    return owner if isinstance(owner, Optimizer) else None


def _slot_dtypes(slot: Slot, tree: ParamTree) -> list[Any]:
    return [precision.real_dtype(d) if slot.real else d for d in tree.compute_dtypes()]


def _full_like(param: jax.Array, dtype: Any, value: Scalar) -> jax.Array:
    # Under jit, only a data dependence gives the result its parameter's sharding.
    return jnp.where(False, jnp.real(param).astype(dtype), jnp.asarray(value, dtype))


def _as_update(
    param: jax.Array, change: jax.Array, master: jax.Array | None, skip: Skip
) -> jax.Array:
    if master is None:
        return update_unless_skipped(skip, change.astype(param.dtype))
    return update_unless_skipped(skip, precision.update_towards(master, param))


def _as_param(
    param: jax.Array, change: jax.Array, master: jax.Array | None, skip: Skip
) -> jax.Array:
    moved = param + change.astype(param.dtype) if master is None else master.astype(param.dtype)
    return unless_skipped(skip, moved, param)
