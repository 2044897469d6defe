"""The global norm of a tree, and clipping by it."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.arguments import POSITIVE, as_dtype, number
from jaxopt_kernels._src.base.collectives import AxisName, split_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype, real_dtype
from jaxopt_kernels._src.base.numerics import sqrt, square
from jaxopt_kernels._src.engine.trees import float_leaf
from jaxopt_kernels._src.rows.row_sparse import RowSparse, is_sparse, nonzero_part


@jax.named_scope("global_norm")
def global_norm(tree: Any, *, axis_name: AxisName = None) -> jax.Array:
    """√(Σ|x|²) over all leaves, in float32 or wider. It is finite even where the squares are not.

    Under `shard_map`, leaves that are split over `axis_name` are summed across it, and replicated
    ones count once. A `RowSparse` that differs between shards is taken for the gradient of a table
    that is split.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> float(jk.global_norm([jnp.float16(300), jnp.float16(400)]))
    500.0
    """
    leaves = [nonzero_part(leaf) for leaf in jax.tree.leaves(tree, is_sparse)]
    dtype = real_dtype(compute_dtype(*(leaf.dtype for leaf in leaves)))
    # A second sum, shrunk by a power of two, serves when the first overflows.
    shrink = 2.0 ** (-3 * jnp.finfo(dtype).maxexp // 4)
    by_axes: dict[tuple[Hashable, ...], list[jax.Array]] = {(): [jnp.zeros(2, dtype)]}
    for leaf in leaves:
        x = leaf.astype(compute_dtype(leaf.dtype, dtype))
        sums = jnp.stack([square(x).sum(), square(x * shrink).sum()])
        by_axes.setdefault(split_axes(axis_name, x), []).append(sums)
    totals = [lax.psum(sum(sums), axes) for axes, sums in by_axes.items()]
    plain, shrunk = jnp.stack(totals).sum(0)
    return jnp.where(jnp.isinf(plain), sqrt(shrunk) / shrink, sqrt(plain))


def clip_by_global_norm(
    max_norm: ArrayLike, *, axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    """g = g·min(1, max_norm / global_norm(g)), computed in float32 or wider.

    Each leaf keeps its dtype. Gradients that are not finite stay so, for a later `skip_nonfinite`
    to see.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, grads = jk.clip_by_global_norm(5.0), jnp.float16([300, 400])
    >>> tx.update(grads, tx.init(grads))[0].tolist()
    [3.0, 4.0]
    """
    bound = number("max_norm", max_norm, POSITIVE)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        grads = jax.tree.map_with_path(_checked, updates, is_leaf=is_sparse)
        if params is not None and axis_name is not None:
            jax.tree.map_with_path(functools.partial(_check_split, axis_name), params, grads)
        norm = global_norm(grads, axis_name=axis_name)
        limit = as_dtype(bound, norm.dtype)
        within = norm <= limit
        # A huge norm is first shrunk by a power of two, or the factor would be flushed to zero.
        shrink = jnp.where(~within & (norm > 2.0**60), 2.0**-60, jnp.ones_like(norm))
        factor = jnp.where(within, 1, limit / jnp.where(within, 1, norm * shrink))

        def scale(g: Any) -> Any:
            if is_sparse(g):
                return RowSparse(g.ids, scale(g.values), g.num_rows)
            wide = compute_dtype(g.dtype)
            first, second = (x.astype(real_dtype(wide)) for x in (shrink, factor))
            return (g.astype(wide) * first * second).astype(g.dtype)

        return jax.tree.map(scale, grads, is_leaf=is_sparse), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)


def _checked(path: Any, grad: Any) -> Any:
    return grad if is_sparse(grad) else float_leaf("grads", path, grad)


def _check_split(axis_name: AxisName, path: Any, param: Any, grad: Any) -> None:
    if is_sparse(grad) and set(split_axes(axis_name, grad.values)) - set(
        split_axes(axis_name, param)
    ):
        raise ValueError(
            f"The RowSparse at grads{jax.tree_util.keystr(path)} is split over {axis_name!r}, but "
            "its table is not, so shards may share ids and their norms do not add. Use "
            "jk.sparse_value_and_grad, which joins them, or lax.all_gather with tiled=True."
        )
