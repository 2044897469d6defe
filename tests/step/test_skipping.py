import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    assert_same_bits,
    each_optimizer,
    each_optimizer_on_auto,
    each_road,
    random_tree,
    run,
    update_and_apply,
)

import jaxopt_kernels as jk

PARAMS = random_tree(0) | {"half": jnp.bfloat16([-0.0, 1]), "zero": jnp.float32(-0.0)}
GOOD = jax.tree.map(lambda p: jnp.cos(p), PARAMS)
BAD = GOOD | {"b": jnp.array([1, jnp.nan, jnp.inf])}


def without_counters(state):
    return state._replace(skipped=None, consecutive_skips=None)


@pytest.mark.quick_only("lamb|centered")
@each_optimizer
@pytest.mark.parametrize("by_flag", [True, False], ids=["skip_update", "skip_nonfinite"])
def test_a_skipped_step_keeps_every_bit(make, by_flag):
    tx = make(0.1, skip_nonfinite=not by_flag)
    _, state = run(tx, PARAMS, [GOOD])
    extra = {"skip_update": True} if by_flag else {}
    updates, after = jax.jit(tx.update)(BAD, state, PARAMS, **extra)
    assert_same_bits(updates, jax.tree.map(lambda u: np.full(u.shape, -0.0, np.float32), updates))
    assert_same_bits(without_counters(after), without_counters(state))
    assert (after.skipped, after.consecutive_skips) == (1, 1)
    for step in (jk.step, update_and_apply):
        assert_same_bits(step(tx, BAD, state, PARAMS, **extra)[0], PARAMS)


@pytest.mark.quick_only("lamb|centered")
@each_optimizer
@each_road
def test_skips_leave_no_trace_in_the_run_or_its_schedule(make, step):
    tx = make(optax.linear_schedule(0.1, 0.0, 4), skip_nonfinite=True)
    params, state = run(tx, PARAMS, [BAD, GOOD, *[BAD] * 200, GOOD], step)
    expected, expected_state = run(tx, PARAMS, [GOOD, GOOD], step)
    assert_same_bits(
        (params, without_counters(state)), (expected, without_counters(expected_state))
    )
    assert (state.count, state.skipped, state.consecutive_skips) == (2, 201, 0)


def test_a_skip_is_not_a_zero_gradient():
    assert_close(run(jk.momentum(0.1, skip_nonfinite=True), 0.0, [1.0, np.nan, 1.0])[0], -0.29)


@each_optimizer_on_auto
def test_each_vmapped_model_skips_alone(make):
    tx = make(0.1)

    def step(params, skip):
        return jk.step(tx, GOOD, tx.init(params), params, skip_update=skip)[0]

    both = jax.jit(jax.vmap(step, (None, 0)))(PARAMS, jnp.array([True, False]))
    assert_same_bits(jax.tree.map(lambda x: x[0], both), PARAMS)
    assert_close(jax.tree.map(lambda x: x[1], both), step(PARAMS, False))


@pytest.mark.parametrize("stochastic", [True, False])
def test_a_skipped_16_bit_update_is_negative_zero(stochastic):
    tx = jk.momentum(0.1, master_weights=False, stochastic_rounding=stochastic)
    params = [jnp.bfloat16([1]), jnp.float16([1])]
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params, skip_update=True)
    assert_same_bits(updates, [-(0 * (jnp.float32(p) if stochastic else p)) for p in params])


@each_optimizer_on_auto
def test_derivatives_through_a_skipped_step_are_finite(make):
    def loss(lr, params):
        tx = make(lr, skip_nonfinite=True)
        params, state = jk.step(tx, BAD, tx.init(params), params)
        return jk.step(tx, GOOD, state, params)[0]["b"].sum()

    chex.assert_tree_all_finite(jax.jit(jax.grad(loss, (0, 1)))(0.1, PARAMS))


def test_clipping_lets_a_bad_gradient_be_seen():
    tx = optax.chain(jk.clip_by_global_norm(1.0), jk.momentum(0.1, skip_nonfinite=True))
    params, state = run(tx, jnp.ones(2), [jnp.array([1, jnp.inf]), jnp.array([1, jnp.nan])])
    assert (params.tolist(), state[1].skipped) == ([1, 1], 2)


def test_multi_steps_recovers_with_its_own_finite_check():
    tx = optax.MultiSteps(jk.momentum(0.1), 2, should_skip_update_fn=optax.skip_not_finite)
    assert_close(run(tx, jnp.zeros(()), jnp.array([1, jnp.nan, 1]))[0], -0.1)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.complex64])
def test_all_finite(dtype):
    large = {"a": jnp.full(9, jnp.finfo(dtype).max, dtype), "b": None, "c": 3, "d": jnp.ones(0)}
    assert jk.all_finite(large)
    assert jk.all_finite({})
    for value in (np.inf, -np.inf, np.nan):
        assert not jax.jit(jk.all_finite)([large, jnp.array([0, value], dtype)])
