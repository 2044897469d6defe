"""Spares a model with many tables the work that XLA would do for each of them.

Their look-ups become one call, whose result is what joining the rows gives. Each table's gradient
is then some columns of one array, which a step reads where they lie.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.backend.placement import placement_of
from jaxopt_kernels._src.base.programs import Equation, bind
from jaxopt_kernels._src.rows import kernels
from jaxopt_kernels._src.rows.terms import Columns, RowTerms
from jaxopt_kernels._src.sparse_grad.interpreter import in_context

_FEWEST = 4  # With fewer, XLA gains more by fusing each look-up with its use.
_SUBJECT = "the look-ups"


def applies(jaxpr: Any, args: Sequence[Any]) -> bool:
    arrays = [x for x in args if isinstance(x, jax.core.Tracer)]
    return (
        bool(arrays)
        and not jaxpr.effects
        and dispatch.use_native("auto", _SUBJECT, placement_of(arrays))
    )


class Evaluation:
    """Evaluates a jaxpr, with each look-up in the tables put off until others can join it."""

    def __init__(
        self, jaxpr: Any, consts: Sequence[Any], args: Sequence[Any], tables: Collection[int]
    ) -> None:
        self._jaxpr, self._tables = jaxpr, {jaxpr.invars[i] for i in tables}
        self._values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        self._makers = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
        self._joined: set[Any] = set()
        for kind, equations in self._stages():
            for equation in equations:
                with in_context(equation):
                    self._values.update(zip(equation.outvars, self._bind(equation), strict=True))
            if kind is not None and len(equations) >= _FEWEST:
                self._join(equations)  # The single ones are now dead code, which `checkify` sees.

    def results(self) -> list[jax.Array]:
        return [jnp.asarray(self._read(x)) for x in self._jaxpr.outvars]

    def in_place(self, terms: RowTerms, result: int) -> RowTerms:
        """The terms, whose values are this result, in the array from which that was cut."""
        piece = self._jaxpr.outvars[result]
        while (maker := self._maker(piece)) and maker.primitive.name in ("reshape", "squeeze"):
            if maker.params.get("dimensions") and maker.primitive.name == "reshape":
                return terms
            piece = maker.invars[0]
        if not maker or maker.primitive.name not in ("split", "unstack") or not terms.values.size:
            return terms
        whole, count = self._read(maker.invars[0]), len(terms.values)
        if math.prod(whole.shape[: maker.params["axis"]]) != count:
            return terms
        before = maker.outvars[: maker.outvars.index(piece)]
        columns = Columns(sum(x.aval.size for x in before) // count, terms.row_shape)
        return dataclasses.replace(terms, values=whole.reshape(count, -1), columns=columns)

    def _read(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else self._values[atom]

    def _maker(self, atom: Any) -> Equation | None:
        return None if isinstance(atom, Literal) else self._makers.get(atom)

    def _stages(self) -> list[tuple[Hashable, list[Equation]]]:
        """Look-ups of one kind share a stage if as many others must come before each."""
        depths: dict[Any, int] = {}
        stages = collections.defaultdict(list)
        for equation in self._jaxpr.eqns:
            depth = max((depths[x] for x in equation.invars if self._maker(x)), default=0)
            kind = self._kind_of_look_up(equation)
            depths.update(dict.fromkeys(equation.outvars, depth + (kind is not None)))
            stages[depth, kind].append(equation)
        order = sorted(stages, key=lambda key: (key[0], key[1] is not None))
        return [(key[1], stages[key]) for key in order]

    def _kind_of_look_up(self, equation: Equation) -> Hashable:
        """None unless it reads whole rows of a table."""
        if equation.primitive is not lax.gather_p or isinstance(equation.invars[0], Literal):
            return None
        (table, ids), params = (x.aval for x in equation.invars), equation.params
        is_plain = (
            equation.invars[0] in self._tables
            and params["dimension_numbers"]
            == lax.GatherDimensionNumbers((ids.ndim - 1,), (0,), (0,))
            and tuple(params["slice_sizes"]) == (1, *table.shape[1:])
            and ids.dtype == jnp.int32
            and table.size > 0
        )
        return (
            (ids.shape, table.dtype, params["mode"], str(params["fill_value"]))
            if is_plain
            else None
        )

    def _bind(self, equation: Equation) -> list[Any]:
        args = list(map(self._read, equation.invars))
        if (
            equation.primitive.name == "stack"
            and equation.params["axis"] == jnp.ndim(args[0]) - 1
            and all(self._maker(x) and x in self._joined for x in equation.invars)
        ):
            # XLA sees that these are adjacent slices, but only in this form.
            return [lax.concatenate(args, args[0].ndim - 1).reshape(equation.outvars[0].aval.shape)]
        return bind(equation, args)

    def _join(self, look_ups: list[Equation]) -> None:
        tables, ids = ([jnp.asarray(self._read(x.invars[k])) for x in look_ups] for k in (0, 1))
        params, fill = look_ups[0].params, None
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            fill = jnp.nan if params["fill_value"] is None else params["fill_value"]

        def on_xla(tables: list[jax.Array], ids: list[jax.Array]) -> jax.Array:
            triples = zip(look_ups, tables, ids, strict=True)
            return jnp.concatenate([bind(x, args)[0] for x, *args in triples], -1)

        kernel = functools.partial(kernels.look_up, fill=fill)
        rows = dispatch.call("auto", _SUBJECT, kernel, on_xla, tables, ids)
        ends = itertools.accumulate(x.shape[1] for x in tables)
        for equation, table, end in zip(look_ups, tables, ends, strict=True):
            self._values[equation.outvars[0]] = lax.slice_in_dim(
                rows, end - table.shape[1], end, axis=-1
            )
            self._joined.add(equation.outvars[0])
