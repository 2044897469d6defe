"""`jk.step`, the pair that it is given, and the settings that users run it under."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from support import (
    assert_close,
    assert_same_bits,
    each_backend,
    each_road,
    lowered,
    needs_native,
    random_tree,
    run,
)

import jaxopt_kernels as jk

WRAPPERS = {
    "bare": lambda tx: tx,
    "lazy_rows": jk.lazy_rows,
    "mixed_precision": jk.mixed_precision,
    "skip_together": jk.skip_together,
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
DESCENT = jk.momentum(0.1, 0.0)


@each_wrapper
def test_it_is_still_a_pair_and_a_replaced_update_is_never_bypassed(wrap):
    tx = wrap(DESCENT)
    init, update = tx
    assert isinstance(tx, optax.GradientTransformationExtraArgs)

    @functools.wraps(update)
    def doubled(grads, *args, **extra):
        return update(2 * grads, *args, **extra)

    for pair, expected in [(tx, 0.9), (tx._replace(update=doubled), 0.8)]:
        assert_close(jk.step(pair, 1.0, init(1.0), 1.0)[0], expected)


@needs_native
def test_the_step_stays_fused_in_any_pair_around_the_same_update():
    tx, x = jk.lamb(0.1), jnp.ones(1001)
    pairs = [
        tx._replace(init=None),
        optax.GradientTransformation(*tx),
        jax.tree.map(lambda f: f, tx),
    ]
    for pair in [*pairs, pickle.loads(pickle.dumps(tx)), jk.lazy_rows(tx)]:
        lines = lowered(functools.partial(jk.step, pair), x, tx.init(x), x).splitlines()
        assert not [line for line in lines if "1001x" in line and "stablehlo.add" in line]


@each_wrapper
@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_frozen_integers_and_keys_keep_their_bits(wrap, jit):
    params = {"q": jnp.int8([3, 4]), "key": jax.random.key(1), "w": jnp.ones(2)}
    trained = {name: name == "w" for name in params}
    masked = optax.masked(DESCENT, trained)
    parted = optax.partition({True: DESCENT, False: optax.set_to_zero()}, trained)

    def train(tx, params):
        grads = jax.grad(lambda p: p["q"] @ p["w"], allow_int=True)(params)
        return jk.step(tx, grads, tx.init(params), params)[0]

    for tx in (masked, parted, optax.chain(jk.clip_by_global_norm(5.0), masked)):
        after = jit(functools.partial(train, wrap(tx)))(params)
        assert_close(after["w"], [0.7, 0.6])
        assert_same_bits(after["q"], params["q"])
        assert after["key"] == params["key"]


@each_wrapper
@each_backend
def test_a_float8_gradient(wrap, backend):
    tx = jk.momentum(0.1, 0.0, skip_nonfinite=True, max_grad_norm=9.0, backend=backend)
    grads = jnp.array([1, 2], jnp.float8_e4m3fn)
    assert_close(run(wrap(tx), jnp.ones(2), [grads], jk.step)[0], [0.9, 0.8])


@each_wrapper
def test_init_takes_params_in_host_memory(wrap):
    host = jnp.ones(()).sharding.with_memory_kind("pinned_host")
    tx, params = wrap(jk.lamb(0.1)), {"w": jnp.ones(2), "half": jnp.ones(2, jnp.bfloat16)}
    offloaded = jax.device_put(params, host)
    assert_same_bits(jax.jit(tx.init)(offloaded), tx.init(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(
        jax.eval_shape(tx.init, offloaded), tx.init(params)
    )


def test_a_schedule_may_miss_zero_by_a_rounding_error():
    for schedule in (jax.jit(optax.linear_schedule(0.1, 0, 7)), lambda _: -4e-9):
        tx = jk.momentum(schedule)
        assert abs(jk.step(tx, 1.0, tx.init(0.0)._replace(count=jnp.int32(7)), 0.0)[0]) < 1e-8


@each_backend
@each_road
def test_jax_s_checks_for_infs_and_nans_raise_no_false_alarm(backend, step):
    params = random_tree(0)
    tx = jk.lamb(0.1, max_grad_norm=1.0, skip_nonfinite=True, backend=backend)
    with jax.debug_infs(True), jax.debug_nans(True):
        actual = step(tx, params, tx.init(params), params)
    assert_close(actual, run(tx, params, [params]))


def test_a_row_sparse_raises_no_false_alarm_without_jit():
    with jax.debug_nans(True), jax.disable_jit():
        grad = jk.RowSparse([1, -1], [2.0, 3], 2)
        assert grad.to_dense().tolist() == grad.merge(size=1).to_dense().tolist() == [0, 2]


@each_backend
@each_road
@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.lazy_rows], ids=["exact", "lazy"])
def test_padding_passes_checkify_s_index_checks(backend, step, wrap):
    tx, table = wrap(jk.momentum(1.0, backend=backend)), jnp.zeros(3)
    checked = checkify.checkify(functools.partial(step, tx), checkify.index_checks)
    error, (table, _) = jax.jit(checked)(
        jk.RowSparse([1, 1, -1], [1.0, 2, 9], 3), tx.init(table), table
    )
    assert (error.get(), table.tolist()) == (None, [0, -3, 0])


@each_wrapper
def test_a_16_bit_chain_under_strict_promotion(wrap):
    tx = wrap(optax.chain(jk.clip_by_global_norm(1.0), jk.lamb(0.1)))
    params = random_tree(0, jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        strict = run(tx, params, [params], jk.step)
    assert_same_bits(strict, run(tx, params, [params], jk.step))


@each_backend
@each_road
@pytest.mark.parametrize("name", ["params", "state"])
@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.lazy_rows], ids=["exact", "lazy"])
def test_a_donated_table_in_host_memory_is_refused(wrap, name, backend, step):
    tx, table = wrap(jk.adamw(0.1, backend=backend)), jnp.ones((8, 2))
    given = {"params": table, "state": tx.init(table)}
    host = table.sharding.with_memory_kind("pinned_host")
    given[name] = jax.tree.map(lambda x: jax.device_put(x, host) if x.ndim else x, given[name])
    grad = jk.RowSparse([1], jnp.ones((1, 2)), 8)
    with pytest.raises(ValueError, match=f"^{name}.* is in host memory.*jax.device_put"):
        jax.jit(lambda x: step(tx, grad, x["state"], x["params"]), donate_argnums=0)(given)


def test_a_table_may_stay_in_host_memory_between_steps():
    tx, table = jk.lazy_rows(jk.momentum(0.5)), jnp.ones((8, 2))
    host = table.sharding.with_memory_kind("pinned_host")

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=host)
    def step(carry):
        table, state = jax.device_put(carry, jax.memory.Space.Device)
        return jk.step(tx, jk.RowSparse([1], jnp.ones((1, 2)), 8), state, table)

    table = step(jax.device_put((table, tx.init(table)), host))[0]
    assert (table.sharding.memory_kind, np.asarray(table)[1, 0]) == ("pinned_host", 0.5)


def test_another_library_s_update_is_passed_a_flag_that_is_false_too():
    def update(grads, state, params, *, skip_update):
        return -grads, state

    tx = optax.GradientTransformationExtraArgs(lambda _: (), update)
    assert jk.step(tx, 1.0, (), 3.0, skip_update=False)[0] == 2
