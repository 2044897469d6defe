"""Row-sparse gradients of an unchanged loss."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import keystr

from jaxopt_kernels._src.base import origins
from jaxopt_kernels._src.base.masks import check_mask, per_leaf, resolve_mask
from jaxopt_kernels._src.base.types import Mask, Params
from jaxopt_kernels._src.rows.row_sparse import from_untidy
from jaxopt_kernels._src.rows.terms import RowTerms
from jaxopt_kernels._src.sparse_grad import many_tables, ordering
from jaxopt_kernels._src.sparse_grad.accounts import Account, Dense, Sum
from jaxopt_kernels._src.sparse_grad.interpreter import Interpreter
from jaxopt_kernels._src.step.trees import float_leaf

_SPLIT_THE_MODEL = (
    "Pass only the parameters as the first argument, and return new state through has_aux. Split a "
    "model with nnx.split(model, nnx.Param, ...) or eqx.partition, and put it together in the loss."
)


def sparse_value_and_grad(
    fun: Callable[..., Any], sparse_mask: Mask, *, has_aux: bool = False, padding_id: Any = None
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, but each marked table's gradient is a `RowSparse`.

    `fun` may use a marked table only by looking up rows: indexing, slicing, `jnp.take`, a
    library's embedding layer, or `embedding_bag`. Any other use that has a gradient raises, and
    names its line. `fun` is traced, as under `jax.jit`.

    Args:
        fun: A function of the params, and of any further arguments, that returns a scalar.
        sparse_mask: The tables: a pytree (or prefix) of booleans, or a function of the params that
            returns one.
        has_aux: Whether `fun` returns a pair of the scalar and something else.
        padding_id: A row that gets no gradient and never counts as touched: one int for all
            tables, or a pytree prefix of the params that holds ints and None. -1 stands for the ids
            that are -1, which JAX reads as the last row; that row still trains under its own id.

    Returns:
        A function of the arguments of `fun` that returns its result and the gradients.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> loss = lambda table, ids: table[ids].sum()
    >>> _, grad = jk.sparse_value_and_grad(loss, True)(jnp.ones((1000, 2)), jnp.array([7, 3]))
    >>> grad.ids.tolist(), grad.values.shape
    ([7, 3], (2, 2))
    """
    check_mask("sparse_mask", sparse_mask)

    @functools.wraps(fun)
    def value_and_grad(params: Params, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(params)
        tables = marked_tables(params, sparse_mask, padding_id)
        loss = functools.partial(call_without_mutation, fun, args, kwargs)
        value, grads = value_and_terms(loss, params, tables, has_aux)
        for i in tables:
            grads[i] = from_untidy(*grads[i])
            origins.remember(leaves[i], origins.Kind.READ, jax.tree.leaves(grads[i])[-1])
        return value, jax.tree.unflatten(structure, grads)

    return value_and_grad


def value_and_terms(
    loss: Callable[[Params], Any], params: Params, tables: dict[int, int | None], has_aux: bool
) -> tuple[Any, list[Any]]:
    """The loss's result, and each leaf's gradient. A table's is what `from_untidy` takes."""
    sparse, value = gradient_by_terms(loss, params, tables, has_aux)
    results, grads = _run_live_part(sparse, jax.tree.leaves(params), tables)
    return value.unflatten(results), grads


def dense_uses(
    loss: Callable[[Params], jax.Array], params: Params, tables: Collection[int]
) -> dict[int, Dense]:
    """Those of the tables whose gradient is not a sum of rows, each with the use to blame."""
    leaves, program = jax.tree.leaves(params), jax.make_jaxpr(jax.grad(loss))(params)
    interpreter = Interpreter(frozenset(jnp.shape(leaves[i]) for i in tables))
    accounts = jax.eval_shape(lambda x: interpreter.run(program, x, [Dense()] * len(x))[1], leaves)
    return {i: use for i in tables if len(leaves[i]) != 1 and (use := _dense_use(accounts[i]))}


def _dense_use(account: Account) -> Dense | None:
    if isinstance(account, Sum):
        return None
    return account if isinstance(account, Dense) else account.as_one_table


def gradient_by_terms(
    loss: Callable[[Params], Any], params: Params, tables: dict[int, int | None], has_aux: bool
) -> tuple[Callable[..., Any], Any]:
    """`_sparse_results` as a function of the params' leaves, and the loss's result's structure."""
    dense, shapes = jax.make_jaxpr(jax.value_and_grad(loss, has_aux=has_aux), return_shape=True)(
        params
    )
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    names = {i: keystr(paths[i]) for i in tables}
    return functools.partial(_sparse_results, dense, names, tables), jax.tree.structure(shapes[0])


def _sparse_results(
    dense: Any, names: dict[int, str], paddings: dict[int, int | None], *leaves: Any
) -> tuple[list[jax.Array], list[jax.Array | RowTerms]]:
    """The results of the loss, and the gradients with each table's as its terms."""

    def run(wraps: bool) -> tuple[list[Any], list[Any]]:
        interpreter = Interpreter(frozenset(jnp.shape(leaves[i]) for i in names), wraps)
        results, accounts = interpreter.run(dense, leaves, [Dense()] * len(leaves))
        first = len(results) - len(leaves)
        grads = results[first:]
        for i, name in names.items():
            account = accounts[first + i]
            if not isinstance(account, Sum) and len(leaves[i]) == 1:
                # Look-ups of a single row are traced as broadcasts.
                account = Sum((RowTerms(jnp.zeros(1, jnp.int32), grads[i], 1),))
            if use := _dense_use(account):
                raise ValueError(why_not_sparse(name, use, "sparse_mask"))
            assert isinstance(account, Sum)
            grads[i] = account.gathered(leaves[i])
        return results[:first], grads

    results, grads = run(wraps=True)
    unwrapped = run(wraps=False)[1] if -1 in paddings.values() else []
    for i, row in paddings.items():
        ids = grads[i].ids
        if row == -1:
            ids = jnp.where((ids == len(leaves[i]) - 1) & (ids != unwrapped[i].ids), -1, ids)
        elif row is not None:
            ids = jnp.where(ids == row, -1, ids)
        grads[i] = dataclasses.replace(grads[i], ids=ids)
    return results, grads


def live_part(function: Callable[..., Any], args: list[Any]) -> tuple[Any, list[Any], Any]:
    """The function without its dead code, so that no dense gradient exists even eagerly."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    live, _ = dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), instantiate=True)
    return live, program.consts, jax.tree.structure(shapes)


def evaluate(jaxpr: Any, consts: list[Any], structure: Any, args: list[Any]) -> Any:
    return structure.unflatten(map(jnp.asarray, jax.core.eval_jaxpr(jaxpr, consts, *args)))


def _run_live_part(function: Callable[..., Any], args: list[Any], tables: Collection[int]) -> Any:
    """Calls `_sparse_results`, and orders each table's gradient after the look-ups in it."""
    jaxpr, consts, structure = live_part(function, args)
    joint = None
    if many_tables.applies(jaxpr, [*consts, *args]):
        joint = many_tables.Evaluation(jaxpr, consts, args, tables)
    results, grads = (
        structure.unflatten(joint.results()) if joint else evaluate(jaxpr, consts, structure, args)
    )
    arrays = jax.tree.leaves((results, grads))
    _, places = structure.unflatten(range(len(arrays)))
    own = {i: places[i].values for i in tables}
    traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    late = ordering.late_results(jaxpr, own) if traced else {}
    never = functools.cache(lambda place: ordering.never(arrays[place]))
    for i in tables:
        terms = grads[i]
        if i in late:
            values = ordering.after(list(map(never, late[i])), terms.values)
            terms = dataclasses.replace(terms, values=values)
        in_place = joint.in_place(terms, own[i]) if joint and i not in late else terms
        grads[i] = terms, in_place
    return results, grads


def marked_tables(params: Params, sparse_mask: Mask, padding_id: Any) -> dict[int, int | None]:
    """The padding id of each marked leaf, by the leaf's index."""
    for path, leaf in jax.tree.leaves_with_path(params):
        float_leaf("params", path, leaf, _SPLIT_THE_MODEL)
    marks = resolve_mask("sparse_mask", sparse_mask, params, False)
    if not any(marks):
        raise ValueError("sparse_mask marks no leaf of params. Make it True at each table.")
    try:
        paddings = per_leaf(padding_id, params, is_leaf=lambda row: row is None)
    except ValueError as error:
        raise ValueError(
            f"padding_id must be an int, or have the structure of a prefix of params: {error}"
        ) from None
    tables = {}
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        if not marks[i]:
            continue
        if jnp.ndim(leaf) == 0:
            raise ValueError(
                f"sparse_mask marks params{keystr(path)}, a scalar, which has no rows. "
                "Make the mask False there."
            )
        row = tables[i] = paddings[i]
        if row is not None and not (isinstance(row, int | np.integer) and -1 <= row < len(leaf)):
            raise ValueError(
                f"padding_id for params{keystr(path)} must be one of its rows, an int from 0 to "
                f"{len(leaf) - 1}, or -1, or None; got {row!r}."
            )
        if row not in (None, -1) and jax.typeof(leaf).manual_axis_type.varying:
            raise ValueError(
                f"params{keystr(path)} differs between the shards of a shard_map, where padding_id "
                "would drop that row of every shard. Leave it out, and look padding up as an id "
                'outside the table, with mode="fill".'
            )
    return tables


def call_without_mutation(fun: Callable[..., Any], args: Any, kwargs: Any, params: Params) -> Any:
    """Raises if `fun` changes a module in `params`: it is a copy, so the change would be lost."""
    modules = jax.tree.leaves(params, is_leaf=lambda node: type(node) not in (dict, list, tuple))
    before = dict(jax.tree.leaves_with_path(modules))
    result = fun(params, *args, **kwargs)
    for path, leaf in jax.tree.leaves_with_path(modules):
        if before.get(path) is not leaf:
            raise ValueError(
                f"The loss changed {keystr(path[1:])} in its first argument, and that change would "
                f"be lost. {_SPLIT_THE_MODEL}"
            )
    return result


def why_not_sparse(path: str, use: Dense, mask: str) -> str:
    return (
        f"params{path} is marked in {mask}, but the loss uses it other than by looking up "
        f"rows, so its gradient is dense ({use.operation}), at {use.line or 'an unknown line'}\n"
        f"- Tied output weights: untie them, or take the table out of {mask}.\n"
        "- A penalty: apply it to the rows that were looked up, or use weight_decay.\n"
        "- Scaling, reshaping, or a cond under vmap: look the rows up first.\n"
        "- A slice of every row: write table[jnp.arange(n)].\n"
        "- Tables stacked on axis 0: store them end to end, and offset the ids.\n"
        "Or gather the rows yourself, differentiate by them, and build a RowSparse."
    )
