"""Row-sparse gradients of an unchanged loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import keystr

from jaxopt_kernels._src.base.masks import check_mask, per_leaf, resolve_mask
from jaxopt_kernels._src.base.types import Mask, Params
from jaxopt_kernels._src.engine.trees import float_leaf
from jaxopt_kernels._src.rows.row_sparse import RowSparse
from jaxopt_kernels._src.sparse_grad.interpreter import Dense, Interpreter, Sum

_SPLIT_THE_MODEL = (
    "Pass only the parameters as the first argument, and return new state through has_aux. Split a "
    "model with nnx.split(model, nnx.Param, ...) or eqx.partition, and put it together in the loss."
)


def sparse_value_and_grad(
    fun: Callable[..., Any], sparse_mask: Mask, *, has_aux: bool = False, padding_id: Any = None
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, but each marked table's gradient is a `RowSparse`.

    `fun` may use a marked table only by looking up rows: indexing, slicing, `jnp.take`, or a
    library's embedding layer. Any other use that has a gradient raises, and names its line.
    `fun` is traced, as under `jax.jit`.

    Args:
        fun: A function of the params, and of any further arguments, that returns a scalar.
        sparse_mask: The tables: a pytree (or prefix) of booleans, or a function of the params that
            returns one.
        has_aux: Whether `fun` returns a pair of the scalar and something else.
        padding_id: A row that gets no gradient and never counts as touched: one int for all
            tables, or a pytree prefix of the params that holds ints and None.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> loss = lambda table, ids: table[ids].sum()
    >>> _, grad = jk.sparse_value_and_grad(loss, True)(jnp.ones((1000, 2)), jnp.array([7, 3]))
    >>> grad.ids.tolist(), grad.values.shape
    ([7, 3], (2, 2))
    """
    check_mask("sparse_mask", sparse_mask)

    @functools.wraps(fun)
    def value_and_grad(params: Params, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        keyed, structure = jax.tree.flatten_with_path(params)
        for path, leaf in keyed:
            float_leaf("params", path, leaf, _SPLIT_THE_MODEL)
        tables = _tables(params, sparse_mask, padding_id)
        loss = functools.partial(_call_without_mutation, fun, args, kwargs)
        dense, shapes = jax.make_jaxpr(
            jax.value_and_grad(loss, has_aux=has_aux), return_shape=True
        )(params)

        def sparse(*leaves: Any) -> tuple[Any, Any]:
            interpreter = Interpreter({jnp.shape(leaves[i]) for i in tables})
            results, accounts = interpreter.run(dense, leaves, [Dense()] * len(leaves))
            first = len(results) - len(leaves)
            grads = results[first:]
            for i, padding in tables.items():
                account = accounts[first + i]
                if isinstance(account, Dense) and len(leaves[i]) == 1:
                    # Look-ups of a single row are traced as broadcasts.
                    account = Sum((RowSparse(np.arange(1), grads[i], 1),))
                if isinstance(account, Dense):
                    raise ValueError(_dense_use(keystr(keyed[i][0]), account))
                grads[i] = _without_row(account.gathered(leaves[i]), padding)
            value = jax.tree.unflatten(jax.tree.structure(shapes[0]), results[:first])
            return value, jax.tree.unflatten(structure, grads)

        return _run_live_part(sparse, [leaf for _, leaf in keyed])

    return value_and_grad


def _run_live_part(function: Callable[..., Any], args: list[Any]) -> Any:
    """Calls the function without its dead code, so that no dense gradient exists even eagerly."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    live, _ = dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), instantiate=True)
    results = jax.core.eval_jaxpr(live, program.consts, *args)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, results))


def _tables(params: Params, sparse_mask: Mask, padding_id: Any) -> dict[int, int | None]:
    """The padding id of each marked leaf, by the leaf's index."""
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
        if row is not None and not (isinstance(row, int | np.integer) and 0 <= row < len(leaf)):
            raise ValueError(
                f"padding_id for params{keystr(path)} must be one of its rows, an int from 0 to "
                f"{len(leaf) - 1}, or None; got {row!r}."
            )
        if row is not None and jax.typeof(leaf).manual_axis_type.varying:
            raise ValueError(
                f"params{keystr(path)} differs between the shards of a shard_map, where padding_id "
                "would drop that row of every shard. Leave it out, and look padding up as an id "
                'outside the table, with mode="fill".'
            )
    return tables


def _without_row(grad: RowSparse, row: int | None) -> RowSparse:
    """Padding gets zeros too: optax's finite checks look at every value."""
    ids = grad.ids if row is None else jnp.where(grad.ids == row, -1, grad.ids)
    listed = jnp.expand_dims((ids >= 0) & (ids < grad.num_rows), range(1, grad.values.ndim))
    return RowSparse(ids, jnp.where(listed, grad.values, 0), grad.num_rows)


def _call_without_mutation(fun: Callable[..., Any], args: Any, kwargs: Any, params: Params) -> Any:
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


def _dense_use(path: str, use: Dense) -> str:
    return (
        f"params{path} is marked in sparse_mask, but the loss uses it other than by looking up "
        f"rows, so its gradient is dense ({use.operation}), at {use.line or 'an unknown line'}\n"
        "- Tied output weights: untie them, or take the table out of sparse_mask.\n"
        "- A penalty: apply it to the rows that were looked up, or use weight_decay.\n"
        "- Scaling, reshaping, or a cond under vmap: look the rows up first.\n"
        "- A slice of every row: write table[jnp.arange(n)].\n"
        "- Tables stacked on axis 0: store them end to end, and offset the ids.\n"
        "Or gather the rows yourself, differentiate by them, and build a RowSparse."
    )
