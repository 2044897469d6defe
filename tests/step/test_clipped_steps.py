"""`max_grad_norm`, and an optimizer that follows `clip_by_global_norm` in a chain."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    NATIVE,
    assert_close,
    assert_same_bits,
    each_backend,
    each_optimizer,
    each_road,
    needs_native,
    random_tree,
    run,
)

import jaxopt_kernels as jk
from jaxopt_kernels._src.base import origins

PARAMS = random_tree(0)
# The second is within the limit of 1.
GRADS = [optax.tree.scale(size, random_tree(seed)) for seed, size in [(1, 3), (2, 0.01), (3, 1)]]


def descent(backend, **options):
    return jk.momentum(1.0, 0.0, backend=backend, **options)


@pytest.mark.quick_only("lamb|momentum")
@each_optimizer
@each_road
def test_the_limit_gives_what_a_chain_gives(make, step):
    clipped = [optax.clip_by_global_norm(1.0).update(g, ())[0] for g in GRADS]
    expected = run(make(0.1), PARAMS, clipped, step)
    chain = optax.chain(jk.clip_by_global_norm(1.0), make(0.1))
    assert_close(run(make(0.1, max_grad_norm=1.0), PARAMS, GRADS, step), expected)
    assert_close(run(chain, PARAMS, GRADS, step)[0], expected[0])


@each_backend
def test_clipping_comes_before_the_batch_size_and_decay(backend):
    tx = descent(backend, max_grad_norm=5.0, batch_size=2, weight_decay=0.5)
    assert_close(run(tx, jnp.array([10.0, 20]), [jnp.array([30.0, 40])], jk.step)[0], [3.5, 8])


@each_backend
@each_road
def test_only_the_chain_rounds_clipped_gradients_to_16_bits(backend, step):
    zeros, grads = jnp.zeros(2), [jnp.float16([300, 1])]
    norm = np.hypot(300, 1)
    assert_close(
        run(descent(backend, max_grad_norm=1.0), zeros, grads, step)[0],
        np.array([-300, -1]) / norm,
        2e-7,
    )
    chain = optax.chain(jk.clip_by_global_norm(1.0), descent(backend))
    assert_same_bits(run(chain, zeros, grads, step)[0], -np.float32(np.float16([1, 1 / norm])))


@each_backend
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("size", [2.0**70, 2.0**127], ids=["squares_overflow", "norm_overflows"])
def test_huge_gradients_are_clipped_and_not_lost(backend, dtype, size):
    options, grads = {"skip_nonfinite": True}, [jnp.full(16, size, dtype)]
    chain = optax.chain(jk.clip_by_global_norm(2.0, backend=backend), descent(backend, **options))
    for tx in (descent(backend, max_grad_norm=2.0, **options), chain):
        assert_close(run(tx, jnp.zeros(16), grads, jk.step)[0], np.full(16, -0.5))


@each_backend
def test_a_gradient_is_clipped_before_it_is_narrowed(x64, backend):
    tx = descent(backend, max_grad_norm=5.0, skip_nonfinite=True)
    assert_close(run(tx, jnp.zeros(2, "f"), [jnp.array([3e200, 4e200])], jk.step)[0], [-3, -4])


@each_backend
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_the_norm_serves_the_finite_check(backend, bad):
    chain = optax.chain(jk.clip_by_global_norm(1.0), descent(backend, skip_nonfinite=True))
    for tx in (descent(backend, max_grad_norm=1.0, skip_nonfinite=True), chain):
        params, state = run(tx, PARAMS, [PARAMS | {"b": jnp.array([1, bad, 1])}], jk.step)
        assert_same_bits(params, PARAMS)
        assert optax.tree.get(state, "skipped") == 1


@pytest.mark.parametrize("bad", [2.0, np.inf, np.nan])
def test_a_partition_after_clipping_steps_under_jit_as_it_does_eagerly(bad):
    groups = {name: descent(NATIVE, skip_nonfinite=True) for name in "bw"}
    tx = optax.chain(jk.clip_by_global_norm(1.0), optax.partition(groups, {"b": "b", "w": "w"}))
    args = PARAMS | {"b": jnp.array([1, bad, 1])}, tx.init(PARAMS), PARAMS
    assert_close(jax.jit(functools.partial(jk.step, tx))(*args), jk.step(tx, *args))


@jax.jit
def with_traced_limit(limit):
    chain = optax.chain(jk.clip_by_global_norm(limit), descent(NATIVE, skip_nonfinite=True))
    both = chain, descent(NATIVE, max_grad_norm=limit, skip_nonfinite=True)
    return [jk.step(tx, GRADS[0], tx.init(PARAMS), PARAMS)[0] for tx in both]


def test_a_traced_limit_that_is_nan_skips_the_step():
    assert_same_bits(with_traced_limit(np.nan), [PARAMS, PARAMS])


def test_a_stage_between_clipping_and_the_optimizer_is_not_passed_over():
    tx = optax.chain(jk.clip_by_global_norm(5.0), optax.scale(2.0), descent(NATIVE))
    assert_close(run(tx, jnp.zeros(2), [jnp.array([30.0, 40])])[0], [-6, -8])


def test_two_limits_both_apply():
    tx = optax.chain(jk.clip_by_global_norm(5.0), descent(NATIVE, max_grad_norm=10.0))
    assert_close(run(tx, jnp.zeros(2), [jnp.array([30.0, 40])])[0], [-3, -4])


@pytest.mark.stock_xla
@needs_native
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_clipped_gradients_are_never_written(dtype):
    params = [jax.ShapeDtypeStruct((100_000,), dtype)] * 2
    chain = optax.chain(jk.clip_by_global_norm(1.0), jk.lamb(0.1, skip_nonfinite=True))
    for tx in (jk.lamb(0.1, max_grad_norm=1.0, skip_nonfinite=True), chain):
        step = jax.jit(lambda p, s, g, tx=tx: jk.step(tx, g, s, p), donate_argnums=(0, 1))
        compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
        text = compiled.as_text()
        calls = [text.count(f'target="jk_{x}"') for x in ("sum_squares", "all_finite", "lamb")]
        assert calls == [1, 0, 1]
        # Through `update`, XLA itself keeps a copy of a 16-bit leaf's weights.
        if tx is not chain or dtype == jnp.float32:
            assert compiled.memory_analysis().temp_size_in_bytes < 4000


def test_what_a_chain_remembers_does_not_outlive_its_trace():
    tx = jk.skip_together(optax.chain(jk.clip_by_global_norm(1.0), jk.lamb(0.1)))
    with jax.checking_leaks():
        jax.eval_shape(functools.partial(jk.step, tx), PARAMS, tx.init(PARAMS), PARAMS)
    gc.collect()
    assert not origins._NOTES


@each_backend
@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.lazy_rows], ids=["exact", "lazy"])
def test_repeated_rows_are_summed_before_the_norm(backend, wrap):
    grads = [jk.RowSparse([1, 1, -1], [10.0, 20, 99], 2), jnp.float32(40)]
    params, _ = run(
        wrap(descent(backend, max_grad_norm=5.0)), [jnp.zeros(2), 0.0], [grads], jk.step
    )
    assert_close(params, [np.array([0, -3]), -4])


def test_an_infinite_limit_clips_nothing():
    expected = run(jk.lamb(0.1), PARAMS, GRADS)[0]
    traced = optax.inject_hyperparams(jk.lamb)(0.1, max_grad_norm=np.inf)
    chain = optax.chain(jk.clip_by_global_norm(np.inf), jk.lamb(0.1))
    for tx in (jk.lamb(0.1, max_grad_norm=np.inf), traced, chain):
        assert_close(run(tx, PARAMS, GRADS)[0], expected)


def test_the_limit_may_be_swept_and_differentiated():
    def moved(limit):
        tx = descent("auto", max_grad_norm=limit)
        return jk.step(tx, jnp.array([3.0, 4]), tx.init(jnp.zeros(2)), jnp.zeros(2))[0].sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(moved)))(jnp.array([1.0, 9]))
    assert_close((values, slopes), (np.array([-1.4, -7]), np.array([-1.4, 0])))
