"""What every optimizer does, on every back end."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import (
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    each_optimizer,
    each_optimizer_on_auto,
    each_road,
    minus,
    random_tree,
    run,
    update_and_apply,
)

import jaxopt_kernels as jk

PARAMS = random_tree(0)
GRADS = [random_tree(seed) for seed in (1, 2, 3)]


def stack(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def assert_same_move(actual, expected):
    assert_close(minus(actual, PARAMS), minus(expected, PARAMS), 2e-5)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    @parameterized.named_parameters(OPTIMIZERS.items())
    def test_step_agrees_with_update_and_apply(self, make):
        tx = make(0.1)
        expected, expected_state = run(tx, PARAMS, GRADS)
        for step in (jk.step, update_and_apply):
            params, state = PARAMS, self.variant(tx.init)(PARAMS)
            stepper = self.variant(functools.partial(step, tx))
            for grads in GRADS:
                params, state = stepper(grads, state, params)
            assert_same_move(params, expected)
            assert_close(state, expected_state)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(OPTIMIZERS.items())
    def test_inputs_that_were_not_donated_are_unchanged(self, make):
        tx = make(0.1)
        params, state = run(tx, PARAMS, GRADS[:1])
        before = jax.tree.map(np.array, (GRADS[1], state, params))
        jax.block_until_ready(self.variant(tx.update)(GRADS[1], state, params))
        assert_same_bits((GRADS[1], state, params), before)


@each_optimizer
def test_donated_steps_compile_once(make):
    tx = make(optax.linear_schedule(0.1, 0.01, 5))
    chex.clear_trace_counter()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    @chex.assert_max_traces(n=1)
    def step(params, state, grads):
        return jk.step(tx, grads, state, params)

    params = jax.tree.map(jnp.copy, PARAMS)
    state = tx.init(params)
    for grads in GRADS:
        params, state = step(params, state, grads)
    assert_same_move(params, run(tx, PARAMS, GRADS)[0])


@each_optimizer
def test_eager_steps_compile_nothing_new(make, caplog):
    def step(lr):
        tx = make(lr)
        return jk.step(tx, GRADS[0], tx.init(PARAMS), PARAMS)

    step(0.1)
    with jax.log_compiles():
        step(0.2)
    assert not [r for r in caplog.records if "Compiling" in r.getMessage()]


def scanned(tx, params, road=update_and_apply):
    def step(carry, grads):
        return road(tx, grads, carry[1], carry[0]), None

    return jax.lax.scan(step, (params, tx.init(params)), stack(GRADS))[0][0]


@each_optimizer
@each_road
def test_scan(make, step):
    assert_same_move(scanned(make(0.1), PARAMS, step), run(make(0.1), PARAMS, GRADS)[0])


@each_optimizer_on_auto
def test_vmap_over_models(make):
    models, tx = [PARAMS, random_tree(9)], make(0.1)
    together = jax.jit(jax.vmap(functools.partial(scanned, tx)))(stack(models))
    assert_close(together, stack([run(tx, model, GRADS)[0] for model in models]))


@each_optimizer_on_auto
def test_vmap_over_learning_rates(make):
    rates = [0.1, 0.03]
    together = jax.jit(jax.vmap(lambda lr: scanned(make(lr), PARAMS)))(jnp.array(rates))
    assert_close(together, stack([run(make(lr), PARAMS, GRADS)[0] for lr in rates]))


def loss_after_steps(make, lr, params, grads):
    tx = make(lr)
    state = tx.init(params)
    for g in grads:
        params, state = update_and_apply(tx, g, state, params)
    return sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(params))


@pytest.mark.quick_only("centered|lamb")
@each_optimizer_on_auto
def test_derivatives_through_steps_match_finite_differences(make, x64):
    loss = jax.jit(functools.partial(loss_after_steps, make))
    at = (jnp.asarray(0.1), *jax.tree.map(jnp.float64, (PARAMS, GRADS[:2])))
    way = (jnp.asarray(1.0), random_tree(4, float), [random_tree(s, float) for s in (5, 6)])
    ahead, behind = (loss(*optax.tree.add_scale(at, h, way)) for h in (1e-6, -1e-6))
    gradient = jax.jit(jax.grad(loss, (0, 1, 2)))(*at)
    assert_close(optax.tree.vdot(gradient, way), (ahead - behind) / 2e-6, 1e-6)
    assert_close(jax.jvp(loss, at, way)[1], (ahead - behind) / 2e-6, 1e-6)


@each_optimizer_on_auto
@pytest.mark.parametrize("size", [0.0, 1.0], ids=["zero_params", "params"])
def test_derivatives_are_finite_at_a_zero_gradient(make, size):
    loss = functools.partial(loss_after_steps, functools.partial(make, weight_decay=0.0))
    args = 0.1, optax.tree.scale(size, PARAMS), [optax.tree.zeros_like(PARAMS)]
    gradient = jax.jit(jax.grad(loss, (0, 1, 2)))(*args)
    chex.assert_tree_all_finite(gradient)
    assert np.all(gradient[2][0]["w"] != 0)


@each_optimizer
def test_chain(make):
    chained = optax.chain(optax.clip(0.5), make(0.1))
    clipped = jax.tree.map(lambda g: g.clip(-0.5, 0.5), GRADS)
    assert_same_move(run(chained, PARAMS, GRADS, jk.step)[0], run(make(0.1), PARAMS, clipped)[0])


@each_optimizer
def test_masked_and_partition(make):
    expected = run(make(0.1), PARAMS, GRADS)[0]["w"]
    masked = optax.masked(make(0.1), {"w": True, "b": False})
    assert_close(run(masked, PARAMS, GRADS)[0]["w"], expected)
    groups = {"ours": make(0.1), "frozen": optax.set_to_zero(), "empty": make(1.0)}
    params, _ = run(optax.partition(groups, {"w": "ours", "b": "frozen"}), PARAMS, GRADS)
    assert_close(params, {"w": expected, "b": PARAMS["b"]})


@each_optimizer
def test_multi_steps(make):
    mean = jax.tree.map(lambda *g: sum(g) / 3, *GRADS)
    accumulated, _ = run(optax.MultiSteps(make(0.1), 3), PARAMS, GRADS * 2, jk.step)
    assert_same_move(accumulated, run(make(0.1), PARAMS, [mean] * 2)[0])


@each_optimizer
def test_inject_hyperparams(make):
    schedule, mask = optax.linear_schedule(0.1, 0.01, 3), lambda p: {"w": True, "b": False}
    injected = optax.inject_hyperparams(make, static_args="weight_decay_mask")
    params, _ = run(injected(schedule, weight_decay_mask=mask), PARAMS, GRADS)
    assert_same_move(params, run(make(schedule, weight_decay_mask=mask), PARAMS, GRADS)[0])


@each_optimizer
def test_map_params_reaches_every_slot_and_master(make):
    tx, params = make(0.1), {"w": PARAMS["w"], "b": PARAMS["b"].astype(jnp.bfloat16)}
    state = tx.init(params)
    marked = optax.tree.map_params(tx, lambda _: "param", state, transform_non_params=lambda _: 0)
    expected = jax.tree.map(lambda x: "param" if x.shape in ((3,), (7, 3)) else 0, state)
    assert marked == expected
    assert marked.master == {"w": None, "b": "param"}
    assert optax.tree.map_params(tx, jnp.sin, tx.init(PARAMS)).master is None


@each_optimizer
def test_state_has_one_structure(make):
    state = make(0.1).init(PARAMS)
    shapes = jax.eval_shape(lambda: PARAMS)
    others = [
        make(optax.constant_schedule(0.1), backend="xla").init(PARAMS),
        make(0.1).init(shapes),
        run(make(0.1, skip_nonfinite=True), PARAMS, GRADS[:1])[1],
    ]
    for other in others:
        assert jax.tree.map(jax.typeof, other) == jax.tree.map(jax.typeof, state)


@pytest.mark.quick_only("lamb|centered")
@each_optimizer
def test_mixed_tree_steps_as_its_leaves_do_alone(make, x64):
    def tree(seed):
        w = random_tree(seed)["w"]
        leaves = {name: w.astype(name) for name in ("float16", "bfloat16", "float32", "float64")}
        odd = {"scalar": w[0, 0], "empty": w[:0], "none": None, "nested": (w[0], [])}
        has_kernel = make.keywords["backend"] == "native"
        return leaves | odd | ({} if has_kernel else {"complex": w + 1j * w[::-1]})

    start, grads = tree(0), [tree(1), tree(2)]
    xla = make(0.1, backend="xla")
    alone = {name: run(xla, start[name], [g[name] for g in grads], jk.step)[0] for name in start}
    for step in (jk.step, update_and_apply):
        params, state = run(make(np.float64(0.1)), start, grads, step)
        chex.assert_trees_all_equal_shapes_and_dtypes(params, start)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, make(0.1).init(start))
        for name in start:
            assert_close(params[name], alone[name], 1e-12 if name == "float64" else 2e-6)


@each_optimizer
def test_untidy_input_gives_the_tidy_result(make):
    tx = make(np.float32(0.125))
    untidy = {"w": np.float64(PARAMS["w"]), "s": 2.0}, {"w": np.float64(GRADS[0]["w"]), "s": 0.5}
    params, grads = jax.tree.map(jnp.float32, untidy)
    restored = jax.tree.map(np.asarray, tx.init(untidy[0]))
    for step in (jk.step, update_and_apply):
        expected = step(make(0.125), grads, tx.init(params), params)
        assert_same_bits(step(tx, untidy[1], restored, untidy[0], unknown_keyword=1), expected)


@each_optimizer
def test_strict_dtype_promotion(make):
    params = {"w": PARAMS["w"], "b": PARAMS["b"].astype(jnp.bfloat16)}
    tx = make(jnp.float32(0.1), skip_nonfinite=True)
    with jax.numpy_dtype_promotion("strict"):
        strict = run(tx, params, GRADS, jk.step)
    assert_same_bits(strict, run(tx, params, GRADS, jk.step))


@each_optimizer_on_auto
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
def test_converges_on_a_parabola(make, dtype):
    goal = jnp.array([1, -1, 2], dtype) * (1 + 1j if dtype == jnp.complex64 else 1)
    rate = 1.0 if make.func is jk.adagrad else 0.05  # Its steps shrink by themselves.
    tx = optax.inject_hyperparams(make)(optax.cosine_decay_schedule(rate, 500), weight_decay=0.0)

    def step(_, carry):
        grads = jax.grad(lambda p: jnp.sum(jnp.abs(p - goal) ** 2))(carry[0])
        return jk.step(tx, grads.conj(), carry[1], carry[0])

    start = jnp.array([-1, 3, 1], dtype)
    assert_close(jax.lax.fori_loop(0, 500, step, (start, tx.init(start)))[0], goal, 1e-2)
