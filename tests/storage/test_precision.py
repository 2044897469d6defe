"""16-bit parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    assert_same_bits,
    each_backend,
    each_optimizer,
    each_road,
    random_tree,
    run,
    update_and_apply,
)

import jaxopt_kernels as jk

pytestmark = pytest.mark.stock_xla

each_half = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


@each_road
@pytest.mark.parametrize(("master_weights", "expected"), [(True, 0.9375), (False, 1)])
def test_small_steps_add_up_in_the_master(step, master_weights, expected):
    tx = jk.momentum(1, 0, master_weights=master_weights, stochastic_rounding=False)
    assert run(tx, jnp.bfloat16(1), [jnp.bfloat16(2**-10)] * 64, step)[0] == expected


def test_mean_square_does_not_stick():
    _, state = run(jk.rmsprop(0.1, 0.999), jnp.bfloat16(0), [jnp.bfloat16(1)] * 1000)
    assert_close(state.nu, 0.6323, 1e-4)


@pytest.mark.parametrize(("grad", "expected"), [(0, 1), (1000, 0.68359375)])
def test_float16_rmsprop_neither_underflows_nor_overflows(grad, expected):
    assert run(jk.rmsprop(0.1, eps=1e-8), jnp.float16(1), [jnp.float16(grad)])[0] == expected


@pytest.mark.quick_only("lamb|centered")
@each_optimizer
@each_half
def test_the_master_follows_the_float32_run_and_the_param_is_its_cast(make, dtype):
    start, tx = random_tree(0, dtype), make(0.01)
    grads = [random_tree(seed) for seed in range(1, 6)]
    wide, _ = run(tx, cast(start, jnp.float32), grads)

    for step in (jk.step, update_and_apply):
        (params, state), _ = jax.lax.scan(
            lambda carry, g, step=step: (step(tx, g, carry[1], carry[0]), None),
            (start, tx.init(start)),
            jax.tree.map(lambda *g: jnp.stack(g), *grads),
        )
        assert_close(jk.master_params(state, params), wide, 1e-6)
        assert_same_bits(params, cast(state.master, dtype))


@each_half
def test_the_update_is_the_difference_of_casts(dtype):
    tx, params = jk.momentum(1.0, 0.0), jnp.array([1, 1, -2, 3e-5], dtype)
    grads = jnp.array([1e-5, 0.3, 0.3, 1e-5])
    updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
    expected = np.float32(np.asarray(state.master).astype(dtype)) - np.float32(params)
    expected[0] = -0.0
    assert_same_bits(updates, expected)


@each_optimizer
def test_rounded_to_nearest_without_masters_updates_have_the_params_dtype(make):
    tx = make(0.1, master_weights=False, stochastic_rounding=False)
    params = random_tree(0, jnp.bfloat16)
    updates, state = tx.update(random_tree(1), tx.init(params), params)
    assert state.master is None
    assert {x.dtype for x in jax.tree.leaves(state)} == {np.dtype("float32"), np.dtype("int32")}
    wide = cast(params, jnp.float32)
    assert_same_bits(updates, cast(tx.update(random_tree(1), tx.init(wide), wide)[0], jnp.bfloat16))


@each_road
def test_edited_weights_are_not_overwritten_by_a_stale_master(step):
    tx, ones = jk.momentum(2**-10, 0), jnp.ones(2, jnp.bfloat16)
    params, state = step(tx, ones, tx.init(ones), ones)
    params = params.at[0].set(5)
    assert jk.master_params(state, params).tolist() == [5, 1 - 2**-10]
    params, state = step(tx, 0 * ones, state, params)
    assert (params.tolist(), state.master.tolist()) == ([5, 1], [5, 1 - 2**-10])


def test_master_params_looks_inside_wrappers():
    params = {name: jnp.bfloat16(1) for name in "abc"} | {"d": jnp.float32(1), "e": None}
    groups = {
        "a": optax.chain(optax.clip(1.0), jk.momentum(2**-10)),
        "b": optax.inject_hyperparams(jk.momentum, hyperparam_dtype=jnp.float32)(2**-11),
        "rest": optax.sgd(0.5),
    }
    tx = optax.partition(groups, {"a": "a", "b": "b", "c": "rest", "d": "rest", "e": None})
    params, state = run(tx, params, [params])
    expected = {"a": 1 - 2**-10, "b": 1 - 2**-11, "c": 0.5, "d": 0.5, "e": None}
    assert_same_bits(jk.master_params(state, params), jax.tree.map(np.float32, expected))


@each_road
def test_derivatives_pass_through_the_master(step):
    def moved(lr):
        tx, params = jk.momentum(lr), jnp.bfloat16(1)
        return step(tx, 3.0, tx.init(params), params)[0].astype(jnp.float32)

    assert jax.grad(moved)(1e-4) == -3


@each_backend
@pytest.mark.parametrize("dtypes", [(jnp.float32, jnp.bfloat16), (jnp.bfloat16, jnp.float32)])
def test_casting_the_params_in_mid_run_keeps_the_moments(backend, dtypes):
    tx = jk.momentum(0.25, 0.5, backend=backend)
    params, state = run(tx, jnp.ones((), dtypes[0]), [1.0])
    params = params.astype(dtypes[1])
    with pytest.raises(ValueError, match=r"state._replace\(master=tx.init\(params\).master\)"):
        jk.step(tx, 1.0, state, params)
    assert jk.step(tx, 1.0, state._replace(master=tx.init(params).master), params)[0] == 0.375
