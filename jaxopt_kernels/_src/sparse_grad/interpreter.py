"""Evaluates a gradient's jaxpr, and keeps account of each table-shaped value as a sum of rows.

JAX builds a table's gradient from zeros, transposed look-ups and additions. Following those gives
its rows, with custom derivatives, `stop_gradient` and auxiliary outputs already settled by JAX.
The dense values are traced too, and are left for dead-code elimination.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxopt_kernels._src.base import programs
from jaxopt_kernels._src.base.programs import Equation, Program
from jaxopt_kernels._src.rows.terms import flattened, padded
from jaxopt_kernels._src.sparse_grad import accounts as books
from jaxopt_kernels._src.sparse_grad import blame
from jaxopt_kernels._src.sparse_grad.accounts import Account, Dense, Stack, Sum

Outputs: TypeAlias = tuple[list[Any], list[Account]]
# JAX finds what it has compiled by the identity of a jaxpr, so each program is interpreted once.
_TRACED: weakref.WeakKeyDictionary[Program, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def in_context(equation: Equation) -> Iterator[None]:
    """What is traced here keeps the equation's source line and name, for errors and profiles."""
    info = equation.source_info
    names = source_info_util.current_name_stack() + info.name_stack
    with source_info_util.user_context(info.traceback, name_stack=names), equation.ctx.manager:
        yield


def run_once(interpreter: Any, program: Program, *args: Any) -> Any:
    """`interpreter.run`, which is traced once for a program and its arguments' types."""
    leaves, structure = jax.tree.flatten(args)
    key = interpreter, structure, tuple(map(jax.typeof, leaves))
    known = _TRACED.setdefault(program, {})
    if key not in known:
        run = functools.partial(interpreter.run, program)
        traced, shapes = jax.make_jaxpr(run, return_shape=True)(*args)
        known[key] = traced, jax.tree.structure(shapes)
    traced, results = known[key]
    return results.unflatten(jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *leaves))


@dataclasses.dataclass(frozen=True)
class Interpreter:
    table_shapes: frozenset[tuple[int, ...]]
    # If False, an index of -1 stays so, and does not become the last one. Only ids are then of use.
    wraps: bool = True

    def run(self, program: Program, args: Sequence[Any], accounts: Sequence[Account]) -> Outputs:
        jaxpr = programs.jaxpr_of(program)
        values = programs.inputs(program, args)
        ledger = dict(zip(jaxpr.invars, accounts, strict=True))

        def read(atoms: Sequence[Any]) -> Outputs:
            return (
                [x.val if isinstance(x, Literal) else values[x] for x in atoms],
                [
                    books.of_literal(x) if isinstance(x, Literal) else ledger.get(x, Dense())
                    for x in atoms
                ],
            )

        for equation in jaxpr.eqns:
            with in_context(equation):
                results, entries = self._equation(equation, *read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
            ledger.update(zip(equation.outvars, entries, strict=True))
        return read(jaxpr.outvars)

    def _is_table(self, variable: Any, *, or_stack: bool = False) -> bool:
        shape = getattr(variable.aval, "shape", ())
        ends = (shape[depth:] for depth in range(len(shape) if or_stack else 1))
        return not self.table_shapes.isdisjoint(ends) and jnp.issubdtype(
            variable.aval.dtype, jnp.inexact
        )

    def _gives_table(self, equation: Equation) -> bool:
        return any(self._is_table(x, or_stack=True) for x in equation.outvars)

    def _equation(self, equation: Equation, args: list[Any], accounts: list[Account]) -> Outputs:
        name = equation.primitive.name
        # A call that only reads a table is opened too, so that each look-up can be seen.
        if name in programs.CALLS and (
            self._gives_table(equation)
            or not self.wraps
            or any(map(self._is_table, equation.invars))
        ):
            return self._call(equation, args, accounts)
        if name not in ("cond", "scan", "while"):
            return self._primitive(equation, args, accounts)
        interpret = self._primitive
        # lax.platform_dependent is a cond whose other branches must not be lowered.
        if "branches_platforms" not in equation.params and (
            not self.wraps or any(map(self._is_table, equation.outvars))
        ):
            interpret = {"cond": self._cond, "scan": self._scan}.get(name, interpret)
        # Outside a jit, dead-code elimination would give it a new jaxpr to compile each time.
        return jax.jit(functools.partial(interpret, equation))(args, accounts)

    def _primitive(self, equation: Equation, args: list[Any], accounts: list[Account]) -> Outputs:
        results = programs.bind(equation, args)
        selects = not self.wraps and equation.primitive.name == "select_n"
        if selects and jnp.issubdtype(results[0].dtype, jnp.signedinteger):
            results = [jnp.where(args[1] == -1, -1, results[0]).astype(results[0].dtype)]
        relevant = self._gives_table(equation)
        account = books.of_result(equation, args, accounts) if relevant else Dense()
        return results, [account] * len(results)

    def _call(self, equation: Equation, args: list[Any], accounts: list[Account]) -> Outputs:
        program = programs.called_by(equation)
        if equation.params.get("differentiated") and equation.params["prevent_cse"]:
            # What checkpoint lowers to: without it XLA would reuse the forward pass's values.
            held = {i: args[i] for i, x in enumerate(equation.invars) if not self._is_table(x)}
            held = lax.optimization_barrier(held)
            args = [held.get(i, arg) for i, arg in enumerate(args)]
        results, entries = run_once(self, program, args, accounts)
        hidden = blame.defined_by_library(programs.jaxpr_of(program))
        line = blame.user_line(equation)

        def located(entry: Dense) -> Dense:
            is_given = any(isinstance(x, Dense) and x == entry for x in accounts)
            if entry.line and (is_given or not hidden):
                return entry
            return Dense(entry.operation, line or entry.line)

        def relocated(entry: Account) -> Account:
            if isinstance(entry, Stack):
                return dataclasses.replace(entry, as_one_table=located(entry.as_one_table))
            return located(entry) if isinstance(entry, Dense) else entry

        return results, list(map(relocated, entries))

    def _cond(self, equation: Equation, args: list[Any], accounts: list[Account]) -> Outputs:
        branches, avals = equation.params["branches"], [x.aval for x in equation.outvars]

        def branch(program: Program) -> Outputs:
            results, entries = run_once(self, program, args[1:], accounts[1:])
            pairs = zip(entries, equation.outvars, strict=True)
            return results, [entry if self._is_table(x) else Dense() for entry, x in pairs]

        # Every branch must return as many rows as the one with the most.
        previews = [jax.eval_shape(lambda p=program: branch(p)[1]) for program in branches]
        plans = [_plan(equation, entries) for entries in zip(*previews, strict=True)]

        def equalised(program: Program) -> Outputs:
            results, entries = branch(program)
            return results, list(map(_following, plans, entries, avals))

        return lax.switch(args[0], [functools.partial(equalised, p) for p in branches])

    def _scan(self, equation: Equation, args: list[Any], accounts: list[Account]) -> Outputs:
        body, dense = equation.params["jaxpr"], books.dense(equation)
        start, stop = programs.carry_span(equation)
        carry_count = stop - start
        markers = [object() for _ in range(carry_count)]
        opening = [
            Sum(carries=(marker,)) if self._is_table(x) else Dense()
            for marker, x in zip(markers, equation.outvars, strict=False)
        ]

        def step(carry: Any, xs: Any) -> Any:
            known = [*accounts[:start], *opening, *[dense] * len(xs)]
            results, entries = self.run(body, [*args[:start], *carry, *xs], known)
            return results[:carry_count], (results[carry_count:], entries[:carry_count])

        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        carry, (ys, added) = lax.scan(step, args[start:stop], args[stop:], **options)

        def closing(initial: Account, entry: Account, marker: object) -> Account:
            if isinstance(entry, Dense):
                return entry
            # Only a carry that is added to, and nothing else, is the sum of every iteration's rows.
            if isinstance(entry, Stack) or entry.carries != (marker,):
                return dense
            return books.add(equation, initial, Sum(tuple(map(flattened, entry.rows))))

        entries = list(map(closing, accounts[start:stop], added, markers))
        return [*carry, *ys], entries + [dense] * len(ys)


def _plan(equation: Equation, branches: Sequence[Account]) -> int | Dense:
    """The number of rows that an output of `cond` needs, or why it is dense."""
    sums = [entry for entry in branches if isinstance(entry, Sum)]
    if len(sums) < len(branches) or any(entry.carries != sums[0].carries for entry in sums):
        return next((x for x in branches if isinstance(x, Dense)), books.dense(equation))
    return max(sum(jax.tree.leaves(part)[0].size for part in entry.rows) for entry in sums)


def _following(plan: int | Dense, entry: Account, aval: Any) -> Account:
    if isinstance(plan, Dense):
        return plan
    assert isinstance(entry, Sum)
    return Sum((padded(entry.gathered(aval), plan),) if plan else (), entry.carries)
