"""A leaf of more than 2³¹ elements, in whichever kernels this machine has. It takes 9 GB."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import needs_native

import jaxopt_kernels as jk

pytestmark = [needs_native, pytest.mark.kernels, pytest.mark.slow, pytest.mark.stock_xla]
ROWS, WIDTH = 2**21 + 3, 1024
# The first row, those on each side of element 2³¹, and the last.
IDS = np.array([0, 2**21 - 1, 2**21, ROWS - 1])


def test_dense_and_lazy_steps_reach_every_part():
    dense = jk.momentum(1.0, 0.5, master_weights=False, state_dtype=jnp.bfloat16, backend="native")
    grad = jk.RowSparse(IDS, np.tile(np.float32([[1], [2], [3], [4]]), WIDTH), ROWS)
    table = jnp.zeros((ROWS, WIDTH), jnp.bfloat16)
    state = jax.eval_shape(dense.init, table)
    state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state)
    for tx in (dense, jk.lazy_rows(dense)):
        step = jax.jit(lambda p, s, tx=tx: jk.step(tx, grad, s, p), donate_argnums=(0, 1))
        table, state = step(table, state)

    listed = np.float32(np.asarray(table)[IDS])
    np.testing.assert_array_equal(listed, -2.5 * grad.values)
    # So every other element is still 0.
    norm = jk.global_norm(table, backend="native")
    np.testing.assert_allclose(norm, np.linalg.norm(np.float64(listed)), rtol=1e-6)
