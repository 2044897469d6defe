"""An `update` function that can also apply its updates, and `step`, which asks it to."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import optax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.sharding import beside
from jaxopt_kernels._src.base.types import Grads, Params, Path, PyTree, Skip, State, Updates
from jaxopt_kernels._src.rows.row_sparse import refuse_final
from jaxopt_kernels._src.step import composition, refusals, skipping
from jaxopt_kernels._src.step.members import Member
from jaxopt_kernels._src.storage import widening
from jaxopt_kernels._src.storage.formats import Format
from jaxopt_kernels._src.storage.masters import master_holders
from jaxopt_kernels._src.storage.precision import Precision

Result: TypeAlias = tuple[Params | Updates, State]
NOTHING_CATCHES_UP = (
    "catch_up needs the transformation that jk.lazy_rows(optimizer, catch_up=mask) "
    "returned, bare or inside jk.partition, jk.mixed_precision and jk.skip_together. An optax "
    "chain or partition hides it: pass the lazy_rows transformation itself, with the whole state "
    "and params. With inject_hyperparams, call your factory for one, with any rate."
)


class Call(NamedTuple):
    """What a call of `update` or `step` asks for."""

    apply: bool  # Whether to return new params, rather than updates.
    skip_update: ArrayLike | None
    extra: dict[str, Any]  # Other keywords, which optax passes on to every stage.
    sources: Mapping[Path, Format] = {}  # The stored weights that a wrapper has widened to params.
    is_checked: bool = False  # Whether `skip_update` is already true for any non-finite gradient.
    # If given, an applied step adds arrays to it whose total is Σ change², before any rounding.
    squared_changes: list[Any] | None = None
    # Leaves that were stepped as their gradient appeared, as `Work.record` takes each of them.
    stepped: Mapping[Path, Any] = {}

    def source_of(self, path: Path, param: jax.Array) -> Format | None:
        """Where to read a table's rows, so that XLA need not widen all of it."""
        return self.sources.get(path) or widening.source_of(param)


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

    def catch_up(
        self, state: State, params: Params, rows: PyTree, outer: Precision | None = None
    ) -> tuple[Params, State]:
        """`jk.catch_up`. `outer` is that of the outermost `mixed_precision` around this."""
        raise TypeError(NOTHING_CATCHES_UP)

    @abc.abstractmethod
    def members(self) -> list[Member]:
        """Those that are known without running it: all but the ones that optax hides."""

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
        call = Call(apply=False, skip_update=skip_update, extra=extra)
        return self.enter(updates, state, params, call)

    def enter(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        """`run`, with what every caller needs around it."""
        refuse_final(grads)
        with jax.named_scope(self.name):
            result, new_state = self.run(grads, state, params, call)
        skipping.note_held(call.skip_update, new_state, state)
        return result, new_state

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self._placed_init, self)

    def _placed_init(self, params: Params) -> State:
        return beside(params, self.init(params))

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


@dataclasses.dataclass(eq=False, repr=False)
class Wrapper(Stepper):
    """A stepper around any transformation."""

    tx: optax.GradientTransformation

    def __post_init__(self) -> None:
        tx = self.tx
        if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
            raise TypeError(
                f"{self.name} wraps an optax transformation, got {tx!r}. Pass one that is already "
                "built, such as optax.adam(1e-3)."
            )
        self.own = tx.update if isinstance(tx.update, Stepper) else None
        self.backend = self.own.backend if self.own else "auto"
        takes_extras = self.own or isinstance(tx, optax.MultiSteps)
        self.inner = tx if takes_extras else optax.with_extra_args_support(tx)

    def catch_up(
        self, state: State, params: Params, rows: PyTree, outer: Precision | None = None
    ) -> tuple[Params, State]:
        return (self.own.catch_up if self.own else super().catch_up)(state, params, rows, outer)

    def members(self) -> list[Member]:
        return self.own.members() if self.own else []

    def run_inner(
        self, grads: Grads, state: State, params: Params, call: Call, skip: Skip
    ) -> Result:
        """Runs the wrapped transformation, and skips all of it, whether or not it knows how to."""
        if self.own:
            return self.own.enter(grads, state, params, call._replace(skip_update=skip))
        self.check_inner_state(state)
        return _composed(self.inner, grads, state, params, call, skip)

    def check_inner_state(self, state: State) -> None:
        _check_state(state)


def _composed(
    tx: optax.GradientTransformation,
    grads: Grads,
    state: State,
    params: Params,
    call: Call,
    skip: Skip,
) -> Result:
    options = {name: getattr(call, name) for name in ("apply", "extra", "squared_changes")}
    return composition.run(tx.update, grads, state, params, skip=skip, **options)


def _check_state(state: State) -> None:
    if master_holders(state):  # Without a member, the numbers stay optax's.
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
    call = Call(apply=True, skip_update=extra.get("skip_update", False), extra=extra)
    # Ours read the flag from the call, and a line search would hand it to its value_fn.
    if isinstance(tx.update, Stepper) or "value_fn" in extra:
        call = call._replace(extra={k: x for k, x in extra.items() if k != "skip_update"})
    return applied(tx, grads, state, params, call)


def applied(
    tx: optax.GradientTransformation, grads: Grads, state: State, params: Params, call: Call
) -> Result:
    if isinstance(tx.update, Stepper):
        return tx.update.enter(grads, state, params, call)
    # MultiSteps is not a GradientTransformation, and takes extras.
    if isinstance(tx, optax.GradientTransformation):
        tx = optax.with_extra_args_support(tx)
    _check_state(state)
    return _composed(tx, grads, state, params, call, skipping.should_skip(call.skip_update))
