"""A transformation that can also apply its own updates, and `step`, which asks it to."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import optax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.sharding import beside
from jaxopt_kernels._src.base.types import Grads, Params, Skip, State, Updates
from jaxopt_kernels._src.rows.row_sparse import refuse_final
from jaxopt_kernels._src.step import composition, members, refusals, skipping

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
        return step(self, grads, state, params, **extra)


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
        return Transformation(self._placed_init, self)

    def _placed_init(self, params: Params) -> State:
        return beside(params, self.init(params))

    def _run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        refuse_final(grads)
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
        if self.is_fused:
            run = self.inner.update.step if call.apply else self.inner.update
            told = {} if skip is None else {"skip_update": skip}
            result, new_state = run(grads, state, params, **call.extra, **told)
        else:
            self.check_inner_state(state)
            result, new_state = composition.run(
                self.inner.update,
                grads,
                state,
                params,
                skip=skip,
                apply=call.apply,
                extra=call.extra,
                backend=self.backend,
            )
        return result, skipping.state_unless_skipped(
            skip, new_state, state, count_skips=self.inner_counts_skips
        )

    def check_inner_state(self, state: State) -> None:
        _check_state(state)


def _check_state(state: State) -> None:
    if members.master_holders(state):  # Without a member, the numbers stay optax's.
        refusals.refuse_narrow_state(state)


def step(
    tx: optax.GradientTransformation, grads: Grads, state: State, params: Params, **extra: Any
) -> tuple[Params, State]:
    """`tx.update` followed by `optax.apply_updates`. Every parameter keeps its dtype and sharding.

    With this library's optimizers, also inside `lazy_rows` or `skip_together`, the two are fused
    into one pass that writes no updates. Leaves without a gradient, such as frozen integers and
    PRNG keys, are returned as they are.

    A skip, asked for or found by a member, skips all of `tx`. If `tx` holds one of this library's
    optimizers, every stage's part of a 16-bit step counts, through the master or on average. For
    either of those, `tx.update` may be run twice, and so may a callback in it.

    Args:
        tx: Any optax transformation.
        grads: The gradients, shaped like `params`.
        state: The transformation's state.
        params: The parameters.
        **extra: Passed on to `tx.update`. If `skip_update` is true, the step changes nothing
            but the skip counters.

    Returns:
        The new parameters and the new state.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, params = jk.momentum(0.5), jnp.ones(2)
    >>> params, state = jk.step(tx, jnp.ones(2), tx.init(params), params)
    >>> params.tolist()
    [0.5, 0.5]
    """
    if isinstance(tx.update, Stepper):
        return tx.update.step(grads, state, params, **extra)
    # MultiSteps is not a GradientTransformation, and takes extras.
    if isinstance(tx, optax.GradientTransformation):
        tx = optax.with_extra_args_support(tx)
    _check_state(state)
    skip = skipping.should_skip(extra.get("skip_update"))
    if "value_fn" in extra:  # A line search would hand it the flag.
        extra.pop("skip_update", None)
    return composition.run(tx.update, grads, state, params, skip=skip, apply=True, extra=extra)
