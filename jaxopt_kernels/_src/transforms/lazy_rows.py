"""Stepping only the rows that a batch touches."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.engine.masters import is_own_state
from jaxopt_kernels._src.engine.optimizer import own_optimizer
from jaxopt_kernels._src.engine.skipping import (
    Skip,
    should_skip,
    unless_skipped,
    update_unless_skipped,
)
from jaxopt_kernels._src.engine.trees import ParamTree
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.row_sparse import RowSparse, is_sparse, merged
from jaxopt_kernels._src.transforms.state_layout import check_supported, owners_of_state


def lazy_rows(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes `tx` step only the rows that a `RowSparse` gradient lists. The others keep their bits.

    The listed rows of the params and of the state are gathered into small dense blocks, `tx` runs
    on those and on the dense leaves, and the rows are written back. The state is `tx`'s own, and
    the update of a table is a `RowSparse`. `skip_update` works for every `tx`.

    The blocks end in rows of zeros, so `tx` must work by element, by row or by sums, as this
    library's optimizers, Adam, Adagrad and global-norm clipping do. One that takes means, looks at
    a leaf's size, or sums after making zero rows nonzero gives wrong numbers. That cannot be
    detected.

    >>> import jax.numpy as jnp, optax, jaxopt_kernels as jk
    >>> tx, table = jk.lazy_rows(optax.sgd(0.5, momentum=0.9)), jnp.zeros(3)
    >>> state = tx.init(table)
    >>> for row in (0, 1):
    ...     table, state = jk.step(tx, jk.RowSparse([row], [1.0], 3), state, table)
    >>> table.tolist()
    [-0.5, -0.5, 0.0]
    """
    inner = optax.with_extra_args_support(tx)
    ours = own_optimizer(tx)
    backend = ours.backend if ours else "auto"

    def init(params: Any) -> Any:
        state = inner.init(params)
        check_supported(state)
        return state

    def update(
        updates: Any, state: Any, params: Any = None, *, skip_update: Any = False, **extra: Any
    ) -> tuple[Any, Any]:
        if params is None:
            raise ValueError(
                "lazy_rows needs the parameters: call tx.update(grads, state, params)."
            )
        tree = ParamTree(params, allow_frozen=True)
        grads, blocks, ids = tree.grads(updates), list(tree.leaves), {}
        for i, grad in enumerate(grads):
            if is_sparse(grad):
                ids[i], values = merged(grad, backend)
                grads[i] = values.astype(compute_dtype(blocks[i].dtype))
                blocks[i] = rows.take(blocks[i], ids[i], backend)
        pieces, layout = jax.tree.flatten(state)
        owners = owners_of_state(inner, state, tree, list(ids))
        block_state = jax.tree.unflatten(
            layout,
            [
                piece if i is None else rows.take(jnp.asarray(piece), ids[i], backend)
                for piece, i in zip(pieces, owners, strict=True)
            ],
        )

        skip = should_skip(skip_update, None, None, backend)
        if skip is not None:
            extra["skip_update"] = skip
        grads, blocks = (tree.structure.unflatten(leaves) for leaves in (grads, blocks))
        moves, moved_state = inner.update(grads, block_state, blocks, **extra)
        if skip is not None:
            moves, moved_state = _undo_if_skipped(skip, moves, moved_state, block_state)

        pieces = [
            new if i is None else rows.put(jnp.asarray(old), ids[i], new, backend)
            for old, new, i in zip(pieces, jax.tree.leaves(moved_state), owners, strict=True)
        ]
        moves = [
            RowSparse(ids[i], move, len(tree.leaves[i])) if i in ids else move
            for i, move in enumerate(tree.structure.flatten_up_to(moves))
        ]
        return tree.structure.unflatten(moves), jax.tree.unflatten(layout, pieces)

    return optax.GradientTransformationExtraArgs(init, jax.named_scope("lazy_rows")(update))


def _undo_if_skipped(skip: Skip, moves: Any, new_state: Any, old_state: Any) -> tuple[Any, Any]:
    def hold(new: Any, old: Any) -> Any:
        # Our optimizers have skipped by themselves, and counted it.
        return new if is_own_state(new) else unless_skipped(skip, new, old)

    moves = jax.tree.map(lambda move: update_unless_skipped(skip, move), moves)
    return moves, jax.tree.map(hold, new_state, old_state, is_leaf=is_own_state)
