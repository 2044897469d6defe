"""Continuing a hand-written loop, and changing the weights of a run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from models import TABLES, assert_follows, batches, loss, plain, start, trained
from support import assert_close, assert_same_bits

import jaxopt_kernels as jk
from jaxopt_kernels._src.trainer import plan

ADAMW = jk.adamw(0.02, weight_decay=0.1)
CATCHING_UP = jk.lazy_rows(ADAMW, catch_up=TABLES)
LABELS = {"head": "rest", "stack": "rest", "table": "table"}
GROUPS = {"table": ADAMW, "rest": optax.adamw(0.02, weight_decay=0.1)}


def by_hand(tx, params, data):
    @jax.jit
    def step(params, state, batch):
        if tx is not CATCHING_UP:
            return jk.step(tx, jax.grad(loss)(params, *batch), state, params)
        params, state = jk.catch_up(
            tx, state, params, jk.touched_rows(loss, TABLES)(params, *batch)
        )
        return jk.step(tx, jk.sparse_value_and_grad(loss, TABLES)(params, *batch)[1], state, params)

    state = tx.init(params)
    for batch in data:
        params, state = step(params, state, batch)
    return serialization.from_bytes((params, state), serialization.to_bytes((params, state)))


@pytest.mark.parametrize(
    ("before", "after", "tables"),
    [
        (ADAMW, ADAMW, TABLES),
        (CATCHING_UP, CATCHING_UP, None),
        (CATCHING_UP, ADAMW, TABLES),
        (CATCHING_UP, ADAMW, None),
        (optax.partition(GROUPS, LABELS), jk.partition(GROUPS, LABELS), TABLES),
        (GROUPS["rest"], GROUPS["rest"], "auto"),
    ],
    ids=["to_tables", "same_tx", "same_tables", "to_dense", "partition", "optax"],
)
def test_a_checkpoint_of_a_hand_written_loop_continues(before, after, tables):
    params, state = by_hand(before, start(), batches(8)[:4])
    trainer = jk.trainer(loss, after, tables=tables)
    run = trained(trainer, trainer.init(params, opt_state=state), batches(8)[4:])
    assert_follows(trainer.params(run), plain(loss, GROUPS["rest"], start(), batches(8)), start())


def test_a_16_bit_loop_s_state_and_masters_move_inside_the_wrapper_that_it_gets():
    tx, params = (
        optax.partition({0: jk.momentum(2.0**-10), 1: optax.sgd(1.0)}, [0, 1]),
        [jnp.bfloat16(1)] * 2,
    )
    params, state = jk.step(tx, params, tx.init(params), params)
    run = jk.trainer(sum, tx).init(params, opt_state=state)
    assert [float(x) for x in run.opt_state.master] == [1 - 2.0**-10, 0]
    assert optax.tree.get(run.opt_state, "count") == 1

    params = jnp.ones(2, jnp.bfloat16)
    state = optax.adam(0.1).update(params, optax.adam(0.1).init(params))[1]
    run = jk.trainer(jnp.sum, optax.adam(0.1)).init(params, opt_state=state)
    assert_same_bits(run.opt_state.inner_state[0].mu, jnp.float32(state[0].mu))


@pytest.mark.parametrize("make", [jk.momentum, jk.lamb])
@pytest.mark.parametrize(
    ("tables", "fewest"), [(TABLES, 0), ("auto", 50)], ids=["mask", "becomes_a_table"]
)
def test_added_rows_owe_nothing_to_earlier_steps(make, tables, fewest, monkeypatch):
    monkeypatch.setattr(plan, "FEWEST_ROWS", fewest)
    tx = make(0.02, weight_decay=0.1, **{"eps": 1e-9} if make is jk.lamb else {})
    trainer = jk.trainer(loss, tx, tables=tables)
    run = trained(trainer, trainer.init(start()), batches(5))
    params = jax.device_get(trainer.params(run))
    params["table"] = np.concatenate([2 * params["table"], np.ones((30, 4))])
    grown = trainer.with_params(run, params)
    assert_close(trainer.params(grown), params, 1e-7)

    _, state = by_hand(tx, start(), batches(5))
    state = jax.tree.map(lambda x: np.pad(x, [(0, 30), (0, 0)]) if x.shape == (40, 4) else x, state)
    expected, step = (
        jax.tree.map(jnp.float32, params),
        jax.jit(lambda p, s, x: jk.step(tx, jax.grad(loss)(p, *x), s, p)),
    )
    for batch in batches(5, rows=70):
        expected, state = step(expected, state, batch)
    assert_follows(trainer.params(trained(trainer, grown, batches(5, rows=70))), expected, params)
    trainer.step(run, *batches(1)[0])  # It was not donated, and shares nothing with the new one.


@pytest.mark.parametrize(
    "tx", [jk.momentum(2.0**-10), optax.sgd(2.0**-10, 0.9)], ids=["ours", "optax"]
)
def test_masters_stay_where_a_weight_is_unchanged_and_take_new_digits(tx):
    trainer = jk.trainer(lambda w: jnp.float32(w).sum(), tx)
    run = trained(trainer, trainer.init(jnp.ones(3, jnp.bfloat16)), [()])
    run = trainer.with_params(run, np.array([1, 1 + 2.0**-12, 0, 3 + 2.0**-12]))
    assert (
        trainer.params(run).tolist() == [1, 1, 0, 3] and trainer.params(run).dtype == jnp.bfloat16
    )
    assert run.opt_state.master.tolist() == [1 - 2.0**-10, 1 + 2.0**-12, 0, 3 + 2.0**-12]
    assert (optax.tree.get(run.opt_state, "trace") != 0).tolist() == [True, True, True, False]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_loaded_weights_replace_a_schedule_free_optimizer_s_own(dtype):
    trainer = jk.trainer(lambda w: 0 * w.sum(), optax.contrib.schedule_free_sgd(0.1))
    run = trainer.with_params(trainer.init(jnp.zeros(2, dtype)), np.full(2, 5.0))
    assert_close(trainer.params(trained(trainer, run, [()] * 2)), np.full(2, 5))


@pytest.mark.parametrize("read", [lambda run: run, jax.device_get], ids=["arrays", "numpy"])
def test_a_table_that_is_passed_back_as_it_is_stored_keeps_the_steps_it_is_owed(read):
    trainer = jk.trainer(loss, ADAMW, tables=TABLES)
    run, head = read(trained(trainer, trainer.init(start()), batches(4))), {"head": np.ones(4)}
    assert_close(
        trainer.params(trainer.with_params(run, run.stored_params | head)),
        trainer.params(run) | head,
    )


def test_a_module_that_has_grown_knows_its_new_size():
    import equinox as eqx

    short, long = (eqx.nn.Embedding(rows, 2, key=jax.random.key(0)) for rows in (3, 5))
    trainer = jk.trainer(lambda table: table(4).sum(), jk.adamw(0.1))
    run, _ = trainer.step(trainer.with_params(trainer.init(short), long))
    assert trainer.params(run).num_embeddings == 5
