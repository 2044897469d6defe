"""Compositions that would end away from the float32, dense result, and what to write instead."""

import contextlib
import re
from collections.abc import Iterator

import jax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.types import Grads, State, Updates
from jaxopt_kernels._src.rows.row_sparse import (
    CHANGED_AFTER_CATCHING_UP,
    Mark,
    by_path,
    is_sparse,
    marks_of,
)
from jaxopt_kernels._src.storage.masters import holds_masters

WRAP_IT = "Wrap the transformation in jk.mixed_precision, which runs it in float32."
_MET_A_ROW_SPARSE = re.compile(r"key<fry>|<class '[\w.]+\.row_sparse\.|Custom node type mismatch")


def refuse_narrow_state(state: State) -> None:
    for path, x in jax.tree.leaves_with_path(state, holds_masters):
        if is_16_bit(getattr(x, "dtype", None)):
            raise TypeError(
                f"state{keystr(path)} is {x.dtype}, and another library's transformation rounds it "
                f"to nearest, so small changes to it would be lost. If you chose that dtype, "
                f"choose float32. If it follows from the params: {WRAP_IT}"
            )


def refuse_changed_catch_up(state: State, grads: Grads, updates: Updates) -> None:
    """Each table that catches up must get the very update that its `lazy_rows` returned."""

    def catches_up(node: State) -> bool:
        return isinstance(node, tuple) and hasattr(node, "row_steps")

    for own in filter(catches_up, jax.tree.leaves(state, catches_up)):
        given, returned = by_path(grads), by_path(updates)
        for path in by_path(own.row_steps):
            if is_sparse(given.get(path)) and Mark.FINAL not in marks_of(returned.get(path)):
                raise ValueError(f"At params{keystr(path)}: {CHANGED_AFTER_CATCHING_UP}")


@contextlib.contextmanager
def explaining_sparse_errors(grads: Grads) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        tables = [path for path, x in by_path(grads).items() if is_sparse(x)]
        if not (tables and _MET_A_ROW_SPARSE.search(str(error))) or error.__cause__:
            raise
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"grads{keystr(tables[0])} is a RowSparse, and a part of the transformation takes only "
            "dense gradients.\n"
            "- A mask or labels given as a function: call it on the params, and pass the tree.\n"
            "- optax.apply_if_finite: use skip_nonfinite=True, or jk.skip_together.\n"
            "- optax.MultiSteps: add the micro-batches' gradients, and take one step.\n"
            "- Any other stage: wrap it in jk.lazy_rows. If tables catch up, wrap it by itself, "
            "and put it first in the chain.\n"
            f"JAX's error was: {error}"
        ) from error
