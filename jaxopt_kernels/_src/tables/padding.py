"""Finds out whether a transformation gives a block of rows what it would give them alone.

Two steps on a few rows are traced three times: bare, padded with zero rows, and padded to the
table's length. The programs must have the same operations. The first two are then run side by side.
A value that has one shape in both, such as a sum, a mean or a size, must be equal in both, or else
never reach an update. So a dependence shows even where a threshold or a zero rate would hide it.
"""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.extend.core import Literal
from jax.tree_util import keystr

from jaxopt_kernels._src.backend.xla_cpu import Hint
from jaxopt_kernels._src.base import programs
from jaxopt_kernels._src.base.programs import Equation, Program
from jaxopt_kernels._src.base.types import Axes, Params, PyTree
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.tables.state_layout import BY_LENGTH

_ROWS, _PADDED_ROWS = 3, 11
_MAGNITUDE = 1e-4  # Small, so that weak noise in the zero rows shows in a sum.
_LATER = 10_000  # The second step comes this much later, past any warm-up.


class _DependsOnLength(Exception):
    pass


class _Value(NamedTuple):
    bare: Any
    padded: Any
    is_affected: bool = False  # Whether it differs, or was made from a value that does.


def check_padding(
    tx: optax.GradientTransformationExtraArgs,
    params: ParamTree,
    tables: list[int],
    extra: dict[str, Any],
) -> None:
    """Raises if a table's update depends on its zero rows or on its length."""
    # A new thread is outside the caller's traces and meshes, so it computes on plain arrays.
    axes = jax.sharding.get_abstract_mesh().manual_axes
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            affected = pool.submit(_affected_tables, tx, params, tables, extra, axes).result()
        except _DependsOnLength:
            raise ValueError(BY_LENGTH) from None
    if affected:
        raise ValueError(
            "lazy_rows cannot wrap this transformation: its update of "
            f"params{keystr(params.paths[affected[0]])} would depend on the rows of zeros that pad "
            "a batch's rows. It takes a mean or uses a leaf's size, as clip_by_block_rms and "
            "scale_by_param_block_rms do, or it takes a norm after a stage that makes zero rows "
            "nonzero, as add_noise and Adam with eps=0 do. Use sums in place of means, add noise "
            "after clipping, keep eps above 0, or keep that stage off the tables with optax.masked."
        )


def _affected_tables(
    tx: optax.GradientTransformationExtraArgs,
    params: ParamTree,
    tables: list[int],
    extra: dict[str, Any],
    axes: Axes,
) -> list[int]:
    def shrunk(x: jax.Array) -> jax.Array:
        return jnp.ones([min(n, 2) for n in x.shape], jnp.float32)

    # Dense leaves cost time, so they are left out as optax.masked would, if `tx` allows it.
    for stand_in in (lambda _: optax.MaskedNode(), shrunk):
        steps = functools.partial(_two_steps, tx, params, tables, extra, stand_in)
        try:
            with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
                updates = _run(_programs(steps, [len(params.leaves[i]) for i in tables], axes), [])
        except _DependsOnLength:
            raise
        except Exception:  # That proves nothing. If `tx` is broken, the real step will say so.
            continue
        return [i for i, update in zip(tables, updates, strict=True) if update.is_affected]
    return []


def _programs(
    steps: Callable[[list[int]], PyTree], lengths: list[int], axes: Axes
) -> list[Program]:
    def traced(lengths: list[int]) -> Program:
        return jax.make_jaxpr(lambda: steps(lengths), axis_env=[(name, 1) for name in axes])()

    whole = traced([max(n, _ROWS) for n in lengths])
    try:
        return [*(traced([n] * len(lengths)) for n in (_ROWS, _PADDED_ROWS)), whole]
    except Exception as error:
        raise _DependsOnLength from error


def _two_steps(
    tx: optax.GradientTransformationExtraArgs,
    params: ParamTree,
    tables: list[int],
    extra: dict[str, Any],
    stand_in: Callable[[jax.Array], PyTree],
    lengths: list[int],
) -> list[jax.Array]:
    """Each table's updates, from steps like `lazy_rows`'s on blocks of these lengths."""
    rng = np.random.default_rng(0)

    def tree(rows: list[int], fill: Callable[[tuple[int, ...]], Any]) -> Params:
        by_table = dict(zip(tables, rows, strict=True))
        return params.structure.unflatten(
            fill((by_table[i], *x.shape[1:])) if i in by_table else stand_in(x)
            for i, x in enumerate(params.leaves)
        )

    def random_rows() -> Params:
        return tree(
            [_ROWS] * len(tables), lambda shape: np.float32(rng.normal(0, _MAGNITUDE, shape))
        )

    blocks = tree(lengths, lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32))
    weights = jax.tree.map(jnp.asarray, random_rows())
    state, block_state = tx.init(weights), jax.eval_shape(tx.init, blocks)
    layouts: list[Any] = [jax.tree.structure(x) for x in (state, block_state)]
    if layouts[0] != layouts[1]:
        raise _DependsOnLength
    results = []
    for _ in range(2):  # The second shows what the first has left in the state.
        arguments = (random_rows(), state, weights), (blocks, block_state, blocks)
        updates, new_state = tx.update(*jax.tree.map(_resized, *arguments), **extra)
        state = jax.tree.map(_later, jax.tree.map(_resized, new_state, state))
        results.append(params.structure.flatten_up_to(jax.tree.map(_resized, updates, weights)))
    return [jnp.stack([updates[i] for updates in results]) for i in tables]


def _later(x: Any) -> Any:
    return x + _LATER if not np.ndim(x) and getattr(x, "dtype", None) == np.int32 else x


def _resized(x: Any, like: Any) -> Any:
    """Adds zero rows or drops them, by one operation whatever their number."""
    if not np.ndim(x):
        return x
    widths = [(0, new - old, 0) for old, new in zip(x.shape, like.shape, strict=True)]
    return lax.pad(x, np.zeros((), x.dtype), widths)


def _run(trio: Sequence[Program], arguments: Sequence[_Value]) -> list[_Value]:
    """Runs the bare and the padded program. Of the third, only the text is compared."""
    jaxprs = list(map(programs.jaxpr_of, trio))
    texts = [jaxpr.eqns for jaxpr in jaxprs]
    outlines = [[(e.primitive, len(e.invars)) for e in text] for text in texts]
    if any(outline != outlines[0] for outline in outlines):
        raise _DependsOnLength
    consts = [map(_known, getattr(program, "consts", ())) for program in trio[:2]]
    values = programs.inputs(jaxprs[0], arguments, list(map(_compared, *consts)))

    def read(*atoms: Any) -> _Value:
        if not isinstance(atoms[0], Literal):
            return values[atoms[0]]
        bare, padded, whole = (x.val if isinstance(x, Literal) else np.nan for x in atoms)
        # Stochastic rounding hashes a leaf's shape, in unsigned integers.
        is_hash = np.asarray(bare).dtype == np.uint32
        return _Value(bare, padded, not is_hash and (_differ(bare, padded) or _differ(bare, whole)))

    for equations in zip(*texts, strict=True):
        results = _apply(equations, list(map(read, *(e.invars for e in equations))))
        values.update(zip(equations[0].outvars, results, strict=True))
    return list(map(read, *(jaxpr.outvars for jaxpr in jaxprs)))


def _apply(equations: Sequence[Equation], inputs: list[_Value]) -> list[_Value]:
    name, settings = equations[0].primitive.name, [e.params for e in equations]
    if name in (*programs.CALLS, *programs.CUSTOM_DERIVATIVES):
        return _run(list(map(programs.called_by, equations)), inputs)
    if name == "jk_choice":  # This library's operations, by their definitions.
        if isinstance(settings[0]["forms"].chooser, Hint):
            return inputs[:1]
        return _run([_traced(e.params["forms"].definition, e) for e in equations], inputs)
    if name == "cond":  # Later steps may take another branch.
        index, *operands = inputs
        branches = [_run(b, operands) for b in zip(*(x["branches"] for x in settings), strict=True)]
        return [
            x[int(index.bare)]._replace(is_affected=any(y.is_affected for y in (index, *x)))
            for x in zip(*branches, strict=True)
        ]
    bare = _evaluate(equations[0], [x.bare for x in inputs])
    padded = _evaluate(equations[1], [x.padded for x in inputs])
    if name == "select_n" and not np.ndim(inputs[0].bare):
        # optax's norms compute on ones where a norm is small, and then discard that.
        inputs = [inputs[0], inputs[1 + int(inputs[0].bare)]]
    is_affected = any(x.is_affected for x in inputs)
    return [_compared(*pair, is_affected) for pair in zip(bare, padded, strict=True)]


def _traced(function: Callable[..., PyTree], equation: Equation) -> Program:
    types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
    return jax.make_jaxpr(function)(*types)


def _evaluate(equation: Equation, inputs: list[Any]) -> list[Any]:
    primitive = equation.primitive
    if not equation.outvars:  # Such as a debug callback.
        return []
    if primitive.name in ("psum", "pmax", "pmin", "axis_index"):  # There is one shard.
        return inputs or [np.int32(0)]
    if equation.effects or primitive.name in ("pure_callback", "while"):
        raise NotImplementedError("On made-up numbers, it may do harm or never end.")
    if primitive.name == "random_bits":  # The same for the first rows, whatever the generator.
        like = equation.outvars[0].aval
        bits = np.random.default_rng(0).bytes(like.size * like.dtype.itemsize)
        return [np.frombuffer(bits, like.dtype).reshape(like.shape)]
    return programs.bind(equation, inputs)


def _known(x: Any) -> Any:
    """A constant off its mesh or, for one that the caller traces, such as a rate, any value."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jnp.zeros(x.shape, x.dtype)
    if isinstance(x, jax.core.Tracer):
        return np.full(x.shape, 0.5 if jnp.issubdtype(x.dtype, jnp.inexact) else 0, x.dtype)
    return np.asarray(x)


def _compared(bare: Any, padded: Any, is_affected: bool = False) -> _Value:
    if np.shape(bare) != np.shape(padded) or jnp.issubdtype(bare.dtype, jax.dtypes.prng_key):
        return _Value(bare, padded, is_affected)
    # Both go on from one value, so that rounding does not grow, or tip a comparison.
    return _Value(bare, bare, is_affected or _differ(bare, padded))


def _differ(a: Any, b: Any) -> bool:
    a, b = (np.asarray(x).astype(np.complex128) for x in (a, b))
    bound = 0.01 * np.abs(a[np.isfinite(a)]).max(initial=0)
    return not np.allclose(a, b, rtol=0, atol=bound, equal_nan=True)
