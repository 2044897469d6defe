"""Losses that could cost a copy of the table, a compilation for each call, or a wrong row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support import assert_close, each_backend

import jaxopt_kernels as jk
from jaxopt_kernels._src.sparse_grad.interpreter import Interpreter

TABLE = jnp.cos(jnp.arange(15.0)).reshape(5, 3)
IDS = jnp.array([3, 0, 3])
LATE_LOOK_UPS = {
    "metric": lambda t, i: (jnp.sin(t[i]).sum(), t[i + 1].mean()),
    "linear": lambda t, i: (t[i].sum(), None),
    "linear bags": lambda t, i: (jk.embedding_bag(t, i).sum(), None),
    "rows in aux": lambda t, i: (jnp.sin(t[i]).sum(), jnp.take(t, i + 1, axis=0)),
}


@pytest.mark.stock_xla
@pytest.mark.parametrize("loss", LATE_LOOK_UPS.values(), ids=LATE_LOOK_UPS)
@each_backend
def test_a_look_up_that_the_gradient_does_not_need_copies_no_table(loss, backend):
    tx = jk.lazy_rows(jk.adamw(0.1, backend=backend))

    def step(table, state, ids):
        results, grad = jk.sparse_value_and_grad(loss, True, has_aux=True)(table, ids)
        return *jk.step(tx, grad, state, table), results

    table = jax.ShapeDtypeStruct((1_000_000, 64), "float32")
    args = table, jax.eval_shape(tx.init, table), np.arange(512)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3e6


def test_a_metric_that_is_nan_leaves_the_gradient_alone():
    def loss(table):
        return table[IDS].sum(), table[IDS + 1] * jnp.nan

    grad = jax.jit(jk.sparse_value_and_grad(loss, True, has_aux=True))(TABLE)[1]
    assert grad.to_dense()[:, 0].tolist() == [1, 0, 0, 2, 0]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda t, i: t[i],
        lambda t, i: jnp.take(t, i, axis=0),
        lambda t, i: lax.map(lambda k: t[k], i),
    ],
    ids=["index", "take", "scan"],
)
def test_minus_one_as_the_padding_id(wrap, look_up):
    def loss(table, ids):
        return (look_up(table, ids) * (ids >= 0)[:, None]).sum()

    gradient = wrap(jk.sparse_value_and_grad(loss, True, padding_id=-1))
    tx = jk.lazy_rows(jk.adamw(0.1, weight_decay=0.1))
    for ids, touched in [([3, -1, -1], [3]), ([4, -1, 0], [0, 4])]:
        ids = jnp.array(ids)
        table, _ = jk.step(tx, gradient(TABLE, ids)[1], tx.init(TABLE), TABLE)
        assert np.flatnonzero((table != TABLE).any(1)).tolist() == touched
        listed = wrap(jk.touched_rows(loss, True, padding_id=-1))(TABLE, ids)
        assert sorted(listed.tolist()) == sorted((ids % 5).tolist())


@pytest.mark.parametrize("inner", [optax.adam(0.1), jk.adamw(0.1, backend="xla")])
def test_blocks_are_no_longer_than_the_table(inner):
    tx, table = jk.lazy_rows(inner), jnp.ones((100, 64))
    grad = jk.RowSparse(np.zeros((256, 100), int), jnp.ones((256, 100, 64)), 100)
    assert len(jax.eval_shape(tx.update, grad, tx.init(table), table)[0].values) == 100


@pytest.mark.parametrize("start", [np.uint32(3e9), np.uint32(2**31), np.uint8(200)])
def test_the_gradient_of_a_clamped_slice_is_on_the_row_that_was_read(start):
    def loss(table, start):
        return lax.dynamic_slice_in_dim(table, start, 1).sum()

    value, grad = jax.jit(jk.sparse_value_and_grad(loss, True))(TABLE, start)
    assert value == TABLE[4].sum() and grad.ids.tolist() == [4]


@pytest.mark.parametrize(
    "loss",
    [
        lambda t: lax.map(lambda i: jnp.sin(t[i]).sum(), IDS).sum(),
        lambda t: lax.cond(t[0, 0] > 0, lambda: jnp.sin(t[IDS]).sum(), lambda: t[1].sum()),
    ],
    ids=["scan", "cond"],
)
def test_eager_calls_compile_control_flow_once(caplog, loss):
    gradient = jk.sparse_value_and_grad(jax.jit(loss), True)
    with jax.log_compiles():
        gradient(TABLE)
        assert "Compiling" in caplog.text
        caplog.clear()
        gradient(TABLE)
    assert "Compiling" not in caplog.text


def test_nested_conds_are_interpreted_once_each(monkeypatch):
    def loss(depth, table, i):
        if not depth:
            return jnp.sin(table[i]).sum()
        return lax.cond(i < depth, lambda: loss(depth - 1, table, i), lambda: table[i].sum())

    def runs(depth):
        calls.clear()
        jax.eval_shape(jk.sparse_value_and_grad(functools.partial(loss, depth), True), TABLE, 0)
        return len(calls)

    calls, run = [], Interpreter.run
    monkeypatch.setattr(Interpreter, "run", lambda *args: calls.append(1) or run(*args))
    assert runs(8) <= 2 * runs(4)


@jax.custom_vjp
def halved_rows(table, ids):
    return table[ids]


halved_rows.defvjp(
    lambda table, ids: (table[ids], (table, ids)),
    lambda kept, g: (jnp.zeros_like(kept[0]).at[kept[1]].add(g / 2), None),
)


def through_jaxpr(table):
    program = jax.make_jaxpr(lambda t: t[IDS])(table)
    return jax.core.eval_jaxpr(program.jaxpr, program.consts, table)[0]


@pytest.mark.parametrize(
    "look_up", [lambda t: jax.vmap(halved_rows, (None, 0))(t, IDS), through_jaxpr]
)
def test_look_ups_behind_other_transformations(look_up):
    def loss(table):
        return jnp.sin(look_up(table)).sum()

    grad = jk.sparse_value_and_grad(loss, True)(TABLE)[1]
    assert sorted(grad.ids.tolist()) == [0, 3, 3]
    assert_close(grad.to_dense(), jax.grad(loss)(TABLE))


def test_touched_rows_are_those_that_are_read_and_cost_no_arithmetic():
    def loss(params, ids, *, shift):
        rows = jnp.sin(params["a"][ids]) + lax.stop_gradient(params["a"][4:])
        bags = jk.embedding_bag(params["b"], jnp.append(ids + shift, -1))
        return (rows @ params["head"]).sum() * bags.sum(), params["a"][1]

    params = {"a": TABLE, "b": TABLE, "head": TABLE[0]}
    mask, padding = {"a": True, "b": True, "head": False}, {"a": 0, "b": None, "head": None}
    rows = jax.jit(jk.touched_rows(loss, mask, padding_id=padding))
    listed = jax.tree.map(lambda x: x.tolist(), rows(params, IDS, shift=1))
    assert listed == {"a": [3, 0, 3, 4, 1], "b": [4, 1, 4, -1], "head": None}
    assert "f32" not in rows.lower(params, IDS, shift=1).as_text()
