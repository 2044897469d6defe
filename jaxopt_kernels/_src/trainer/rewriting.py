"""Prepares a gradient's program: its loops come to the top, and its look-ups sum in float32."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_kernels._src.base import programs
from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.programs import Equation, Program
from jaxopt_kernels._src.sparse_grad.grad import live_part
from jaxopt_kernels._src.sparse_grad.interpreter import in_context

Shapes = Collection[tuple[int, ...]]  # Of the 16-bit leaves, and of their layers.
_HOLDS_PROGRAMS = (*programs.CALLS, "cond", "scan")


def prepared(
    gradient: Callable[..., Any], leaves: list[jax.Array]
) -> tuple[Program, list[Any], Any]:
    """`live_part`, rewritten."""
    jaxpr, consts, structure = live_part(gradient, leaves)
    narrow = {x.shape[k:] for x in leaves if is_16_bit(x.dtype) for k in (0, 1)}
    if any(_hides_a_loop(x) or _sums_narrowly(narrow, x) for x in jaxpr.eqns):
        run = functools.partial(_evaluate, narrow, jaxpr, consts)
        jaxpr, consts, _ = live_part(run, leaves)
    return jaxpr, consts, structure


def _inner_equations(equation: Equation) -> list[Equation]:
    if equation.primitive.name not in _HOLDS_PROGRAMS:
        return []
    inner = equation.params.get("branches") or [programs.called_by(equation)]
    return [x for program in inner for x in programs.jaxpr_of(program).eqns]


def _hides_a_loop(equation: Equation) -> bool:
    if equation.primitive.name != "jit":
        return False
    placed = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    return not any(isinstance(x, jax.sharding.Sharding) for x in placed) and any(
        x.primitive is lax.scan_p or _hides_a_loop(x) for x in _inner_equations(equation)
    )


def _sums_narrowly(narrow: Shapes, equation: Equation) -> bool:
    """In 16 bits, the gradient of a row stops growing once it has been looked up 256 times."""
    if equation.primitive is lax.scatter_add_p:
        total = equation.outvars[0].aval
        return is_16_bit(total.dtype) and total.shape in narrow
    return bool(narrow) and any(_sums_narrowly(narrow, x) for x in _inner_equations(equation))


def _evaluate(narrow: Shapes, program: Program, consts: Sequence[Any], *args: Any) -> list[Any]:
    values, jaxpr = programs.inputs(program, args, consts), programs.jaxpr_of(program)
    for equation in jaxpr.eqns:
        with in_context(equation):
            results = _bind(narrow, equation, programs.read(values, equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return programs.read(values, jaxpr.outvars)


def _bind(narrow: Shapes, equation: Equation, args: list[Any]) -> list[Any]:
    if _hides_a_loop(equation):
        return _evaluate(narrow, programs.called_by(equation), (), *args)
    if not _sums_narrowly(narrow, equation):
        return programs.bind(equation, args)
    params = equation.params
    if equation.primitive is lax.scatter_add_p:
        total, ids, terms = args
        options = {x: params[x] for x in ("indices_are_sorted", "unique_indices", "mode")}
        numbers = params["dimension_numbers"]
        wide = lax.scatter_add(jnp.float32(total), ids, jnp.float32(terms), numbers, **options)
        return [wide.astype(total.dtype)]

    def rewritten(program: Program) -> Program:
        types = [x.aval for x in programs.jaxpr_of(program).invars]
        new = jax.make_jaxpr(functools.partial(_evaluate, narrow, program, ()))(*types)
        return new if isinstance(program, type(new)) else new.jaxpr

    (name,) = params.keys() & {"branches", "jaxpr", "call_jaxpr"}
    new = jax.tree.map(rewritten, params[name])
    return programs.bind(equation.replace(params=params | {name: new}), args)
