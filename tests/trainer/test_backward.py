"""Stepping and summing inside the backward pass."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import (
    SIX_BYTES,
    assert_follows,
    batches,
    compiled_step,
    exact_gradient,
    loss,
    plain,
    start,
    through,
    trained,
)
from support import NATIVE, assert_close, assert_same_bits, each_backend, needs_cpu_kernels

import jaxopt_kernels as jk
from jaxopt_kernels._src.trainer import backward


def ordinary(loss, tx, params, data):
    step = jax.jit(lambda p, s, batch: jk.step(tx, jax.grad(loss)(p, *batch), s, p))
    state = tx.init(params)
    for batch in data:
        params, state = step(params, state, batch)
    return params, state


def by_trainer(loss, tx, params, data):
    trainer = jk.trainer(loss, tx)
    return trained(trainer, trainer.init(params), data)[:2]


@pytest.mark.quick_only("native|auto|xla-adamw")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (jk.adamw, {"lr_scale": {"head": 1, "stack": np.array([1, 0, 0.5]), "table": 1}}),
        (jk.rmsprop, {"centered": True, "momentum": 0.5}),
        (jk.adagrad, {"rowwise_mask": True}),
    ],
    ids=["adamw", "rmsprop", "adagrad"],
)
@each_backend
def test_it_gives_the_ordinary_step_s_numbers(make, options, backend, taken):
    backend = "auto" if backend == "native" and "lr_scale" in options else backend
    tx = make(0.01, weight_decay=0.1, backend=backend, **options)
    args = loss, tx, start(), batches(3)
    assert_close(by_trainer(*args), ordinary(*args))
    assert taken == {1: True}


def test_lamb_goes_by_layer_only_if_its_ratio_does(taken):
    params = {"by_layer": start()["stack"], "whole": start()["stack"] / 2}
    tx = jk.lamb(0.01, per_slice_mask={"by_layer": True, "whole": False})
    args = lambda p: through(p["whole"], through(p["by_layer"], jnp.ones(4))).var(), tx, params
    assert_close(by_trainer(*args, [()] * 2), ordinary(*args, [()] * 2))
    assert taken == {0: True}


@each_backend
@pytest.mark.parametrize("options", [{}, SIX_BYTES], ids=["masters", "six_bytes"])
def test_it_rounds_with_the_ordinary_step_s_noise(options, backend, taken):
    stack, *data = jnp.bfloat16(np.random.default_rng(0).normal(size=(4, 3, 5, 70)))
    tx = jk.momentum(2.0**-9, 0.5, seed=3, backend=backend, **options)
    args = exact_gradient, tx, stack, [(x,) for x in data]
    assert_same_bits(by_trainer(*args), ordinary(*args))
    assert taken == {0: True}


def nested(stack, x):
    return jax.lax.scan(lambda x, pair: (through(pair, x), None), x, stack)[0]


X = jnp.linspace(-1, 1, 4)
HARD = {
    "tied": (lambda w: through(w, through(w, X)).var(), {}),
    "penalised": (lambda w: through(w, X).var() + jnp.square(w).sum(), {}),
    "read_after": (lambda w: (through(w, X) @ jax.lax.stop_gradient(w[0])).var(), None),
    "read_before": (lambda w: through(w, X @ jax.lax.stop_gradient(w[2])).var(), None),
    "read_whole_inside": (
        lambda w: jax.lax.scan(
            lambda x, own: (jnp.sin(x @ own @ jax.lax.stop_gradient(w).sum(0)), None), X, w
        )[0].var(),
        None,
    ),
    "nested": (lambda w: nested(w.reshape(2, 2, 4, 4), X).var(), {}),
    "in_every_iteration": (
        lambda w: jax.lax.scan(lambda x, _: (through(w, x), None), X, length=2)[0].var(),
        {},
    ),
    "reversed": (
        lambda w: jax.lax.scan(lambda x, own: (jnp.sin(x @ own), x), X, w, reverse=True, unroll=2)[
            1
        ].var(),
        {0: True},
    ),
    "in_jit": (lambda w: jax.jit(through)(w, X).var(), {0: True}),
    "checkpointed": (lambda w: jax.checkpoint(through)(w, X).var(), {}),
    "cast": (lambda w: through(w.astype(jnp.bfloat16), X).var(), {0: True}),
}


@pytest.mark.parametrize("name", HARD)
def test_any_use_of_a_stack_is_right(name, taken):
    function, expected = HARD[name]
    first = jnp.asarray(np.random.default_rng(0).normal(size=(4, 4, 4)) / 2)
    params, _ = by_trainer(function, jk.momentum(0.01), first, [()] * 3)
    tolerance = 1e-2 if name == "cast" else 2e-4
    assert_follows(params, plain(function, optax.sgd(0.01, 0.9), first, [()] * 3), first, tolerance)
    assert expected in (None, taken)


def test_a_stack_of_stacks_and_two_that_share_a_gradient(taken):
    def function(p):
        return through(p[1] + p[2], nested(p[0], X)).var()

    first = [jnp.stack([start()["stack"]] * 2), start()["stack"], start()["stack"] / 3]
    params, _ = by_trainer(function, jk.momentum(0.01), first, [()] * 3)
    assert_follows(params, plain(function, optax.sgd(0.01, 0.9), first, [()] * 3), first)
    assert taken == {0: True}


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (jk.adamw(0.1, max_grad_norm=1.0), {}),
        (jk.skip_together(jk.adamw(0.1)), {}),
        (
            jk.partition(
                {0: jk.adamw(0.1), 1: jk.momentum(0.1)}, {"head": 1, "stack": 0, "table": 1}
            ),
            {1: True},
        ),
        (
            jk.partition(
                {0: jk.adamw(0.1), 1: optax.chain(jk.momentum(0.1, skip_nonfinite=True))},
                {"head": 1, "stack": 0, "table": 1},
            ),
            {},
        ),
    ],
    ids=["clipped", "checked", "partition", "hidden_check"],
)
def test_it_waits_for_whatever_needs_the_whole_gradient(tx, expected, taken):
    trainer = jk.trainer(loss, tx)
    jax.eval_shape(trainer.step, trainer.init(start()), *batches(1)[0])
    assert taken == expected


def unrolled(layers, x):
    for w in layers:
        x = jax.checkpoint(lambda x, w: jnp.tanh(x @ w) + x)(x, w)
    return jnp.square(x).mean()


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_unrolled_layers_go_in_groups(micro_batches, taken, monkeypatch):
    monkeypatch.setattr(backward, "_FEWEST_ELEMENTS", 1)
    first, data = list(start()["stack"]), [(np.arange(8.0).reshape(2, 4) / 8,)] * 3
    trainer = jk.trainer(unrolled, jk.lamb(0.01), micro_batches=micro_batches, norms=True)
    run = trained(trainer, trainer.init(first), data[:2])
    before = trainer.params(run)
    run, report = trainer.step(run, *data[2])
    assert_close(run[:2], ordinary(unrolled, jk.lamb(0.01), first, data))
    assert_close(report.grad_norm, optax.tree.norm(jax.grad(unrolled)(before, *data[2])))
    assert_close(report.update_norm, optax.tree.norm(optax.tree.sub(run[0], before)), 1e-4)
    assert taken == ({1: False, 2: False} if micro_batches == 1 else {})


@needs_cpu_kernels
@pytest.mark.stock_xla
@pytest.mark.parametrize(
    ("tx", "micro_batches", "stacks"),
    [
        (jk.adamw(0.1, backend=NATIVE), 1, 0.3),
        (jk.adamw(0.1, backend="xla"), 1, 0.3),
        (jk.adamw(0.1, max_grad_norm=1.0), 2, 1.3),
    ],
    ids=["kernel", "xla", "micro_batches"],
)
def test_no_stack_is_copied(tx, micro_batches, stacks):
    trainer = jk.trainer(lambda w, x: through(w, x).var(), tx, micro_batches=micro_batches)
    stack = jax.ShapeDtypeStruct((32, 128, 128), jnp.float32)
    compiled = compiled_step(trainer, stack, np.ones((2, 128)))
    assert not re.search(r"= f32\[32,128,128\]\S* copy\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < stacks * 4 * stack.size
