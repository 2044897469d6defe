"""What is known of a table-shaped value, and how one operation changes that."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.base.collectives import marked_varying
from jaxopt_kernels._src.base.programs import Equation
from jaxopt_kernels._src.base.pytrees import pytree, static
from jaxopt_kernels._src.rows.terms import RowTerms, flattened, joined
from jaxopt_kernels._src.sparse_grad import blame, lookups, pooling


@pytree
class Sum:
    """Some rows, plus what the named loop carries held when their iteration began."""

    rows: tuple[RowTerms, ...] = ()
    carries: tuple[object, ...] = static(default=())

    def gathered(self, like: Any) -> RowTerms:
        """The rows as one, for a table with the shape and dtype of `like`."""
        empty = jnp.zeros((0, *like.shape[1:]), like.dtype)
        parts = self.rows or [RowTerms(lax.iota(jnp.int32, 0), empty, like.shape[0])]
        return joined([dataclasses.replace(x, values=x.values.astype(like.dtype)) for x in parts])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dense:
    """A value that is not a sum of rows, with the operation and the user's line that made it so."""

    operation: str = "an input"
    line: str | None = None


@pytree
class Stack:
    """Tables on some leading axes, of which only the total is known."""

    total: Sum
    depth: int = static()
    as_one_table: Dense  # What it is if those axes turn out to be a table's own.


Account: TypeAlias = Sum | Stack | Dense


def dense(equation: Equation) -> Dense:
    return Dense(equation.primitive.name, blame.user_line(equation))


def add(equation: Equation, *accounts: Account) -> Account:
    if found := [x for x in accounts if isinstance(x, Dense)]:
        return found[0]
    depths = {x.depth if isinstance(x, Stack) else 0 for x in accounts if not _is_zero(x)}
    if len(depths) > 1:
        return dense(equation)
    sums = [x.total if isinstance(x, Stack) else x for x in accounts if not isinstance(x, Dense)]
    total = Sum(sum((x.rows for x in sums), ()), sum((x.carries for x in sums), ()))
    return _stacked(equation, total, max(depths, default=0))


def of_literal(literal: Any) -> Account:
    is_number = literal.aval.shape == () and jnp.issubdtype(literal.aval.dtype, jnp.inexact)
    return Sum() if is_number and literal.val == 0 else Dense()


def of_result(equation: Equation, args: list[Any], accounts: list[Account]) -> Account:
    """The account of one operation's result, which is a table or a stack of them."""
    name, params, shape = equation.primitive.name, equation.params, equation.outvars[0].aval.shape
    first = accounts[0] if accounts else Dense()
    if name == "add_any":
        return add(equation, *accounts)
    if name in ("reshard", "psum_invariant") and len(args) == 1:
        return _exchanged(equation, first)
    if name in ("convert_element_type", "copy", "sharding_constraint", "device_put", "pvary"):
        # A cast of the table is left out: its rows are cast once, to the parameter's dtype.
        keeps_kind = jnp.iscomplexobj(args[0]) == jnp.iscomplexobj(equation.outvars[0].aval)
        return first if keeps_kind and len(args) == 1 else dense(equation)
    if name == "broadcast_in_dim" and _is_zero(first):
        return Sum()
    if name == "reduce_sum" and isinstance(first, Stack) and max(params["axes"]) < first.depth:
        return _stacked(equation, first.total, first.depth - len(params["axes"]))
    rows, base, depth = None, first, 0
    if equation.primitive is pooling.spread_p:
        rows, base = pooling.spread_terms(*args, **params), Sum()
    elif name == "scatter-add":
        depth, unstacked = lookups.without_stack(params)
        rows = lookups.scattered_rows(shape[depth:], args[1], args[2], unstacked)
    elif name == "pad" and _is_zero(accounts[1]):
        rows, base = lookups.padded_rows(shape, args[0], params["padding_config"]), Sum()
    elif name == "dynamic_update_slice" and _is_zero(base):
        rows = lookups.updated_rows(shape, args[1], args[2:])
    if rows is None:
        return dense(equation)
    return add(equation, base, _stacked(equation, Sum((rows,)), depth))


def _stacked(equation: Equation, total: Sum, depth: int) -> Sum | Stack:
    return Stack(total, depth, dense(equation)) if depth else total


def _is_zero(account: Account) -> bool:
    return isinstance(account, Sum) and not account.rows and not account.carries


def _exchanged(equation: Equation, account: Account) -> Account:
    """The rows of a table that changes its sharding, or that is summed over devices."""
    if isinstance(account, Dense):
        return account
    if isinstance(account, Stack):
        total = _exchanged(equation, account.total)
        return dataclasses.replace(account, total=total) if isinstance(total, Sum) else total
    if equation.primitive.name == "reshard":
        return jax.reshard(account, equation.outvars[0].aval.sharding.update(spec=jax.P()))
    if account.carries:
        return dense(equation)
    axes = equation.params["axes"]

    def from_all_shards(x: jax.Array) -> jax.Array:
        return lax.all_gather(marked_varying(x[None], axes), axes, tiled=True, to="invarying")

    return Sum(tuple(flattened(jax.tree.map(from_all_shards, part)) for part in account.rows))
