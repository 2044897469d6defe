"""Runs a backward pass, and hands each large gradient on as soon as it is complete.

A scanned stack's is handed on layer by layer, inside the backward loop, so it never exists whole.
Other leaves' go in groups, and on a CPU the rest of the pass waits for each, or XLA would put them
all off to the end. None of this changes a value. It only shortens the gradients' lives.
"""

import abc
import collections
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, jaxpr_as_fun

from jaxopt_kernels._src.base import programs
from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.programs import Equation, Program
from jaxopt_kernels._src.base.sharding import with_result_like
from jaxopt_kernels._src.base.types import PyTree
from jaxopt_kernels._src.sparse_grad import ordering
from jaxopt_kernels._src.sparse_grad.interpreter import in_context
from jaxopt_kernels._src.trainer import rewriting

ByLeaf: TypeAlias = dict[int, PyTree]
Variable: TypeAlias = Any
# Each group costs compile time, so there are few, and none unless the gradient is this large.
_GROUPS, _FEWEST_ELEMENTS = 8, 2**25
# XLA fuses these into their readers, which therefore read the weight itself.
_VIEWS = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose")


class Taker(abc.ABC):
    """What gradients are handed to."""

    held: ByLeaf  # For each leaf that it takes, the arrays that it overwrites. Each has its axis 0.

    @abc.abstractmethod
    def take(
        self, held: ByLeaf, grads: ByLeaf, *, layer: jax.Array | None, wait: jax.Array | None
    ) -> tuple[ByLeaf, PyTree]:
        """The new `held` of some leaves, and what else it found, for which the pass will wait.

        With a `layer`, all arrays are that slice of axis 0. `wait` is a False to depend on.
        """

    def keep(self, held: ByLeaf, found: PyTree, *, by_layer: bool) -> None:
        """Gets what `take` returned. If that went by layer, `found` is stacked."""
        self.held |= held

    def put_back(self, held: ByLeaf, slices: ByLeaf, layer: jax.Array, wait: jax.Array) -> ByLeaf:
        """The stacks with one layer replaced. `wait` is a False that follows its readers."""
        return with_layer(held, slices, layer)

    def goes_by_layer(self, index: int) -> bool:
        return True

    def weight_in(self, held: PyTree) -> Any:
        """The parameter, if that is among what it overwrites."""
        return None


def run(
    gradient: Callable[..., tuple[PyTree, ByLeaf]], leaves: list[jax.Array], taker: Taker
) -> tuple[PyTree, ByLeaf]:
    """`gradient(*leaves)`, less the gradients that the taker got.

    Its first result is the loss. A gradient that is only the widening of 16 bits stays in those.
    """
    jaxpr, consts, structure = rewriting.prepared(gradient, leaves)
    _, places = structure.unflatten(range(len(jaxpr.outvars)))
    dense = {i: place for i, place in places.items() if isinstance(place, int)}
    backward = _Pass(jaxpr, programs.inputs(jaxpr, leaves, consts), dense, taker)
    result, grads = structure.unflatten(backward.results())
    return result, {i: x for i, x in grads.items() if i not in backward.taken}


def _variables(atoms: Sequence[Any]) -> list[Variable]:
    return [x for x in atoms if not isinstance(x, Literal)]


class _Pass:
    def __init__(
        self, jaxpr: Program, values: dict[Variable, Any], dense: dict[int, int], taker: Taker
    ) -> None:
        """`dense` has the place among the results of each leaf's dense gradient."""
        self._jaxpr, self._values, self._taker = jaxpr, values, taker
        self.taken: set[int] = set()
        self._made_at = {x: at for at, eqn in enumerate(jaxpr.eqns) for x in eqn.outvars}
        self._outputs, self._widenings = list(jaxpr.outvars), set[int]()
        self._read_at = collections.defaultdict(list)
        for at, atoms in enumerate([*(x.invars for x in jaxpr.eqns), jaxpr.outvars]):
            for x in _variables(atoms):
                self._read_at[x].append(at)
        for place in dense.values():
            self._unwiden(place)
        # In a shard_map, a flag would make what waits for it differ between the shards.
        offered = () if jax.sharding.get_abstract_mesh().manual_axes else taker.held
        self._grads = {
            i: x
            for i, place in dense.items()
            if i in offered and self._maker(x := self._outputs[place]) and x.aval.size
        }

    def results(self) -> list[Any]:
        """Those that went into a loop's taker are None."""
        loops = {at: x for at in range(len(self._jaxpr.eqns)) if (x := self._stacks_of(at))}
        self.taken = {i for stacks in loops.values() for i in stacks}
        groups, since = dict(self._groups()), self._end_of_forward_pass()
        for at, equation in enumerate(self._jaxpr.eqns):
            if at in self._widenings:
                continue
            with in_context(equation):
                if at in loops:
                    results = self._loop(equation, loops[at])
                else:
                    results = programs.bind(equation, programs.read(self._values, equation.invars))
            self._values.update(zip(equation.outvars, results, strict=True))
            if at in groups:
                until = min((x for x in groups if x > at), default=len(self._jaxpr.eqns))
                self._hand_on(groups[at], self._in_flight(since, at, until))
                since = at
        return programs.read(self._values, self._outputs)

    def _maker(self, atom: Any) -> Equation:
        """None for a literal or an input."""
        at = None if isinstance(atom, Literal) else self._made_at.get(atom)
        return None if at is None else self._jaxpr.eqns[at]

    def _unwiden(self, place: int) -> None:
        wide = self._outputs[place]
        if (maker := self._maker(wide)) and maker.primitive is lax.convert_element_type_p:
            (narrow,) = maker.invars
            is_alone = len(self._read_at[wide]) == 1
            if is_alone and is_16_bit(narrow.aval.dtype) and wide.aval.dtype == jnp.float32:
                self._outputs[place] = narrow
                self._widenings.add(self._made_at[wide])

    def _stacks_of(self, at: int) -> list[int]:
        """The leaves whose whole gradient this loop stacks, for nothing else to read."""
        if self._jaxpr.eqns[at].primitive is not lax.scan_p:
            return []
        loop = self._jaxpr.eqns[at]
        start, stop = programs.carry_span(loop)

        def is_read_elsewhere(weight: Variable) -> bool:
            """XLA would then copy the stack, which is as large as its gradient."""
            is_whole = weight in _variables(loop.invars[:stop])
            return is_whole or any(later > at for later in self._read_at[weight])

        return [
            i
            for i, grad in self._grads.items()
            if grad in loop.outvars[stop - start :]
            and len(self._read_at[grad]) == 1
            and self._taker.goes_by_layer(i)
            and not (self._overwrites(i) and is_read_elsewhere(self._jaxpr.invars[i]))
        ]

    def _overwrites(self, i: int) -> bool:
        return self._taker.weight_in(self._taker.held[i]) is self._values[self._jaxpr.invars[i]]

    def _loop(self, loop: Equation, stacks: list[int]) -> list[Any]:
        """The scan, with the held arrays in its carry, so that XLA overwrites them in place."""
        taker, (start, stop) = self._taker, programs.carry_span(loop)
        args, count = programs.read(self._values, loop.invars), stop - start
        grad_places = {i: loop.outvars.index(self._grads[i]) for i in stacks}
        weights = {self._jaxpr.invars[i]: i for i in stacks if self._overwrites(i)}
        owners = [None if isinstance(x, Literal) else weights.get(x) for x in loop.invars[stop:]]

        def body(both: tuple[list[Any], ByLeaf], given: tuple[jax.Array, list[Any]]) -> Any:
            (carry, held), (layer, xs) = both, given
            sliced = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, layer), held)
            xs = [
                x if i is None else lax.squeeze(taker.weight_in(sliced[i]), [0])
                for x, i in zip(xs, owners, strict=True)
            ]
            results = jaxpr_as_fun(loop.params["jaxpr"])(*args[:start], *carry, *xs)
            grads = {i: results[place][None] for i, place in grad_places.items()}
            sliced, found = taker.take(sliced, grads, layer=layer, wait=None)
            held = taker.put_back(held, sliced, layer, never([results, found]))
            ys = [None if k in grad_places.values() else y for k, y in enumerate(results)]
            return (results[:count], held), (ys[count:], found)

        options = {name: loop.params[name] for name in ("length", "reverse", "unroll")}
        xs = [x if i is None else None for x, i in zip(args[stop:], owners, strict=True)]
        (carry, held), (ys, found) = lax.scan(
            body,
            (args[start:stop], {i: taker.held[i] for i in stacks}),
            (lax.iota(jnp.int32, options["length"]), xs),
            **options,
        )
        taker.keep(held, found, by_layer=True)
        return [*carry, *ys]

    def _groups(self) -> Iterator[tuple[int, list[int]]]:
        """The equation after which each group is complete. The last leaves are left over."""
        ready, sizes = collections.defaultdict(list), {}
        for i, grad in self._grads.items():
            if i not in self.taken:
                last = max(self._made_at[grad], self._last_read(self._jaxpr.invars[i]))
                ready[last].append(i)
                sizes[i] = grad.aval.size
        total, group = sum(sizes.values()), []
        for at in sorted(ready)[:-1] if total >= _FEWEST_ELEMENTS else ():
            group += ready[at]
            if sum(sizes[i] for i in group) >= total / _GROUPS and at not in self._widenings:
                yield at, group
                group = []

    def _last_read(self, weight: Variable) -> int:
        equations, last = self._jaxpr.eqns, -1
        for at in self._read_at[weight]:
            is_view = at < len(equations) and equations[at].primitive.name in _VIEWS
            last = max(last, at, self._last_read(equations[at].outvars[0]) if is_view else at)
        return last

    def _end_of_forward_pass(self) -> int:
        loss = self._outputs[0]
        return self._made_at[loss] if self._maker(loss) else -1

    def _in_flight(self, since: int, at: int, until: int) -> list[Variable]:
        """What this stretch of the pass has made for the rest, and the next one's checkpoints."""
        equations, end = self._jaxpr.eqns, len(self._jaxpr.eqns)
        made = [
            x
            for equation in equations[since + 1 : at + 1]
            for x in equation.outvars
            if any(at < later < end and later not in self._widenings for later in self._read_at[x])
        ]
        saved = [
            x
            for equation in equations[at + 1 : until + 1]
            for x in _variables(equation.invars)
            if equation.primitive.name == "remat2"
            and self._made_at.get(x, end) <= at
            and self._maker(x).primitive.name not in _VIEWS
        ]
        return [
            x for x in dict.fromkeys(made + saved) if jnp.issubdtype(x.aval.dtype, jnp.floating)
        ]

    def _hand_on(self, group: list[int], in_flight: list[Variable]) -> None:
        """The step waits for what reads its weights, and the rest of the pass for the step."""
        taker, values = self._taker, self._values
        held, grads = {i: taker.held[i] for i in group}, {i: values[self._grads[i]] for i in group}
        wait = _never_on_cpu(programs.read(values, in_flight))
        held, found = taker.take(held, grads, layer=None, wait=wait)
        taker.keep(held, found, by_layer=False)
        self.taken.update(group)
        wait = _never_on_cpu(found)
        values.update({x: ordering.after([wait], values[x]) for x in in_flight})


def with_layer(stacks: PyTree, slices: PyTree, layer: jax.Array) -> PyTree:
    return jax.tree.map(
        lambda x, y: lax.dynamic_update_index_in_dim(x, y, layer, 0), stacks, slices
    )


def never(tree: PyTree) -> jax.Array:
    """A False for which XLA must first compute these arrays. It reads one element of each."""

    def first(x: jax.Array) -> jax.Array:
        element = with_result_like(
            x, lambda x: lax.slice(x, [0] * x.ndim, [1] * x.ndim), x, whole=True
        )
        return element.real.astype(jnp.float32).reshape(())

    arrays = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.number)]
    firsts = [first(jnp.asarray(x)) for x in arrays if jnp.size(x)]
    return ordering.never(functools.reduce(operator.add, firsts, jnp.float32(0)))


def _never_on_cpu(tree: PyTree) -> jax.Array:
    """Other compilers order the work by its memory, and overlap it with what devices exchange."""
    return lax.platform_dependent(never(tree), cpu=lambda x: x, default=jnp.zeros_like)
