"""The gradient of a step's objective: of one batch, or summed in place over micro-batches."""

import dataclasses

import jax
from jax import lax

from jaxopt_kernels._src.base.dtypes import compute_dtype, is_16_bit
from jaxopt_kernels._src.base.sharding import full_beside, sharded_like
from jaxopt_kernels._src.base.types import Params, PyTree, State
from jaxopt_kernels._src.rows.row_sparse import from_untidy
from jaxopt_kernels._src.rows.terms import RowTerms, flattened
from jaxopt_kernels._src.sparse_grad.grad import value_and_terms
from jaxopt_kernels._src.storage.formats import unless_skipped
from jaxopt_kernels._src.trainer import backward
from jaxopt_kernels._src.trainer.backward import ByLeaf, Taker
from jaxopt_kernels._src.trainer.micro_batches import Batch
from jaxopt_kernels._src.trainer.objective import Objective, Result, Share


@dataclasses.dataclass
class Gradient:
    objective: Objective
    params: Params
    trained: list[int]  # The leaves that are not frozen.
    sparse: list[int]

    def of_batch(self, taker: Taker) -> tuple[Result, ByLeaf]:
        """The gradients that the taker did not get."""
        leaves, objective = jax.tree.leaves(self.params), self.objective
        result, grads = self._backward(leaves, objective.model_state, objective.batch, taker)
        return result, grads | {i: from_untidy(*grads[i]) for i in self.sparse}

    def of_micro_batches(self) -> tuple[Result, ByLeaf]:
        """Their mean, in float32 or wider."""

        def add(sums: ByLeaf, model_state: State, batch: Batch, share: Share) -> PyTree:
            taker = _Sums(dict(sums), share)
            # XLA's CPU code would otherwise widen all of a 16-bit table, ahead of the loop.
            tables, _ = lax.optimization_barrier((narrow, jax.tree.leaves(batch)[0]))
            own = [tables.get(i, x) for i, x in enumerate(leaves)]
            result, grads = self._backward(own, model_state, batch, taker)
            terms = {i: _share_of_rows(share, grads.pop(i)[0]) for i in self.sparse}
            rest, _ = taker.take({i: sums[i] for i in grads}, grads, layer=None, wait=None)
            return taker.held | rest, result, terms

        leaves = jax.tree.leaves(self.params)
        narrow = {i: leaves[i] for i in self.sparse if is_16_bit(leaves[i].dtype)}
        dense = {i: leaves[i] for i in self.trained if i not in self.sparse}
        sums, result, stacked = self.objective.scan(add, jax.tree.map(_zeros, dense))
        terms = {i: flattened(x) for i, x in stacked.items()}
        return result, sums | {i: from_untidy(x, x) for i, x in terms.items()}

    def _backward(
        self, leaves: list[jax.Array], model_state: State, batch: Batch, taker: Taker
    ) -> tuple[Result, ByLeaf]:
        structure = jax.tree.structure(self.params)

        def loss(leaves: list[jax.Array]) -> Result:
            return self.objective.loss(jax.tree.unflatten(structure, leaves), model_state, batch)

        def gradient(*leaves: jax.Array) -> tuple[Result, ByLeaf]:
            if self.sparse:
                tables = dict.fromkeys(self.sparse)
                result, grads = value_and_terms(loss, list(leaves), tables, has_aux=True)
            else:
                result, grads = jax.value_and_grad(loss, has_aux=True)(list(leaves))
            return result, {i: grads[i] for i in self.trained}

        return backward.run(gradient, leaves, taker)


@dataclasses.dataclass
class _Sums(Taker):
    held: ByLeaf
    share: Share

    def take(
        self, held: ByLeaf, grads: ByLeaf, *, layer: jax.Array | None, wait: jax.Array | None
    ) -> tuple[ByLeaf, ByLeaf | None]:
        sums = {i: x + sharded_like(self.share.of(grads[i]), x) for i, x in held.items()}
        return sums, sums if layer is None else None


def _zeros(param: jax.Array) -> jax.Array:
    dtype = compute_dtype(param.dtype)
    return full_beside(param, param.shape, dtype, 0)


def _share_of_rows(share: Share, terms: RowTerms) -> RowTerms:
    assert terms.ids is not None
    ids = unless_skipped(share.is_dropped, terms.ids, -1)
    return dataclasses.replace(terms, ids=ids, values=share.of(terms.values))
