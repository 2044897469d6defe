"""The rows that must be up to date before a loss is computed."""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.collectives import varying_axes
from jaxopt_kernels._src.base.masks import check_mask
from jaxopt_kernels._src.base.types import Mask, Params, PyTree
from jaxopt_kernels._src.sparse_grad import grad
from jaxopt_kernels._src.sparse_grad.reads import Reader, Reads, Unknown, UnknownIds, merged

Tables: TypeAlias = dict[int, jax.Array]  # As the caller gave them, by index among the leaves.
_CHOOSE_IDS_FIRST = (
    "Compute those ids in a function of their own, and pass them to the loss:\n"
    "    rows = jk.touched_rows(choose_ids, tables)(params, batch)\n"
    "    params, state = jk.catch_up(tx, state, params, rows)\n"
    "    ids = choose_ids(params, batch)\n"
    "Then catch up for the loss as usual. If the table that they come from does not catch up, "
    "leave it out of the mask of touched_rows."
)


def touched_rows(
    fun: Callable[..., Any], sparse_mask: Mask, *, padding_id: Any = None
) -> Callable[..., PyTree]:
    """Finds every row that `fun` reads, without looking any up. Pass its result to `catch_up`.

    Those are the rows that `sparse_value_and_grad` lists, and the rows that get no gradient: under
    `stop_gradient`, for an auxiliary result, as padding, or in place of an id outside the table.
    Any use of a table other than a look-up lists every row, as does a look-up in a `while_loop`.
    Ids that are computed from a marked table raise, since its rows are not yet up to date.

    Args:
        fun: The loss, or any other function of the params. All of its results count.
        sparse_mask: As in `sparse_value_and_grad`.
        padding_id: As in `sparse_value_and_grad`, so that both can take the same arguments. A
            padding row that is read is listed like any other.

    Returns:
        A function of the arguments of `fun`. It returns a pytree like the params, with a vector of
        ids at each table and None elsewhere. Ids may repeat, and -1 is padding.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> params = {"table": jnp.ones((1000, 2)), "head": jnp.ones(2)}
    >>> loss = lambda params, ids: (params["table"][ids] @ params["head"]).sum()
    >>> jk.touched_rows(loss, {"table": True, "head": False})(params, jnp.array([7, 3]))
    {'head': None, 'table': Array([7, 3], dtype=int32)}
    """
    check_mask("sparse_mask", sparse_mask)

    @functools.wraps(fun)
    def rows(params: Params, *args: Any, **kwargs: Any) -> PyTree:
        leaves, structure = jax.tree.flatten(params)
        tables = grad.marked_tables(params, sparse_mask, padding_id)
        function = functools.partial(grad.call_without_mutation, fun, args, kwargs)
        found, unknown = rows_read(function, params, tables, is_differentiated=True)
        if unknown:
            raise ValueError(f"{why_unknown(params, unknown[0])}\n{_CHOOSE_IDS_FIRST}")
        every = {i: lax.iota(jnp.int32, len(leaves[i])) for i in tables if i not in found}
        return jax.tree.unflatten(structure, map((found | every).get, range(len(leaves))))

    return rows


def rows_read(
    function: Callable[[Params], Any],
    params: Params,
    indices: Collection[int],
    *,
    is_differentiated: bool,
) -> tuple[dict[int, jax.Array], list[UnknownIds]]:
    """The ids of each table of which only known rows are read, and the unknown look-ups."""
    leaves, structure = jax.tree.flatten(params)
    tables = {i: leaves[i] for i in indices}

    def results(params: Params) -> tuple[Any, list[jax.Array]]:
        result = function(params)
        first = result[0] if isinstance(result, tuple | list) and result else result
        arrays = [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array)]
        return first if is_differentiated and _is_loss(first) else None, arrays

    def listed(*leaves: Any) -> PyTree:
        reads = _reads_of_step(results, jax.tree.unflatten(structure, leaves), tables)
        unknown = [x for x in reads.unknown_ids if x.table not in reads.whole]
        known = tables.keys() - reads.whole - {x.table for x in unknown}
        return {i: _ids(reads, i, leaves[i]) for i in known}, unknown

    return grad.evaluate(*grad.live_part(listed, leaves), leaves)


def _is_loss(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.ndim and jnp.issubdtype(x.dtype, jnp.floating)


def _reads_of_step(results: Callable[[Params], Any], params: Params, tables: Tables) -> Reads:
    leaves, structure = jax.tree.flatten(params)
    (loss, _), reads = _reads(lambda *x: results(jax.tree.unflatten(structure, x)), leaves, tables)
    if loss is None or not reads.custom:
        return reads

    # A derivative rule that holds a table may read, or give a gradient to, rows of its own choice.
    gradient, _ = grad.gradient_by_terms(results, params, dict.fromkeys(tables), has_aux=True)
    (_, grads), reads = _reads(gradient, leaves, tables)
    for i in tables:
        ids = grads[i].ids
        if isinstance(ids, Unknown):
            reads.add(Reads(unknown_ids=(UnknownIds(i, ids.sources, None),)))
        else:
            reads.add(Reads({i: [jnp.where((ids >= 0) & (ids < len(leaves[i])), ids, -1)]}))
    return reads


def _reads(function: Callable[..., Any], leaves: list[Any], tables: Tables) -> tuple[Any, Reads]:
    """The function's results as far as they are known, and what it reads or returns of tables."""
    jaxpr, consts, structure = grad.live_part(function, leaves)

    def hidden(x: Any, indices: list[int]) -> Any:
        return Unknown(sources=frozenset(indices), holds=frozenset(indices)) if indices else x

    args = [hidden(x, [i] if i in tables else []) for i, x in enumerate(leaves)]
    # A table may reach the function a second time, as a further argument or by closure.
    consts = [hidden(x, [i for i in tables if tables[i] is x]) for x in consts]
    mesh = jax.typeof(tables[min(tables)]).sharding.mesh
    results, reads = Reader(mesh).run(jaxpr, args, consts)
    reads.whole |= merged(results).holds
    return structure.unflatten(results), reads


def _ids(reads: Reads, index: int, table: jax.Array) -> jax.Array:
    ids = reads.joined_ids(index)
    # Every copy of a replicated table must stay the same, so each takes all the shards' rows.
    axes = tuple(a for a in varying_axes(ids) if a not in varying_axes(table))
    return lax.all_gather(ids, axes, tiled=True, to="invarying") if axes else ids


def why_unknown(params: Params, look_up: UnknownIds) -> str:
    names = [f"params{keystr(path)}" for path, _ in jax.tree.leaves_with_path(params)]
    sources = " and ".join(names[i] for i in sorted(look_up.sources))
    return (
        f"The ids of a look-up in {names[look_up.table]} depend on the values of {sources}, whose "
        "rows have not caught up yet, so there is no telling which rows will be read. "
        f"The look-up is at {look_up.line or 'an unknown line'}"
    )
