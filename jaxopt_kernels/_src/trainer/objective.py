"""The user's loss in one form, and its mean over micro-batches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.base.dtypes import compute_dtype, real_dtype
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import Params, PyTree, Skip, State
from jaxopt_kernels._src.rows.row_sparse import by_path
from jaxopt_kernels._src.sparse_grad.grad import call_without_mutation
from jaxopt_kernels._src.storage.formats import unless_skipped
from jaxopt_kernels._src.trainer import micro_batches
from jaxopt_kernels._src.trainer.micro_batches import Batch
from jaxopt_kernels._src.trainer.states import difference

Carry = TypeVar("Carry")
Result: TypeAlias = tuple[jax.Array, tuple[State, PyTree]]  # The value, the model's state and aux.


@dataclasses.dataclass(frozen=True)
class Loss:
    function: Callable[..., Any]
    has_aux: bool
    has_state: bool

    def __call__(self, params: Params, model_state: State, batch: Batch) -> Result:
        args = (model_state, *batch) if self.has_state else batch
        result = value = call_without_mutation(self.function, args, {}, params)
        new_state = aux = None
        if self.has_aux or self.has_state:
            value, rest = self._pair(result, result)
            if self.has_aux and self.has_state:
                new_state, aux = self._pair(rest, result)
            else:
                new_state, aux = (rest, None) if self.has_state else (None, rest)
        if not isinstance(value, jax.Array | float) or jnp.ndim(value):
            raise self._wrong_form(result)
        if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise self._wrong_form(result)
        return jnp.asarray(value), (self._like(model_state, new_state), aux)

    def _pair(self, part: Any, result: Any) -> tuple[Any, Any]:
        if type(part) not in (tuple, list) or len(part) != 2:
            raise self._wrong_form(result)
        return part[0], part[1]

    def _wrong_form(self, result: Any) -> TypeError:
        forms = ["value", "(value, aux)", "(value, model_state)", "(value, (model_state, aux))"]
        found = jax.tree.map(lambda x: jax.typeof(x) if isinstance(x, jax.Array) else x, result)
        return TypeError(
            f"With has_aux={self.has_aux} and has_state={self.has_state}, the loss must return "
            f"{forms[self.has_aux + 2 * self.has_state]}, where the value is a real floating-point "
            f"scalar. It returned {str(found)[:200]}. Take the mean over the examples, and pass "
            "has_aux=True or has_state=True for further results."
        )

    def _like(self, old: State, new: State) -> State:
        if problem := difference("model_state", new, old):
            raise TypeError(
                f"The loss must return the model's state in the form that it was given: {problem} "
                "Give trainer.init a state of the form that the loss returns."
            )
        leaves = by_path(new)
        return jax.tree.map_with_path(lambda path, x: sharded_like(leaves[path], x), old)


class Share(NamedTuple):
    """A micro-batch's part in the mean."""

    factor: jax.Array | float
    is_dropped: Skip

    def of(self, x: jax.Array) -> jax.Array:
        """In float32 or wider. If it is dropped, even a NaN gives 0."""
        wide = x.astype(compute_dtype(x.dtype))
        scaled = wide * jnp.asarray(self.factor, real_dtype(wide.dtype))
        return unless_skipped(self.is_dropped, scaled, 0)


class Objective:
    """The loss of one step, as a function of the params."""

    def __init__(
        self,
        loss: Loss,
        model_state: State,
        batch: Batch,
        count: int,
        weight: Callable[..., Any] | None,
        *,
        is_read_again: bool,
    ) -> None:
        # Traced once for all its readers, so that they agree even if the loss draws from Python.
        self.loss: Callable[..., Result] = (
            jax.jit(functools.partial(loss), inline=True) if is_read_again else loss
        )
        self.model_state, self.batch, self.count = model_state, batch, count
        self._stacked = micro_batches.split(batch, count) if count > 1 else None
        self.shares = None
        if weight is not None:
            stacked = self._stacked or jax.tree.map(lambda x: x[None], batch)
            self.shares = micro_batches.shares(weight, stacked)

    def __call__(self, params: Params) -> Result:
        if self.count == 1:
            return self.loss(params, self.model_state, self.batch)

        def forward(carry: None, model_state: State, batch: Batch, _: Share) -> Any:
            return carry, self.loss(params, model_state, batch), None

        return self.scan(forward, None)[1]

    def scan(
        self,
        body: Callable[[Carry, State, Batch, Share], tuple[Carry, Result, PyTree]],
        carry: Carry,
    ) -> tuple[Carry, Result, PyTree]:
        """Runs `body` on each micro-batch. Returns the mean result, and its last output stacked."""

        def step(both: tuple[Carry, State], given: Any) -> Any:
            (carry, model_state), (batch, factor) = both, given
            share = Share(1 / self.count, None) if factor is None else Share(factor, factor == 0)
            carry, (value, (new_state, aux)), others = body(carry, model_state, batch, share)
            new_state = unless(share.is_dropped, new_state, model_state)
            return (carry, new_state), (share.of(value), aux, others)

        given = self._stacked, self.shares and self.shares.each
        (carry, state), (values, aux, others) = lax.scan(step, (carry, self.model_state), given)
        return carry, (values.sum(), (state, aux)), others


def unless(skip: Skip, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(unless_skipped, skip), new, old)
