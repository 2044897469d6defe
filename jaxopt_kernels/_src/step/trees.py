"""Flattens parameters, gradients and state, and says precisely where they disagree."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr
from jax.typing import ArrayLike

from jaxopt_kernels._src.base import boxes
from jaxopt_kernels._src.base.arguments import NO_FLOAT16_STATE
from jaxopt_kernels._src.base.dtypes import compute_dtype, has_no_gradient
from jaxopt_kernels._src.base.sharding import full_beside
from jaxopt_kernels._src.base.types import Grads, Params, Path, PyTree
from jaxopt_kernels._src.rows.row_sparse import is_sparse
from jaxopt_kernels._src.storage.formats import Format
from jaxopt_kernels._src.storage.no_master import NoMaster, no_master
from jaxopt_kernels._src.storage.precision import Precision

_LEAVE_OUT = "Cast it or, if it is not trained, leave it out: make it None, or use optax.masked."
CONVERT_IT = (
    "To change how a run is stored, call params, state = jk.convert_storage(tx, state, params)."
)
_OTHER_STATE = (
    "The state must come from this optimizer's init, on params of the same shapes, and with the "
    f"same state_dtype and other options. {CONVERT_IT}"
)
_OTHER_MASTERS = (
    "If you have cast the params or changed master_weights, this keeps the rest of the state: "
    "state._replace(master=tx.init(params).master). If applying an update changed a parameter's "
    "dtype, apply it with jk.step."
)


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def float_leaf(name: str, path: Path, leaf: Any, fix: str = _LEAVE_OUT) -> jax.Array:
    """The leaf as an array that an optimizer can step or, if it is a gradient, can step by."""
    dtype = getattr(leaf, "dtype", type(leaf))
    is_float = hasattr(leaf, "dtype") and jnp.issubdtype(dtype, jnp.inexact)
    if dtype in (float, complex) or (is_float and (dtype.itemsize >= 2 or name == "grads")):
        return _any_leaf(leaf)
    raise TypeError(
        f"{name}{keystr(path)} must be float16, bfloat16, float32, float64 or complex, got "
        f"{getattr(dtype, '__name__', dtype)}. {fix}"
    )


def _any_leaf(leaf: Any) -> jax.Array:
    if has_no_gradient(leaf):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros_like(leaf)
    array = _as_array(leaf)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _is_complex(x: jax.Array) -> bool:
    return x.dtype in (np.complex64, np.complex128)


def _as_array(leaf: ArrayLike) -> jax.Array:
    return leaf if isinstance(leaf, jax.core.Tracer) else jnp.asarray(leaf)


def _in_device_memory(x: jax.Array) -> jax.Array:
    device = jax.memory.Space.Device
    return x if jax.typeof(x).memory_space == device else jax.device_put(x, device)


def require_device_memory(name: str, path: Path, leaf: PyTree) -> None:
    """JAX has no arithmetic there, and aborts if such an array is donated for one that has."""
    for x in jax.tree.leaves(leaf):
        if isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host:
            raise ValueError(
                f"{name}{keystr(path)} is in host memory, where it cannot be stepped. Move it with "
                "jax.device_put(x, jax.memory.Space.Device) first. To keep it there between steps, "
                "do so inside the jitted step, and give that step out_shardings in host memory."
            )


class ParamTree:
    """The leaves of `params`, against which other trees are checked."""

    def __init__(
        self, params: Params, *, allow_frozen: bool = False, in_device_memory: bool = False
    ) -> None:
        """With `allow_frozen`, dense leaves of any dtype pass: an inner mask may leave them out."""
        self._as_array: Callable[[str, Path, Any], jax.Array] = (
            (lambda _, __, leaf: _any_leaf(leaf)) if allow_frozen else float_leaf
        )
        self.params = params
        self.structure: Any
        keyed, self.structure = jax.tree.flatten_with_path(params)
        self.paths = [path for path, _ in keyed]
        self.leaves = [self._as_array("params", path, leaf) for path, leaf in keyed]
        if in_device_memory:
            self.leaves = list(map(_in_device_memory, self.leaves))
        elif not allow_frozen:
            for path, leaf in zip(self.paths, self.leaves, strict=True):
                require_device_memory("params", path, leaf)

    def grads(self, grads: Grads) -> list[Any]:
        fix = "Pass the gradient taken with respect to these params; it is never broadcast."
        leaves = self._flatten_alike("grads", grads, fix)
        arrays = []
        for path, param, leaf in zip(self.paths, self.leaves, leaves, strict=True):
            grad: Any = leaf if is_sparse(leaf) else self._as_array("grads", path, leaf)
            require_device_memory("grads", path, grad)
            if is_sparse(grad):  # Even if it may be frozen, it is not.
                require_device_memory("params", path, param)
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
            if _is_complex(grad) and not _is_complex(param):
                raise TypeError(
                    f"grads{keystr(path)} is complex, but its parameter is {param.dtype}. "
                    "Pass the real part, or make the parameter complex."
                )
            arrays.append(grad)
        return arrays

    def slot(
        self, name: str, tree: PyTree, types: Sequence[ArrayType | None], fix: str = _OTHER_STATE
    ) -> list[Any]:
        """The leaves of a state field, which has an array wherever `types` is not None."""
        leaves = (
            [None] * len(types)
            if tree is None
            else self.flatten(f"state.{name}", tree, _OTHER_STATE)
        )
        arrays = [None if isinstance(x, NoMaster | None) else _as_array(x) for x in leaves]
        for path, param, array, expected in zip(
            self.paths, self.leaves, arrays, types, strict=True
        ):
            found = None if array is None else ArrayType(array.shape, array.dtype)
            if found and expected and found.dtype == jnp.float16 and name != "master":
                raise TypeError(f"state.{name}{keystr(path)} is float16. {NO_FLOAT16_STATE}")
            if found != expected:
                raise ValueError(
                    f"state.{name}{keystr(path)} is {found}, but its {param.dtype} parameter "
                    f"needs {expected}. {fix if None in (found, expected) else _OTHER_STATE}"
                )
            require_device_memory(f"state.{name}", path, array)
        return arrays

    def initial_masters(self, precision: Precision) -> PyTree:
        """The master of each leaf that needs one, and None at the others or for all."""
        types = self._master_types(precision)
        # optax.tree.map_params finds param-shaped fields by passing a tree without leaves.
        if self.leaves and not any(types):
            return None

        def master(x: jax.Array, like: ArrayType | None) -> PyTree:
            if like is None:
                return no_master()
            return full_beside(x, *like, 0) if like.dtype.kind == "i" else x.astype(like.dtype)

        return self.structure.unflatten(map(master, self.leaves, types))

    def weights(self, masters: PyTree, precision: Precision) -> list[Format]:
        """Each parameter as it is stored, given the state's field of masters."""
        masters = self.slot("master", masters, self._master_types(precision), _OTHER_MASTERS)
        return list(map(precision.format_of, self.leaves, masters))

    def _master_types(self, precision: Precision) -> list[ArrayType | None]:
        dtype = precision.master_dtype
        for path, x in zip(self.paths, self.leaves, strict=True):
            if x.dtype == jnp.float16 and dtype.kind == "i":
                raise TypeError(
                    f"params{keystr(path)} is float16, but master_dtype={dtype} serves only "
                    "bfloat16, whose bits are the first half of a float32's. Cast it to bfloat16, "
                    "or leave master_dtype at float32."
                )
        return [ArrayType(x.shape, dtype) if precision.has_master(x) else None for x in self.leaves]

    def flatten(self, name: str, tree: PyTree, fix: str) -> list[Any]:
        """What a tree holds at each leaf of the params."""
        try:
            return self.structure.flatten_up_to(tree)
        except ValueError:
            pass
        try:  # The boxes of a field by row have shorter annotations.
            bare: Any = jax.tree.structure(boxes.unboxed(self.structure.unflatten(self.leaves)))
            return bare.flatten_up_to(boxes.unboxed(tree))
        except ValueError:
            return self._flatten_alike(name, tree, fix)

    def field(self, leaves: Sequence[PyTree]) -> PyTree:
        """A state's field, from what it holds for each parameter. That may be by row or block."""
        tree, pairs = self.structure.unflatten(leaves), zip(leaves, self.leaves, strict=True)
        if all(getattr(x, "shape", param.shape) == param.shape for x, param in pairs):
            return tree
        return boxes.annotated_where_alike(tree, self.structure.unflatten(self.leaves))

    def compute_dtypes(self) -> list[np.dtype]:
        return [compute_dtype(leaf.dtype) for leaf in self.leaves]

    def _flatten_alike(self, name: str, tree: PyTree, fix: str) -> list[Any]:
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
