"""Flattens parameters, gradients and state, and says precisely where they disagree."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxopt_kernels._src.base import dtypes as precision
from jaxopt_kernels._src.rows.row_sparse import is_sparse

_LEAVE_OUT = "Cast it or, if it is not trained, leave it out: make it None, or use optax.masked."


def float_leaf(name: str, path: Any, leaf: Any, fix: str = _LEAVE_OUT) -> jax.Array:
    """The leaf as an array that an optimizer can step."""
    dtype = getattr(leaf, "dtype", type(leaf))
    if dtype in (float, complex) or (hasattr(leaf, "dtype") and _is_steppable(dtype)):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jnp.zeros_like(leaf)
        array = jnp.asarray(leaf)
        return array.astype(array.dtype) if array.weak_type else array
    raise TypeError(
        f"{name}{keystr(path)} must be float16, bfloat16, float32, float64 or complex, got "
        f"{getattr(dtype, '__name__', dtype)}. {fix}"
    )


def _is_steppable(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 2


class ParamTree:
    """The leaves of `params`, against which other trees are checked."""

    def __init__(self, params: Any, *, allow_frozen: bool = False) -> None:
        """With `allow_frozen`, dense leaves of any dtype pass: an inner mask may leave them out."""
        self._as_array: Any = (
            (lambda _, __, leaf: jnp.asarray(leaf)) if allow_frozen else float_leaf
        )
        self.structure: Any
        keyed, self.structure = jax.tree.flatten_with_path(params)
        self.paths = [path for path, _ in keyed]
        self.leaves = [self._as_array("params", path, leaf) for path, leaf in keyed]

    def grads(self, grads: Any) -> list[Any]:
        fix = "Pass the gradient taken with respect to these params; it is never broadcast."
        leaves = self._flatten_alike("grads", grads, fix)
        arrays = []
        for path, param, leaf in zip(self.paths, self.leaves, leaves, strict=True):
            grad: Any = leaf if is_sparse(leaf) else self._as_array("grads", path, leaf)
            if is_sparse(grad) and grad.shape != param.shape:
                raise ValueError(
                    f"grads{keystr(path)} is a RowSparse with num_rows={grad.num_rows} and rows "
                    f"of shape {grad.shape[1:]}, but its parameter has shape {param.shape}. Pass "
                    "num_rows=table.shape[0], and one whole row for each id."
                )
            if grad.shape != param.shape:
                raise ValueError(
                    f"grads{keystr(path)} has shape {grad.shape}, but its parameter has shape "
                    f"{param.shape}. {fix}"
                )
            if jnp.iscomplexobj(grad) and not jnp.iscomplexobj(param):
                raise TypeError(
                    f"grads{keystr(path)} is complex, but its parameter is {param.dtype}. "
                    "Pass the real part, or make the parameter complex."
                )
            arrays.append(grad)
        return arrays

    def slot(self, name: str, tree: Any, dtypes: list[Any]) -> list[Any]:
        """The leaves of a state field, which has an array wherever `dtypes` is not None."""
        fix = (
            "The state must come from this optimizer's init, on params of the same shapes and "
            "dtypes, and with the same state_dtype and master_weights. If applying an update "
            "changed a parameter's dtype, apply it with jk.step."
        )
        if tree is None:
            leaves = [None] * len(dtypes)
        else:
            try:
                leaves = self.structure.flatten_up_to(tree)
            except ValueError:
                leaves = self._flatten_alike(f"state.{name}", tree, fix)
        arrays = [None if leaf is None else jnp.asarray(leaf) for leaf in leaves]
        for path, param, array, dtype in zip(self.paths, self.leaves, arrays, dtypes, strict=True):
            found = None if array is None else f"{array.dtype}{list(array.shape)}"
            expected = None if dtype is None else f"{dtype}{list(param.shape)}"
            if found != expected:
                raise ValueError(
                    f"state.{name}{keystr(path)} is {found}, but its {param.dtype} parameter "
                    f"needs {expected}. {fix}"
                )
        return arrays

    def compute_dtypes(self) -> list[Any]:
        return [precision.compute_dtype(leaf.dtype) for leaf in self.leaves]

    def _flatten_alike(self, name: str, tree: Any, fix: str) -> list[Any]:
        keyed, structure = jax.tree.flatten_with_path(tree, is_sparse)
        if structure == self.structure:
            return [leaf for _, leaf in keyed]
        theirs, ours = {keystr(path) for path, _ in keyed}, set(map(keystr, self.paths))
        if missing := sorted(ours - theirs):
            difference = f"params{missing[0]} has no leaf in {name}"
        elif extra := sorted(theirs - ours):
            difference = f"{name}{extra[0]} has no leaf in params"
        else:
            difference = f"expected {self.structure}, got {structure}"
        raise ValueError(f"{name} must have the structure of params: {difference}. {fix}")
