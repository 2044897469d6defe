"""Tables under the trainer: which leaves those are, and that every row read is up to date."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import (
    TABLES,
    assert_follows,
    batches,
    compiled_step,
    loss,
    plain,
    scores,
    start,
    trained,
)
from support import assert_close, needs_cpu_kernels

import jaxopt_kernels as jk
from jaxopt_kernels._src.trainer import plan

OURS, THEIRS = (
    jk.momentum(0.02, weight_decay=0.1),
    optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.02, 0.9)),
)


@pytest.fixture
def small_tables(monkeypatch):
    monkeypatch.setattr(plan, "FEWEST_ROWS", 20)


def tied(params, ids, targets):
    return loss(params, ids, targets) + jnp.square(params["table"] @ params["head"]).mean()


def scaled(params, ids, targets):
    return loss(params | {"table": 0.5 * params["table"]}, ids, targets)


def chosen_by_rows(params, ids, targets):
    return loss(params, ids + params["table"][ids].argmax(1), targets)


def against_all_rows(params, ids, targets):
    return loss(params, ids, targets + jax.lax.stop_gradient(params["table"].mean()))


@pytest.mark.parametrize("function", [loss, tied, scaled, chosen_by_rows, against_all_rows])
def test_auto_gives_the_dense_result_for_any_use(function, small_tables):
    trainer = jk.trainer(function, OURS, tables="auto")
    run = trained(trainer, trainer.init(start()), batches(8))
    assert_follows(trainer.params(run), plain(function, THEIRS, start(), batches(8)), start())
    assert (run.opt_state.row_steps["table"] < 8).any() == (
        function in (loss, chosen_by_rows, against_all_rows)
    )


@pytest.mark.parametrize("make", [jk.adamw, jk.lamb])
def test_a_run_goes_from_sparse_steps_to_dense_ones_and_back(make, small_tables):
    tx = make(0.02, eps=1e-9, weight_decay=0.1)

    def final(tables):
        sparse, dense = (jk.trainer(f, tx, tables=tables) for f in (loss, tied))
        run = sparse.init(start())
        for trainer in (sparse, dense, sparse):
            run = trained(trainer, run, batches(3))
        return sparse.params(run)

    assert_follows(final("auto"), final(None), start())


def test_auto_counts_the_rows_of_large_leaves_that_can_catch_up():
    params = dict.fromkeys(["decays", "optax", "rates", "table"], jnp.ones((8192, 1)))
    params |= {"short": jnp.ones((8191, 2)), "scalar": 1.0}
    scales = dict.fromkeys(params, 1.0) | {"rates": np.ones(8192)}
    groups = {
        "ours": jk.adamw(0.1, lr_scale=scales),
        "decays": jk.rmsprop(0.1, weight_decay=0.1),
        "optax": optax.adam(0.1),
    }
    tx = jk.partition(groups, {x: x if x in groups else "ours" for x in params})
    run = jax.eval_shape(jk.trainer(optax.tree.sum, tx, tables="auto").init, params)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(run)]
    assert [x.split("row_steps")[1] for x in paths if "row_steps" in x] == ["['table']"]


def test_rows_that_are_read_for_aux_or_in_an_evaluation_are_up_to_date():
    def with_aux(params, ids, targets):
        return loss(params, ids, targets), params["table"][39]

    trainer = jk.trainer(with_aux, OURS, has_aux=True, tables=TABLES)
    run = trained(trainer, trainer.init(start()), batches(6))
    expected = plain(loss, THEIRS, start(), batches(6))
    assert_close(
        trainer.step(jax.tree.map(jnp.copy, run), *batches(1)[0])[1].aux, expected["table"][39]
    )
    run, some = trainer.evaluate(run, scores, np.array([36, 37, 38]))
    assert_close(some, scores(expected, np.array([36, 37, 38])))
    assert (run.opt_state.row_steps["table"] < 6).any()
    run, nearest = trainer.evaluate(run, lambda p: p["table"][p["table"][:2].argmax(1) + 30])
    assert_close(nearest, expected["table"][expected["table"][:2].argmax(1) + 30])
    run, whole = trainer.evaluate(run, lambda p: p["table"] @ p["head"])
    assert_close(whole, expected["table"] @ expected["head"])


def test_a_tx_that_catches_up_needs_no_mask():
    trainer = jk.trainer(loss, jk.skip_together(jk.lazy_rows(OURS, catch_up=TABLES)))
    run = trained(trainer, trainer.init(start()), batches(6))
    assert_follows(trainer.params(run), plain(loss, THEIRS, start(), batches(6)), start())
    assert (run.opt_state.inner_state.row_steps["table"] < 6).any()


@pytest.mark.parametrize("tx", [OURS, THEIRS], ids=["ours", "optax"])
def test_rows_are_lazy_if_that_is_asked_for(tx):
    trainer = jk.trainer(loss, jk.lazy_rows(tx), tables=TABLES, micro_batches=2)
    run = trained(trainer, trainer.init(start(jnp.bfloat16)), batches(3))
    table = jk.master_params(run.opt_state, trainer.params(run))["table"]
    seen = np.isin(range(40), [ids for ids, _ in batches(3)])
    assert ((table != start(jnp.bfloat16)["table"]).any(1) == seen).all()


@needs_cpu_kernels
@pytest.mark.stock_xla
@pytest.mark.parametrize(
    ("dtype", "micro_batches"), [(jnp.float32, 1), (jnp.bfloat16, 1), (jnp.bfloat16, 2)]
)
def test_a_step_and_an_evaluation_cost_the_batch(dtype, micro_batches):
    groups = {"table": jk.adamw(0.1), "rest": optax.lion(0.1)}
    tx = jk.partition(groups, {"head": "rest", "stack": "rest", "table": "table"}, max_grad_norm=1)
    trainer = jk.trainer(loss, tx, tables="auto", micro_batches=micro_batches, norms=True)
    params = start(dtype) | {"table": jax.ShapeDtypeStruct((1_000_000, 4), dtype)}
    run, (ids, targets) = jax.eval_shape(trainer.init, params), batches(1)[0]
    evaluate = jax.jit(lambda run, ids: trainer.evaluate(run, scores, ids), donate_argnums=0)
    for compiled in (
        compiled_step(trainer, params, ids, targets),
        evaluate.lower(run, ids).compile(),
    ):
        assert compiled.memory_analysis().temp_size_in_bytes < 500_000
