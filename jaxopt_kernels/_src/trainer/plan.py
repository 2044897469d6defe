"""What the trainer makes of a transformation: which leaves catch up, and which get masters.

That follows from the params' shapes and dtypes alone, so `init` and every step agree on it.
"""

import dataclasses
from collections.abc import Collection
from typing import TypeAlias

import jax
import numpy as np
import optax
from jax.tree_util import keystr

from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.masks import resolve_scales
from jaxopt_kernels._src.base.types import Params, Path
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import NamedMask
from jaxopt_kernels._src.rows.row_sparse import by_path
from jaxopt_kernels._src.step import members
from jaxopt_kernels._src.step.stepper import Stepper
from jaxopt_kernels._src.step.trees import ParamTree
from jaxopt_kernels._src.storage.masters import holds_masters, master_holders, narrow_paths
from jaxopt_kernels._src.tables import state as table_states
from jaxopt_kernels._src.tables.catch_up import CatchingUp
from jaxopt_kernels._src.tables.idling import IdlingRule
from jaxopt_kernels._src.tables.lazy_rows import LazyRows
from jaxopt_kernels._src.transforms.mixed_precision import MixedPrecision, mixed_precision
from jaxopt_kernels._src.transforms.partition import Partition, is_frozen, part
from jaxopt_kernels._src.transforms.skip_together import SkipTogether

Transformation: TypeAlias = optax.GradientTransformation
# Under "auto", a shorter leaf stays dense: a batch touches too much of it for sparse steps.
FEWEST_ROWS = 8192


class Plan:
    """`tx` with the wrappers that these params need, and what that means for each leaf."""

    def __init__(
        self, tx: Transformation, params: Params, marked: Collection[Path] = (), auto: bool = False
    ) -> None:
        self.marked, self._auto = set(marked), auto
        self.tables: set[Path] = set()  # Their gradient may be sparse. If marked, it must be.
        self.frozen: set[Path] = set()
        self.takes_16_bits: set[Path] = set()  # A 16-bit gradient, whatever their own dtype.
        self.tx = self._rebuilt(tx, params, is_widened=False)
        self.members = self.tx.update.members() if isinstance(self.tx.update, Stepper) else []

    def _rebuilt(self, tx: Transformation, params: Params, is_widened: bool) -> Transformation:
        own, paths = tx.update, by_path(params).keys()
        if isinstance(own, Partition):
            labels = own.labels_of(params)
            groups = {
                label: self._rebuilt(member, part(labels, [label], params), is_widened)
                for label, member in own.transforms.items()
            }
            return dataclasses.replace(own, transforms=groups).transformation()
        if isinstance(own, MixedPrecision | SkipTogether):
            inner = self._rebuilt(own.tx, params, is_widened or isinstance(own, MixedPrecision))
            return dataclasses.replace(own, tx=inner).transformation()
        if isinstance(own, Optimizer | CatchingUp):
            self.takes_16_bits |= paths
            return self._catching_up(tx, params)
        if is_frozen(tx):
            self.frozen |= paths
            return tx
        if isinstance(own, LazyRows):
            self.tables |= self._wanted(params)
        else:
            self._refuse_marked(paths, "optax's optimizers and chains cannot")
        state = jax.eval_shape(mixed_precision(tx).init, params)
        if members.parts_of_type(state, table_states.CatchUpState):
            raise ValueError(
                "tx holds a lazy_rows that catches up, inside one of optax's wrappers, where the "
                "trainer cannot reach its rows. Use jk.partition in place of optax.partition, "
                "which has the same state, and max_grad_norm in place of a chain that clips."
            )
        return tx if is_widened else _with_masters(tx, params)

    def _catching_up(self, tx: Transformation, params: Params) -> Transformation:
        own, tree = tx.update, ParamTree(params)
        if isinstance(own, CatchingUp):  # The user's mask stands, so any other table is lazy.
            indices = table_states.tables_of(own.optimizer, tree, own.mask)
            self.tables |= {tree.paths[i] for i in indices} | (self.marked & set(tree.paths))
            return tx
        if not isinstance(own.rule, IdlingRule):
            self._refuse_marked(tree.paths, f"{own.name} cannot")
            return tx
        if not (chosen := self._wanted(params)):
            return tx
        indices = [i for i, path in enumerate(tree.paths) if path in chosen]
        scales = resolve_scales(own.options.lr_scale, params)
        unfit = [i for i, _ in table_states.obstacles(own, tree, indices)]
        unfit += [i for i in indices if np.ndim(scales[i])]
        chosen -= {tree.paths[i] for i in unfit} - self.marked  # Those raise, with the reason.
        self.tables |= chosen

        def mask(tree: Params) -> Params:
            return jax.tree.map_with_path(lambda path, _: path in chosen, tree)

        return CatchingUp(own, NamedMask("tables", mask)).transformation() if chosen else tx

    def _wanted(self, params: Params) -> set[Path]:
        return {
            path
            for path, x in by_path(params).items()
            if path in self.marked or (self._auto and x.ndim and len(x) >= FEWEST_ROWS)
        }

    def _refuse_marked(self, paths: Collection[Path], reason: str) -> None:
        for path in filter(self.marked.__contains__, paths):
            raise ValueError(
                f"params{keystr(path)} is marked in tables, so its rows must catch up, and "
                f"{reason}. Give it jk.adamw, jk.momentum, jk.lamb, jk.rmsprop or jk.adagrad "
                "itself, which take schedules, max_grad_norm and weight_decay. jk.partition lets "
                "the other leaves keep their transformation."
            )


def _with_masters(tx: Transformation, params: Params) -> Transformation:
    """Unless this library's members in it store every 16-bit leaf, and its other state is wide."""
    if not (narrow := narrow_paths(params)):
        return tx
    try:
        state = jax.eval_shape(tx.init, params)
    except TypeError:  # It has refused 16 bits, such as the rates that inject_hyperparams casts.
        return mixed_precision(tx)
    holders, others = master_holders(state), jax.tree.leaves(state, holds_masters)
    stored = {path[k:] for path in by_path(holders) for k in range(len(path) + 1)}
    if narrow <= stored and not any(is_16_bit(getattr(x, "dtype", None)) for x in others):
        return tx
    # The wrapper takes over the members' masters, so it keeps them as the widest of those would.
    asked = [x.dtype for own in holders for x in jax.tree.leaves(own.master)]
    return mixed_precision(tx, master_dtype=max(asked, key=lambda x: x.itemsize, default=None))
