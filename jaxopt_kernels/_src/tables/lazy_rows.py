"""Stepping only the rows that a batch touches."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from jaxopt_kernels._src.base.dtypes import compute_dtype, is_16_bit
from jaxopt_kernels._src.base.sharding import split_like_params
from jaxopt_kernels._src.base.types import Grads, Mask, Params, State
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import NamedMask
from jaxopt_kernels._src.rows import operations as rows
from jaxopt_kernels._src.rows.row_sparse import (
    NARROW_TABLE,
    Mark,
    RowSparse,
    is_sparse,
    mark,
    marks_of,
    merged,
)
from jaxopt_kernels._src.step.members import parts_of_type
from jaxopt_kernels._src.step.refusals import refuse_narrow_state
from jaxopt_kernels._src.step.skipping import should_skip
from jaxopt_kernels._src.step.stepper import Call, Result, Stepper, Wrapper
from jaxopt_kernels._src.step.trees import ParamTree, require_device_memory
from jaxopt_kernels._src.storage.masters import master_holders
from jaxopt_kernels._src.tables import driver
from jaxopt_kernels._src.tables.catch_up import CatchingUp
from jaxopt_kernels._src.tables.idling import IdlingRule
from jaxopt_kernels._src.tables.padding import check_padding
from jaxopt_kernels._src.tables.state import CatchUpState
from jaxopt_kernels._src.tables.state_layout import check_supported, owners_of_state


def lazy_rows(
    tx: optax.GradientTransformation, *, catch_up: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """Makes a step on a `RowSparse` gradient cost the rows that it lists, and not the table.

    With `catch_up`, the result is the dense optimizer's: a row takes the steps that it has missed
    when it is next needed. Without it, rows that are not listed keep their bits, which is another
    optimizer and needs its own tuning.

    This library's optimizers step the rows where they lie. For any other `tx`, the listed rows of
    the params and of the state are gathered into small dense blocks, `tx` runs on those and on the
    dense leaves, and the rows are written back. The blocks end in rows of zeros, so `tx` must work
    by element, by row or by sums, as Adam, Adagrad and global-norm clipping do. The step raises for
    one that takes means, looks at a table's length, or sums after making zero rows nonzero. The
    update of a table is a `RowSparse`. `skip_update` works for every `tx`.

    Args:
        tx: Any optax transformation or, with `catch_up`, one of this library's optimizers.
        catch_up: The tables that catch up: a pytree (or prefix) of booleans, or a function of the
            params that returns one. See the function `catch_up`. Any other table stays lazy.

    Returns:
        A transformation whose state is `tx`'s own or, with `catch_up`, a `CatchUpState` around it.

    >>> import jax.numpy as jnp, optax, jaxopt_kernels as jk
    >>> tx, table = jk.lazy_rows(optax.sgd(0.5, momentum=0.9)), jnp.zeros(3)
    >>> state = tx.init(table)
    >>> for row in (0, 1):
    ...     table, state = jk.step(tx, jk.RowSparse([row], [1.0], 3), state, table)
    >>> table.tolist()
    [-0.5, -0.5, 0.0]
    """
    lazy = LazyRows(tx)
    return (lazy if catch_up is None else _catching_up(lazy.inner, catch_up)).transformation()


def _catching_up(tx: optax.GradientTransformation, mask: Mask) -> Stepper:
    inner = tx.update
    if isinstance(inner, Wrapper) and not isinstance(inner, LazyRows):
        # Catching up must sit on the optimizer itself, and the wrapper means the same outside.
        return dataclasses.replace(inner, tx=_catching_up(inner.inner, mask).transformation())
    if not (isinstance(inner, Optimizer) and isinstance(inner.rule, IdlingRule)):
        name = getattr(inner, "name", None) or getattr(inner, "__qualname__", "it").split(".")[0]
        if name == "chain":
            name = "a chain, as optax's own optimizers are"
        raise TypeError(
            f"lazy_rows cannot catch up through {name}: it must know what an optimizer does to an "
            "idle row. Wrap jk.adamw (in place of optax.adam and adamw), jk.momentum (optax.sgd), "
            "jk.lamb, jk.rmsprop or jk.adagrad itself. They take schedules, max_grad_norm, "
            "weight_decay and lr_scale, which a chain would add. Or leave out catch_up."
        )
    return CatchingUp(inner, NamedMask.checked("catch_up", mask, default=False))


class LazyRows(Wrapper):
    name = "lazy_rows"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._checked: set[Hashable] = set()  # So that eager steps check the padding only once.

    def init(self, params: Params) -> State:
        state = self.inner.init(params)
        check_supported(state)
        if isinstance(self.own, Optimizer):
            return state
        return split_like_params(state, params, by_row=True)

    def run(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        self.require_params(grads, params)
        if isinstance(self.own, Optimizer):
            result, state, _ = driver.step(self.own, grads, state, params, call, None)
            for update in jax.tree.leaves(result, is_sparse):
                mark(update, Mark.PARTIAL)
            return result, state
        return self._run_on_blocks(grads, state, params, call)

    def _run_on_blocks(self, grads: Grads, state: State, params: Params, call: Call) -> Result:
        refuse_narrow_state(state)
        require_device_memory("state", (), state)
        if parts_of_type(state, CatchUpState):
            raise ValueError(
                "lazy_rows cannot wrap a lazy_rows that catches up, which must see whole tables "
                "and their ids. Wrap the other stages by themselves, as in optax.chain("
                "jk.lazy_rows(optax.clip(1)), jk.lazy_rows(jk.adamw(...), catch_up=...))."
            )
        tree, backend = ParamTree(params, allow_frozen=True), self.backend
        block_grads, blocks, ids = tree.grads(grads), list(tree.leaves), {}
        marks = [marks_of(grad) & Mark.PARTIAL for grad in block_grads]
        for i, grad in enumerate(block_grads):
            if is_sparse(grad):
                ids[i], values = merged(grad, backend)
                block_grads[i] = values.astype(compute_dtype(blocks[i].dtype))
                if source := call.source_of(tree.paths[i], blocks[i]):
                    blocks[i] = rows.take(source, ids[i], backend).load()
                else:
                    blocks[i] = rows.take(blocks[i], ids[i], backend)
                if is_16_bit(blocks[i].dtype) and not master_holders(state):
                    if call.apply:
                        raise TypeError(NARROW_TABLE)
                    marks[i] |= Mark.UNROUNDED
        pieces, layout = jax.tree.flatten(state)
        owners = owners_of_state(self.inner, state, tree, list(ids))
        case = *tree.paths, *map(jnp.shape, tree.leaves), *ids, *call.extra
        if ids and case not in self._checked:
            check_padding(self.inner, tree, list(ids), call.extra)
            self._checked.add(case)
        block_state = [
            piece if i is None else rows.take(jnp.asarray(piece), ids[i], backend)
            for piece, i in zip(pieces, owners, strict=True)
        ]

        unflatten = tree.structure.unflatten
        arguments = (
            unflatten(block_grads),
            jax.tree.unflatten(layout, block_state),
            unflatten(blocks),
        )
        moved, moved_state = self.run_inner(
            *arguments, call._replace(sources={}), should_skip(call.skip_update)
        )

        pieces = [
            new if i is None else rows.put(jnp.asarray(old), ids[i], new, backend)
            for old, new, i in zip(pieces, jax.tree.leaves(moved_state), owners, strict=True)
        ]
        results = tree.structure.flatten_up_to(moved)
        for i, listed in ids.items():
            table = tree.leaves[i]
            results[i] = (
                rows.put_params(table, listed, results[i], backend)
                if call.apply
                else RowSparse(listed, results[i], len(table))
            )
        if ids and not call.apply:
            is_partial = self._reaches_idle_rows(arguments, call, list(ids), owners)
            for i in ids:
                mark(results[i], marks[i] | Mark.PARTIAL if is_partial else marks[i])
        return unflatten(results), jax.tree.unflatten(layout, pieces)

    def _reaches_idle_rows(
        self,
        arguments: tuple[Grads, State, Params],
        call: Call,
        tables: list[int],
        owners: list[int | None],
    ) -> bool:
        """Whether a table's update is made from a table's weights, its state or a PRNG key."""
        grads, state, params = arguments

        def updates(state: State, params: Params) -> list[jax.Array]:
            leaves = jax.tree.leaves(self.inner.update(grads, state, params, **call.extra)[0])
            return [leaves[i] for i in tables]

        program = jax.make_jaxpr(updates)(state, params).jaxpr
        _, used = dce_jaxpr(program, [True] * len(tables))
        is_key = [
            x.aval.dtype == jnp.uint32 or jnp.issubdtype(x.aval.dtype, jax.dtypes.prng_key)
            for x in program.invars
        ]
        suspects = [k for k, owner in enumerate(owners) if owner is not None or is_key[k]]
        return any(used[k] for k in [*suspects, *(len(owners) + i for i in tables)])
