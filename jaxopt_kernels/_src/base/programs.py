"""Reading jaxprs, for the parts of the library that interpret one."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from jax.extend.core import Literal

Program: TypeAlias = Any  # A jaxpr, closed or not.
Equation: TypeAlias = Any
CALLS = ("jit", "remat2", "closed_call", "eval_jaxpr")
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def jaxpr_of(program: Program) -> Program:
    return getattr(program, "jaxpr", program)


def called_by(equation: Equation) -> Program:
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def inputs(program: Program, args: Sequence[Any], consts: Sequence[Any] = ()) -> dict[Any, Any]:
    """The value of each variable that the program starts with."""
    jaxpr, consts = jaxpr_of(program), consts or getattr(program, "consts", ())
    return dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))


def read(values: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [x.val if isinstance(x, Literal) else values[x] for x in atoms]


def bind(equation: Equation, args: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*args, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def carry_span(scan: Equation) -> tuple[int, int]:
    """Where the carries start and stop among a scan's inputs."""
    body = scan.params["jaxpr"]

    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.shape == aval.shape for x, aval in zip(outer, inner, strict=True))

    # The inputs are constants, carries and stacked arrays; the outputs, the last two.
    stop = count_unstacked(scan.invars, body.in_avals)
    return stop - count_unstacked(scan.outvars, body.out_avals), stop
