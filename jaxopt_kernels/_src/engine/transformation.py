"""A transformation that can also apply its own updates, and `step`, which asks it to."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.dtypes import has_no_gradient
from jaxopt_kernels._src.base.sharding import sharded_like
from jaxopt_kernels._src.base.types import Grads, Params, PyTree, Skip, State, Updates
from jaxopt_kernels._src.engine import skipping
from jaxopt_kernels._src.rows.row_sparse import is_sparse

Result: TypeAlias = tuple[Params | Updates, State]


class Call(NamedTuple):
    """What a call of `update` or `step` asks for."""

    apply: bool  # Whether to return new params, rather than updates.
    skip_update: ArrayLike | None
    extra: dict[str, Any]  # Other keywords, which optax passes on to every stage.


class Transformation(optax.GradientTransformationExtraArgs):
    """An `(init, update)` pair that has `.step`."""

    __slots__ = ()

    def step(
        self, grads: Grads, state: State, params: Params, **extra: Any
    ) -> tuple[Params, State]:
        """`update` and `optax.apply_updates` in one, fused unless `update` has been replaced."""
        if isinstance(self.update, Stepper):
            return self.update.step(grads, state, params, **extra)
        updates, state = self.update(grads, state, params, **extra)
        return apply_updates(params, updates), state


class Stepper(abc.ABC):
    """An `update` function that can also apply its updates, and that honours `skip_update`.

    The fused step belongs to the function and not to the pair, so it follows `update` into any pair
    that is built around it, and leaves a pair together with it.
    """

    name: str
    backend: str

    @abc.abstractmethod
    def init(self, params: Params) -> State: ...

    @abc.abstractmethod
    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        """The new params if `call.apply`, and otherwise the updates; and the new state."""

    @property
    def __name__(self) -> str:
        return "update"

    def __call__(
        self,
        updates: Grads,
        state: State,
        params: Params = None,
        *,
        skip_update: ArrayLike | None = False,
        **extra: Any,
    ) -> tuple[Updates, State]:
        return self._run(updates, state, params, Call(False, skip_update, extra))

    def step(
        self,
        grads: Grads,
        state: State,
        params: Params,
        *,
        skip_update: ArrayLike | None = False,
        **extra: Any,
    ) -> tuple[Params, State]:
        return self._run(grads, state, params, Call(True, skip_update, extra))

    def transformation(self) -> Transformation:
        return Transformation(self.init, self)

    def _run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        with jax.named_scope(self.name):
            result, new_state = self.run(grads, state, params, call)
        skipping.note_held(call.skip_update, new_state, state)
        return result, new_state

    def require_params(self, grads: Grads, params: Params) -> None:
        if params is None and grads is not None:
            raise ValueError(
                f"{self.name} needs the parameters: call tx.update(grads, state, params)."
            )

    def require_state(self, state: State, state_type: type[State]) -> None:
        if isinstance(state, state_type):
            return
        name, fix = state_type.__name__, "The order is (grads, state, params)."
        if isinstance(state, Mapping) and set(state) & set(state_type._fields) >= {
            *state_type._fields[:2]
        }:
            fix = (
                "It was restored without its types. Restore it again with tx.init(params) as the "
                f"target or, if its fields have the structure of params, pass jk.{name}(**state)."
            )
        raise TypeError(
            f"state must be the {name} that {self.name}'s init returned, "
            f"got {type(state).__name__}. {fix}"
        )


class Wrapper(Stepper):
    """A stepper around any transformation."""

    inner_counts_skips = True  # Whether the skip counters inside it move when it skips.

    def __init__(self, tx: optax.GradientTransformation) -> None:
        if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
            raise TypeError(
                f"{self.name} wraps an optax transformation, got {tx!r}. Pass one that is already "
                "built, such as optax.adam(1e-3)."
            )
        self.is_fused = isinstance(tx.update, Stepper)
        self.backend = tx.update.backend if self.is_fused else "auto"
        takes_extras = self.is_fused or isinstance(tx, optax.MultiSteps)
        self.inner = Transformation(
            tx.init, (tx if takes_extras else optax.with_extra_args_support(tx)).update
        )

    def run_inner(
        self, grads: Grads, state: State, params: Params, call: Call, skip: Skip
    ) -> Result:
        """Runs the wrapped transformation, and skips all of it, whether or not it knows how to."""
        extra = call.extra
        # Some transformations refuse unknown keywords, so only those that may gain by it are told.
        if skip is not None and (
            self.is_fused
            or skipping.skip_counters(state)
            or any(map(is_sparse, jax.tree.leaves(grads, is_sparse)))
        ):
            extra = extra | {"skip_update": skip}
        run: Callable[..., tuple[PyTree, State]] = (
            self.inner.step if call.apply and self.is_fused else self.inner.update
        )
        result, new_state = run(grads, state, params, **extra)
        if not self.is_fused:
            result = jax.tree.map(
                lambda x: skipping.update_unless_skipped(skip, x), result, is_leaf=is_sparse
            )
            result = apply_updates(params, result) if call.apply else result
        return result, skipping.state_unless_skipped(
            skip, new_state, state, count_skips=self.inner_counts_skips
        )


def apply_updates(params: Params, updates: Updates) -> Params:
    """`optax.apply_updates`, but it keeps each leaf's sharding and passes over frozen integers."""

    def apply(param: PyTree, update: PyTree) -> PyTree:
        if param is None or has_no_gradient(update) or _is_key(param):
            return param
        with jax.numpy_dtype_promotion("standard"):  # A 16-bit leaf's update may be float32.
            return sharded_like(optax.apply_updates(param, update), param)

    return jax.tree.map(apply, params, updates, is_leaf=lambda x: x is None)


def _is_key(x: object) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def step(
    tx: optax.GradientTransformation, grads: Grads, state: State, params: Params, **extra: Any
) -> tuple[Params, State]:
    """`tx.update` followed by `optax.apply_updates`. Every parameter keeps its dtype and sharding.

    With this library's optimizers, also inside `lazy_rows` or `skip_together`, the two are fused
    into one pass that writes no updates. Leaves without a gradient, such as frozen integers and
    PRNG keys, are returned as they are.

    Args:
        tx: Any optax transformation.
        grads: The gradients, shaped like `params`.
        state: The transformation's state.
        params: The parameters.
        **extra: Passed on to `tx.update`. This library's optimizers and wrappers read
            `skip_update`; optax's own transformations ignore it.

    Returns:
        The new parameters and the new state.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, params = jk.momentum(0.5), jnp.ones(2)
    >>> params, state = jk.step(tx, jnp.ones(2), tx.init(params), params)
    >>> params.tolist()
    [0.5, 0.5]
    """
    # MultiSteps is not a GradientTransformation, and takes extras.
    if isinstance(tx, optax.GradientTransformation) and not isinstance(tx.update, Stepper):
        tx = optax.with_extra_args_support(tx)
    return Transformation(getattr(tx, "init", None), tx.update).step(grads, state, params, **extra)
