"""The trainer's result is that of `jax.grad` and optax, whatever is asked for."""

import collections
import functools
import pickle

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from models import (
    SIX_BYTES,
    TABLES,
    assert_follows,
    batches,
    compiled_step,
    copied,
    loss,
    plain,
    scores,
    start,
    trained,
)
from support import BACKENDS, HAS_CPU_KERNELS, assert_close, assert_same_bits, each_backend, minus

import jaxopt_kernels as jk

RATE = optax.linear_schedule(0.03, 0.01, 20)
LABELS = {"head": "rest", "stack": "rest", "table": "table"}
PAIRS = {
    "adamw": (jk.adamw(RATE, weight_decay=0.1), optax.adamw(RATE, weight_decay=0.1)),
    "lamb": (
        jk.lamb(RATE, eps=1e-9, weight_decay=0.1, max_grad_norm=0.5, skip_nonfinite=True),
        optax.chain(optax.clip_by_global_norm(0.5), optax.lamb(RATE, eps=1e-9, weight_decay=0.1)),
    ),
    "momentum": (jk.momentum(RATE, lr_in_momentum=False), optax.sgd(RATE, 0.9)),
    "partition": (
        jk.partition(
            {"table": jk.adagrad(RATE), "rest": optax.adam(RATE)}, LABELS, max_grad_norm=1
        ),
        optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.partition({"table": optax.adagrad(RATE), "rest": optax.adam(RATE)}, LABELS),
        ),
    ),
}


def with_a_teacher(params, ids, targets):
    """It reads rows that get no gradient."""
    return loss(params, ids, targets + jax.lax.stop_gradient(scores(params, ids + 2)))


def with_bags(params, ids, targets):
    pooled = jk.embedding_bag(params["table"], jnp.stack([ids, ids // 2], 1), combiner="mean")
    return loss(params, ids, targets) + jnp.square(pooled).mean()


@functools.cache
def trainer_for(name, function, has_tables, micro_batches):
    tables = TABLES if has_tables else None
    return jk.trainer(function, PAIRS[name][0], tables=tables, micro_batches=micro_batches)


@pytest.mark.parametrize("name", PAIRS)
@settings(max_examples=3)
@given(
    function=st.sampled_from([with_a_teacher, with_bags, loss]),
    has_tables=st.sampled_from([True, False]),
    micro_batches=st.sampled_from([2, 1, 4]),
    events=st.lists(
        st.sampled_from(["step", "step", "skip", "save", "read"]), min_size=8, max_size=16
    ),
)
def test_any_course_of_training_follows_optax(name, function, has_tables, micro_batches, events):
    trainer, taken = trainer_for(name, function, has_tables, micro_batches), []
    run = trainer.init(start())
    for event, batch in zip(["step", *events], batches(17), strict=False):
        if event == "save":
            run = pickle.loads(pickle.dumps(jax.device_get(run)))
        if event == "read":
            run, _ = trainer.evaluate(run, scores, batch[0] + 3)
        run, report = trainer.step(run, *batch, skip_update=event == "skip" or np.False_)
        assert report.skipped == (event == "skip")
        taken += [batch] * (event != "skip")
    assert_follows(trainer.params(run), plain(function, PAIRS[name][1], start(), taken), start())


def normalized(params, stats, x):
    y, stats = jk.batch_norm(x * params[None], None, None, stats, training=True)
    return (y * x).mean() + (params**2).sum(), (stats, x.sum())


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_model_s_state_is_threaded_and_aux_is_stacked(micro_batches):
    options = {"has_aux": True, "has_state": True, "micro_batches": micro_batches}
    trainer, x = jk.trainer(normalized, jk.momentum(0.1), **options), np.arange(16.0).reshape(8, 2)
    run, report = trainer.step(trainer.init(jnp.ones(2), jk.batch_norm_init(2)), x)
    stats, values, sums = jk.batch_norm_init(2), [], []
    for part in np.split(x, micro_batches):
        value, (stats, total) = normalized(jnp.ones(2), stats, jnp.asarray(part))
        values, sums = [*values, value], [*sums, total]
    assert_close((run.model_state, report.loss), (stats, np.mean(values)))
    assert_close(report.aux, np.squeeze(sums))
    assert (report.grad_norm, report.update_norm) == (None, None)


@pytest.mark.parametrize(
    ("tx", "poison", "asked"),
    [
        (jk.adamw(0.1, skip_nonfinite=True), np.nan, False),
        (optax.chain(optax.ema(0.5), jk.adamw(0.1, skip_nonfinite=True)), np.nan, False),
        (optax.apply_if_finite(optax.adam(0.1), 5), np.nan, False),
        (optax.MultiSteps(optax.sgd(0.1), 2, True, optax.skip_not_finite), np.nan, False),
        (jk.adamw(0.1), np.nan, True),
        (optax.adam(0.1), 1.0, True),
    ],
)
def test_a_skipped_step_changes_only_the_counters(tx, poison, asked):
    trainer = jk.trainer(normalized, tx, has_aux=True, has_state=True, norms=True)
    x = np.arange(8.0).reshape(4, 2)
    run, report = trainer.step(trainer.init(jnp.ones(2), jk.batch_norm_init(2)), x)
    assert not report.skipped
    after, report = trainer.step(copied(run), x * poison, skip_update=asked)
    assert report.skipped and report.update_norm == 0

    def kept(run):
        leaves = jax.tree.leaves_with_path(run)
        return [x for path, x in leaves if not any(w in str(path) for w in ("skip", "finite"))]

    assert_same_bits(kept(after), kept(run))


@pytest.mark.parametrize(
    "tx",
    [
        optax.adam(1e-4),
        optax.chain(optax.clip(1.0), jk.adamw(1e-4)),
        optax.chain(jk.adamw(1e-4), optax.contrib.reduce_on_plateau(patience=1)),
        optax.partition({"a": jk.adamw(1e-4), "b": optax.sgd(1e-4)}, ["a", "b"]),
        jk.partition({"a": jk.adamw(1e-4), "b": optax.sgd(1e-4, 0.5)}, ["a", "b"]),
        jk.skip_together(optax.contrib.schedule_free_sgd(1e-4)),
        optax.MultiSteps(jk.adamw(1e-4), 2),
        optax.inject_hyperparams(jk.adamw)(1e-4),
    ],
    ids=[
        "optax",
        "chain",
        "plateau",
        "optax_partition",
        "partition",
        "schedule_free",
        "multi",
        "inject",
    ],
)
def test_bfloat16_params_follow_float32_without_being_asked(tx):
    def linear(params):
        return jnp.float32(params[0]).sum() - jnp.float32(params[1]).sum()

    first = [jnp.ones(2), jnp.ones(3)]
    trainer = jk.trainer(linear, tx)
    run = trained(trainer, trainer.init(optax.tree.cast(first, jnp.bfloat16)), [()] * 10)
    exact = jk.master_params(run.opt_state, run.stored_params)
    assert_follows(
        exact,
        plain(
            linear,
            tx.gradient_transformation() if isinstance(tx, optax.MultiSteps) else tx,
            first,
            [()] * 10,
        ),
        first,
        2e-3,
    )
    assert {x.dtype for x in trainer.params(run)} == {jnp.dtype(jnp.bfloat16)}


LOOK_UPS = {
    "index": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, 0),
    "checkpoint": jax.checkpoint(lambda table, ids: jnp.take(table, ids, 0)),
    "cond": lambda table, ids: jax.lax.cond(ids[0] < 1, lambda: table[ids], lambda: table[ids + 1]),
    "scan": lambda table, ids: jax.lax.map(lambda own: table[own], ids.reshape(2, -1)),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_16_bit_row_that_is_often_looked_up_gets_all_its_gradient(name):
    def mean(table, ids):
        return jnp.float32(LOOK_UPS[name](table, ids)).mean()

    trainer = jk.trainer(mean, jk.momentum(1.0))
    run, _ = trainer.step(trainer.init(jnp.zeros((3, 1), jnp.bfloat16)), np.zeros(4096, int))
    assert run.stored_params.tolist() == [[-1], [0], [0]]


def test_optax_s_stages_get_float32_gradients():
    trainer = jk.trainer(
        lambda p: jnp.float32(19 * p[0] + sum(p)),
        optax.chain(optax.clip_by_global_norm(1.0), jk.momentum(1.0)),
        norms=True,
    )
    assert_close(trainer.step(trainer.init([jnp.bfloat16(0)] * 21))[1].update_norm, 1.0)


@pytest.mark.parametrize(
    "tx", [optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)), optax.contrib.sophia(0.1)]
)
def test_stages_that_take_other_keywords(tx):
    trainer = jk.trainer(lambda w: jnp.square(w).sum(), tx)
    assert (abs(trainer.params(trained(trainer, trainer.init(jnp.ones(2)), [()] * 6))) < 0.9).all()


def test_the_model_s_state_may_come_back_in_another_order():
    def loss(w, stats):
        return w, collections.OrderedDict(var=stats["var"], mean=stats["mean"])

    trainer = jk.trainer(loss, jk.momentum(0.1), has_state=True)
    stats = {"mean": 0.0, "var": 1.0}
    assert trainer.step(trainer.init(1.0, stats))[0].model_state == stats


def test_a_frozen_leaf_has_no_state_and_no_part_in_the_norm():
    tx = jk.partition(
        {"on": optax.sgd(1.0), "off": optax.set_to_zero()}, ["on", "off"], max_grad_norm=1
    )
    trainer = jk.trainer(lambda p: 4.0 * p[0] + jnp.float32(p[1] * jnp.nan).sum(), tx, norms=True)
    run, report = trainer.step(trainer.init([0.0, jnp.ones(9, jnp.bfloat16)]))
    assert jax.tree.leaves(run.opt_state) == [] and (report.grad_norm, report.update_norm) == (4, 1)
    assert_same_bits(run.stored_params, [jnp.float32(-1), jnp.ones(9, jnp.bfloat16)])


def test_a_line_search_gets_the_loss():
    trainer = jk.trainer(lambda p, x: ((x @ p - 1) ** 2).mean(), optax.lbfgs(), micro_batches=2)
    x = np.array([[1.0, 0], [0, 30], [1, 0], [0, 30]])
    assert_close(
        trainer.params(trained(trainer, trainer.init(jnp.zeros(2)), [(x,)] * 8)),
        np.array([1, 1 / 30]),
        1e-4,
    )


MEASURED = {
    "adamw": (jk.adamw, {"weight_decay": 0.1, "lr_scale": {"head": 0, "stack": 1, "table": 2}}),
    "lamb": (jk.lamb, {"weight_decay": 0.1, "max_grad_norm": 0.1}),
    "rowwise": (jk.adagrad, {"rowwise_mask": True, "weight_decay": 0.1}),
}


@each_backend
@pytest.mark.parametrize("name", MEASURED)
def test_the_norms(name, backend):
    make, options = MEASURED[name]
    trainer = jk.trainer(loss, make(0.1, **options, backend=backend), norms=True)
    run = trained(trainer, trainer.init(start()), batches(1))
    before, batch = trainer.params(run), batches(2)[1]
    run, report = trainer.step(run, *batch)
    assert_close(report.grad_norm, optax.tree.norm(jax.grad(loss)(before, *batch)))
    assert_close(
        report.update_norm, optax.tree.norm(optax.tree.sub(trainer.params(run), before)), 2e-5
    )


@pytest.mark.parametrize(
    "tx",
    [
        *(jk.adamw(1e-5, weight_decay=0, backend=x, **SIX_BYTES) for x in BACKENDS),
        jk.adamw(1e-5, weight_decay=0),
        optax.adam(1e-5),
        optax.chain(optax.scale(2.0), jk.adamw(1e-5, weight_decay=0)),
    ],
    ids=[*BACKENDS, "masters", "optax", "chain"],
)
def test_the_norm_of_an_update_is_taken_before_rounding(tx):
    trainer = jk.trainer(lambda p: jnp.float32(p).sum(), tx, norms=True)
    _, report = trainer.step(trainer.init(jnp.ones(40_000, jnp.bfloat16)))
    assert_close((report.grad_norm, report.update_norm), (200.0, 2e-3), 1e-4)


@each_backend
@pytest.mark.parametrize(
    "make", [jk.momentum, functools.partial(jk.lamb, eps=1e-9)], ids=["momentum", "lamb"]
)
def test_a_table_s_update_is_that_of_this_step_s_rows(make, backend):
    tx = make(0.1, weight_decay=0.5, backend=backend)
    trainer = jk.trainer(lambda t, ids: jnp.sin(t[ids]).sum(), tx, tables=True, norms=True)
    run = trained(trainer, trainer.init(start()["table"]), [(np.array([1, 2, 3]),)] * 2)
    before, ids = trainer.params(run), np.array([3, 9, 9])
    run, report = trainer.step(run, ids)
    assert_close(
        report.update_norm, np.linalg.norm(minus(trainer.params(run), before)[[3, 9]]), 2e-5
    )


@pytest.mark.skipif(not HAS_CPU_KERNELS, reason="it is about the CPU's kernels")
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}], ids=["early", "clipped"])
def test_a_gradient_that_is_only_widened_reaches_the_kernel_in_16_bits(options):
    def cast(w):
        return jnp.float32(jnp.sin(w.astype(jnp.bfloat16))).sum()

    tx, first = jk.adamw(0.1, backend="native", **options), jnp.arange(7.0)
    trainer = jk.trainer(cast, tx)
    (call,) = (
        x
        for x in compiled_step(trainer, first).as_text().splitlines()
        if "jk_adamw" in x and "custom-call" in x
    )
    assert "bf16[7]" in call
    assert_close(
        trainer.params(trained(trainer, trainer.init(first), [()])), plain(cast, tx, first, [()])
    )


def test_it_works_inside_jit_scan_and_vmap():
    def final(rate, data):
        trainer = jk.trainer(loss, jk.adamw(rate), tables=TABLES)
        run, _ = jax.lax.scan(lambda run, x: trainer.step(run, *x), trainer.init(start()), data)
        return trainer.evaluate(run, scores, jnp.arange(40))[1]

    data, rates = jax.tree.map(lambda *x: np.stack(x), *batches(4)), jnp.array([0.01, 0.03])
    expected = scores(plain(loss, optax.adamw(0.03), start(), batches(4)), jnp.arange(40))
    assert_close(jax.jit(jax.vmap(final, (0, None)))(rates, data)[1], expected, 2e-5)


def test_init_spares_the_params_and_a_run_compiles_once():
    traces, shared = [], jnp.ones(2)

    def counted(params, steps):
        traces.append(1)
        return sum(x.sum() for x in params), steps + 1

    trainer = jk.trainer(counted, optax.contrib.schedule_free_sgd(0.1), has_state=True)
    run = trained(trainer, trainer.init([shared, shared, 1.0, np.ones(2)], 0), [()] * 3)
    assert (shared.tolist(), run.model_state, len(traces)) == ([1, 1], 3, 1)


def test_params_survive_the_next_step():
    trainer = jk.trainer(jnp.sum, jk.momentum(1.0))
    run = trainer.init(jnp.ones(2))
    kept = trainer.params(run)
    run, seen = trainer.evaluate(run, lambda params: params)
    trainer.step(run)
    assert kept.tolist() == seen.tolist() == [1, 1]
