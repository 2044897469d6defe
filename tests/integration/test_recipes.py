"""Runs each recipe of docs/recipes.md by itself, and holds it to what optax computes in float32."""

import functools
import inspect
import re
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import assert_close, assert_same_bits, minus, random_tree

import jaxopt_kernels as jk

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")


def recipe(title):
    """The names that the set-up and one section define."""
    set_up, *sections = PAGE.split("\n## ")
    (section,) = (text for text in sections if text.startswith(title))
    module = types.ModuleType("recipe")
    exec(
        "\n".join(re.findall(r"^```python\n(.*?)^```", set_up + section, re.S | re.M)), vars(module)
    )
    return module


TITLES = re.findall(r"^## (.*)\n(?:(?!^## )[\s\S])*?^def train_step", PAGE, re.M)


@pytest.mark.parametrize("title", TITLES)
def test_the_step_is_jitted_and_donates_its_params_and_state(title):
    r = recipe(title)
    names = inspect.signature(r.train_step).parameters.keys() - {"tx"}
    given = {name: (r.x, r.y) if name == "batch" else getattr(r, name) for name in names}
    replaced = [given[name] for name in names - {"x", "y", "batch", "scaler"}]
    arrays = [x for x in jax.tree.leaves(replaced) if isinstance(x, jax.Array) and x.ndim > 1]
    r.train_step(
        *(given[name] for name in inspect.signature(r.train_step).parameters if name != "tx")
    )
    assert arrays and all(x.is_deleted() for x in arrays)
    assert not r.x.is_deleted()


def with_optax(tx, loss, start, steps):
    """Float32 weights and optax's state, with the loss taken at weights of `start`'s dtype."""

    @jax.jit
    def step(weights, state):
        value, grads = jax.value_and_grad(loss)(optax.tree.cast_like(weights, start))
        updates, state = tx.update(optax.tree.cast(grads, jnp.float32), state, weights, value=value)
        return optax.apply_updates(weights, updates), state

    weights = optax.tree.cast(start, jnp.float32)
    state = tx.init(weights)
    for _ in range(steps):
        weights, state = step(weights, state)
    return weights, state


def assert_moved_alike(params, state, expected, start, tolerance=1e-4):
    """Compares the masters' movement, and that the params are still their casts."""
    masters = jk.master_params(state, params)
    assert_close(minus(masters, start), minus(expected, start), tolerance)
    assert_same_bits(params, optax.tree.cast_like(masters, start))


def test_flax_train_state():
    r = recipe("Flax TrainState")
    state = r.state
    for x in (r.x, r.x * jnp.nan, r.x):
        state = r.train_step(state, x, r.y)

    def loss(params):
        return r.error(r.model.apply({"params": params}, r.x), r.y)

    start = r.model.init(jax.random.key(0), r.x)["params"]
    expected, _ = with_optax(optax.lamb(0.01), loss, start, 3)
    assert_moved_alike(state.params, state.opt_state, expected, start)
    assert (state.step, state.opt_state.count) == (4, 3)


def test_flax_nnx():
    from flax import nnx

    r = recipe("Flax nnx")
    for y in (r.y, r.y + 1000, r.y * jnp.nan, r.y):
        r.train_step(r.model, r.optimizer, r.x, y)

    graph, start = nnx.split(nnx.Linear(4, 1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    start = nnx.as_pure(start)
    expected, _ = with_optax(
        optax.lamb(0.01), lambda params: r.error(nnx.merge(graph, params)(r.x), r.y), start, 3
    )
    params, state = nnx.as_pure((nnx.state(r.model), r.optimizer.opt_state))
    assert_moved_alike(params, state, expected, start)


def test_equinox():
    r = recipe("Equinox")
    model, state = r.train_step((r.x, r.y), r.model, r.state)

    fresh = eqx.nn.MLP(4, 1, width_size=8, depth=1, dtype=jnp.bfloat16, key=jax.random.key(0))
    start, rest = eqx.partition(fresh, eqx.is_array)

    def loss(params):
        return r.error(jax.vmap(eqx.combine(params, rest))(r.x), r.y)

    expected, _ = with_optax(optax.lamb(0.01), loss, start, 2)
    assert_moved_alike(eqx.filter(model, eqx.is_array), state, expected, start)


def test_loss_scaling_backs_off_and_then_saves_gradients_that_would_underflow():
    r = recipe("float16")
    start = r.init(jnp.float16)

    def three_steps(x, y):
        carry = r.init(jnp.float16), r.tx.init(start), r.DynamicScale()
        for _ in range(20):
            if carry[1].count < 3:
                carry = r.train_step(*carry, x, y)
        return carry

    params, state, scaler = three_steps(16 * r.x, 16 * r.y)
    assert state.skipped > 0
    assert scaler.scale == 2.0 ** (16 - int(state.skipped))
    expected, _ = with_optax(optax.lamb(0.01), lambda p: r.loss(p, 16 * r.x, 16 * r.y), start, 3)
    assert_moved_alike(params, state, expected, start)

    x, y = r.x / 2**14, r.y / 2**14
    assert not jax.jit(jax.grad(r.loss))(start, x, y)["w"].any()
    params, state, _ = three_steps(x, y)
    exact = r.init(jnp.float32)
    expected, _ = with_optax(optax.lamb(0.01), lambda p: r.loss(p, x, y), exact, 3)
    assert_moved_alike(params, state, expected, start, 2e-2)  # These x have few bits in float16.


def test_accumulation_is_the_whole_batch_less_bad_micro_batches():
    r = recipe("Accumulating")
    params, state = r.params, r.state
    batches = list(zip(jnp.split(r.x, 4), jnp.split(r.y, 4), strict=True))
    batches.insert(2, (r.x[:8] * jnp.nan, r.y[:8]))
    for batch in batches:
        params, state = r.train_step(params, state, *batch)

    start = r.init(jnp.float32)
    expected, reference = with_optax(optax.lamb(0.01), lambda p: r.loss(p, r.x, r.y), start, 2)
    assert_moved_alike(params, state, expected, start)
    assert_close(state.inner_opt_state.mu, reference[0].mu)  # The step hides the gradient's size.


def test_a_plateau_reduces_the_rate_as_optax_does_in_float32():
    r = recipe("Reducing the rate")
    run = r.run
    for _ in range(39):
        run, _ = r.trainer.step(run, r.x, r.y)
    params, state, _ = run

    tx = optax.chain(optax.lamb(0.3), optax.contrib.reduce_on_plateau(factor=0.5, patience=2))
    start = r.init(jnp.bfloat16)
    expected, reference = with_optax(tx, lambda p: r.loss(p, r.x, r.y), start, 40)
    assert state.inner_state[1].scale == reference[1].scale < 0.1
    assert_moved_alike(params, state, expected, start)


def test_schedule_free_evaluates_as_in_float32():
    r = recipe("Schedule-free")
    start, tx = r.init(jnp.bfloat16), optax.contrib.schedule_free(optax.adamw(1e-4, b1=0), 1e-4)
    weights, state = with_optax(tx, lambda p: r.loss(p, r.x, r.y), start, 20)
    expected = optax.contrib.schedule_free_eval_params(state, weights)
    assert_close(minus(r.for_evaluation, start), minus(expected, start), 1e-3)


def test_a_frozen_leaf_has_no_master_and_no_state():
    r = recipe("Freezing")
    params, state, _ = r.run
    assert_same_bits(params["base"], r.init(jnp.bfloat16))
    assert_close(abs(jk.master_params(state, params)["adapter"]["w"] - 0.5), [[1e-4]] * 4, 2e-3)
    assert [x.shape for x in jax.tree.leaves(state) if x.ndim] == [(4, 1)] * 2


def test_seeded_masters_keep_the_digits_of_the_checkpoint():
    r = recipe("Masters from")
    tx, (params, state, _) = jk.adamw(1e-4), r.run
    assert params["w"][0, 0] == 0.5
    assert_same_bits(jk.master_params(state, params), r.checkpoint)
    grads = jax.tree.map(jnp.ones_like, r.checkpoint)
    params, state = jk.step(tx, grads, state, params)
    expected, _ = jk.step(tx, grads, tx.init(r.checkpoint), r.checkpoint)
    assert_close(jk.master_params(state, params), expected, 2e-7)


def test_the_average_is_that_of_float32_weights():
    r = recipe("An average")
    start, tx = r.init(jnp.bfloat16), optax.adamw(1e-3)
    expected = weights = r.init(jnp.float32)
    state, gradient = tx.init(weights), jax.jit(jax.grad(r.loss))
    for _ in range(20):
        grads = optax.tree.cast(
            gradient(optax.tree.cast_like(weights, start), r.x, r.y), jnp.float32
        )
        weights, state = jax.jit(jk.step, static_argnums=0)(tx, grads, state, weights)
        expected = {"w": 0.99 * expected["w"] + 0.01 * weights["w"]}
    assert_close(minus(r.average, start), minus(expected, start), 1e-3)


def test_kept_weights_survive_a_donated_step():
    r = recipe("Masters from")
    best = jk.master_params(r.run.opt_state, r.run.stored_params)
    r.trainer.step(r.run, r.x, r.y)
    assert_same_bits(best, r.checkpoint)


RATE = optax.linear_schedule(0.1, 0.01, 8)
CENTERED = {"centered": True, "momentum": 0.9}
SWITCHES = {
    "sgd": (optax.sgd(RATE, 0.9), jk.momentum(RATE, 0.9, lr_in_momentum=False)),
    "rmsprop": (optax.rmsprop(RATE), jk.rmsprop(RATE)),
    "centered": (optax.rmsprop(RATE, **CENTERED), jk.rmsprop(RATE, **CENTERED)),
    "adamw": (optax.adamw(RATE), jk.adamw(RATE)),
    "lamb": (optax.lamb(RATE, weight_decay=0.1), jk.lamb(RATE, weight_decay=0.1)),
}


@pytest.mark.parametrize(("old", "new"), SWITCHES.values(), ids=SWITCHES)
def test_switching_continues_with_the_numbers_of_optax(old, new):
    def go_on(step, params, state, seeds):
        for seed in seeds:
            params, state = step(random_tree(seed), state, params)
        return params, state

    old_step, new_step = (jax.jit(functools.partial(jk.step, tx)) for tx in (old, new))
    middle, old_state = go_on(old_step, random_tree(0), old.init(random_tree(0)), range(1, 5))
    state = recipe("Switching").take_over(new, old_state, middle, steps=4)
    params, state = go_on(new_step, middle, state, range(5, 9))
    assert_moved_alike(params, state, go_on(old_step, middle, old_state, range(5, 9))[0], middle)


def test_orbax_resumes_bit_for_bit():
    r = recipe("Resuming")
    unbroken, resumed = r.trainer.init(r.init(jnp.bfloat16)), r.resumed
    for _ in range(25):
        unbroken, _ = r.trainer.step(unbroken, r.x, r.y)
    trainer = jk.trainer(r.loss, r.tx)  # As in a new process.
    for _ in range(20):
        resumed, _ = trainer.step(resumed, r.x, r.y)
    assert_same_bits(resumed, unbroken)
