"""Evaluates a gradient's jaxpr, and keeps account of each table-shaped value as a sum of rows.

JAX builds a table's gradient from zeros, transposed look-ups and additions. Following those gives
its rows, with custom derivatives, `stop_gradient` and auxiliary outputs already settled by JAX.
The dense values are traced too, and are left for dead-code elimination.
"""

import dataclasses
import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxopt_kernels._src.rows.row_sparse import RowSparse, flat, padded
from jaxopt_kernels._src.sparse_grad import blame, lookups


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """Some rows, plus what the named loop carries held when their iteration began."""

    rows: tuple[RowSparse, ...] = ()
    carries: tuple[object, ...] = dataclasses.field(default=(), metadata={"static": True})

    def gathered(self, like: Any) -> RowSparse:
        """The rows as one, for a table with the shape and dtype of `like`."""
        parts = [RowSparse(*flat(part), part.num_rows) for part in self.rows]
        if not parts:
            return RowSparse(
                lax.iota(jnp.int32, 0), jnp.zeros((0, *like.shape[1:]), like.dtype), like.shape[0]
            )
        rows = functools.reduce(operator.add, parts)
        return RowSparse(rows.ids, rows.values.astype(like.dtype), rows.num_rows)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dense:
    """A value that is not a sum of rows, with the operation and the user's line that made it so."""

    operation: str = "an input"
    line: str | None = None


Account = Sum | Dense
Outputs = tuple[list[Any], list[Account]]


def _add(*accounts: Account) -> Account:
    total = Sum()
    for account in accounts:
        if isinstance(account, Dense):
            return account
        total = Sum(total.rows + account.rows, total.carries + account.carries)
    return total


def _is_zero(account: Account) -> bool:
    return isinstance(account, Sum) and not account.rows and not account.carries


def _dense(equation: Any) -> Dense:
    return Dense(equation.primitive.name, blame.user_line(equation))


class Interpreter:
    def __init__(self, table_shapes: Collection[tuple[int, ...]]) -> None:
        self.table_shapes = table_shapes

    def run(self, program: Any, args: Sequence[Any], accounts: Sequence[Account]) -> Outputs:
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        ledger = dict(zip(jaxpr.invars, accounts, strict=True))

        def read(atoms: Sequence[Any]) -> Outputs:
            return (
                [x.val if isinstance(x, Literal) else values[x] for x in atoms],
                [
                    _of_literal(x) if isinstance(x, Literal) else ledger.get(x, Dense())
                    for x in atoms
                ],
            )

        for equation in jaxpr.eqns:
            info = equation.source_info
            names = source_info_util.current_name_stack() + info.name_stack
            with (
                source_info_util.user_context(info.traceback, name_stack=names),
                equation.ctx.manager,
            ):
                results, entries = self._equation(equation, *read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
            ledger.update(zip(equation.outvars, entries, strict=True))
        return read(jaxpr.outvars)

    def _is_table(self, variable: Any) -> bool:
        aval = variable.aval
        shape = getattr(aval, "shape", None)
        return shape in self.table_shapes and jnp.issubdtype(aval.dtype, jnp.inexact)

    def _equation(self, equation: Any, args: list[Any], accounts: list[Account]) -> Outputs:
        primitive = equation.primitive
        relevant = any(map(self._is_table, equation.outvars))
        rules = {"jit": self._call, "remat2": self._call, "closed_call": self._call}
        rules |= {"cond": self._cond, "scan": self._scan}
        # lax.platform_dependent is a cond whose other branches must not be lowered.
        if relevant and primitive.name in rules and "branches_platforms" not in equation.params:
            return rules[primitive.name](equation, args, accounts)
        results = primitive.bind(*args, **primitive.get_bind_params(equation.params))
        results = list(results) if primitive.multiple_results else [results]
        account = _account(equation, args, accounts) if relevant else Dense()
        return results, [account] * len(results)

    def _call(self, equation: Any, args: list[Any], accounts: list[Account]) -> Outputs:
        program = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        if equation.params.get("differentiated") and equation.params["prevent_cse"]:
            # What checkpoint lowers to: without it XLA would reuse the forward pass's values.
            held = {i: args[i] for i, x in enumerate(equation.invars) if not self._is_table(x)}
            held = lax.optimization_barrier(held)
            args = [held.get(i, arg) for i, arg in enumerate(args)]
        results, entries = self.run(program, args, accounts)
        hidden = blame.defined_by_library(getattr(program, "jaxpr", program))
        line = blame.user_line(equation)

        def located(entry: Account) -> Account:
            if isinstance(entry, Sum) or (entry.line and (entry in accounts or not hidden)):
                return entry
            return Dense(entry.operation, line or entry.line)

        return results, list(map(located, entries))

    def _cond(self, equation: Any, args: list[Any], accounts: list[Account]) -> Outputs:
        programs, avals = equation.params["branches"], [x.aval for x in equation.outvars]

        def branch(program: Any) -> Outputs:
            results, entries = self.run(program, args[1:], accounts[1:])
            pairs = zip(entries, equation.outvars, strict=True)
            return results, [entry if self._is_table(x) else Dense() for entry, x in pairs]

        # Every branch must return as many rows as the one with the most.
        previews = [jax.eval_shape(lambda p=program: branch(p)[1]) for program in programs]
        plans = [_plan(equation, entries) for entries in zip(*previews, strict=True)]

        def equalised(program: Any) -> Outputs:
            results, entries = branch(program)
            return results, list(map(_following, plans, entries, avals))

        return lax.switch(args[0], [functools.partial(equalised, p) for p in programs])

    def _scan(self, equation: Any, args: list[Any], accounts: list[Account]) -> Outputs:
        params, body = equation.params, equation.params["jaxpr"]

        def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(x.aval.shape == aval.shape for x, aval in zip(outer, inner, strict=True))

        # The inputs are constants, carries and stacked arrays; the outputs, the last two.
        carry_count = count_unstacked(equation.outvars, body.out_avals)
        stop = count_unstacked(equation.invars, body.in_avals)
        start = stop - carry_count
        markers = [object() for _ in range(carry_count)]
        opening = [
            Sum(carries=(marker,)) if self._is_table(x) else Dense()
            for marker, x in zip(markers, equation.outvars, strict=False)
        ]

        def step(carry: Any, xs: Any) -> Any:
            known = [*accounts[:start], *opening, *[_dense(equation)] * len(xs)]
            results, entries = self.run(body, [*args[:start], *carry, *xs], known)
            return results[:carry_count], (results[carry_count:], entries[:carry_count])

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, (ys, added) = lax.scan(step, args[start:stop], args[stop:], **options)

        def closing(initial: Account, entry: Account, marker: object) -> Account:
            if isinstance(entry, Dense):
                return entry
            # Only a carry that is added to, and nothing else, is the sum of every iteration's rows.
            return (
                _add(initial, Sum(entry.rows)) if entry.carries == (marker,) else _dense(equation)
            )

        entries = list(map(closing, accounts[start:stop], added, markers))
        return [*carry, *ys], entries + [_dense(equation)] * len(ys)


def _of_literal(literal: Any) -> Account:
    is_number = literal.aval.shape == () and jnp.issubdtype(literal.aval.dtype, jnp.inexact)
    return Sum() if is_number and literal.val == 0 else Dense()


def _plan(equation: Any, branches: Sequence[Account]) -> int | Dense:
    """The number of rows that an output of `cond` needs, or why it is dense."""
    sums = [entry for entry in branches if isinstance(entry, Sum)]
    if len(sums) < len(branches):
        return next(entry for entry in branches if isinstance(entry, Dense))
    if any(entry.carries != sums[0].carries for entry in sums):
        return _dense(equation)
    return max(sum(jax.tree.leaves(part)[0].size for part in entry.rows) for entry in sums)


def _following(plan: int | Dense, entry: Account, aval: Any) -> Account:
    if isinstance(plan, Dense):
        return plan
    assert isinstance(entry, Sum)
    return Sum((padded(entry.gathered(aval), plan),) if plan else (), entry.carries)


def _exchanged(equation: Any, account: Account) -> Account:
    """The rows of a table that changes its sharding, or that is summed over devices."""
    if isinstance(account, Dense):
        return account
    if equation.primitive.name == "reshard":
        whole = equation.outvars[0].aval.sharding.update(spec=jax.P())
        return jax.reshard(account, whole)
    if account.carries:
        return _dense(equation)
    return Sum(tuple(_from_all_shards(part, equation.params["axes"]) for part in account.rows))


def _from_all_shards(part: RowSparse, axes: Any) -> RowSparse:
    def joined(x: jax.Array) -> jax.Array:
        same = tuple(a for a in axes if a not in jax.typeof(x).manual_axis_type.varying)
        return lax.all_gather(lax.pcast(x, same, to="varying"), axes, tiled=True, to="invarying")

    ids, values = map(joined, flat(part))
    return RowSparse(ids, values, part.num_rows)


def _account(equation: Any, args: list[Any], accounts: list[Account]) -> Account:
    """The account of the table-shaped result of one operation."""
    name, params, shape = equation.primitive.name, equation.params, equation.outvars[0].aval.shape
    if name == "add_any":
        return _add(*accounts)
    if name in ("reshard", "psum_invariant") and len(args) == 1:
        return _exchanged(equation, accounts[0])
    if name in ("convert_element_type", "copy", "sharding_constraint", "device_put", "pvary"):
        # A cast of the table is left out: its rows are cast once, to the parameter's dtype.
        keeps_kind = jnp.iscomplexobj(args[0]) == jnp.iscomplexobj(equation.outvars[0].aval)
        return accounts[0] if keeps_kind and len(args) == 1 else _dense(equation)
    if name == "broadcast_in_dim" and _is_zero(accounts[0]):
        return Sum()
    rows, base = None, accounts[0] if accounts else Dense()
    if name == "scatter-add":
        rows = lookups.scattered_rows(shape, args[1], args[2], params)
    elif name == "pad" and _is_zero(accounts[1]):
        rows, base = lookups.padded_rows(shape, args[0], params["padding_config"]), Sum()
    elif name == "dynamic_update_slice" and _is_zero(base):
        rows = lookups.updated_rows(shape, args[1], args[2:])
    return _dense(equation) if rows is None else _add(base, Sum((rows,)))
