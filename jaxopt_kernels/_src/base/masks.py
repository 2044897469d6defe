"""Masks that select parameters."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

# A pytree (or prefix) of booleans, a function of the params that returns one, or None.
Mask = Any
Factory = TypeVar("Factory", bound=Callable[..., Any])


def _is_function(mask: Mask) -> bool:
    # A mask shaped like an equinox model is callable too.
    return callable(mask) and all(map(callable, jax.tree.leaves(mask)))


def _not_static(name: str) -> TypeError:
    return TypeError(
        f"{name} must hold Python booleans, not JAX arrays or a schedule's values. "
        f"optax.inject_hyperparams takes a function for a schedule: pass it static_args={name!r}."
    )


def check_mask(name: str, mask: Mask) -> None:
    if _is_function(mask):
        return
    for path, value in jax.tree.leaves_with_path(mask):
        if isinstance(value, jax.Array):
            raise _not_static(name)
        if np.shape(value) != () or np.asarray(value).dtype != bool:
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} must be True or False, got {value!r}. "
                "A mask selects whole leaves."
            )


def per_leaf(prefix: Any, params: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The value that a prefix of `params` gives to each of its leaves."""
    structure: Any
    values, structure = jax.tree.flatten(prefix, is_leaf)
    subtrees = structure.flatten_up_to(params)
    return [x for x, below in zip(values, subtrees, strict=True) for _ in jax.tree.leaves(below)]


def resolve_mask(name: str, mask: Mask, params: Any, default: bool) -> list[bool]:
    """One boolean for each leaf of `params`."""
    if mask is None:
        mask = default
    elif _is_function(mask):
        mask = mask(params)
        check_mask(name, mask)
    try:
        return [bool(on) for on in per_leaf(mask, params)]
    except ValueError as error:
        raise ValueError(
            f"{name} must have the structure of params, or of a prefix of it: {error}"
        ) from None


def _refuse_step_count(name: str, mask: Callable[[Any], Any], params: Any) -> Any:
    if isinstance(params, jax.Array) and jnp.issubdtype(params.dtype, jnp.integer):
        raise _not_static(name)
    return mask(params)


class _GuardingSignature(inspect.Signature):
    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        bound.apply_defaults()  # functools.partial turns a mask into a default.
        for name, value in bound.arguments.items():
            if name.endswith("_mask") and _is_function(value):
                bound.arguments[name] = functools.partial(_refuse_step_count, name, value)
            elif name == "seed" and isinstance(value, int) and 0 <= value < 2**32:
                # As a Python int, it would become a hyper-parameter in the injected state.
                bound.arguments[name] = np.uint32(value)
        return bound


def guard_mask_functions(factory: Factory) -> Factory:
    """Makes a mask function raise when `optax.inject_hyperparams` calls it as a schedule.

    Called on the step count, a typical mask returns a plain False, which the factory could not
    tell from the user's own. Only the signature's `bind` sees the function first.
    """
    signature = inspect.signature(factory)
    factory.__signature__ = _GuardingSignature(  # type: ignore[attr-defined]
        list(signature.parameters.values()), return_annotation=signature.return_annotation
    )
    return factory
