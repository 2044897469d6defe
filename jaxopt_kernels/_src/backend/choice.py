"""One function in two forms: a tuned one, and its definition.

The pair is bound as a primitive, so the choice waits until lowering, when the platform and the
devices are known. Differentiating or batching the primitive gives the definition.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxopt_kernels._src.base.types import PyTree

Result = TypeVar("Result")
Flat: TypeAlias = Callable[..., list[jax.Array]]
Context: TypeAlias = mlir.LoweringRuleContext
Lowered: TypeAlias = Any  # MLIR's values.


class Operands:
    """The arrays of a pytree. Its other leaves stay static."""

    def __init__(self, tree: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self.arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        self.rebuild: Callable[[Sequence[jax.Array]], PyTree] = functools.partial(
            _rebuild, self._structure, [None if isinstance(x, jax.Array) else x for x in leaves]
        )


def _rebuild(structure: Any, static: list[object], arrays: Sequence[jax.Array]) -> PyTree:
    rest = iter(arrays)
    return jax.tree.unflatten(structure, [next(rest) if x is None else x for x in static])


class Forms(NamedTuple):
    """The primitive's one parameter."""

    chooser: "Chooser"
    traced: Flat  # The tuned form as it was traced.
    source: Flat  # Its source, for a platform that needs another trace.
    definition: Flat
    transpose: Callable[..., list[Any]] | None
    avals: tuple[Any, ...]  # Of the results.


class Chooser:
    """Decides between the two forms. This one always takes the tuned form."""

    def lower(self, context: Context, values: Lowered, forms: Forms) -> Lowered | None:
        """The tuned form in MLIR, or None for the definition."""
        return mlir.lower_fun(forms.traced)(context, *values)

    def run(self, arrays: Sequence[jax.Array], forms: Forms) -> list[jax.Array] | None:
        """The tuned form's results outside `jit`, or None for the definition's."""
        return forms.traced(*arrays)

    def fall_back(self, reason: str) -> None:
        """Is called before a transformation takes the definition."""

    def result_type(self, aval: Any) -> Any:
        return aval


def choose(
    chooser: Chooser,
    tuned: Callable[..., Result],
    definition: Callable[..., Result],
    operands: Operands,
    transpose: Callable[..., list[Any]] | None = None,
) -> Result:
    """Calls one of the two on the arguments in `operands`. Neither may close over a tracer."""
    arrays, rebuild = operands.arrays, operands.rebuild

    def flat(function: Callable[..., Result]) -> Flat:
        return lambda *arrays: jax.tree.leaves(function(*rebuild(arrays)))

    trace = jax.make_jaxpr(lambda *arrays: tuned(*rebuild(arrays)), return_shape=True)
    program, shapes = trace(*arrays)
    forms = Forms(
        chooser=chooser,
        traced=jaxpr_as_fun(program),
        source=flat(tuned),
        definition=flat(definition),
        transpose=transpose,
        avals=tuple(map(chooser.result_type, program.out_avals)),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), _choice_p.bind(*arrays, forms=forms))


def opaque(function: Callable[..., Result], *args: PyTree) -> Result:
    """`function(*args)`, as one operation that `checkify` does not look into."""
    operands = Operands(args)
    if not any(isinstance(x, jax.core.Tracer) for x in operands.arrays):
        return function(*args)
    return choose(Chooser(), function, function, operands)


def with_transpose(
    chooser: Chooser,
    linear: Callable[[PyTree, PyTree], jax.Array],
    transpose: Callable[[PyTree, jax.Array, list[bool]], PyTree],
    fixed: PyTree,
    moving: PyTree,
) -> jax.Array:
    """`linear(fixed, moving)`, whose reverse mode runs `transpose(fixed, cotangent, wanted)`.

    That returns a cotangent for each leaf of `moving`, of which only the `wanted` ones are used.
    Unlike a `custom_vjp`, this leaves forward mode working. All leaves must be arrays.
    """
    structure, count = jax.tree.structure(fixed), len(jax.tree.leaves(fixed))

    def flat_transpose(cotangents: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        wanted = list(map(ad.is_undefined_primal, arrays[count:]))
        pulled = transpose(jax.tree.unflatten(structure, arrays[:count]), cotangents[0], wanted)
        return list(itertools.compress(jax.tree.leaves(pulled), wanted))

    return choose(chooser, linear, linear, Operands((fixed, moving)), flat_transpose)


def _run_eagerly(*arrays: jax.Array, forms: Forms) -> list[jax.Array]:
    results = forms.chooser.run(arrays, forms)
    return forms.definition(*arrays) if results is None else results


def _lower(context: Context, *values: Lowered, forms: Forms) -> Lowered:
    lowered = forms.chooser.lower(context, values, forms)
    return mlir.lower_fun(forms.definition)(context, *values) if lowered is None else lowered


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, forms: Forms) -> Any:
    forms.chooser.fall_back("it is being differentiated, and the kernel has no derivative.")
    # Zero tangents stay out: times an infinite derivative they would give NaN.
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    of_moving = functools.partial(_call_replacing, forms.definition, primals, moving)
    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(cotangents: Sequence[Any], *arrays: Any, forms: Forms) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    linear = [i for i, x in enumerate(arrays) if ad.is_undefined_primal(x)]
    if forms.transpose:
        pulled = forms.transpose(cotangents, arrays)
    else:
        forms.chooser.fall_back("it is being transposed, and the kernel has no transpose.")
        of_linear = functools.partial(_call_replacing, forms.definition, arrays, linear)
        pulled = jax.linear_transpose(of_linear, *(arrays[i].aval for i in linear))(cotangents)
    return list(map(dict(zip(linear, pulled, strict=True)).get, range(len(arrays))))


def _call_replacing(
    function: Flat, arrays: Sequence[Any], positions: list[int], *values: jax.Array
) -> list[jax.Array]:
    replaced = dict(zip(positions, values, strict=True))
    return function(*(replaced.get(i, x) for i, x in enumerate(arrays)))


def _batch(arrays: Sequence[Any], axes: Sequence[Any], *, forms: Forms) -> Any:
    forms.chooser.fall_back("it is under vmap, and the kernel has no batch axis.")
    results = jax.vmap(forms.definition, in_axes=tuple(axes))(*arrays)
    return results, [0] * len(results)


_choice_p = Primitive("jk_choice")
_choice_p.multiple_results = True
_choice_p.def_impl(_run_eagerly)
_choice_p.def_abstract_eval(lambda *_, forms: forms.avals)
mlir.register_lowering(_choice_p, _lower)
ad.primitive_jvps[_choice_p] = _differentiate
ad.primitive_transposes[_choice_p] = _transpose
batching.primitive_batchers[_choice_p] = _batch
