"""The global norm of a tree, and clipping by it."""

import math
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.base.arguments import NORM_LIMIT, is_known, number
from jaxopt_kernels._src.base.dtypes import has_no_gradient
from jaxopt_kernels._src.base.types import AxisName, Grads, Params, Path, PyTree, Scalar, State
from jaxopt_kernels._src.engine import gradients
from jaxopt_kernels._src.rows.row_sparse import is_sparse, mapped
from jaxopt_kernels._src.step import norms
from jaxopt_kernels._src.step.trees import float_leaf


@jax.named_scope("global_norm")
def global_norm(tree: PyTree, *, axis_name: AxisName = None, backend: str = "auto") -> jax.Array:
    """√(Σ|x|²) over all leaves, in float32 or wider. It is finite even where the squares are not.

    Args:
        tree: A pytree of arrays and `RowSparse`s.
        axis_name: The `shard_map` axis over which leaves are split. Those are summed across it, and
            replicated ones count once. A `RowSparse` that differs between shards is taken for the
            gradient of a table that is split. With (), each shard has its own norm.
        backend: "auto", "xla" or "native", as for the optimizers.

    Returns:
        A scalar.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> float(jk.global_norm([jnp.float16(300), jnp.float16(400)]))
    500.0
    """
    dispatch.check_backend(backend)
    arrays = norms.nonzero_parts(tree)
    norms.require_whole(arrays, axis_name, "global_norm", "The norm")
    return norms.norm_of(arrays, axis_name, backend).times(1.0)


def clip_by_global_norm(
    max_norm: ArrayLike, *, axis_name: AxisName = None, backend: str = "auto"
) -> optax.GradientTransformationExtraArgs:
    """g = g·min(1, max_norm / global_norm(g)), computed in float32 or wider.

    Each leaf keeps its dtype. Gradients that are not finite stay so, for a later `skip_nonfinite`
    to see. If one of this library's optimizers comes next under `jit`, it scales the gradients as
    it reads them, and they are never written. See Pascanu et al., "On the difficulty of training
    recurrent neural networks" (2013).

    Args:
        max_norm: The largest norm that passes unchanged. inf turns clipping off.
        axis_name: As in `global_norm`.
        backend: The back end of the norm.

    Returns:
        A transformation without state.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, grads = jk.clip_by_global_norm(5.0), jnp.float16([300, 400])
    >>> tx.update(grads, tx.init(grads))[0].tolist()
    [3.0, 4.0]
    """
    limit = number("max_norm", max_norm, NORM_LIMIT)
    dispatch.check_backend(backend)

    @jax.named_scope("clip_by_global_norm")
    def update(
        updates: Grads, state: State, params: Params = None, **_: Any
    ) -> tuple[Grads, State]:
        if is_known(limit, math.inf):
            return jax.tree.map_with_path(_checked, updates, is_leaf=is_sparse), state
        owner = "clip_by_global_norm"
        grads, _nonfinite = clipped(
            updates, params, limit, axis_name, keep_dtypes=True, owner=owner, backend=backend
        )
        return grads, state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)


def clipped(
    grads: Grads,
    params: Params,
    limit: Scalar,
    axis_name: AxisName,
    *,
    keep_dtypes: bool,
    owner: str,
    backend: str,
) -> tuple[Grads, jax.Array]:
    """The clipped gradients, and whether any of them is not finite."""
    grads = jax.tree.map_with_path(_checked, grads, is_leaf=is_sparse)
    keyed, structure = jax.tree.flatten_with_path(grads, is_sparse)
    tables = dict(jax.tree.leaves_with_path(params)) if axis_name is not None else {}
    for path, grad in keyed:
        if path in tables:
            gradients.check_split(axis_name, path, tables[path], grad)
    arrays = norms.nonzero_parts(grads)
    norms.require_whole(arrays, axis_name, owner, "The norm")
    norm = norms.norm_of(arrays, axis_name, backend)
    clip = norms.clip_to(limit, norm)

    def scale(g: PyTree) -> PyTree:
        if is_sparse(g):
            return mapped(g, scale)
        if has_no_gradient(g):
            return g
        return clip.scale(g).astype(g.dtype) if keep_dtypes else clip.scale(g)

    pairs = [(scale(g), g) for _, g in keyed]
    count = sum(not has_no_gradient(g) for _, g in keyed)
    gradients.note_clipped(pairs, norm, clip, (count, axis_name))
    return jax.tree.unflatten(structure, [x for x, _ in pairs]), gradients.spoiled(
        norm.shrunk, clip
    )


def _checked(path: Path, grad: PyTree) -> PyTree:
    return grad if is_sparse(grad) or has_no_gradient(grad) else float_leaf("grads", path, grad)
