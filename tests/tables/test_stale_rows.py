"""Catching up gives the dense result, or fails loudly."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import sharded
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same_bits, each_backend, each_road, minus, needs_native

import jaxopt_kernels as jk

ROWS = 100
START = np.random.default_rng(0).uniform(1, 2, (ROWS, 4)).astype(np.float32)


def gradient(ids, rows=ROWS):
    return jk.RowSparse(ids, jnp.ones((len(ids), 4)), rows)


def train(tx, table, batches, step=jk.step, state=None, own=None):
    """Each batch is its ids. With `own=False`, the gradient is dense."""

    def one(carry, ids):
        (table, state), grad = carry, gradient(ids, len(carry[0]))
        if own is False:
            return step(tx, grad.to_dense(), state, table), None
        table, state = jk.catch_up(own or tx, state, table, ids)
        return step(tx, grad, state, table), None

    carry = table, tx.init(table) if state is None else state
    return jax.jit(functools.partial(jax.lax.scan, one))(carry, jnp.asarray(batches))[0]


def caught_up(tx, table, state):
    return jax.jit(functools.partial(jk.catch_up, tx))(state, table)


def nan_rows(table):
    assert (np.isnan(table).all(1) == np.isnan(table).any(1)).all()
    return np.flatnonzero(np.isnan(table).any(1)).tolist()


# Rows 2 and 3 are left coasting. The next step also visits row 2, whatever its gradient lists.
BATCHES = [[2, 3], [7, 8]]


@each_backend
@each_road
@pytest.mark.parametrize(
    ("make", "listed", "stale"),
    [
        (functools.partial(jk.momentum, max_grad_norm=1.0), [2, 7, 50, -1], [2]),
        (functools.partial(jk.lamb, weight_decay=0.1, skip_nonfinite=True), [3, 3, 7, 50], [3, 50]),
    ],
    ids=["momentum", "lamb"],
)
def test_a_step_makes_only_the_stale_rows_nan(make, listed, stale, backend, step):
    tx = jk.lazy_rows(make(0.1, backend=backend), catch_up=True)
    table, state = train(tx, START, BATCHES)
    with pytest.raises(ValueError, match=rf"row {stale[0]}, which had not caught.*touched_rows"):
        step(tx, gradient(listed), state, table)
    table, state = jax.jit(functools.partial(step, tx))(gradient(listed), state, table)
    assert nan_rows(caught_up(tx, table, state)[0]) == stale


@each_backend
def test_a_dense_gradient_and_a_bag_list_their_rows_too(backend):
    tx = jk.lazy_rows(jk.momentum(0.1, backend=backend), catch_up=True)
    table, state = train(tx, START.astype(jnp.bfloat16), BATCHES)
    step = jax.jit(functools.partial(jk.step, tx))
    assert nan_rows(np.float32(step(START, state, table)[0])) == [2, 3]

    def loss(table):
        return jk.embedding_bag(table, [[3, 7]], weights=np.ones((1, 2))).sum()

    bag = jk.sparse_value_and_grad(loss, True)(table)[1]
    assert nan_rows(np.float32(step(bag, state, table)[0])) == [3]


@each_backend
@pytest.mark.parametrize(
    "make",
    [jk.adagrad, jk.rmsprop, functools.partial(jk.adamw, b1=0.0, weight_decay=0.0)],
    ids=["adagrad", "rmsprop", "adam without momentum"],
)
def test_a_row_that_idling_cannot_move_is_never_stale(make, backend):
    dense = make(0.1, backend=backend)
    tx = jk.lazy_rows(dense, catch_up=True)
    table, state = train(tx, START, BATCHES)
    expected = train(dense, START, [*BATCHES, [2, 3]], own=False)[0]
    for jit in (jax.jit, lambda f: f):
        after, new = jit(functools.partial(jk.step, tx))(gradient([2, 3]), state, table)
        assert_close(jit(jk.master_params)(new, after), expected)


@pytest.mark.parametrize("make", [jk.adamw, functools.partial(jk.rmsprop, momentum=0.9)])
def test_master_params_gives_no_stale_row(make):
    tx = jk.lazy_rows(make(0.1, weight_decay=0.0), catch_up=True)
    table, state = train(tx, START, BATCHES)
    with pytest.raises(ValueError, match=r"2 rows of params have not caught up.*jk\.catch_up"):
        jk.master_params(state, table)
    assert nan_rows(jax.jit(jk.master_params)(state, table)) == [2, 3]
    table, state = caught_up(tx, table, state)
    assert_same_bits(jk.master_params(state, table), table)


@each_backend
@each_road
def test_lamb_measures_a_table_that_was_loaded_after_init(backend, step):
    dense = jk.lamb(1e-3, backend=backend)
    tx, loaded = jk.lazy_rows(dense, catch_up=True), jnp.ones((70_001, 4))
    batches = np.random.default_rng(0).integers(70_001, size=(30, 8))
    table, _ = caught_up(tx, *train(tx, loaded, batches, step, tx.init(0.01 * loaded)))
    expected = train(dense, loaded, batches, own=False)[0]
    assert_close(table - loaded, expected - loaded, 1e-3)


def injected(b1, b2, backend):
    def make(b1, b2):
        return jk.lazy_rows(jk.adamw(0.1, b1, b2, backend=backend), catch_up=True)

    def make_dense(b1, b2):
        return jk.adamw(0.1, b1, b2)

    own = make(0.9, 0.999)
    tx, dense = (optax.inject_hyperparams(f)(b1, b2) for f in (make, make_dense))
    return own, tx, dense


@each_backend
@each_road
def test_betas_on_a_schedule(backend, step):
    betas = optax.linear_schedule(0.5, 0.9, 30), optax.linear_schedule(0.95, 0.999, 30)
    own, tx, dense = injected(*betas, backend)
    batches = np.random.default_rng(0).integers(ROWS, size=(40, 3))
    table, _ = caught_up(own, *train(tx, START, batches, step, own=own))
    assert_close(table - START, train(dense, START, batches, own=False)[0] - START, 1e-4)


@each_backend
def test_traced_betas_in_the_wrong_order_are_loud(backend):
    own, tx, _ = injected(0.99, 0.9, backend)
    with pytest.raises(ValueError, match="b2 at least b1"):
        tx.init(START)
    table, _ = caught_up(own, *train(tx, START, BATCHES, state=jax.jit(tx.init)(START), own=own))
    assert {2, 3} <= set(nan_rows(table))


@each_backend
def test_rows_that_are_added_need_the_step_that_they_stand_at(backend):
    tx = jk.lazy_rows(jk.adamw(1e-2, weight_decay=0.1, backend=backend), catch_up=True)
    table, state = caught_up(tx, *train(tx, jnp.ones((1000, 4)), np.arange(300)[:, None]))

    def grown(x, value=0):
        is_by_row = x.shape[:1] == (1000,)
        return jnp.concatenate([x, jnp.full_like(x[:10], value)]) if is_by_row else x

    table, padded = grown(table, 1), jax.tree.map(grown, state)
    with pytest.raises(ValueError, match=r"Row 1000 .* give the new ones state\.steps"):
        jk.catch_up(tx, padded, table)
    assert nan_rows(caught_up(tx, table, padded)[0]) == list(range(1000, 1010))
    padded = padded._replace(row_steps=grown(state.row_steps, state.steps))
    assert_same_bits(caught_up(tx, table, padded)[0], table)


@each_backend
@each_road
def test_a_split_and_a_replicated_table_step_together(mesh, backend, step):
    def moved(tables, axis_name=None):
        tx = jk.lazy_rows(jk.adamw(0.1, backend=backend, axis_name=axis_name))
        grads = [jk.RowSparse([1], x[1:2], len(x)) for x in tables]
        return step(tx, grads, tx.init(tables), tables)[0]

    specs = [P("i"), P()]
    both = sharded(functools.partial(moved, axis_name="i"), mesh, (specs,), specs)([START] * 2)
    halves = moved(np.split(START, 2))
    assert_close(minus(both, [START] * 2), minus([np.vstack(halves), *moved([START])], [START] * 2))


@each_backend
@each_road
@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.mixed_precision], ids=["bare", "wrapped"])
def test_no_stage_may_follow_catching_up(wrap, backend, step):
    own = wrap(jk.lazy_rows(jk.adamw(0.1, backend=backend), catch_up=True))
    table = START.astype(jnp.bfloat16)
    stages = [jk.lazy_rows(optax.scale(0)), jk.clip_by_global_norm(1.0)]
    for stage in stages + [optax.set_to_zero()] * (step is jk.step):
        tx = optax.chain(own, stage)
        with pytest.raises(ValueError, match=r"must come last.*lr_scale"):
            jax.eval_shape(functools.partial(step, tx), gradient([1]), tx.init(table), table)


@pytest.mark.parametrize(
    ("around", "fix"),
    [
        (lambda tx: optax.apply_if_finite(tx, 5), "skip_nonfinite"),
        (lambda tx: optax.MultiSteps(tx, 2), "add the micro-batches"),
        (lambda tx: optax.partition({0: tx}, lambda p: jax.tree.map(lambda _: 0, p)), "the tree"),
        (lambda tx: optax.chain(optax.clip(1.0), tx), "wrap it by itself"),
    ],
)
def test_a_stage_that_takes_no_sparse_gradient_is_explained(around, fix):
    tx = around(jk.lazy_rows(jk.adamw(0.1), catch_up=True))
    bag = jk.sparse_value_and_grad(lambda t: jk.embedding_bag(t, [[1, 2]]).sum(), True)(START)[1]
    for grad in (gradient([1]), bag):
        with pytest.raises((TypeError, ValueError), match=f"(?s)^grads is a RowSparse.*{fix}"):
            jk.step(tx, grad, tx.init(START), START)


@each_road
@pytest.mark.parametrize(
    "stage",
    [optax.add_decayed_weights(0.1), optax.trace(0.9), optax.add_noise(0.1, 0.5, key=0)],
    ids=["decay", "trace", "noise"],
)
def test_a_stage_before_catching_up_may_not_reach_idle_rows(stage, step):
    params = {"head": START[0], "table": START}
    grads = params | {"table": gradient([1])}
    own = jk.lazy_rows(jk.adamw(0.1), catch_up={"head": False, "table": True})

    def trace(first):
        tx = optax.chain(jk.lazy_rows(first), jk.clip_by_global_norm(1.0), own)
        jax.eval_shape(functools.partial(step, tx), grads, tx.init(params), params)

    with pytest.raises(ValueError, match=r"idle rows would miss.*mask that stage off"):
        trace(stage)
    trace(optax.masked(stage, {"head": True, "table": False}))


@pytest.mark.stock_xla
@needs_native
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_manual_s_micro_batches_cost_the_batch(dtype):
    page = (Path(__file__).parents[2] / "docs/sparse.md").read_text(encoding="utf-8")
    snippets, names = re.findall(r"^```python\n(.*?)^```", page, re.S | re.M), {}
    exec(snippets[0] + next(x for x in snippets if "accumulating_step" in x), names)
    params = {"table": jax.ShapeDtypeStruct((10**6, 64), dtype), "head": jnp.ones(64)}
    batches = [(np.arange(2048), np.ones(2048))] * 4
    step = names["accumulating_step"].lower(
        params, jax.eval_shape(names["tx"].init, params), batches
    )
    assert step.compile().memory_analysis().temp_size_in_bytes < 5e6


def test_a_traced_eps_is_refused():
    def step(eps):
        tx = jk.lazy_rows(jk.adamw(0.1, eps=eps), catch_up=True)
        return jk.step(tx, gradient([1]), tx.init(START), START)

    with pytest.raises(ValueError, match=r"eps is traced.*static_args"):
        jax.eval_shape(step, 1e-8)


def test_no_stage_may_follow_adagrad_either():
    tx = optax.chain(jk.lazy_rows(jk.adagrad(0.1), catch_up=True), jk.lazy_rows(optax.trace(0.9)))
    with pytest.raises(ValueError, match="must come last"):
        jk.step(tx, gradient([1]), tx.init(START), START)


def test_master_params_checks_each_of_a_stack_of_states():
    tx = jk.lazy_rows(jk.momentum(0.1), catch_up=True)
    behind = train(tx, START, BATCHES)
    tables, states = jax.tree.map(lambda *x: jnp.stack(x), behind, caught_up(tx, *behind))
    assert list(map(nan_rows, jax.jit(jk.master_params)(states, tables))) == [[2, 3], []]
