"""One function in two forms: the one tuned for a single CPU device, and its definition.

The pair is bound as a primitive, so the choice waits until lowering, when the platform and the
number of devices are known. Differentiating or batching the primitive gives the definition.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

Result = TypeVar("Result")
Flat = Callable[..., list[jax.Array]]


def on_one_cpu(
    tuned: Callable[..., Result],
    definition: Callable[..., Result],
    *args: Any,
    elsewhere: Callable[[], None] = lambda: None,
) -> Result:
    """Returns `tuned(*args)` on one CPU device, and `definition(*args)` everywhere else.

    Neither may close over a traced value. Leaves of `args` that are not arrays stay static.
    `elsewhere` is called when the devices, rather than a transformation, rule `tuned` out.
    """
    if not may_be_on_one_device(args):
        elsewhere()
        return definition(*args)
    return _bind(tuned, definition, args, elsewhere=elsewhere)


def with_transpose(
    linear: Callable[[Any, Any], jax.Array],
    transpose: Callable[[Any, jax.Array, list[bool]], Any],
    fixed: Any,
    moving: Any,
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

    return _bind(linear, linear, (fixed, moving), transpose=flat_transpose)


def may_be_on_one_device(tree: Any) -> bool:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    exported = any(jax.export.is_symbolic_dim(n) for x in arrays for n in x.shape)
    return bool(arrays) and not exported and all(jax.typeof(x).sharding.mesh.empty for x in arrays)


def _bind(
    tuned: Callable[..., Result],
    definition: Callable[..., Result],
    args: Any,
    *,
    elsewhere: Callable[[], None] = lambda: None,
    transpose: Any = None,
) -> Result:
    leaves, structure = jax.tree.flatten(args)
    operands = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    static = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]

    def unflatten(arrays: Sequence[jax.Array]) -> Any:
        rest = iter(arrays)
        return jax.tree.unflatten(structure, [next(rest) if x is None else x for x in static])

    trace = jax.make_jaxpr(lambda *arrays: tuned(*unflatten(arrays)), return_shape=True)
    program, shapes = trace(*operands)
    results = _choice_p.bind(
        *operands,
        tuned=jaxpr_as_fun(program),
        definition=lambda *arrays: jax.tree.leaves(definition(*unflatten(arrays))),
        elsewhere=elsewhere,
        transpose=transpose,
        avals=tuple(program.out_avals),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run_eagerly(
    *arrays: Any, tuned: Flat, definition: Flat, elsewhere: Callable[[], None], **_: Any
) -> list[jax.Array]:
    devices = {device for x in arrays if isinstance(x, jax.Array) for device in x.devices()}
    if [device.platform for device in devices] == ["cpu"]:
        return tuned(*arrays)
    elsewhere()
    return definition(*arrays)


def _lower(
    context: Any,
    *values: Any,
    tuned: Flat,
    definition: Flat,
    elsewhere: Callable[[], None],
    **_: Any,
) -> Any:
    module = context.module_context
    devices = getattr(module.axis_context, "num_devices", None)
    # An exported program must run anywhere, also where this library is not installed.
    exported = module.lowering_parameters.for_export
    if tuple(module.platforms) == ("cpu",) and devices == 1 and not exported:
        return mlir.lower_fun(tuned)(context, *values)
    elsewhere()
    return mlir.lower_fun(definition)(context, *values)


def _differentiate(
    primals: Sequence[Any], tangents: Sequence[Any], *, definition: Flat, **_: Any
) -> Any:
    # Zero tangents stay out: times an infinite derivative they would give NaN.
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    of_moving = functools.partial(_call_replacing, definition, primals, moving)
    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, definition: Flat, transpose: Any, **_: Any
) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    linear = [i for i, x in enumerate(arrays) if ad.is_undefined_primal(x)]
    if transpose:
        pulled = transpose(cotangents, arrays)
    else:
        of_linear = functools.partial(_call_replacing, definition, arrays, linear)
        pulled = jax.linear_transpose(of_linear, *(arrays[i].aval for i in linear))(cotangents)
    return list(map(dict(zip(linear, pulled, strict=True)).get, range(len(arrays))))


def _call_replacing(
    function: Flat, arrays: Sequence[Any], positions: list[int], *values: jax.Array
) -> list[jax.Array]:
    replaced = dict(zip(positions, values, strict=True))
    return function(*(replaced.get(i, x) for i, x in enumerate(arrays)))


def _batch(arrays: Sequence[Any], axes: Sequence[Any], *, definition: Flat, **_: Any) -> Any:
    results = jax.vmap(definition, in_axes=tuple(axes))(*arrays)
    return results, [0] * len(results)


_choice_p = Primitive("on_one_cpu")
_choice_p.multiple_results = True
_choice_p.def_impl(_run_eagerly)
_choice_p.def_abstract_eval(lambda *_, avals, **__: avals)
mlir.register_lowering(_choice_p, _lower)
ad.primitive_jvps[_choice_p] = _differentiate
ad.primitive_transposes[_choice_p] = _transpose
batching.primitive_batchers[_choice_p] = _batch
