"""`weight_decay` as a schedule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, each_backend, each_factory, each_road, minus, run

import jaxopt_kernels as jk


def rising(t):
    return 0.1 * (t + 1)


@each_backend
@each_road
def test_it_follows_the_applied_steps_as_in_optax(backend, step):
    tx = jk.adamw(0.5, weight_decay=rising, skip_nonfinite=True, backend=backend)
    assert_close(run(tx, 1.0, [0.0, np.nan, 0.0], step)[0], 0.855)


@each_factory
@pytest.mark.parametrize("static_args", [(), "weight_decay"])
def test_under_inject_hyperparams(factory, static_args):
    expected, state = 1.0, factory(0.5).init(1.0)
    for decay in (0.1, 0.2):
        expected, state = jk.step(factory(0.5, weight_decay=decay), -0.25, state, expected)
    tx = optax.inject_hyperparams(factory, static_args)(0.5, weight_decay=rising)
    assert_close(run(tx, jnp.ones(()), [-0.25] * 2)[0], expected, 2e-5)


@pytest.mark.quick_only("lamb")
@pytest.mark.parametrize("factory", [jk.momentum, jk.adamw, jk.lamb])
@each_backend
def test_idle_rows_catch_up_on_it(factory, backend):
    rng, dense = np.random.default_rng(0), factory(0.01, weight_decay=rising, backend=backend)
    start, tx = jnp.float32(rng.normal(size=(200, 2))), jk.lazy_rows(dense, catch_up=True)
    grads = [
        jk.RowSparse(rng.integers(200, size=4), rng.normal(size=(4, 2)), 200) for _ in range(20)
    ]

    def step(tx, grad, state, table):
        table, state = jk.catch_up(tx, state, table, grad.ids)
        return jk.step(tx, grad, state, table)

    table, state = run(tx, start, grads, step)
    table = jax.jit(jk.catch_up, static_argnums=0)(tx, state, table)[0]
    assert_close(minus(table, start), minus(run(dense, start, grads)[0], start), 1e-4)


def test_a_schedule_s_value_is_checked():
    tx = jk.adamw(0.5, weight_decay=lambda t: -1.0)
    with pytest.raises(ValueError, match="weight_decay schedule's value must be finite and at"):
        tx.update(0.0, tx.init(1.0), 1.0)
