"""An array that is zero but for some rows."""

import operator
from typing import Any, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.dtypes import has_no_gradient
from jaxopt_kernels._src.base.sharding import replicated
from jaxopt_kernels._src.rows import operations as row_ops

_MAX_ROWS = 2**31 - 2
Sparse = TypeVar("Sparse", bound="RowSparse")


@jax.tree_util.register_pytree_with_keys_class
class RowSparse:
    """Stands for the array of `num_rows` rows in which each `values[i]` is added to row `ids[i]`.

    Args:
        ids: Integers of any shape, in any order, with repeats. -1 and `num_rows` are padding.
            Other ids outside the table raise if they are known, and are dropped if traced.
        values: One row for each id: its shape is that of `ids` followed by that of a row.
        num_rows: The length of the table's axis 0.

    It is a pytree. It adds to another `RowSparse` or to a dense table, and scales by a scalar.
    Arithmetic on its leaves raises, since that would treat the ids as numbers.

    >>> import jaxopt_kernels as jk
    >>> grad = jk.RowSparse([2, 0, 2, -1], [1.0, 2.0, 3.0, 9.0], num_rows=3)
    >>> grad.to_dense().tolist(), grad.merge(size=2).ids.tolist()
    ([2.0, 0.0, 4.0], [0, 2])
    """

    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    def __init__(self, ids: ArrayLike, values: ArrayLike, num_rows: int) -> None:
        if not isinstance(num_rows, int | np.integer) or not 0 <= num_rows <= _MAX_ROWS:
            raise ValueError(
                f"num_rows must be a Python integer from 0 to {_MAX_ROWS}, got {num_rows!r}. "
                "Pass table.shape[0]."
            )
        self.num_rows = int(num_rows)
        checked = _checked_ids(ids, self.num_rows)
        self.values = jnp.asarray(values)
        if not jnp.issubdtype(self.values.dtype, jnp.inexact):
            raise TypeError(
                f"values must be floating point, got {self.values.dtype}. The order is "
                "RowSparse(ids, values, num_rows)."
            )
        if self.values.shape[: checked.ndim] != checked.shape:
            raise ValueError(
                f"values has shape {self.values.shape}, but must start with the shape of ids, "
                f"{checked.shape}: one row for each id."
            )
        # As PRNG keys, the ids refuse arithmetic but still pass through every transformation.
        # The offset makes zeros_like of them padding.
        words = (checked + 1).astype(jnp.uint32)
        self._opaque_ids = jax.random.wrap_key_data(
            jnp.stack([words, jnp.zeros_like(words)], -1), impl="threefry2x32"
        )

    @property
    def ids(self) -> jax.Array:
        """The row of each value, as int32."""
        if not _are_opaque(self._opaque_ids) or _is_known_true(_overwritten(self).any()):
            raise TypeError(
                "This RowSparse has lost its ids: jax.tree.map replaced them as if they were "
                "numbers. Use jk.lazy_rows around an optax transformation, or call .to_dense()."
            )
        return jax.random.key_data(self._opaque_ids)[..., 0].astype(jnp.int32) - 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        return (self.num_rows, *self.values.shape[self._opaque_ids.ndim :])

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def merge(self, size: int | None = None) -> Self:
        """The same array with ascending, distinct ids, followed by zero rows with id `num_rows`.

        Sums are taken and returned in float32 or wider. `size` is the number of rows returned, by
        default the number of ids. If the distinct ids do not fit, it raises; when they are traced,
        every value becomes NaN instead.
        """
        ids, values = merged(self)
        if size is None:
            return type(self)(ids, values, self.num_rows)
        if operator.index(size) < min(len(ids), 1):
            raise ValueError(f"size must be at least 1, got {size}.")
        if size < len(ids):
            overflows = ids[size] < self.num_rows
            if _is_known_true(overflows):
                raise ValueError(
                    f"size is {size}, but there are {(ids < self.num_rows).sum()} distinct ids. "
                    "Pass a larger size, or none."
                )
            values = _nan_where(overflows, values)
        return padded(type(self)(ids[:size], values[:size], self.num_rows), size)

    def to_dense(self) -> jax.Array:
        """The dense array, in the values' dtype. Repeated ids are summed in float32 or wider."""
        return jnp.zeros(self.shape, self.dtype) + self

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int) and other == 0:  # Where Python's sum starts.
            return self
        if not isinstance(other, RowSparse):
            other = jnp.asarray(other)
        if other.shape != self.shape:
            raise ValueError(
                f"Cannot add shape {other.shape} to a RowSparse of shape {self.shape}: the shapes "
                "must match. To broadcast, call .to_dense() first."
            )
        if isinstance(other, RowSparse):
            ids, values = map(jnp.concatenate, zip(flat(self), flat(other), strict=True))
            return type(self)(ids, values, self.num_rows)
        if not jnp.issubdtype(other.dtype, jnp.inexact) or (
            jnp.iscomplexobj(self.values) and not jnp.iscomplexobj(other)
        ):
            raise TypeError(
                f"A table keeps its dtype when a RowSparse is added to it, and {other.dtype} "
                f"cannot hold {self.dtype}. Cast the table first."
            )
        return row_ops.add(other, *flat(self))

    __radd__ = __add__

    def __neg__(self) -> Self:
        return with_values(self, -self.values)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mul__(self, factor: ArrayLike) -> Self:
        return with_values(self, self.values * _scalar(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return with_values(self, self.values / _scalar(divisor))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A RowSparse is not an array. Call .to_dense(), or use .ids and .values.")

    def __repr__(self) -> str:
        ids = self.ids if _are_opaque(self._opaque_ids) else self._opaque_ids
        return f"RowSparse(ids={ids!r}, values={self.values!r}, num_rows={self.num_rows})"

    def tree_flatten_with_keys(self) -> tuple[Any, int]:
        key = jax.tree_util.GetAttrKey
        return ((key("ids"), self._opaque_ids), (key("values"), self.values)), self.num_rows

    @classmethod
    def tree_unflatten(cls, num_rows: int, leaves: Any) -> Self:
        self = object.__new__(cls)
        (self._opaque_ids, self.values), self.num_rows = leaves, num_rows
        return self


def is_sparse(node: object) -> bool:
    return isinstance(node, RowSparse)


def with_values(sparse: Sparse, values: jax.Array) -> Sparse:
    return sparse.tree_unflatten(sparse.num_rows, (sparse._opaque_ids, values))


def flat(sparse: RowSparse) -> tuple[jax.Array, jax.Array]:
    """A vector of ids in which all padding is `num_rows`, and the values with one row for each."""
    # Any shard of a batch may name any row, so this is where explicitly sharded ones meet.
    ids, values, lost = map(replicated, (sparse.ids, sparse.values, _overwritten(sparse)))
    values = jnp.reshape(values, (ids.size, *sparse.shape[1:]))
    lost = jnp.expand_dims(lost.ravel(), range(1, values.ndim))
    values = _nan_where(lost, values)
    return jnp.where(ids < 0, sparse.num_rows, ids).ravel(), values


def merged(sparse: RowSparse, backend: str = "xla") -> tuple[jax.Array, jax.Array]:
    """The ids and values of `sparse.merge()`."""
    return row_ops.merge(*flat(sparse), sparse.num_rows, backend)


def nonzero_part(leaf: Any, backend: str) -> jax.Array:
    """An array with the nonzero elements of a dense or sparse leaf, for norms and checks."""
    if has_no_gradient(leaf):
        return jnp.zeros(0, jnp.float32)
    return merged(leaf, backend)[1] if is_sparse(leaf) else jnp.asarray(leaf)


def padded(sparse: Sparse, size: int) -> Sparse:
    """The same array with exactly `size` ids."""
    ids, values = flat(sparse)
    extra = [(0, size - len(ids))]
    ids = jnp.pad(ids, extra, constant_values=sparse.num_rows)
    return type(sparse)(ids, jnp.pad(values, extra + [(0, 0)] * (values.ndim - 1)), sparse.num_rows)


def _are_opaque(ids: Any) -> bool:
    return isinstance(ids, jax.Array) and jnp.issubdtype(ids.dtype, jax.dtypes.prng_key)


def _overwritten(sparse: RowSparse) -> jax.Array:
    """The second word of an id is 0, unless something like ones_like has filled it."""
    return jax.random.key_data(sparse._opaque_ids)[..., 1] != 0


def _nan_where(fault: jax.Array, values: jax.Array) -> jax.Array:
    """A traced fault cannot raise. A known one has, and `jax.debug_nans` objects to any NaN."""
    return jnp.where(fault, jnp.nan, values) if isinstance(fault, jax.core.Tracer) else values


def _is_known_true(flag: jax.Array) -> bool:
    return not isinstance(flag, jax.core.Tracer) and bool(flag)


def _checked_ids(ids: Any, num_rows: int) -> jax.Array:
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(ids))
    # Known ids are checked in NumPy, where 64 bits have not yet been cut to 32.
    ids = jnp.asarray(ids) if traced else np.asarray(ids)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids must be integers, got {ids.dtype}. Cast them with .astype(int).")
    if traced:
        narrow = ids.astype(jnp.int32)
        exact = (narrow.astype(ids.dtype) == ids) & ((narrow < 0) == (ids < 0))
        return jnp.where(exact & (narrow >= -1) & (narrow < num_rows), narrow, num_rows)
    if (outside := ids[(ids < -1) | (ids > num_rows)]).size:
        raise ValueError(
            f"ids holds {outside[0]}, which is outside a table of {num_rows} rows. Ids are never "
            f"wrapped: use 0 to {num_rows - 1}, and -1 for padding."
        )
    return jnp.asarray(ids.astype(np.int32))


def _scalar(value: Any) -> Any:
    if is_sparse(value) or jnp.shape(value) != ():
        raise TypeError(
            f"A RowSparse scales by a scalar only, got shape {value.shape}. Use jk.lazy_rows "
            "around an optax transformation, or call .to_dense()."
        )
    return value
