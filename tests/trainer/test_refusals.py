"""Each mistake gets an error with its fix, and loses nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import TABLES, batches, loss, start

import jaxopt_kernels as jk

TX, (BATCH,) = jk.momentum(0.1), batches(1)
HIDDEN = optax.chain(jk.lazy_rows(TX, catch_up=TABLES))


@pytest.mark.parametrize(
    ("function", "options", "batch", "message"),
    [
        (
            loss,
            {"micro_batches": 3},
            BATCH,
            r"batch\[0\] has 8 examples.*Pad the batch to a multiple of 3",
        ),
        (
            loss,
            {"micro_batches": 2},
            (BATCH[0], np.ones(4)),
            r"batch\[0\] has 8 .* batch\[1\] has 4",
        ),
        (loss, {"micro_batches": 2}, (np.uint32([1, 2]), np.ones(2)), "PRNG key or two examples"),
        (loss, {"micro_batches": 2}, (), "need a batch"),
        (loss, {"weight": lambda ids, y: y}, BATCH, r"one number .* shape \(8,\). Sum it"),
        (lambda p: p["head"], {}, (), r"must return value, .*float32\[4\].*Take the mean"),
        (lambda p: (p["head"].sum(), 1), {}, (), "pass has_aux=True"),
        (lambda p: p["head"].argmax(), {}, (), "real floating-point scalar"),
        (lambda p: None, {}, (), "It returned None"),
        (lambda p: p["head"][:2], {"has_aux": True}, (), r"must return \(value, aux\)"),
        (
            lambda p, s: (p["head"].sum(), s),
            {"has_aux": True, "has_state": True},
            (),
            r"\(value, \(model_state, aux\)\)",
        ),
        (
            lambda p, s: (p["head"].sum(), s + 0.5),
            {"has_state": True},
            (),
            r"model_state is float32\[\], but should be int32",
        ),
        (
            lambda p, s: (p["head"].sum(), {"a": s}),
            {"has_state": True},
            (),
            "in the form that it was given",
        ),
        (
            lambda p: p["table"].var(),
            {"tables": TABLES},
            (),
            r"\['table'\] is marked in tables, but the loss uses it",
        ),
        (
            lambda p: p["table"][p["table"][:2].argmax(1)].sum(),
            {"tables": TABLES},
            (),
            r"(?s)depend on the values.*trainer.evaluate",
        ),
    ],
)
def test_a_step_that_is_refused_leaves_the_run(function, options, batch, message):
    trainer = jk.trainer(function, TX, **options)
    run = trainer.init(start(), 0 if options.get("has_state") else None)
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.step(run, *batch)
    assert not any(x.is_deleted() for x in jax.tree.leaves(run))


@pytest.mark.parametrize(
    ("tx", "options", "given", "message"),
    [
        (jk.momentum, {}, {}, "must be an optax transformation"),
        (TX, {"micro_batches": 0}, {}, "integer from 1"),
        (TX, {"tables": "all"}, {}, 'must be "auto"'),
        (TX, {"tables": False}, {}, "marks no leaf"),
        (TX, {"tables": {"tabel": True}}, {}, r"tables\['tabel'\] has no leaf"),
        (optax.adam(0.1), {"tables": TABLES}, {}, r"\['table'\] is marked in tables.*jk.adamw"),
        (jk.rmsprop(0.1, weight_decay=0.1), {"tables": TABLES}, {}, "rmsprop cannot catch up"),
        (HIDDEN, {}, {}, "Use jk.partition"),
        (TX, {}, {"params": start(jnp.float16)}, "float16 with dynamic loss scaling"),
        (TX, {}, {"params": [1.0, jax.nn.relu]}, r"params\[1\].*eqx.partition"),
        (TX, {}, {"model_state": TX.init(start())}, "name opt_state="),
        (TX, {"has_state": True}, {}, "go together"),
        (
            TX,
            {},
            {"opt_state": TX.init(start())._asdict()},
            r"opt_state.count is missing.*as the target",
        ),
        (
            TX,
            {},
            {"opt_state": TX.init(start(rows=30))},
            r"opt_state.trace\['table'\] is float32\[30, 4\]",
        ),
        (jk.rmsprop(0.1), {}, {"opt_state": jk.adamw(0.1).init(start())}, "opt_state"),
    ],
)
def test_what_cannot_start(tx, options, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jk.trainer(loss, tx, **options).init(**{"params": start()} | given)


@pytest.mark.parametrize(
    "call",
    [
        lambda trainer, run: trainer.step(run, *BATCH),
        lambda trainer, run: trainer.params(run),
        lambda trainer, run: trainer.evaluate(run, loss, *BATCH),
        lambda trainer, run: trainer.with_params(run, start()),
    ],
    ids=["step", "params", "evaluate", "with_params"],
)
def test_a_run_that_was_donated_or_does_not_fit(call):
    trainer = jk.trainer(loss, TX)
    run = trainer.init(start())
    both = trainer.step(run, *BATCH)
    with pytest.raises(ValueError, match=r"has been donated.*run, report = trainer.step"):
        call(trainer, run)
    with pytest.raises(TypeError, match=r"got tuple. A step returns \(run, report\)"):
        call(trainer, both)
    with pytest.raises(
        ValueError, match=r"does not fit.*run.opt_state.count is missing.*trainer.init"
    ):
        call(trainer, jk.trainer(loss, TX, tables=TABLES).init(start()))
    with pytest.raises(ValueError, match=r"does not fit.*trainer.with_params"):
        call(trainer, both[0]._replace(stored_params=start(rows=50)))


@pytest.mark.parametrize(
    ("tx", "params", "message"),
    [
        (
            TX,
            start(rows=39),
            r"\['table'\] has shape \(39, 4\), but the run's has \(40, 4\).*trainer.init",
        ),
        (TX, start() | {"table": np.ones((40, 5))}, "can only add rows"),
        (TX, start() | {"bias": 1.0}, r"\['bias'\] is missing from the run"),
        (TX, {"table": np.ones((40, 4))}, r"\['head'\] is missing from the new params"),
        (optax.lbfgs(), start(rows=41), "cannot be extended by rows"),
    ],
)
def test_params_that_cannot_take_the_old_ones_place(tx, params, message):
    trainer = jk.trainer(loss, tx)
    with pytest.raises(ValueError, match=message):
        trainer.with_params(trainer.init(start()), params)
