"""Look-ups in many tables are one call, and a step reads their gradients where they lie."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from support import assert_close, assert_same_bits, each_backend, lowered, minus, needs_cpu_kernels

import jaxopt_kernels as jk

ROWS = [3, 7, 20, 20, 50]
_rng = np.random.default_rng(0)
TABLES = [jnp.asarray(_rng.normal(size=(rows, 4)), jnp.float32) for rows in ROWS]
IDS = jnp.asarray([_rng.integers(-rows, rows, 6) for rows in ROWS])
STRAY_IDS = IDS.at[:, 0].set(99).at[:, 1].set(-99)


def index(tables, ids):
    return [table[own] for table, own in zip(tables, ids, strict=True)]


def take(tables, ids, **options):
    return [jnp.take(x, own, axis=0, **options) for x, own in zip(tables, ids, strict=True)]


def chained(tables, ids):
    first = sum(index(tables, ids))
    return first * sum(index(tables, (first[None, :, 0] > 0) + 0 * ids))


def bags(table, ids):
    return jk.embedding_bag(table, jnp.where((ids >= 0) & (ids < len(table)), ids, -1))


MODELS = {
    "concatenate": lambda t, i: jnp.concatenate([jnp.ones((6, 3)), *index(t, i)], 1),
    "reversed": lambda t, i: jnp.concatenate(index(t, i)[::-1], 1),
    "end to end": lambda t, i: jnp.concatenate(index(t, i), 0),
    "stack": lambda t, i: jnp.stack(take(t, i.reshape(5, 2, 3), fill_value=0.5), 2),
    "stack first": lambda t, i: jnp.stack(take(t, i, mode="clip")),
    "stack last": lambda t, i: jnp.stack(index(t, i), -1),
    "twice": lambda t, i: jnp.concatenate(index(t, i) + take(t, i // 2, mode="wrap"), 1),
    "chained": chained,
    "bags": lambda t, i: jnp.concatenate(list(map(bags, t, abs(i).reshape(5, 3, 2))), 1),
}


def loss_of(model):
    def loss(tables, ids):
        rows = model(tables, ids)
        return jnp.sin(rows * jnp.arange(rows.size).reshape(rows.shape) / 50).sum()

    return loss


@pytest.mark.quick_only("concatenate|(native|auto)-(stack|chained|twice)$")
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@each_backend
def test_a_step_is_that_on_the_dense_gradient(model, backend):
    dense = jk.momentum(1.0, max_grad_norm=2.0, skip_nonfinite=True, backend=backend)

    def step(tx, gradient, tables, ids):
        value, grads = gradient(tables, ids)
        return value, jk.step(tx, grads, tx.init(tables), tables)[1].trace

    loss = loss_of(model)
    ours = jax.jit(
        functools.partial(step, jk.lazy_rows(dense), jk.sparse_value_and_grad(loss, True))
    )
    expected = jax.jit(functools.partial(step, dense, jax.value_and_grad(loss)))
    for ids in (IDS, STRAY_IDS):
        assert_close(ours(TABLES, ids), expected(TABLES, ids))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_rows_have_the_bits_of_jax_s_own(dtype):
    tables = [x[:, :width].astype(dtype) for x, width in zip(TABLES, (1, 4, 2, 3, 4), strict=True)]

    def loss(tables, ids):
        rows = index(tables, ids) + take(tables, ids)
        return sum(x.sum() for x in rows), rows

    (_, rows), _ = jax.jit(jk.sparse_value_and_grad(loss, True, has_aux=True))(tables, STRAY_IDS)
    assert_same_bits(rows, loss(tables, STRAY_IDS)[1])
    assert jnp.isnan(rows[-1][:2]).all()


def test_a_gradient_that_was_changed_is_stepped_as_it_stands():
    tx = jk.lazy_rows(jk.momentum(1.0))
    gradient = jk.sparse_value_and_grad(loss_of(MODELS["concatenate"]), True)

    def movement(tables, factor):
        grads = gradient(tables, IDS)[1]
        if factor:
            grads[0] *= factor
            grads[1].values = grads[1].values * factor
        return jk.step(tx, grads, tx.init(tables), tables)[0][:2]

    once, tripled = (
        minus(jax.jit(movement, static_argnums=1)(TABLES, k), TABLES[:2]) for k in (0, 3)
    )
    assert_close(tripled, [3 * x for x in once])


def test_checkify_still_sees_an_index_outside_its_table():
    gradient = jk.sparse_value_and_grad(loss_of(MODELS["concatenate"]), True)
    checked = jax.jit(checkify.checkify(gradient, checkify.index_checks))
    assert checked(TABLES, IDS)[0].get() is None
    assert "out-of-bounds" in checked(TABLES, STRAY_IDS)[0].get()


@pytest.mark.stock_xla
@needs_cpu_kernels
@pytest.mark.parametrize("join", [jnp.concatenate, jnp.stack])
def test_the_program_has_two_calls_and_no_rows_for_each_table(join):
    tx = jk.lazy_rows(jk.adagrad(0.1, rowwise_mask=True, backend="native"))

    def step(tables, state, ids):
        loss = loss_of(lambda *args: join(index(*args), 1))
        return jk.step(tx, jk.sparse_value_and_grad(loss, True)(tables, ids)[1], state, tables)

    args = TABLES, tx.init(TABLES), IDS
    assert re.findall(r"@(jk_\w+)", lowered(step, *args)) == ["jk_look_up", "jk_adagrad"]
    assert "f32[6,4]" not in jax.jit(step).lower(*args).compile().as_text()
