"""`jk.step` on transformations that optax has put together."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import sharded
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same_bits, each_backend, each_road, minus, needs_native

import jaxopt_kernels as jk

ONES = jnp.ones(512, jnp.bfloat16)


def descent(rate, **options):
    return jk.momentum(rate, 0.0, **options)


def repeat(tx, params, count, grads=None, step=jk.step):
    """`grads` is a function of the step's number. By default, all are 1."""

    def one(t, carry):
        given = grads(t) if grads else jax.tree.map(jnp.ones_like, params)
        return step(tx, given, carry[1], carry[0])

    return jax.jit(lambda *carry: jax.lax.fori_loop(0, count, one, carry))(params, tx.init(params))


def mean(x):
    return np.float32(x).mean()


@each_backend
def test_a_stage_after_the_optimizer_counts(backend):
    tx = optax.chain(jk.adamw(1e-3, backend=backend), optax.scale(0.1))
    params, state = repeat(tx, ONES, 1000)
    assert_close(jk.master_params(state, params), np.full(512, 0.9), 5e-5)
    assert_same_bits(params, state[0].master.astype(jnp.bfloat16))


def cut(tx):
    return optax.chain(tx, optax.clip(1e-4))


LATER_STAGES = {
    "two optimizers": lambda: optax.chain(jk.adamw(1e-3), descent(0.1)),
    "one leaf": lambda: optax.chain(jk.adamw(1e-3), optax.masked(optax.scale(0.1), [True, False])),
    "frozen": lambda: optax.chain(jk.adamw(1e-3), optax.freeze([True, False])),
    "decay": lambda: optax.chain(descent(1e-4), optax.add_decayed_weights(-1e-4)),
    "accumulated": lambda: optax.MultiSteps(jk.adamw(1e-4), 2),
    "nested": lambda: cut(jk.skip_together(optax.chain(jk.adamw(1.0), optax.scale(0.1)))),
    "after the wrapper": lambda: cut(jk.mixed_precision(optax.adam(1e-3))),
    "an inner jit": lambda: optax.GradientTransformation(
        (tx := cut(jk.adamw(1e-3))).init, jax.jit(tx.update)
    ),
}


@pytest.mark.parametrize("name", LATER_STAGES)
def test_the_masters_follow_the_float32_run(name):
    tx, first = LATER_STAGES[name](), [ONES[:2], ONES[:3]]
    expected = repeat(tx, optax.tree.cast(first, jnp.float32), 20)[0]
    params, state = repeat(tx, first, 19)
    params, state = jk.step(tx, first, state, params)
    assert_close(minus(jk.master_params(state, params), first), minus(expected, first), 1e-4)
    jax.jit(lambda *run: run, donate_argnums=(0, 1))(params, state)  # No buffer is there twice.


@each_road
def test_a_wrapper_sees_the_later_stages_in_update_too(step):
    tx = jk.skip_together(optax.chain(jk.adamw(1e-3), optax.scale(0.1)))
    assert mean(repeat(tx, ONES, 1000, step=step)[0]) == jnp.bfloat16(0.9)


@each_backend
def test_without_masters_a_later_stage_counts_on_average(backend):
    def trained(**options):
        optimizer = jk.adamw(1e-3, master_weights=False, backend=backend, **options)
        return repeat(cut(optimizer), ONES, 1000)[0]

    assert mean(trained()) == pytest.approx(0.9, abs=3e-3)
    assert (trained() != trained(seed=1)).any()
    assert_same_bits(trained(stochastic_rounding=False), ONES)


@each_road
def test_the_wrapper_rounds_stochastically_by_default(step):
    tx = jk.mixed_precision(optax.adam(1e-4), master_weights=False)
    assert mean(repeat(tx, ONES, 1000, step=step)[0]) == pytest.approx(0.9, abs=3e-3)


def test_another_library_s_leaf_beside_ours_does_not_stall():
    groups = {"ours": jk.adamw(1e-4), "theirs": optax.sgd(1e-4), "frozen": optax.set_to_zero()}
    tx = optax.partition(groups, {name: name for name in groups})
    params, _ = repeat(tx, dict.fromkeys(groups, ONES), 1000)
    assert mean(params["theirs"]) == pytest.approx(0.9, abs=3e-3)
    assert_same_bits(params["frozen"], ONES)


def test_bare_optax_keeps_its_numbers():
    assert_same_bits(repeat(optax.adam(1e-4), ONES, 100)[0], ONES)


@each_backend
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_mean_of_16_bit_gradients_is_not_rounded(backend, dtype):
    tx = optax.MultiSteps(descent(1.0, backend=backend), 16)
    run = repeat(tx, jnp.zeros((), dtype), 16, lambda t: jnp.bfloat16(jnp.where(t, 2**-8, 1)))
    assert_close(jk.master_params(*run[::-1]), -(1 + 15 / 256) / 16)


@each_backend
def test_another_library_s_16_bit_state_is_refused_in_the_step(backend):
    tx = optax.chain(optax.ema(0.999), descent(1e-3, backend=backend))
    state = tx.init(ONES)
    with pytest.raises(TypeError, match=r"state\[0\]\.ema is bfloat16.*jk\.mixed_precision"):
        jk.step(tx, ONES, state, ONES)
    assert mean(repeat(jk.mixed_precision(tx), ONES, 3000)[0]) == -2


@each_road
def test_lazy_rows_refuses_16_bits_for_another_library(step):
    table, grad = jnp.ones((4, 1), jnp.bfloat16), jk.RowSparse([0], [[1.0]], 4)
    for inner in (optax.adam(1e-4), optax.sgd(1e-4)):
        for tx in (jk.lazy_rows(inner), optax.chain(jk.lazy_rows(inner))):
            with pytest.raises(TypeError, match=r"would be lost.*jk\.mixed_precision"):
                step(tx, grad, tx.init(table), table)
    tx = jk.lazy_rows(jk.mixed_precision(optax.adam(1e-4)))
    assert repeat(tx, table, 1000, lambda _: grad, step)[0][0] == jnp.bfloat16(0.9)


def test_masters_that_a_stage_has_reshaped_are_refused():
    tx, params = optax.lookahead(descent(1.0), 5, 0.5), optax.LookaheadParams.init_synced(ONES)
    with pytest.raises(ValueError, match=r"reshapes.*jk\.mixed_precision"):
        jk.step(tx, ONES, tx.init(params), params)


@each_backend
def test_schedule_free_is_refused_bare_and_right_when_wrapped(backend):
    tx = optax.contrib.schedule_free(jk.adamw(1e-4, b1=0, backend=backend), 1e-4)
    with pytest.raises(TypeError, match=r"jk\.mixed_precision"):
        jk.step(tx, ONES, tx.init(ONES), ONES)
    params, state = repeat(jk.mixed_precision(tx), ONES, 1000)
    masters = jk.master_params(state, params)
    average = optax.contrib.schedule_free_eval_params(state.inner_state, masters)
    assert mean(average) == pytest.approx(0.95, abs=1e-3)


PARAMS = {"a": ONES[:3], "b": jnp.array([1.0, -0.0])}
LABELS = {"a": "a", "b": "b"}
SKIPPING = {
    "optax": lambda _: optax.adam(0.1),
    "a later stage": lambda make: optax.chain(make(), optax.add_decayed_weights(0.1)),
    "a schedule": lambda make: optax.chain(optax.scale_by_schedule(lambda t: t + 1.0), make()),
    "ours twice": lambda make: optax.partition({"a": make(), "b": jk.lamb(0.1)}, LABELS),
    "theirs beside": lambda make: optax.partition({"a": make(), "b": optax.adam(0.1)}, LABELS),
    "no state beside": lambda make: optax.partition({"a": make(), "b": optax.sgd(0.1)}, LABELS),
    "accumulated": lambda make: optax.MultiSteps(make(), 3),
    "wrapped": lambda make: optax.chain(jk.mixed_precision(make()), optax.scale(0.5)),
}


def without_counters(state):
    keyed = jax.tree.leaves_with_path(state)
    return [x for path, x in keyed if "skip" not in jax.tree_util.keystr(path[-1:])]


@pytest.mark.quick_only("native|auto")
@each_backend
@pytest.mark.parametrize("name", SKIPPING)
def test_a_skip_asked_for_or_found_skips_everything(name, backend):
    tx = SKIPPING[name](functools.partial(jk.adamw, 0.1, skip_nonfinite=True, backend=backend))
    good = jax.tree.map(jnp.ones_like, PARAMS)
    bad = good | {"a": good["a"].at[0].set(np.nan)}
    jitted = jax.jit(functools.partial(jk.step, tx))
    params, state = jitted(good, tx.init(PARAMS), PARAMS, skip_update=False)
    params["b"] = PARAMS["b"]
    runs = [jitted(grads, state, params, skip_update=True) for grads in (good, bad)]
    if name != "optax":
        runs += [jitted(bad, state, params, skip_update=False), jk.step(tx, bad, state, params)]
    for after, new in runs:
        assert_same_bits((after, without_counters(new)), (params, without_counters(state)))
        assert all(x == 1 for _, x in optax.tree.get_all_with_path(new, "skipped"))
    after, new = jitted(good, runs[-1][1], params, skip_update=False)
    assert_same_bits(after, jitted(good, state, params, skip_update=False)[0])
    assert not any(x for _, x in optax.tree.get_all_with_path(new, "consecutive_skips")) or (
        name == "accumulated"  # Its member has not stepped since.
    )


@each_backend
@pytest.mark.parametrize(
    ("around", "applied"),
    [(lambda tx: optax.chain(optax.trace(0.9), tx), 399), (lambda tx: optax.MultiSteps(tx, 4), 99)],
    ids=["trace", "accumulated"],
)
def test_one_nan_costs_one_step(around, applied, backend):
    tx = around(jk.adamw(1e-3, skip_nonfinite=True, backend=backend))
    params, state = repeat(tx, jnp.ones(2), 400, lambda t: jnp.where(t == 1, np.nan, jnp.ones(2)))
    assert (optax.tree.get(state, "count"), optax.tree.get(state, "skipped")) == (applied, 1)
    assert_close(params, repeat(tx, jnp.ones(2), 399)[0])


def test_a_nan_that_never_reaches_the_member_is_not_skipped():
    tx, ones = optax.chain(optax.zero_nans(), descent(1.0, skip_nonfinite=True)), jnp.ones(2)
    assert jk.step(tx, jnp.array([1, np.nan]), tx.init(ones), ones)[0].tolist() == [0, 1]


def test_a_line_search_is_skipped_without_being_told():
    tx, x = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)), jnp.ones(2)
    extra = {"value": 2.0, "grad": 2 * x, "value_fn": lambda x: x @ x}
    assert_same_bits(jk.step(tx, 2 * x, tx.init(x), x, skip_update=True, **extra)[0], x)


def test_all_shards_and_groups_skip_together(mesh):
    groups = {"a": descent(1.0, skip_nonfinite=True, axis_name="i"), "b": optax.sgd(1.0)}
    tx, ones = optax.partition(groups, LABELS), dict.fromkeys(LABELS, jnp.ones(4))
    step = sharded(lambda g, p: jk.step(tx, g, tx.init(p), p)[0], mesh, P("i"), P("i"))
    assert_same_bits(step(ones | {"a": jnp.array([1, 1, 1, np.inf])}, ones), ones)


def compiled_step(tx, params, grads):
    step = jax.jit(lambda p, s, g: jk.step(tx, g, s, p), donate_argnums=(0, 1))
    return step.lower(params, jax.eval_shape(tx.init, params), grads).compile()


@pytest.mark.stock_xla
@needs_native
def test_a_frozen_leaf_and_a_last_optimizer_cost_nothing_more():
    groups = {"a": jk.adamw(0.1, skip_nonfinite=True), "b": optax.set_to_zero()}
    params = {"a": jnp.ones(100_000, jnp.bfloat16), "b": jnp.ones(99_999, jnp.bfloat16)}
    compiled = compiled_step(optax.partition(groups, LABELS), params, params)
    assert not re.search(r"\[99999\]\S* (fusion|copy)\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000


@pytest.mark.stock_xla
@needs_native
def test_one_group_s_skip_copies_no_table():
    groups = {"a": jk.adamw(0.1, skip_nonfinite=True), "b": jk.lazy_rows(optax.adam(0.1))}
    params = {"a": jnp.ones(4), "b": jax.ShapeDtypeStruct((100_000, 64), jnp.float32)}
    grads = params | {"b": jk.RowSparse([7], jnp.ones((1, 64)), 100_000)}
    compiled = compiled_step(optax.partition(groups, LABELS), params, grads)
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000


def test_one_shard_s_flag_skips_every_stage_on_all_shards(mesh):
    tx, ones = optax.chain(optax.trace(0.9), descent(1.0, axis_name="i")), jnp.ones(4)

    def step(grads, params):
        params, state = jk.step(tx, grads, tx.init(params), params, skip_update=(grads > 1).any())
        return (params, state[0].trace), state[1].skipped

    kept, skipped = sharded(step, mesh, P("i"), (P("i"), P()))(ones.at[0].set(2), ones)
    assert_same_bits((kept, skipped), ((ones, 0 * ones), jnp.int32(1)))


def test_a_member_inside_a_cached_jit_still_skips_everything():
    inner = descent(1.0, skip_nonfinite=True)
    jitted = optax.GradientTransformationExtraArgs(inner.init, jax.jit(inner.update))
    tx = optax.chain(optax.trace(0.5), optax.partition({"a": jitted, "b": descent(1.0)}, LABELS))
    params = dict.fromkeys(LABELS, jnp.zeros(()))
    state = tx.init(params)
    for value in (1, 1, np.nan, 1):
        params, state = jk.step(tx, {"a": jnp.float32(value), "b": jnp.ones(())}, state, params)
    assert params == {"a": -4.25, "b": -4.25}


def test_a_zero_update_of_another_library_s_leaf_keeps_its_derivative():
    def moved(rate):
        tx = optax.partition({"a": jk.adamw(0.1), "b": optax.sgd(rate)}, LABELS)
        params = dict.fromkeys(LABELS, ONES[0])
        return jk.step(tx, params, tx.init(params), params)[0]["b"].astype(jnp.float32)

    assert jax.grad(moved)(0.0) == -1
