"""Counting how often a function applies each batch norm layer.

Its results cannot show that: two batches that are blended in look like one, at a higher rate. So
each running variance is followed through the traced program, and what is added to it is counted.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from jaxopt_kernels._src.base import programs
from jaxopt_kernels._src.base.programs import Program

# For each running variance that a value is made from, the number of batches blended into it.
Counts = dict[int, int]
# Past one of these, a variance serves to normalize.
_ROOTS = ("sqrt", "rsqrt", "pow")


def layers_applied_once(
    update: Callable[[list[jax.Array]], list[jax.Array]], variances: Mapping[str, jax.Array]
) -> set[str]:
    """The layers that `update` blends one batch into. Raises for a layer that gets several.

    `variances` has each layer's by its name, and `update` maps a list of them to the new ones.
    """
    inputs = list(variances.values())
    # What it does on the host, such as splitting a key or reading its batch, must not be traced.
    program = jax.make_jaxpr(jax.ensure_compile_time_eval()(update))(inputs)
    results = _follow(program, [{i: 0} for i in range(len(inputs))])
    counts = {name: results[i].get(i, 0) for i, name in enumerate(variances)}
    for name, count in counts.items():
        if count > 1:
            raise ValueError(
                f"The layer of {name} is applied more than once in a pass, so its inputs cannot be "
                "told apart. Apply it once, and pass its inputs, such as two views of the data, as "
                "separate batches."
            )
    return {name for name, count in counts.items() if count}


def _follow(program: Program, inputs: Sequence[Counts]) -> list[Counts]:
    jaxpr = programs.jaxpr_of(program)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Counts]:
        return [{} if isinstance(x, Literal) else known.get(x, {}) for x in atoms]

    for equation in jaxpr.eqns:
        if any(operands := read(equation.invars)):
            known.update(zip(equation.outvars, _results(equation, operands), strict=True))
    return read(jaxpr.outvars)


def _results(equation: JaxprEqn, operands: list[Counts]) -> list[Counts]:
    name, params = equation.primitive.name, equation.params
    if name in ("add", "sub") and not any(isinstance(x, Literal) for x in equation.invars):
        # An operand that is not made from the running variance is a batch's.
        left, right = operands
        return [{i: left.get(i, 1) + right.get(i, 1) for i in left | right}]
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        return operands[:1]  # Stacked layers are written one after the other.
    if name == "cond":
        branches = [_follow(branch, operands[1:]) for branch in params["branches"]]
        return [_most(results) for results in zip(*branches, strict=True)]
    if name == "while":
        body, inputs = params["body_jaxpr"], operands[params["cond_nconsts"] :]
        return _follow(body, inputs[: params["body_nconsts"]] + _follow(body, inputs))
    if name == "scan":
        return _scanned(equation, operands)
    if name in (*programs.CALLS, *programs.CUSTOM_DERIVATIVES, "shard_map"):
        return _follow(programs.called_by(equation), operands)
    if name in ("device_put", "optimization_barrier"):
        return operands
    if name in _ROOTS or equation.primitive.multiple_results:
        return [{} for _ in equation.outvars]
    return [_most(operands)]


def _scanned(equation: JaxprEqn, operands: list[Counts]) -> list[Counts]:
    body = equation.params["jaxpr"]
    results = _follow(body, operands)
    if equation.params["length"] < 2:
        return results
    start, stop = programs.carry_span(equation)
    return _follow(body, operands[:start] + results[: stop - start] + operands[stop:])


def _most(values: Sequence[Counts]) -> Counts:
    return {i: max(x.get(i, 0) for x in values) for counts in values for i in counts}
