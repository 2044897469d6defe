"""Arguments with a value for each parameter: masks, and `lr_scale`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_kernels._src.base import boxes
from jaxopt_kernels._src.base.arguments import NON_NEGATIVE, number, vector
from jaxopt_kernels._src.base.types import Mask, Params, Path, PyTree, Scalar, Scales

Factory = TypeVar("Factory", bound=Callable[..., Any])


def is_function(mask: Mask) -> bool:
    # A mask shaped like an equinox model is callable too.
    return callable(mask) and all(map(callable, jax.tree.leaves(mask)))


def _checked_scale(path: Path, scale: Any) -> Scalar | np.ndarray:
    name = f"lr_scale{keystr(path)}"
    if np.ndim(scale) > 1:
        raise ValueError(
            f"{name} must be a number, or a vector with one for each slice of axis 0, got shape "
            f"{np.shape(scale)}."
        )
    return (vector if np.ndim(scale) else number)(name, scale, NON_NEGATIVE)


def _not_static(name: str) -> TypeError:
    values = "numbers, not" if name == "lr_scale" else "Python booleans, not JAX arrays or"
    return TypeError(
        f"{name} must hold {values} a schedule's values. "
        f"optax.inject_hyperparams takes a function for a schedule: pass it static_args={name!r}."
    )


def check_mask(name: str, mask: Mask) -> None:
    if is_function(mask):
        return
    for path, value in jax.tree.leaves_with_path(mask):
        if isinstance(value, jax.Array):
            raise _not_static(name)
        if np.shape(value) != () or np.asarray(value).dtype != bool:
            raise TypeError(
                f"{name}{keystr(path)} must be True or False, got {value!r}. "
                "A mask selects whole leaves."
            )


def checked_scales(scales: Scales) -> Scales:
    if is_function(scales):
        return scales
    return jax.tree.map_with_path(_checked_scale, scales)


def per_leaf(
    prefix: PyTree, params: Params, is_leaf: Callable[[PyTree], bool] | None = None
) -> list[Any]:
    """The value that a prefix of `params` gives to each of its leaves. Either may have boxes."""
    prefix, params = boxes.unboxed(prefix), boxes.unboxed(params)
    structure: Any = jax.tree.structure(params)
    return structure.flatten_up_to(jax.tree.broadcast(prefix, params, is_leaf))


def resolve_mask(name: str, mask: Mask, params: Params, default: bool) -> list[bool]:
    """One boolean for each leaf of `params`."""
    if mask is None:
        mask = default
    elif is_function(mask):
        mask = mask(params)
        check_mask(name, mask)
    return [bool(on) for on in _spread(name, mask, params)]


def resolve_scales(scales: Scales, params: Params) -> list[Scalar | np.ndarray]:
    """One number or vector for each leaf of `params`, from what `checked_scales` returned."""
    if is_function(scales):
        try:
            return _spread("lr_scale", checked_scales(scales(params)), params)
        except TypeError as error:
            error.add_note("lr_scale is called on the params. A schedule belongs in learning_rate.")
            raise
    return _spread("lr_scale", 1.0 if scales is None else scales, params)


def _spread(name: str, prefix: PyTree, params: Params) -> list[Any]:
    try:
        return per_leaf(prefix, params)
    except ValueError as error:
        given, needed = (
            dict(jax.tree.leaves_with_path(boxes.unboxed(x))) for x in (prefix, params)
        )
        # The state of an nnx model also has what is not trained, such as running statistics.
        if all(map(boxes.is_variable, jax.tree.leaves(prefix, boxes.is_variable))) and (
            needed.keys() <= given.keys()
        ):
            return [given[path] for path in needed]
        stray = [p for p in given if not any(q[: len(p)] == p for q in needed)]
        bare = [q for q in needed if not any(q[: len(p)] == p for p in given)]
        faults = [f"{name}{keystr(p)} has no leaf in params" for p in stray[:1]]
        faults += [f"params{keystr(q)} has no value in {name}" for q in bare[:1]]
        raise ValueError(
            f"{name} must have the structure of params, or of a prefix of it: "
            f"{', and '.join(faults) or error}. Build it from the params with jax.tree.map."
        ) from None


def _refuse_step_count(name: str, mask: Callable[[Params], PyTree], params: Params) -> PyTree:
    if isinstance(params, jax.Array) and jnp.issubdtype(params.dtype, jnp.integer):
        raise _not_static(name)
    return mask(params)


class _GuardingSignature(inspect.Signature):
    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        bound.apply_defaults()  # functools.partial turns a mask into a default.
        for name, value in bound.arguments.items():
            if name.endswith(("_mask", "lr_scale")) and is_function(value):
                bound.arguments[name] = functools.partial(_refuse_step_count, name, value)
            elif name == "seed" and isinstance(value, int) and 0 <= value < 2**32:
                # As a Python int, it would become a hyper-parameter in the injected state.
                bound.arguments[name] = np.uint32(value)
        return bound


def guard_mask_functions(factory: Factory) -> Factory:
    """Makes a function of the params raise when `optax.inject_hyperparams` calls it as a schedule.

    Called on the step count, a typical mask returns a plain False, which the factory could not
    tell from the user's own: decay would be off, in silence. optax calls the function before the
    factory, and the signature's `bind` is the only code of ours that it runs first.
    """
    signature = inspect.signature(factory)
    factory.__signature__ = _GuardingSignature(  # type: ignore[attr-defined]
        list(signature.parameters.values()), return_annotation=signature.return_annotation
    )
    return factory
