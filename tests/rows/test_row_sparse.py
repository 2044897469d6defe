import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from support import assert_close, assert_same_bits

import jaxopt_kernels as jk

GRAD = jk.RowSparse([2, 0, 2, -1], [[1.0, 2], [3, 4], [5, 6], [np.nan, 9]], 3)
DENSE = np.float32([[3, 4], [0, 0], [6, 8]])


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_merge_and_apply(self):
        merged = self.variant(jk.RowSparse.merge)(GRAD)
        assert merged.ids.tolist() == [0, 2, 3, 3]
        assert merged.values.tolist() == [[3, 4], [6, 8], [0, 0], [0, 0]]
        assert_same_bits(self.variant(optax.apply_updates)(np.ones((3, 2)), GRAD), DENSE + 1)


@pytest.mark.slow
@given(st.lists(st.integers(-1, 5), max_size=6), st.sampled_from([(), (3,), (2, 2)]))
def test_against_numpy(ids, row):
    values = np.random.default_rng(0).normal(size=(len(ids), *row))
    expected = np.zeros((6, *row))
    np.add.at(expected, ids, values)
    sparse = jk.RowSparse(ids, values, 5)
    assert_close(sparse.to_dense(), expected[:5])
    merged, distinct = jax.jit(lambda s: s.merge(7))(sparse), sorted(set(ids) - {-1, 5})
    assert merged.ids.tolist() == distinct + [5] * (7 - len(distinct))
    assert_close(merged.to_dense(), expected[:5])


def test_arithmetic():
    table = np.ones((3, 2), np.float32)
    assert_same_bits((2 * GRAD - GRAD / 2 + -GRAD * np.float32(0.5)).to_dense(), DENSE)
    assert_same_bits(sum([GRAD, GRAD]).to_dense(), 2 * DENSE)
    assert_same_bits([table + GRAD, table - GRAD, GRAD - table], [1 + DENSE, 1 - DENSE, DENSE - 1])


def test_bfloat16_sums_do_not_stall():
    ones = jk.RowSparse(np.zeros(1000, int), jnp.ones(1000, jnp.bfloat16), 2)
    assert ones.merge().values[0] == 1000
    assert_same_bits(ones.to_dense(), jnp.bfloat16([1000, 0]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_adding_to_a_16_bit_table_rounds_once(dtype):
    table, change = np.random.default_rng(0).normal(size=(2, 500)).astype(np.float32)
    table = table.astype(dtype)
    halves = jk.RowSparse(np.tile(np.arange(500), 2), np.tile(change / 2, 2), 500)
    expected = (np.float32(table) + change).astype(dtype)
    assert_same_bits(jax.jit(optax.apply_updates)(table, halves), expected)


def test_vmap_scan_and_cond():
    ids, values = jnp.array([[0, 1], [1, 1]]), jnp.array([[1.0, 2], [3, 4]])
    each = jax.jit(jax.vmap(lambda i, v: jk.RowSparse(i, v, 2).merge()))(ids, values)
    assert jax.vmap(jk.RowSparse.to_dense)(each).tolist() == [[1, 2], [0, 7]]
    _, stacked = jax.lax.scan(lambda _, part: (None, 2 * part), None, each)
    assert stacked.to_dense().tolist() == [2, 18]
    assert_same_bits(jax.lax.cond(False, lambda: 0 * GRAD, lambda: GRAD).to_dense(), DENSE)


@pytest.mark.parametrize("bad", [-2, 4, 2**32 + 1, -(2**32)])
def test_ids_outside_the_table_raise_or_are_dropped_but_never_wrap(bad, x64):
    def dense(ids):
        return jk.RowSparse(ids, jnp.ones(2), 3).to_dense()

    with pytest.raises(ValueError, match=f"ids holds {bad}.*3 rows"), jax.enable_x64(False):
        dense(np.array([0, bad]))
    assert jax.jit(dense)(np.array([0, bad])).tolist() == [1, 0, 0]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
def test_any_integer_dtype(dtype):
    def dense(ids):
        return jk.RowSparse(ids, np.ones(2), 300).to_dense()

    for function in (dense, jax.jit(dense)):
        assert np.flatnonzero(function(np.array([127, 3], dtype))).tolist() == [3, 127]


def test_a_merge_that_does_not_fit_is_loud():
    assert GRAD.merge(2).ids.tolist() == [0, 2]
    with pytest.raises(ValueError, match="2 distinct ids"):
        GRAD.merge(1)
    assert np.isnan(jax.jit(lambda grad: grad.merge(1).values)(GRAD)).all()


def test_norm_clipping_and_finite_check_see_the_dense_array():
    tree, dense = {"table": GRAD, "bias": jnp.ones(2)}, {"table": DENSE, "bias": jnp.ones(2)}
    assert_close(jk.global_norm(tree), optax.tree.norm(dense))
    tx = jk.clip_by_global_norm(1.0)
    clipped, expected = (jax.jit(tx.update)(grads, tx.init(dense))[0] for grads in (tree, dense))
    assert_close(clipped | {"table": clipped["table"].to_dense()}, expected)
    assert jk.all_finite(tree)
    assert not jk.all_finite(jk.RowSparse([1], [np.nan], 2))
    assert not jk.all_finite(jk.RowSparse([1, 1], [3e38, 3e38], 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.RowSparse([0.0], [1.0], 3), "ids must be integers"),
        (lambda: jk.RowSparse([True], [1.0], 3), "ids must be integers"),
        (lambda: jax.jit(lambda i: jk.RowSparse(i, 1.0, 3))(0.0), "ids must be integers"),
        (lambda: jk.RowSparse([0], [1], 3), "values must be floating point"),
        (lambda: jk.RowSparse([0, 1], np.ones((3, 2)), 3), "one row for each id"),
        (lambda: jk.RowSparse([0], [1.0], 3.0), r"num_rows must be.*table.shape\[0\]"),
        (lambda: GRAD + jk.RowSparse([0], [[1.0, 1]], 4), r"\(4, 2\).*\(3, 2\)"),
        (lambda: GRAD + 1.0, "shapes must match"),
        (lambda: jnp.ones((3, 2), int) + GRAD, "Cast the table first"),
        (lambda: GRAD * jnp.ones(2), "scales by a scalar only"),
        (lambda: GRAD * GRAD, "scales by a scalar only"),
        (lambda: np.asarray(GRAD), "to_dense"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
