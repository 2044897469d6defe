"""Moving a run from one way of storing its weights and state to another."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.sharding import beside, placed_like
from jaxopt_kernels._src.base.types import Params, Path, PyTree, State
from jaxopt_kernels._src.engine.state import slot_names
from jaxopt_kernels._src.rows.row_sparse import by_path
from jaxopt_kernels._src.step.trees import float_leaf
from jaxopt_kernels._src.storage import blocks
from jaxopt_kernels._src.storage.blocks import Quantized, like_params
from jaxopt_kernels._src.storage.formats import Format, Mastered, Plain, Split
from jaxopt_kernels._src.storage.masters import (
    holds_masters,
    master_holders,
    masters_in,
    nested_holders,
)
from jaxopt_kernels._src.storage.precision import Precision
from jaxopt_kernels._src.storage.rounding import NEAREST
from jaxopt_kernels._src.transforms.mixed_precision import MixedPrecisionState

_SAME_RUN = (
    "tx may differ from the transformation that made the state only in how it stores things. "
    "Restore a checkpoint with the old one's init as the target."
)


def convert_storage(
    tx: optax.GradientTransformation, state: State, params: Params, param_dtype: PyTree = None
) -> tuple[Params, State]:
    """The params and the state of a run, stored as `tx` stores them.

    Each number is read with all the digits that it has, and rounded to nearest if the new storage
    has fewer. Counters and other libraries' state stay as they are, and so do rows that are behind.

    Args:
        tx: The transformation to go on with. It may differ from the old one in `state_dtype`,
            `master_dtype` and `master_weights`, and may lack a `mixed_precision`.
        state: The old transformation's state, or a trainer's `run.opt_state`.
        params: The params that this state steps, or that trainer's `run.stored_params`.
        param_dtype: The new dtype of every real floating-point leaf, or a pytree (or prefix) of
            such dtypes. None keeps a leaf's dtype.

    Returns:
        The new params and the new state, in buffers of their own.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> wide, params = jk.adamw(1e-3), jnp.full((4, 32), 1 + 2.0**-12)
    >>> small = jk.adamw(1e-3, state_dtype=jnp.int8, master_dtype=jnp.int8)
    >>> params, state = jk.convert_storage(small, wide.init(params), params, jnp.bfloat16)
    >>> float(params[0, 0]), state.mu.codes.dtype.name
    (1.0, 'int8')
    >>> params, state = jk.convert_storage(wide, state, params, jnp.float32)
    >>> float(params[0, 0]), state.mu.dtype.name
    (1.000244140625, 'float32')
    """
    if not master_holders(state):
        raise ValueError(
            "state holds no state of a jaxopt_kernels optimizer or of mixed_precision. The order "
            f"is convert_storage(tx, state, params). {_SAME_RUN}"
        )
    if any(np.ndim(own[0]) for own in nested_holders(state)):
        raise ValueError("state is a stack of states. Call convert_storage under jax.vmap.")
    types = _cast_types(params, param_dtype)
    fresh = jax.eval_shape(tx.init, types)
    weights = _weights(state, params, fresh, types)
    unmatched = nested_holders(fresh)

    def converted(own: State) -> State:
        """Meets the holders of `state` in the order of `nested_holders`."""
        if not holds_masters(own):
            return jnp.array(own)
        is_wrapper = isinstance(own, MixedPrecisionState)
        if not (unmatched and type(unmatched[0]) is type(own)):
            if is_wrapper:
                return jax.tree.map(converted, own.inner_state, is_leaf=holds_masters)
            raise ValueError(f"state has a {type(own).__name__} that tx has not. {_SAME_RUN}")
        like = unmatched.pop(0)
        fields = {} if is_wrapper else _slots(own, like)
        fields["master"] = jax.tree.map_with_path(
            lambda path, _: jnp.array(weights[path].beside), like.master
        )
        others = {name: x for name, x in own._asdict().items() if name not in fields}
        return type(own)(**fields, **jax.tree.map(converted, others, is_leaf=holds_masters))

    state = jax.tree.map(converted, state, is_leaf=holds_masters)
    if unmatched:
        raise ValueError(f"tx has a {type(unmatched[0]).__name__} that state has not. {_SAME_RUN}")
    params = jax.tree.map_with_path(lambda path, _: weights[path].array, types)
    return params, beside(params, state)


def _cast_types(params: Params, param_dtype: PyTree) -> Params:
    def cast(path: Path, x: Any, dtype: Any) -> jax.ShapeDtypeStruct:
        if dtype and not (jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize > 1):
            raise TypeError(
                f"param_dtype must be bfloat16, float16, float32 or float64, got {np.dtype(dtype)}."
            )
        x = x if hasattr(x, "dtype") else float_leaf("params", path, x)
        is_cast = dtype and jnp.issubdtype(x.dtype, jnp.floating)
        return jax.eval_shape(lambda x: x.astype(dtype) if is_cast else x, x)

    try:
        dtypes = jax.tree.broadcast(param_dtype, params, lambda x: x is None)
    except ValueError as error:
        raise ValueError(f"param_dtype must be a dtype, or a prefix of params: {error}") from None
    return jax.tree.map_with_path(cast, params, dtypes)


def _weights(state: State, params: Params, fresh: State, types: Params) -> dict[Path, Format]:
    """Each parameter in its new dtype, with the master that `fresh` has for it."""
    fix = "Pass the params that this state steps, or wrap tx in jk.mixed_precision."
    old, new = masters_in(state, params, fix), masters_in(fresh, types, fix)
    weights = {}
    for (path, x), like in zip(by_path(params).items(), jax.tree.leaves(types), strict=True):
        weight = Precision().format_of(jnp.asarray(x), old.get(path))
        weights[path] = _weight(weight, like.dtype, new[path].dtype if path in new else None)
    return weights


@functools.partial(jax.jit, static_argnums=(1, 2))
def _weight(old: Format, dtype: np.dtype, master_dtype: np.dtype | None) -> Format:
    if master_dtype is None and dtype == old.array.dtype:
        return Plain(jnp.copy(old.array))
    exact = old.load()
    if master_dtype is None:
        return Plain(exact.astype(dtype))
    exact = jnp.array(exact, jnp.float32)
    if master_dtype.kind == "i":
        return Split.of(exact, master_dtype, NEAREST)
    return Mastered(exact.astype(dtype), exact)


def _slots(own: State, like: State) -> dict[str, PyTree]:
    """The slots of `own` in the form of those of `like`. Only one leaf's are ever wide."""
    names = slot_names(like)
    found, wanted = (
        {name: by_path(like_params(getattr(x, name))) for name in slot_names(x)}
        for x in (own, like)
    )
    if _shapes(found) != _shapes(wanted):
        at, _ = min(_shapes(found) ^ _shapes(wanted))
        raise ValueError(f"state.{at} is not as tx needs it for these params. {_SAME_RUN}")
    ranges = {name: by_path(getattr(getattr(own, name), "ranges", None)) for name in names}
    new = {}
    for path in found[names[0]]:
        arrays = [(found[name][path], ranges[name].get(path)) for name in names]
        old = Precision().formats_of(jax.tree.map(jnp.asarray, arrays))
        slots = _recoded(old, tuple(wanted[name][path].dtype for name in names))
        new[path] = [replace(x, array=placed_like(x.array, old[0].array)) for x in slots]

    def field(k: int, tree: PyTree, part: str) -> PyTree:
        if isinstance(tree, Quantized):
            return Quantized(field(k, tree.codes, "array"), field(k, tree.ranges, "beside"))
        return jax.tree.map_with_path(lambda path, _: getattr(new[path][k], part), tree)

    return {name: field(k, getattr(like, name), "array") for k, name in enumerate(names)}


def _shapes(slots: dict[str, dict[Path, Any]]) -> set[tuple[str, tuple[int, ...]]]:
    return {(name + keystr(at), x.shape) for name, own in slots.items() for at, x in own.items()}


@functools.partial(jax.jit, static_argnums=1)
def _recoded(slots: tuple[Format, ...], dtypes: tuple[np.dtype, ...]) -> Any:
    is_kept = all(x.array.dtype == dtype for x, dtype in zip(slots, dtypes, strict=True))
    return jax.tree.map(
        jnp.copy, slots if is_kept else blocks.made_of(blocks.loaded(slots), dtypes)
    )
