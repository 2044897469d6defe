"""Turns a rule's equations into an optax transformation."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.base import arguments
from jaxopt_kernels._src.base import dtypes as precision
from jaxopt_kernels._src.base.arguments import NON_NEGATIVE, Scalar, as_dtype
from jaxopt_kernels._src.base.collectives import AxisName
from jaxopt_kernels._src.base.masks import Mask, check_mask, resolve_mask
from jaxopt_kernels._src.engine import natively as kernels
from jaxopt_kernels._src.engine.rounding import fold_in
from jaxopt_kernels._src.engine.rule import Rule, Slot, Step
from jaxopt_kernels._src.engine.skipping import Skip, advance_counters, should_skip, unless_skipped
from jaxopt_kernels._src.engine.storage import Advanced, Stored, advance, joined
from jaxopt_kernels._src.engine.trees import ParamTree
from jaxopt_kernels._src.rows.row_sparse import is_sparse, merged

LearningRate = ArrayLike | Callable[[Any], ArrayLike]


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
        state_dtype: DTypeLike | None,
        stochastic_rounding: bool,
        seed: ArrayLike,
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
        self.state_dtype = arguments.optional_float_dtype("state_dtype", state_dtype)
        self.stochastic = arguments.flag("stochastic_rounding", stochastic_rounding)
        self.seed = arguments.seed(seed)
        self.axis_name = axis_name
        dispatch.check_backend(backend)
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
                    map(fill, tree.leaves, self._slot_dtypes(slot, tree))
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
            return self._run(updates, state, params, skip_update, apply=False)

    def step(
        self, grads: Any, state: Any, params: Any, *, skip_update: Any = False, **_: Any
    ) -> tuple[Any, Any]:
        with jax.named_scope(self.rule.name):
            return self._run(grads, state, params, skip_update, apply=True)

    def _run(
        self, grads: Any, state: Any, params: Any, skip_update: Any, *, apply: bool
    ) -> tuple[Any, Any]:
        self._check_call(grads, state, params)
        tree = ParamTree(params)
        leaves = self._leaves(tree, params, grads, state)
        checked = [leaf.grad_values for leaf in leaves] if self.skip_nonfinite else None
        skip = should_skip(skip_update, checked, self.axis_name, self.backend)
        outcomes, log = self._advance(leaves, jnp.asarray(state.count), skip, apply)

        fields: dict[str, Any] = advance_counters(skip, state)
        if state.master is not None:
            fields["master"] = tree.structure.unflatten(x.master for x in outcomes)
        for name, slot in self.rule.slots.items():
            if slot is not None:
                fields[name] = tree.structure.unflatten(x.slots[name] for x in outcomes)
        if (logged := self.rule.logged_field) and log is not None:
            fields[logged] = unless_skipped(skip, log, getattr(state, logged))
        return tree.structure.unflatten(x.result for x in outcomes), state._replace(**fields)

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

    def _slot_dtypes(self, slot: Slot, tree: ParamTree) -> list[Any]:
        wide = [precision.real_dtype(d) if slot.real else d for d in tree.compute_dtypes()]
        if self.state_dtype is None:
            return wide
        return [dtype if dtype.kind == "c" else self.state_dtype for dtype in wide]

    def _leaves(self, tree: ParamTree, params: Any, grads: Any, state: Any) -> list[Stored]:
        masters = tree.slot("master", state.master, self._master_dtypes(tree))
        grads = tree.grads(grads)
        slots = {
            name: tree.slot(name, getattr(state, name), self._slot_dtypes(slot, tree))
            for name, slot in self.rule.slots.items()
            if slot is not None
        }
        masks = {
            name: resolve_mask(name, mask, params, default)
            for name, (mask, default) in self.masks.items()
        }
        leaves = []
        for i, (grad, dtype) in enumerate(zip(grads, tree.compute_dtypes(), strict=True)):
            ids, values = merged(grad, self.backend) if is_sparse(grad) else (None, grad)
            leaf = Stored(
                param=tree.leaves[i],
                master=masters[i],
                grad_values=values if precision.is_16_bit(values.dtype) else values.astype(dtype),
                grad_ids=ids,
                slots={name: arrays[i] for name, arrays in slots.items()},
                masks={name: values[i] for name, values in masks.items()},
                path_hash=_path_hash(tree.paths[i]),
            )
            leaves.append(leaf)
        return leaves

    def _advance(self, leaves: list[Stored], count: jax.Array, skip: Skip, apply: bool) -> Advanced:
        """Runs the rule for each group of leaves that share a precision and a call."""
        lr = self.learning_rate
        if callable(lr):
            lr = arguments.number("The learning_rate schedule's value", lr(count), NON_NEGATIVE)
        key = fold_in(0, self.seed, count) if self.stochastic else None
        split = self.axis_name is not None
        native = kernels.takes(
            self.rule, self.backend, leaves, apply=apply, stochastic=self.stochastic, split=split
        )
        groups: dict[Any, list[int]] = {}
        for i, leaf in enumerate(leaves):
            call = i // kernels.MAX_LEAVES if native[i] else None
            groups.setdefault((precision.real_dtype(leaf.dtype), call), []).append(i)

        on_xla = functools.partial(advance, self.rule, apply)
        in_kernel = functools.partial(kernels.advance_natively, self.rule, apply)
        parts = []
        for (dtype, call), members in groups.items():
            numbers = self.rule.hyper, lr, self.weight_decay
            hyper, *rates = jax.tree.map(functools.partial(as_dtype, dtype=dtype), numbers)
            step = Step(rates[0], rates[1], count.astype(dtype) + 1, skip, key, self.axis_name)
            backend = "xla" if call is None else self.backend
            group = [leaves[i] for i in members]
            parts.append(dispatch.call(backend, in_kernel, on_xla, hyper, step, group))
        return joined(parts, [i for members in groups.values() for i in members])


def own_optimizer(tx: optax.GradientTransformation) -> Optimizer | None:
    owner = getattr(tx.update, "__self__", None)
    return owner if isinstance(owner, Optimizer) else None


def _path_hash(path: Any) -> int:
    """Unlike a leaf's index, this is unique also among the parts of an optax.partition."""
    return zlib.crc32(jax.tree_util.keystr(path, simple=True, separator="/").encode())


def _full_like(param: jax.Array, dtype: Any, value: Scalar) -> jax.Array:
    # Under jit, only a data dependence gives the result its parameter's sharding.
    return jnp.where(False, jnp.real(param).astype(dtype), jnp.asarray(value, dtype))
