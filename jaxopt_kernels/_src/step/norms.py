"""One pass over all gradients: whether they are finite, their norm, and how to clip them."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import keystr

from jaxopt_kernels._src.backend import cuda, dispatch, library
from jaxopt_kernels._src.base.arguments import as_dtype
from jaxopt_kernels._src.base.collectives import (
    any_shard,
    marked_varying,
    require_axis_name,
    split_axes,
    varying_axes,
)
from jaxopt_kernels._src.base.dtypes import compute_dtype, has_no_gradient, real_dtype
from jaxopt_kernels._src.base.numerics import sqrt, square
from jaxopt_kernels._src.base.types import Axes, AxisName, Path, PyTree, Scalar, Split
from jaxopt_kernels._src.rows import kernels as row_kernels
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.row_sparse import is_sparse, terms_of
from jaxopt_kernels._src.rows.terms import RowTerms

# The nonzero elements of each leaf, by the path that an error should name.
Arrays: TypeAlias = list[tuple[Path, jax.Array | RowTerms]]
# A huge norm is shrunk by this first, or the factor that clips it would be flushed to zero.
_SHRINK = 2.0**-60


def nonzero_parts(tree: PyTree) -> Arrays:
    return [
        (path, terms_of(x) if is_sparse(x) else jnp.asarray(x))
        for path, x in jax.tree.leaves_with_path(tree, is_sparse)
        if not has_no_gradient(x)
    ]


def all_finite(tree: PyTree, *, axis_name: AxisName = None) -> jax.Array:
    """Whether no leaf holds an inf or a NaN. This is the check of `skip_nonfinite`.

    Args:
        tree: A pytree of arrays and `RowSparse`s.
        axis_name: The mapped axis over which leaves are split. All its shards get one answer.
            With (), each gets its own.

    Returns:
        A boolean scalar.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> bool(jk.all_finite({"w": jnp.array([1.0, jnp.inf])}))
    False
    """
    return ~any_shard(finds_nonfinite(tree, axis_name, "all_finite", "auto"), axis_name)


def finds_nonfinite(tree: PyTree, axis_name: AxisName, owner: str, backend: str) -> jax.Array:
    """`owner`'s finite check of a whole tree. Each shard gets its own answer."""
    arrays = nonzero_parts(tree)
    require_whole(arrays, axis_name, owner, "The finite check")
    return any_nonfinite(arrays, backend)


def require_whole(arrays: Arrays, axis_name: AxisName, owner: str, what: str) -> None:
    """Refuses split leaves, unless `owner` was given an `axis_name`."""
    for path, x in arrays if jax.sharding.get_abstract_mesh().manual_axes else ():
        require_axis_name(axis_name, owner, f"{what} of grads{keystr(path)}", x)


def any_nonfinite(arrays: Arrays, backend: str) -> jax.Array:
    def on_xla(arrays: list[jax.Array]) -> jax.Array:
        flags = [jnp.isfinite(x).all() for x in arrays]
        return jnp.int32(~functools.reduce(jnp.logical_and, flags, jnp.asarray(True)))

    def in_kernel(arrays: list[jax.Array]) -> jax.Array:
        result = jax.ShapeDtypeStruct((), bool)
        return jnp.int32(~library.call("jk_all_finite", arrays, [result], work=_work(arrays))[0])

    def of_tables(tables: list[RowTerms]) -> jax.Array:
        dtype = compute_dtype(*{x.dtype for x in tables})
        return jnp.int32(~jnp.isfinite(row_kernels.merged_squares(tables, _tiny(dtype), dtype)[1]))

    floats = [
        (path, lax.stop_gradient(x)) for path, x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)
    ]
    return _total(backend, "the finite check", _Sum(on_xla, in_kernel, of_tables), floats) > 0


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
            "jk_sum_squares",
            arrays,
            [result],
            numbers={"shrink": tiny},
            dtype=dtype,
            work=_work(arrays),
        )[0]

    of_tables = functools.partial(row_kernels.merged_squares, shrink=tiny, dtype=dtype)
    by_axes: dict[Axes, Arrays] = {} if arrays else {(): []}
    for path, x in arrays:
        if isinstance(x, jax.Array) and not jnp.issubdtype(x.dtype, jnp.inexact):
            x = x.astype(dtype)
        by_axes.setdefault(split_axes(axis_name, x), []).append((path, x))
    totals = [
        lax.psum(_total(backend, "the norm", _Sum(on_xla, in_kernel, of_tables), group), axes)
        for axes, group in by_axes.items()
    ]
    return Norm(*sum(totals[1:], totals[0]))


def squared(tree: PyTree, axis_name: AxisName) -> jax.Array:
    return norm_of(nonzero_parts(tree), axis_name, "auto").plain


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


def _work(arrays: list[jax.Array]) -> cuda.Work:
    return cuda.Work(sizes=[x.size for x in arrays], sums=2)


def _tiny(dtype: np.dtype) -> float:
    return 2.0 ** (-3 * jnp.finfo(dtype).maxexp // 4)


class _Sum(NamedTuple):
    """A function of arrays that adds up over them and over their shards, and its two kernels."""

    on_xla: Callable[[list[jax.Array]], jax.Array]
    in_kernel: Callable[[list[jax.Array]], jax.Array]
    of_tables: Callable[[list[RowTerms]], jax.Array]


def _total(backend: str, what: str, function: _Sum, arrays: Arrays) -> jax.Array:
    on_xla, in_kernel, of_tables = function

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

    def of_merged(tables: list[RowTerms]) -> jax.Array:
        return on_xla([rows.merge(x, "xla")[1] for x in tables])

    # Every 8-bit float is exact in float32.
    leaves = jax.tree.map(
        lambda x: x if x.dtype.itemsize > 1 else x.astype(jnp.float32), [x for _, x in arrays]
    )
    subject = f"{what} of grads{keystr(arrays[0][0])}" if arrays else what
    if complex_paths := [path for path, x in arrays if x.dtype.kind == "c"]:
        dispatch.fall_back(backend, f"{what} of grads{keystr(complex_paths[0])}", "it is complex.")
        backend = "xla"
    dense = [x for x in leaves if not isinstance(x, RowTerms)]
    totals = (
        [dispatch.call_by_leaf(backend, subject, on_shards, definition, None, dense)[1]]
        if dense
        else []
    )
    if tables := [x for x in leaves if isinstance(x, RowTerms)]:
        totals.append(dispatch.call_replicated(backend, subject, of_tables, of_merged, tables))
    return sum(totals[1:], totals[0]) if totals else on_xla([])
