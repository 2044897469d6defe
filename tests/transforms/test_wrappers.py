"""`mixed_precision` and `skip_together`."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import sharded
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same_bits, each_road, minus, needs_native, random_tree, run

import jaxopt_kernels as jk
from jaxopt_kernels._src.base import origins

DESCENT = jk.momentum(1.0, 0.0)
HALF = random_tree(0, jnp.bfloat16) | {"b": random_tree(0)["b"]}
GRADS = [optax.tree.cast_like(random_tree(seed), HALF) for seed in (1, 2, 3)]
BAD = GRADS[0] | {"b": jnp.array([1, jnp.inf, 1])}
INNER = {
    "adamw": optax.adamw(optax.linear_schedule(0.01, 0.001, 3), weight_decay=0.1),
    "lion": optax.lion(1e-3),
    "muon": optax.contrib.muon(1e-3),
    "scaled": optax.chain(jk.clip_by_global_norm(1.0), jk.lamb(0.1), optax.scale(0.01)),
    "accumulated": optax.MultiSteps(optax.adam(0.01), 2),
    "noisy": optax.noisy_sgd(0.01, key=0),
}
each_inner = pytest.mark.parametrize("name", INNER)
PRECISIONS = [
    {},
    {"master_weights": False, "stochastic_rounding": False},
    {"master_weights": False, "seed": 5},
]


def raw(tree):
    return jax.tree.map(
        lambda x: jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x,
        tree,
    )


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_both_wrappers_around_optax(self):
        tx = jk.skip_together(jk.mixed_precision(optax.sgd(2.0**-10)))
        params, step = jnp.ones(2, jnp.bfloat16), self.variant(functools.partial(jk.step, tx))
        state = self.variant(tx.init)(params)
        for value in (1, np.nan, 1):
            params, state = step(jnp.bfloat16([1, value]), state, params)
        assert (jk.master_params(state, params).tolist(), state.skipped) == ([1 - 2**-9] * 2, 1)


@pytest.mark.quick_only("adamw|scaled")
@each_inner
@each_road
def test_the_masters_follow_the_float32_run(name, step):
    wide = functools.partial(optax.tree.cast, dtype=jnp.float32)
    expected, _ = run(INNER[name], wide(HALF), wide(GRADS))
    params, state = run(jk.mixed_precision(INNER[name]), HALF, GRADS, step)
    masters = jk.master_params(state, params)
    assert_close(minus(masters, HALF), minus(expected, HALF), 1e-4)
    assert_same_bits(params, optax.tree.cast_like(masters, HALF))


@pytest.mark.parametrize("options", PRECISIONS, ids=str)
@each_road
def test_it_steps_exactly_as_the_optimizers_own_options_do(options, step):
    make = functools.partial(jk.momentum, 2**-9, 0.5, skip_nonfinite=True)
    grads = [GRADS[0], BAD, GRADS[1]]
    params, state = run(jk.mixed_precision(make(), **options), HALF, grads, step)
    expected, own = run(make(**options), HALF, grads, step)
    assert_same_bits((params, state.master, state.steps), (expected, own.master, own.count))


def test_a_frozen_leaf_exports_what_it_was():
    tx = jk.mixed_precision(optax.chain(DESCENT, optax.freeze(True)))
    params, state = run(tx, jnp.bfloat16(1), [jnp.bfloat16(2**-10)] * 64, jk.step)
    assert jk.master_params(state, params) == 1


def test_lookahead():
    tx = jk.mixed_precision(optax.lookahead(DESCENT, sync_period=5, slow_step_size=0.5))
    start = optax.LookaheadParams.init_synced(jnp.bfloat16(1))
    assert run(tx, start, [jnp.bfloat16(2**-10)] * 160, jk.step)[0].slow == 0.921875


def test_edited_weights_replace_their_masters():
    tx, ones = jk.mixed_precision(optax.sgd(2**-10)), jnp.ones(2, jnp.bfloat16)
    params, state = run(tx, ones, [ones])
    assert jk.step(tx, 0 * ones, state, params.at[0].set(5))[1].master.tolist() == [5, 1 - 2**-10]


def test_a_state_that_keeps_the_params_can_be_donated():
    tx = jk.mixed_precision(optax.contrib.schedule_free_sgd(0.5))
    params = jnp.ones(2, jnp.bfloat16)
    step = jax.jit(lambda p, s: jk.step(tx, p, s, p), donate_argnums=(0, 1))
    assert step(params, tx.init(params))[0].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("wrap", [jk.mixed_precision, jk.skip_together])
def test_map_params_reaches_through(wrap):
    tx = wrap(jk.adamw(0.1))
    state = tx.init(HALF)
    marked = optax.tree.map_params(tx, lambda _: 1, state, transform_non_params=lambda _: 0)
    assert marked == jax.tree.map(lambda x: int(x.ndim > 0), state)


@pytest.mark.quick_only("adamw|scaled")
@each_inner
@each_road
def test_a_skipped_step_changes_only_the_two_counters(name, step):
    tx = jk.skip_together(jk.mixed_precision(INNER[name]))
    params, state = run(tx, HALF, GRADS[:1], step)
    params["b"] = params["b"].at[0].set(-0.0)
    jitted = jax.jit(functools.partial(step, tx))
    for grads, flag in [(BAD, False), (GRADS[1], True)]:
        after, skipped = jitted(grads, state, params, skip_update=flag)
        assert_same_bits(raw((after, skipped.inner_state)), raw((params, state.inner_state)))
        assert (skipped.skipped, skipped.consecutive_skips) == (1, 1)
    after, resumed = jitted(GRADS[1], skipped, params, skip_update=False)
    assert (resumed.skipped, resumed.consecutive_skips) == (1, 0)
    assert_same_bits(after, jitted(GRADS[1], state, params, skip_update=False)[0])


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_groups_of_a_partition_skip_together(jit):
    groups = {name: jk.lamb(0.1, skip_nonfinite=True) for name in "bw"}
    tx = jk.skip_together(optax.partition(groups, {"b": "b", "w": "w"}))
    params, state = jit(functools.partial(jk.step, tx))(BAD, tx.init(HALF), HALF)
    assert_same_bits((params, state.inner_state), (HALF, tx.init(HALF).inner_state))


def test_without_the_finite_check_only_the_flag_skips():
    tx = jk.skip_together(optax.adamw(0.1), skip_nonfinite=False)
    assert jk.step(tx, np.nan, tx.init(1.0), 1.0, skip_update=True)[0] == 1
    assert np.isnan(jk.step(tx, np.nan, tx.init(1.0), 1.0)[0])
    bare = optax.adamw(0.1)
    assert jk.step(bare, np.nan, bare.init(1.0), 1.0, skip_update=True)[0] == 1


def test_other_keywords_reach_the_inner_transformation():
    tx = jk.skip_together(jk.mixed_precision(optax.polyak_sgd()))
    assert jk.step(tx, 2.0, tx.init(1.0), 1.0, value=1.0)[0] == 0.5


def test_a_line_search_that_refuses_unknown_keywords():
    def loss(x):
        return jnp.sum((x - 3) ** 2)

    search = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5))
    tx, x = jk.skip_together(search), jnp.ones(2)
    extra = {"value": loss(x), "grad": jax.grad(loss)(x), "value_fn": loss}
    expected = jk.step(search, extra["grad"], search.init(x), x, **extra)[0]
    assert_close(jk.step(tx, extra["grad"], tx.init(x), x, **extra)[0], expected)
    assert_same_bits(jk.step(tx, extra["grad"], tx.init(x), x, skip_update=True, **extra)[0], x)


def test_a_skip_inside_a_chain_is_not_a_step():
    tx = jk.mixed_precision(optax.chain(jk.lamb(0.1, skip_nonfinite=True), optax.scale(0.5)))
    assert run(tx, HALF, [GRADS[0], BAD])[1].steps == 1


def test_shards_skip_together_and_replicas_round_alike(mesh):
    rounding = jk.mixed_precision(optax.sgd(2**-9), master_weights=False, stochastic_rounding=True)

    def step(grads, params, axis_name="i"):
        tx = jk.skip_together(rounding, axis_name=axis_name)
        return jk.step(tx, grads, tx.init(params), params)[0]

    ones, on_shards = jnp.ones(64, jnp.bfloat16), sharded(step, mesh, P("i"), P("i"))
    assert_same_bits(on_shards(ones, ones), jnp.tile(step(ones[:32], ones[:32], None), 2))
    assert_same_bits(on_shards(ones.at[0].set(np.nan), ones), ones)


def hidden(tx):
    return optax.chain(optax.identity(), tx)


ADAM = optax.adam(1e-3)
SPARSE_FORMS = {
    "inside": lambda mixed: jk.lazy_rows(jk.skip_together(mixed(ADAM))),
    "around": lambda mixed: jk.skip_together(mixed(jk.lazy_rows(ADAM))),
    "around_the_other_way": lambda mixed: mixed(jk.skip_together(jk.lazy_rows(ADAM))),
    "around_chains": lambda mixed: jk.skip_together(hidden(mixed(hidden(jk.lazy_rows(ADAM))))),
}
each_sparse_form = pytest.mark.parametrize("form", SPARSE_FORMS.values(), ids=SPARSE_FORMS)


@each_sparse_form
@each_road
def test_a_lazy_16_bit_table_follows_the_float32_run(form, step):
    table = HALF["w"].at[5].set(-0.0)
    good = [
        jk.RowSparse(ids, g["w"][:3], 7)
        for ids, g in zip([[1, 1, 4], [4, -1, 0]], GRADS, strict=False)
    ]
    bad = jk.RowSparse([5, 1, 2], np.nan * GRADS[0]["w"][:3], 7)
    expected, _ = run(jk.lazy_rows(ADAM), jnp.float32(table), good)
    params, state = run(form(jk.mixed_precision), table, [good[0], bad, good[1]], step)
    assert_close(minus(jk.master_params(state, params), table), minus(expected, table), 1e-4)
    assert_same_bits(params, expected.astype(jnp.bfloat16))


@pytest.mark.stock_xla
@needs_native
@each_sparse_form
@each_road
@pytest.mark.parametrize("options", PRECISIONS[::2], ids=["masters", "stochastic"])
def test_a_lazy_step_costs_the_batch(form, step, options):
    tx = form(functools.partial(jk.mixed_precision, **options))
    table = jax.ShapeDtypeStruct((100_000, 64), jnp.bfloat16)

    def train(table, state, ids, skip):
        _, grad = jk.sparse_value_and_grad(lambda t: jnp.sin(t[ids]).sum(), True)(table)
        return step(tx, grad, state, table, skip_update=skip)

    args = table, jax.eval_shape(tx.init, table), np.arange(64), False
    compiled = jax.jit(train, donate_argnums=(0, 1)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size / 10
    whole_table = [
        line
        for line in compiled.as_text().splitlines()
        if re.search(r"= \w+\[100000,64\]\S* (fusion|copy)\(", line)
    ]
    assert whole_table == []


@pytest.mark.stock_xla
@needs_native
def test_the_wrappers_need_no_notes_of_origin_between_themselves(monkeypatch):
    monkeypatch.setattr(origins, "recall", lambda *_: None)
    tx = jk.skip_together(jk.mixed_precision(jk.lazy_rows(jk.adamw(0.1), catch_up=True)))
    table = jax.ShapeDtypeStruct((100_000, 64), jnp.bfloat16)

    def train(table, state, ids, rows):
        return jk.step(tx, jk.RowSparse(ids, rows, len(table)), state, table)

    args = table, jax.eval_shape(tx.init, table), np.arange(64), jnp.ones((64, 64), table.dtype)
    compiled = jax.jit(train, donate_argnums=(0, 1)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size / 10


def test_an_exact_sparse_step_inside_mixed_precision():
    grads = [jk.RowSparse([1, 1], GRADS[0]["w"][:2], 7)] * 2
    make = functools.partial(jk.lamb, 0.01, weight_decay=0.1)
    assert_close(
        run(jk.mixed_precision(make()), HALF["w"], grads)[1].master,
        run(make(), HALF["w"], grads)[1].master,
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(jk.adamw(1e-3, weight_decay=0), ADAM), (jk.adagrad(1e-2), optax.adagrad(1e-2))],
)
def test_a_thousand_small_lazy_steps_add_up(ours, theirs):
    def trained(tx, dtype):
        tx, table, grad = jk.lazy_rows(tx), jnp.ones(2, dtype), jk.RowSparse([0], [1.0], 2)
        step = lambda _, carry: jk.step(tx, grad, carry[1], carry[0])  # noqa: E731
        return jax.lax.fori_loop(0, 1000, step, (table, tx.init(table)))

    expected, _ = trained(theirs, jnp.float32)
    for tx in (ours, jk.mixed_precision(theirs)):
        assert_close(jk.master_params(*trained(tx, jnp.bfloat16)[::-1]), expected, 2e-5)
