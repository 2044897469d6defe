"""An array that is zero but for some rows."""

import copy
import dataclasses
import enum
import operator
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base.sharding import replicated
from jaxopt_kernels._src.base.types import Path, PyTree
from jaxopt_kernels._src.rows import operations as row_ops
from jaxopt_kernels._src.rows.ids import are_hidden, checked_ids, hidden, revealed
from jaxopt_kernels._src.rows.terms import RowTerms, flattened, joined, padded

_MAX_ROWS = 2**31 - 2
CHANGED_AFTER_CATCHING_UP = (
    "A stage that follows lazy_rows with catch_up changes a table's update, or a jit or cond hides "
    "it. Idle rows catch up without that stage, so it must come last. Scale or freeze a table by "
    "the optimizer's learning_rate or lr_scale, and mask other stages off it."
)
NARROW_TABLE = (
    "lazy_rows steps a 16-bit table by another library's transformation, so small steps would be "
    "lost. Wrap the transformation in jk.mixed_precision, which runs it in float32."
)


class Mark(enum.Flag):
    """What the next stage must know of an update. One that is rebuilt from its leaves has none."""

    FINAL = enum.auto()  # Its table catches up, so it may only be applied.
    PARTIAL = enum.auto()  # The dense update would not be zero in the other rows.
    UNROUNDED = enum.auto()  # It is for a 16-bit table, whose rounding nothing has allowed for.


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
    # Until it is rebuilt from its leaves, its ids need not be read back and checked.
    _given_ids: jax.Array | None = None
    # The terms that it was made from, and its leaves at that time.
    _origin: tuple[RowTerms, list[jax.Array]] | None = None
    _marks = Mark(0)

    def __init__(self, ids: ArrayLike, values: ArrayLike, num_rows: int) -> None:
        if not isinstance(num_rows, int | np.integer) or not 0 <= num_rows <= _MAX_ROWS:
            raise ValueError(
                f"num_rows must be a Python integer from 0 to {_MAX_ROWS}, got {num_rows!r}. "
                "Pass table.shape[0]."
            )
        self.num_rows = int(num_rows)
        checked = checked_ids(ids, self.num_rows)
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
        self._set_ids(checked)

    def _set_ids(self, ids: jax.Array) -> None:
        # The offset makes zeros_like of them padding.
        self._opaque_ids, self._given_ids = hidden(ids + 1), ids

    def _ids_and_faults(self) -> tuple[jax.Array, jax.Array | None]:
        """The second word of an id is 0, unless something like ones_like has filled it."""
        if self._given_ids is not None:
            return self._given_ids, None
        if are_hidden(self._opaque_ids):
            ids, filled = revealed(self._opaque_ids)
            if not _is_known_true((filled != 0).any()):
                return ids - 1, filled != 0
        raise TypeError(
            "This RowSparse has lost its ids: jax.tree.map replaced them as if they were "
            "numbers. Use jk.lazy_rows around an optax transformation, or call .to_dense()."
        )

    def _terms(self) -> RowTerms:
        ids, lost = self._ids_and_faults()
        values = self.values
        if lost is not None:
            ids, lost, values = map(replicated, (ids, lost, values))
            values = _nan_where(jnp.expand_dims(lost, range(ids.ndim, values.ndim)), values)
        return RowTerms(ids, values, self.num_rows)

    def _mapped(self, linear: Callable[[jax.Array], jax.Array]) -> Self:
        refuse_final(self)
        new = copy.copy(self)
        new.values = linear(self.values)
        return new

    @property
    def ids(self) -> jax.Array:
        """The row of each value, as int32."""
        return self._ids_and_faults()[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        return (self.num_rows, *self.values.shape[self._opaque_ids.ndim :])

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def merge(self, size: int | None = None) -> "RowSparse":
        """The same array with ascending, distinct ids, followed by zero rows with id `num_rows`.

        Sums are taken and returned in float32 or wider. `size` is the number of rows returned, by
        default the number of ids. If the distinct ids do not fit, it raises; when they are traced,
        every value becomes NaN instead.
        """
        ids, values = merged(self)
        size = self._opaque_ids.size if size is None else operator.index(size)
        if size < min(self._opaque_ids.size, 1):
            raise ValueError(f"size must be at least 1, got {size}.")
        if size < len(ids):
            overflows = ids[size] < self.num_rows
            if _is_known_true(overflows):
                raise ValueError(
                    f"size is {size}, but there are {(ids < self.num_rows).sum()} distinct ids. "
                    "Pass a larger size, or none."
                )
            values = _nan_where(overflows, values)
        return self._like(padded(RowTerms(ids[:size], values[:size], self.num_rows), size))

    def _like(self, terms: RowTerms) -> "RowSparse":
        if terms.sources is not None or isinstance(self, _Factored):
            return from_terms(terms)
        assert terms.ids is not None
        return type(self)(terms.ids, terms.values, self.num_rows)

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
            return self._like(joined([terms_of(self), terms_of(other)]))
        if not jnp.issubdtype(other.dtype, jnp.inexact) or (
            self.dtype.kind == "c" and not jnp.iscomplexobj(other)
        ):
            raise TypeError(
                f"A table keeps its dtype when a RowSparse is added to it, and {other.dtype} "
                f"cannot hold {self.dtype}. Cast the table first."
            )
        if Mark.UNROUNDED in self._marks and other.dtype.itemsize < 4:
            raise TypeError(NARROW_TABLE)
        return row_ops.add(other, terms_of(self))

    __radd__ = __add__

    def __neg__(self) -> Self:
        return self._mapped(operator.neg)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mul__(self, factor: ArrayLike) -> Self:
        return self._mapped(lambda x: x * _scalar(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return self._mapped(lambda x: x / _scalar(divisor))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A RowSparse is not an array. Call .to_dense(), or use .ids and .values.")

    def __repr__(self) -> str:
        ids = self.ids if are_hidden(self._opaque_ids) else self._opaque_ids
        return f"RowSparse(ids={ids!r}, values={self.values!r}, num_rows={self.num_rows})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        key = jax.tree_util.GetAttrKey
        return ((key("ids"), self._opaque_ids), (key("values"), self.values)), self.num_rows

    @classmethod
    def tree_unflatten(cls, num_rows: Any, leaves: Any) -> Self:
        self = object.__new__(cls)
        (self._opaque_ids, self.values), self.num_rows = leaves, num_rows
        return self


@jax.tree_util.register_pytree_with_keys_class
class _Factored(RowSparse):
    """The gradient of bags: a row for each bag, and for each id its bag and its weight.

    Those two are hidden as the ids are, so code that scales every float leaf scales it once. All
    leaves have a leading axis, so that joining two along it keeps their bags apart.
    """

    def __init__(self, terms: RowTerms) -> None:
        assert terms.ids is not None and terms.sources is not None
        self.num_rows, self._is_weighted = terms.num_rows, terms.weights is not None
        self._set_ids(terms.ids[None])
        bits = None if terms.weights is None else _weight_bits(terms.weights)[None]
        self._shares, self._pooled = hidden(terms.sources[None], bits), terms.values[None]

    def _terms(self) -> RowTerms:
        (ids, lost), (sources, bits) = self._ids_and_faults(), revealed(self._shares)
        weights = lax.bitcast_convert_type(bits, jnp.float32) if self._is_weighted else None
        pooled = self._pooled if lost is None else _nan_where(lost.any(), self._pooled)
        return RowTerms(ids, pooled, self.num_rows, sources, weights)

    def _mapped(self, linear: Callable[[jax.Array], jax.Array]) -> Self:
        new = copy.copy(self)
        new._pooled = linear(self._pooled)
        return new

    @property
    def ids(self) -> jax.Array:
        return lax.collapse(super().ids, -2)

    @property
    def values(self) -> jax.Array:  # type: ignore[override]
        terms = terms_of(self)
        assert terms.ids is not None
        listed = jnp.expand_dims(terms.ids < self.num_rows, range(1, terms.values.ndim))
        values = jnp.where(listed, terms.unfactored().values, 0)
        return values.reshape(*self.ids.shape, *self.shape[1:])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.num_rows, *self._pooled.shape[self._opaque_ids.ndim :])

    @property
    def dtype(self) -> np.dtype:
        return self._pooled.dtype

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        leaves = {"ids": self._opaque_ids, "bags": self._shares, "pooled": self._pooled}
        keyed = [(jax.tree_util.GetAttrKey(name), x) for name, x in leaves.items()]
        return keyed, (self.num_rows, self._is_weighted)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        self = object.__new__(cls)
        self._opaque_ids, self._shares, self._pooled = leaves
        self.num_rows, self._is_weighted = static
        return self


@jax.custom_jvp
def _weight_bits(weights: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(weights, jnp.uint32)


@_weight_bits.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "The row-sparse gradient of an embedding_bag cannot itself be differentiated by the bag's "
        "weights. For that second derivative, pool by hand: "
        "(table[ids] * weights[..., None]).sum(-2)."
    )


def is_sparse(node: object) -> bool:
    return isinstance(node, RowSparse)


def by_path(tree: PyTree) -> dict[Path, PyTree]:
    return dict(jax.tree.leaves_with_path(tree, is_sparse))


def mapped(sparse: RowSparse, linear: Callable[[jax.Array], jax.Array]) -> RowSparse:
    """The same rows, with a function such as a scaling or a cast applied to their values."""
    return sparse._mapped(linear)


def marks_of(node: object) -> Mark:
    return node._marks if isinstance(node, RowSparse) else Mark(0)


def mark(node: object, marks: Mark) -> None:
    if isinstance(node, RowSparse):
        node._marks |= marks


def with_rows(sparse: RowSparse, ids: jax.Array, values: jax.Array) -> RowSparse:
    """The same update, rounded or skipped."""
    new = RowSparse(ids, values, sparse.num_rows)
    mark(new, sparse._marks & ~Mark.UNROUNDED)
    return new


def refuse_final(tree: object) -> None:
    if any(Mark.FINAL in marks_of(x) for x in jax.tree.leaves(tree, is_sparse)):
        raise ValueError(CHANGED_AFTER_CATCHING_UP)


def terms_of(sparse: RowSparse) -> RowTerms:
    """Its terms, in which all padding is `num_rows`."""
    terms = flattened(sparse._terms())
    assert terms.ids is not None
    ids = lax.select(terms.ids < 0, lax.full_like(terms.ids, terms.num_rows), terms.ids)
    return dataclasses.replace(terms, ids=ids)


def for_step(sparse: RowSparse) -> RowTerms:
    """Its terms, in the form that is cheapest to merge."""
    if sparse._origin is not None:
        terms, leaves = sparse._origin
        if all(map(operator.is_, leaves, jax.tree.leaves(sparse))):
            return terms
    return terms_of(sparse)


def from_untidy(terms: RowTerms, in_place: RowTerms) -> RowSparse:
    """From terms with any ids. A step that gets the result as it is reads `in_place` instead."""
    assert terms.ids is not None
    listed, values = (terms.ids >= 0) & (terms.ids < terms.num_rows), terms.values
    if terms.sources is None:  # optax's finite checks look at the padding's values too.
        values = jnp.where(jnp.expand_dims(listed, range(1, values.ndim)), values, 0)
    ids = jnp.where(listed, terms.ids, -1)
    sparse = from_terms(dataclasses.replace(terms, ids=ids, values=values))
    if isinstance(values, jax.core.Tracer):
        sparse._origin = in_place, jax.tree.leaves(sparse)
    return sparse


def from_terms(terms: RowTerms) -> RowSparse:
    """Their ids must lie between -1 and `num_rows`."""
    if terms.sources is not None:
        return _Factored(terms)
    assert terms.ids is not None
    sparse = RowSparse.tree_unflatten(terms.num_rows, (None, terms.values))
    sparse._set_ids(terms.ids)
    return sparse


def merged(sparse: RowSparse, backend: str = "xla") -> tuple[jax.Array, jax.Array]:
    """The ids and values of `sparse.merge()`, but never more of them than the table has rows."""
    return row_ops.merge(terms_of(sparse), backend)


def _nan_where(fault: jax.Array, values: jax.Array) -> jax.Array:
    """A traced fault cannot raise. A known one has, and `jax.debug_nans` objects to any NaN."""
    return jnp.where(fault, jnp.nan, values) if isinstance(fault, jax.core.Tracer) else values


def _is_known_true(flag: jax.Array) -> bool:
    return not isinstance(flag, jax.core.Tracer) and bool(flag)


def _scalar(value: Any) -> Any:
    if is_sparse(value) or jnp.shape(value) != ():
        raise TypeError(
            f"A RowSparse scales by a scalar only, got shape {value.shape}. Use jk.lazy_rows "
            "around an optax transformation, or call .to_dense()."
        )
    return value
