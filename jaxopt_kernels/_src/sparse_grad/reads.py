"""Finds the rows that a jaxpr reads, by evaluating only what does not depend on the tables.

A table's values may be out of date, so a placeholder stands for it and for all that is computed
from it. An operation on a table that is not understood here counts as reading every row.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding

from jaxopt_kernels._src.base import programs
from jaxopt_kernels._src.base.collectives import marked_varying, varying_axes
from jaxopt_kernels._src.base.programs import CALLS, CUSTOM_DERIVATIVES, Equation, Program, bind
from jaxopt_kernels._src.base.sharding import replicated
from jaxopt_kernels._src.sparse_grad import blame, lookups, pooling
from jaxopt_kernels._src.sparse_grad.interpreter import in_context, run_once

# Each result has the values of the operand in its place.
_IDENTITIES = (
    *("copy", "device_put", "name", "optimization_barrier", "pvary", "reshard"),
    *("sharding_constraint", "stop_gradient"),
)
# A row of the result needs only that row of each operand.
_ELEMENTWISE = (
    *("abs", "add", "clamp", "convert_element_type", "div", "max", "min", "mul", "neg"),
    *("reduce_precision", "round", "select_n", "sign", "sub"),
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unknown:
    """A value that depends on tables, which are named by their index among the params' leaves."""

    sources: frozenset[int]
    # The tables whose rows it holds in their places, as a cast does. They have not been read yet.
    holds: frozenset[int] = frozenset()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UnknownIds:
    """A look-up in a table, with ids that depend on the values of tables."""

    table: int
    sources: frozenset[int]
    line: str | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Reads:
    """What a program reads of each table."""

    ids: dict[int, list[jax.Array]] = dataclasses.field(default_factory=dict)  # -1 is padding.
    unknown_ids: tuple[UnknownIds, ...] = ()
    whole: frozenset[int] = dataclasses.field(default=frozenset(), metadata={"static": True})
    # Whether a table was passed to a function with a derivative rule of its own.
    custom: bool = dataclasses.field(default=False, metadata={"static": True})

    def add(self, other: "Reads") -> None:
        for table, parts in other.ids.items():
            self.ids.setdefault(table, []).extend(parts)
        self.unknown_ids += other.unknown_ids
        self.whole |= other.whole
        self.custom |= other.custom

    def joined_ids(self, table: int) -> jax.Array:
        return jnp.concatenate(self.ids.get(table) or [lax.iota(jnp.int32, 0)])


Outputs: TypeAlias = tuple[list[Any], Reads]


def merged(values: Sequence[Any]) -> Unknown:
    """What stands for any one of the values."""
    unknown = [x for x in values if isinstance(x, Unknown)]
    return Unknown(
        frozenset().union(*(x.sources for x in unknown)),
        frozenset().union(*(x.holds for x in unknown)),
    )


@dataclasses.dataclass(frozen=True)
class Reader:
    """Runs programs on arrays and `Unknown`s."""

    mesh: AbstractMesh  # That of the tables.

    def run(self, program: Program, args: Sequence[Any], consts: Sequence[Any] = ()) -> Outputs:
        jaxpr, reads = programs.jaxpr_of(program), Reads()
        values = programs.inputs(program, args, consts)
        for equation in jaxpr.eqns:
            operands = programs.read(values, equation.invars)
            sources = merged(operands).sources
            with in_context(equation):
                if sources:
                    results, own = self._equation(equation, operands)
                else:  # One without results, such as a print, is left to the loss itself.
                    results, own = bind(equation, operands) if equation.outvars else [], Reads()
            reads.add(jax.tree.map(self._on_this_mesh, own))
            values.update(zip(equation.outvars, results, strict=True))
            if sources:  # It may have written to them.
                refs = [x for x in equation.invars if isinstance(x.aval, jax.ref.AbstractRef)]
                values.update(dict.fromkeys(refs, Unknown(sources)))
        return programs.read(values, jaxpr.outvars), reads

    def _on_this_mesh(self, ids: jax.Array) -> jax.Array:
        """JAX makes explicit axes automatic for the span of a look-up with `out_sharding`."""
        mesh = jax.sharding.get_abstract_mesh()
        mesh, own = self.mesh if mesh.empty else mesh, jax.typeof(ids).sharding.mesh
        if own.empty or not mesh.explicit_axes or own == mesh:
            return ids
        return jax.reshard(ids, NamedSharding(mesh, jax.P()))

    def _equation(self, equation: Equation, args: list[Any]) -> Outputs:
        name = equation.primitive.name
        if name in (*CALLS, *CUSTOM_DERIVATIVES):
            return self._call(equation, args)
        # lax.platform_dependent is a cond whose other branches must not be lowered.
        if name in ("cond", "scan") and "branches_platforms" not in equation.params:
            interpret = self._cond if name == "cond" else self._scan
            # Outside a jit, dead-code elimination would give it a new jaxpr to compile each time.
            return jax.jit(functools.partial(interpret, equation))(args)
        if name in _IDENTITIES and len(args) == len(equation.outvars):
            return args, Reads()
        return _primitive(equation, args)

    def _call(self, equation: Equation, args: list[Any]) -> Outputs:
        program = programs.called_by(equation)
        results, reads = run_once(self, program, args)
        if equation.primitive.name in CUSTOM_DERIVATIVES and merged(args).holds:
            reads.custom = True
        hidden = blame.defined_by_library(programs.jaxpr_of(program))
        reads.unknown_ids = tuple(
            dataclasses.replace(x, line=blame.user_line(equation) or x.line)
            if hidden or not x.line
            else x
            for x in reads.unknown_ids
        )
        return results, reads

    def _cond(self, equation: Equation, args: list[Any]) -> Outputs:
        index, *operands = args
        branches = [
            functools.partial(run_once, self, program, operands)
            for program in equation.params["branches"]
        ]
        if not isinstance(index, Unknown):
            return _one_branch(index, branches)
        if not merged(operands).holds:
            return [merged(args)] * len(equation.outvars), Reads()
        # Any of them may run, once the tables are up to date.
        outputs, reads = [branch() for branch in branches], Reads()
        for _, own in outputs:
            reads.add(own)
        return [merged([index, *x]) for x in zip(*(x for x, _ in outputs), strict=True)], reads

    def _scan(self, equation: Equation, args: list[Any]) -> Outputs:
        start, stop = programs.carry_span(equation)
        carry, count = args[start:stop], stop - start
        stacked = [Unknown(x.sources) if isinstance(x, Unknown) else x for x in args[stop:]]
        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}

        def step(carry: list[Any], xs: list[Any]) -> Any:
            results, reads = run_once(self, equation.params["jaxpr"], [*args[:start], *carry, *xs])
            pairs = zip(carry, results, strict=False)
            carry = [old if merged([old, new]).sources else new for old, new in pairs]
            return carry, (_only_unknown(results[:count]), results[count:], reads)

        def scan(carry: list[Any]) -> Any:
            return lax.scan(step, carry, stacked, **options)

        # A carry that one iteration makes unknown is so in all, and may then make others unknown.
        while True:
            _, (unknown, _, _) = jax.eval_shape(functools.partial(scan, carry))
            widened = _unknown_where(unknown, carry)
            if _only_unknown(widened) == _only_unknown(carry):
                break
            carry = widened
        carry, (_, ys, reads) = scan(carry)
        reads.whole |= merged([*args[stop:], *ys]).holds
        ys = [Unknown(y.sources) if isinstance(y, Unknown) else y for y in ys]
        return [*carry, *ys], jax.tree.map(jnp.ravel, reads)


def _only_unknown(values: Sequence[Any]) -> list[Unknown | None]:
    return [x if isinstance(x, Unknown) else None for x in values]


def _unknown_where(models: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """The values, each at least as unknown as its model."""
    pairs = zip(models, values, strict=True)
    return [merged([model, x]) if isinstance(model, Unknown) else x for model, x in pairs]


def _one_branch(index: jax.Array, branches: Sequence[Any]) -> Outputs:
    """Every branch must give the same types, and as many ids as the one with the most."""
    previews: list[list[Any]] = []
    shared, sizes, axes = Reads(), dict[int, int](), dict[int, set[Any]]()

    def preview(branch: Any) -> None:
        results, reads = branch()
        previews.append(results)
        shared.add(dataclasses.replace(reads, ids={}))
        for table, parts in reads.ids.items():
            sizes[table] = max(sizes.get(table, 0), sum(map(len, parts)))
            axes.setdefault(table, set()).update(varying_axes(parts))

    for branch in branches:
        jax.eval_shape(functools.partial(preview, branch))
    models = [x if (x := merged(each)).sources else None for each in zip(*previews, strict=True)]

    def equalised(branch: Any) -> Outputs:
        results, reads = branch()
        padded = {}
        for table, size in sizes.items():
            ids = reads.joined_ids(table)
            ids = jnp.pad(ids, (0, size - len(ids)), constant_values=-1)
            padded[table] = [marked_varying(ids, axes[table])]
        return _unknown_where(models, results), dataclasses.replace(shared, ids=padded)

    return lax.switch(index, [functools.partial(equalised, branch) for branch in branches])


def _primitive(equation: Equation, args: list[Any]) -> Outputs:
    name, every = equation.primitive.name, merged(args)
    if name in _ELEMENTWISE:
        shape = equation.outvars[0].aval.shape
        pairs = zip(args, equation.invars, strict=True)
        whole = merged([x for x, atom in pairs if atom.aval.shape != shape]).holds
        return [Unknown(every.sources, every.holds - whole)], Reads(whole=whole)
    results = [Unknown(every.sources)] * len(equation.outvars)
    tables = merged(args[:1]).holds
    if not tables or name not in ("gather", "slice", "dynamic_slice", pooling.pool_p.name):
        return results, Reads(whole=every.holds)
    whole = merged(args[1:]).holds
    if sources := merged(args[1:2]).sources:
        line = blame.user_line(equation)
        unknown = tuple(UnknownIds(table, sources, line) for table in sorted(tables))
        return results, Reads(unknown_ids=unknown, whole=whole)
    ids = _looked_up(equation, args)
    if ids is None:
        return results, Reads(whole=every.holds)
    return results, Reads({table: [ids] for table in tables}, whole=whole)


def _looked_up(equation: Equation, args: list[Any]) -> jax.Array | None:
    name, params = equation.primitive.name, equation.params
    num_rows = equation.invars[0].aval.shape[0]
    if name == "slice":
        return lookups.sliced_ids(num_rows, params)
    indices = jnp.asarray(args[1])
    if name == "gather":
        return lookups.gathered_ids(num_rows, indices, params)
    if name == "dynamic_slice":
        return lookups.window_ids(num_rows, indices, params["slice_sizes"][0])
    ids = replicated(indices).ravel()
    return jnp.where(ids < num_rows, ids, -1)
