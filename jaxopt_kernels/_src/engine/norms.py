"""One pass over all gradients: whether they are finite, their norm, and how to clip them."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import keystr

from jaxopt_kernels._src.backend import dispatch, library
from jaxopt_kernels._src.base.arguments import as_dtype
from jaxopt_kernels._src.base.collectives import any_shard, marked_varying, split_axes, varying_axes
from jaxopt_kernels._src.base.dtypes import compute_dtype, real_dtype
from jaxopt_kernels._src.base.numerics import sqrt, square
from jaxopt_kernels._src.base.types import Axes, AxisName, Path, PyTree, Scalar, Split
from jaxopt_kernels._src.rows.row_sparse import is_sparse, nonzero_part

# The nonzero elements of each leaf, by the path that an error should name.
Arrays: TypeAlias = list[tuple[Path, jax.Array]]
# A huge norm is shrunk by this first, or the factor that clips it would be flushed to zero.
_SHRINK = 2.0**-60


def nonzero_parts(tree: PyTree, backend: str) -> Arrays:
    return [
        (path, nonzero_part(x, backend)) for path, x in jax.tree.leaves_with_path(tree, is_sparse)
    ]


def all_finite(tree: PyTree, *, axis_name: AxisName = None) -> jax.Array:
    """Whether no leaf holds an inf or a NaN, on any shard of `axis_name`.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> bool(jk.all_finite({"w": jnp.array([1.0, jnp.inf])}))
    False
    """
    return ~any_shard(any_nonfinite(nonzero_parts(tree, "auto"), "auto"), axis_name)


def any_nonfinite(arrays: Arrays, backend: str) -> jax.Array:
    def on_xla(arrays: list[jax.Array]) -> jax.Array:
        flags = [jnp.isfinite(x).all() for x in arrays]
        return jnp.int32(~functools.reduce(jnp.logical_and, flags, jnp.asarray(True)))

    def in_kernel(arrays: list[jax.Array]) -> jax.Array:
        return jnp.int32(
            ~library.call("jk_all_finite", arrays, [jax.ShapeDtypeStruct((), bool)])[0]
        )

    floats = [
        (path, lax.stop_gradient(x)) for path, x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)
    ]
    return _total(backend, "the finite check", in_kernel, on_xla, floats) > 0


class Norm(NamedTuple):
    """Σx², which may overflow, and the sum for x times a tiny power of two, which does not."""

    plain: jax.Array
    shrunk: jax.Array

    def times(self, scale: float) -> jax.Array:
        """The norm, times a power of two."""
        rescued = sqrt(self.shrunk) * (scale / _tiny(self.plain.dtype))
        return jnp.where(jnp.isinf(self.plain), rescued, sqrt(self.plain) * scale)


def norm_of(arrays: Arrays, axis_name: AxisName, backend: str) -> Norm:
    """Leaves that are split over `axis_name` are summed across it, and the others count once."""
    dtype = real_dtype(compute_dtype(*{x.dtype for _, x in arrays}))
    tiny = _tiny(dtype)

    def on_xla(arrays: list[jax.Array]) -> jax.Array:
        wide = [x.astype(compute_dtype(x.dtype, dtype)) for x in arrays]
        sums = [jnp.stack([square(x).sum(), square(x * tiny).sum()]) for x in wide]
        return sum(sums, jnp.zeros(2, dtype))

    def in_kernel(arrays: list[jax.Array]) -> jax.Array:
        result = jax.ShapeDtypeStruct((2,), dtype)
        return library.call(
            "jk_sum_squares", arrays, [result], numbers={"shrink": tiny}, dtype=dtype
        )[0]

    by_axes: dict[Axes, Arrays] = {} if arrays else {(): []}
    for path, x in arrays:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            x = x.astype(dtype)
        by_axes.setdefault(split_axes(axis_name, x), []).append((path, x))
    totals = [
        lax.psum(_total(backend, "the norm", in_kernel, on_xla, group), axes)
        for axes, group in by_axes.items()
    ]
    return Norm(*sum(totals[1:], totals[0]))


class Clip(NamedTuple):
    """Clipped gradients are g·shrink·factor."""

    shrink: jax.Array
    factor: jax.Array

    def scale(self, x: jax.Array) -> jax.Array:
        """x clipped, in float32 or wider."""
        wide = compute_dtype(x.dtype)
        shrink, factor = (number.astype(real_dtype(wide)) for number in self)
        return x.astype(wide) * shrink * factor


def clip_to(limit: Scalar, norm: Norm) -> Clip:
    size, limit = norm.times(1.0), as_dtype(limit, norm.plain.dtype)
    within = size <= limit
    huge = ~within & (size > 1 / _SHRINK)
    divisor = jnp.where(within, 1, jnp.where(huge, norm.times(_SHRINK), size))
    return Clip(
        jnp.where(huge, _SHRINK, jnp.ones_like(size)), jnp.where(within, 1, limit / divisor)
    )


def _tiny(dtype: np.dtype) -> float:
    return 2.0 ** (-3 * jnp.finfo(dtype).maxexp // 4)


def _total(
    backend: str,
    what: str,
    in_kernel: Callable[[list[jax.Array]], jax.Array],
    on_xla: Callable[[list[jax.Array]], jax.Array],
    arrays: Arrays,
) -> jax.Array:
    """A function of the arrays that adds up over their shards."""

    def on_shards(
        _: None, shards: list[jax.Array], splits: list[Split] | None
    ) -> tuple[list[None], jax.Array]:
        by_axes: dict[Axes, list[jax.Array]] = {}
        for i, x in enumerate(shards):
            by_axes.setdefault(sum(splits[i], ()) if splits else (), []).append(x)
        totals = [lax.psum(in_kernel(group), axes) for axes, group in by_axes.items()]
        return [None] * len(shards), marked_varying(
            sum(totals[1:], totals[0]), varying_axes(shards)
        )

    def definition(_: None, arrays: list[jax.Array]) -> tuple[list[None], jax.Array]:
        return [None] * len(arrays), on_xla(arrays)

    # Every 8-bit float is exact in float32.
    leaves = [x if x.dtype.itemsize > 1 else x.astype(jnp.float32) for _, x in arrays]
    complex_paths = [path for path, x in arrays if x.dtype.kind == "c"]
    if complex_paths:
        dispatch.fall_back(backend, f"{what} of grads{keystr(complex_paths[0])}", "it is complex.")
    if complex_paths or not leaves:
        return on_xla(leaves)
    subject = f"{what} of grads{keystr(arrays[0][0])}"
    return dispatch.call_by_leaf(backend, subject, on_shards, definition, None, leaves)[1]
