"""Rows that catch up follow the dense optimizer."""

import functools

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from hypothesis import given, settings
from support import (
    IS_EMULATED,
    NATIVE,
    assert_close,
    assert_same_bits,
    densified,
    each_backend,
    each_road,
    minus,
    update_and_apply,
)

import jaxopt_kernels as jk

pytestmark = pytest.mark.kernels
ROWS, WIDTH = 60, 3
TABLES = {"a": True, "b": True, "head": False}
RATE = optax.warmup_cosine_decay_schedule(0.0, 0.05, 5, 120, 0.005)
RULES = {
    "momentum": functools.partial(jk.momentum, weight_decay=0.05),
    "nesterov": functools.partial(
        jk.momentum, nesterov=True, lr_in_momentum=False, dampening=0.2, weight_decay=0.05
    ),
    "rmsprop": jk.rmsprop,
    "centered": functools.partial(jk.rmsprop, centered=True, momentum=0.9, nesterov=True),
    "adagrad": functools.partial(jk.adagrad, rowwise_mask=TABLES),
    "adamw": functools.partial(jk.adamw, weight_decay=0.05),
    "lamb": functools.partial(jk.lamb, weight_decay=0.05),
}
each_rule = pytest.mark.parametrize("name", RULES)


def start(dtype=jnp.float32, rows=ROWS):
    rng = np.random.default_rng(0)
    shapes = {"a": (rows, WIDTH), "b": (rows // 2,), "head": (WIDTH,)}
    return {name: jnp.asarray(rng.normal(size=shape), dtype) for name, shape in shapes.items()}


def gradient(ids, seed, rows=ROWS):
    """The last rows are never listed."""
    rng, ids = np.random.default_rng(seed), np.array(ids, int)
    return {
        "a": jk.RowSparse(ids, rng.normal(size=(len(ids), WIDTH)), rows),
        "b": jk.RowSparse(ids // 2, rng.normal(size=len(ids)), rows // 2),
        "head": rng.normal(size=WIDTH).astype(np.float32),
    }


def gradients(count):
    rng = np.random.default_rng(1)
    return [gradient(rng.integers(-1, ROWS - 8, 4), seed) for seed in range(count)]


def rows_of(grads):
    def is_sparse(node):
        return isinstance(node, jk.RowSparse)

    return jax.tree.map(lambda g: g.ids if is_sparse(g) else None, grads, is_leaf=is_sparse)


def train(tx, params, grads, step=jk.step, state=None, own=None, rows=rows_of):
    """`own` lists the parts of `tx` that catch up, if it hides them."""

    def one(carry, grads):
        params, state = carry
        for part in own or [tx] * ("CatchUpState" in str(jax.tree.structure(state))):
            params, state = jk.catch_up(part, state, params, rows(grads))
        return step(tx, grads, state, params), None

    stacked = jax.tree.map(lambda *x: jnp.stack(x), *grads)
    carry = params, tx.init(params) if state is None else state
    return jax.jit(lambda *args: jax.lax.scan(one, *args)[0])(carry, stacked)


def caught_up(tx, params, state, rows=None):
    return jax.jit(functools.partial(jk.catch_up, tx))(state, params, rows)


def assert_follows(params, expected, first, tolerance=2e-5):
    assert_close(minus(params, first), minus(expected, first), tolerance)


GRADS = gradients(80)
DENSE_GRADS = list(map(densified, GRADS))


@pytest.mark.quick_only("step-(native|auto)|xla-lamb")
@each_rule
@each_backend
@each_road
def test_the_result_is_the_dense_optimizer_s(name, backend, step):
    options = {"max_grad_norm": 2.0, "lr_scale": {"a": 1.0, "b": 0.5, "head": 2.0}}
    tx = jk.lazy_rows(RULES[name](RATE, backend=backend, **options), catch_up=TABLES)
    params, state = caught_up(tx, *train(tx, start(), GRADS, step))
    expected, dense_state = train(RULES[name](RATE, **options), start(), DENSE_GRADS)
    assert_follows(params, expected, start())
    assert_close(state.inner_state, dense_state, 2e-5)
    assert state.steps == len(GRADS)
    assert name == "adagrad" or state.history.shape[-1] < len(GRADS) / 4  # The ring has wrapped.


@functools.cache
def programs(name):
    # A drawn gradient may come near eps, where Adam's error has a bound of its own below.
    options = {"skip_nonfinite": True} | ({"eps": 1e-9} if name in ("adamw", "lamb") else {})
    dense = RULES[name](RATE, **options)
    tx = jk.lazy_rows(RULES[name](RATE, **options, backend=NATIVE), catch_up=TABLES)
    functions = (jk.step, tx), (jk.catch_up, tx), (jk.step, dense)
    return tx, dense, *(jax.jit(functools.partial(*pair)) for pair in functions)


ids = st.lists(st.integers(-1, ROWS - 1), min_size=4, max_size=4)
events = st.tuples(st.sampled_from(["step", "skip", "nan", "some", "all"]), ids | st.just([]))


@pytest.mark.quick_only("lamb|momentum")
@each_rule
@settings(max_examples=12)
@given(events=st.lists(events | st.tuples(st.just("step"), ids), min_size=8, max_size=30))
def test_any_course_of_training_follows_the_dense_optimizer(name, events):
    tx, dense, step, catch_up, dense_step = programs(name)
    first = params = expected = start()
    state, dense_state = tx.init(params), dense.init(params)
    for seed, (kind, listed) in enumerate(events):
        grads = gradient(listed, seed)
        if kind in ("some", "all"):
            rows = {"a": grads["a"].ids, "b": grads["b"].ids, "head": None}
            params, state = catch_up(state, params, rows if kind == "some" else None)
            current = [i for i in listed if i >= 0] if kind == "some" else range(ROWS)
            assert_close(*(np.asarray(x["a"])[list(current)] for x in (params, expected)), 1e-5)
            continue
        if kind == "step":
            params, state = catch_up(state, params, rows_of(grads))
        grads["head"] *= np.nan if kind == "nan" else 1
        before = params, state[:-1]
        params, state = step(grads, state, params, skip_update=kind == "skip")
        expected, dense_state = dense_step(
            densified(grads), dense_state, expected, skip_update=kind == "skip"
        )
        if kind != "step":
            assert_same_bits((params, state[:-1]), before)
    params, state = catch_up(state, params, None)
    for key in first:
        np.testing.assert_allclose(params[key], expected[key], rtol=0, atol=5e-6)
    assert_close(state.inner_state, dense_state, 2e-5)


@pytest.mark.parametrize(("b2", "bound"), [(0.999, 1e-3), (0.95, 4e-3), (0.9, 2e-2)])
def test_adam_s_error_where_it_is_worst(b2, bound):
    """The parts of Adam's direction are inexact only where the root of v is near eps."""
    dense = jk.adamw(RATE, b2=b2, eps=0.2)
    tx = jk.lazy_rows(dense, catch_up=TABLES)
    params = caught_up(tx, *train(tx, start(), GRADS))[0]["a"]
    expected = train(dense, start(), DENSE_GRADS)[0]["a"]
    error = np.linalg.norm(params - expected) / np.linalg.norm(expected - start()["a"])
    assert 1e-6 < error < bound


def loss(params, ids, targets):
    scores = jnp.tanh(params["a"][ids]) @ params["head"] + params["b"][ids // 2]
    return ((scores - targets) ** 2).mean()


def fit(tx, params, steps, own=None, step=jk.step):
    """The loop of the manual, or with `own=False` the dense one."""

    def one(carry, key):
        params, state = carry
        ids = jax.random.randint(key, (4,), 0, ROWS - 8)
        batch = ids, jnp.sin(ids.astype(jnp.float32))
        if own is False:
            return step(tx, jax.grad(loss)(params, *batch), state, params), None
        rows = jk.touched_rows(loss, TABLES)(params, *batch)
        params, state = jk.catch_up(own or tx, state, params, rows)
        return step(
            tx, jk.sparse_value_and_grad(loss, TABLES)(params, *batch)[1], state, params
        ), None

    keys = jax.random.split(jax.random.key(0), steps)
    params, state = jax.jit(lambda *carry: jax.lax.scan(one, carry, keys)[0])(
        params, tx.init(params)
    )
    return (params, state) if own is False else caught_up(own or tx, params, state)


@pytest.mark.quick_only("native-lamb")
@pytest.mark.parametrize("name", ["momentum", "adamw", "lamb"])
@each_backend
def test_a_loss_sees_the_dense_optimizer_s_rows(name, backend):
    dense = RULES[name](RATE, backend=backend)
    params, _ = fit(jk.lazy_rows(dense, catch_up=TABLES), start(), 100)
    assert_follows(params, fit(dense, start(), 100, own=False)[0], start(), 1e-3)


@pytest.mark.slow
@pytest.mark.stock_xla
@pytest.mark.skipif(IS_EMULATED, reason="it takes ten minutes there")
@pytest.mark.parametrize("name", ["momentum", "adamw", "lamb"])
def test_no_drift_in_100_000_steps(name):
    """Some rows are busy, some are seen once, and the rest are idle throughout."""
    steps, rows = 100_000, 200
    rate = optax.warmup_cosine_decay_schedule(0.0, 1e-3, 1000, steps)
    dense = RULES[name](rate, weight_decay=0.01)
    first = start(rows=rows)["a"]

    def run(tx, form):
        def one(t, carry):
            key = jax.random.key(t)
            once = jnp.where(t % 1000 == 7, 20 + t // 1000, -1)
            ids = jnp.append(jax.random.randint(key, (3,), 0, 20), once)
            grad = jk.RowSparse(ids, jax.random.normal(key, (4, WIDTH)) + 0.01, rows)
            if tx is not dense:
                carry = jk.catch_up(tx, carry[1], carry[0], ids)
            return jk.step(tx, form(grad), carry[1], carry[0])

        return jax.lax.fori_loop(0, steps, one, (first, tx.init(first)))

    tx = jk.lazy_rows(dense, catch_up=True)
    table, expected = caught_up(tx, *run(tx, lambda g: g))[0], run(dense, densified)[0]
    for part in (slice(20), slice(20, 120), slice(120, None)):
        distance = np.linalg.norm((table - expected)[part])
        assert distance < 1e-3 * np.linalg.norm((expected - first)[part])


def bare(tx):
    return tx


@pytest.mark.quick_only("step-(bare|inside)|apply-both-(native|auto)")
@each_backend
@pytest.mark.parametrize(
    ("around", "inside"),
    [
        (bare, bare),
        (jk.mixed_precision, bare),
        (lambda tx: jk.skip_together(jk.mixed_precision(tx)), bare),
        (bare, lambda tx: jk.mixed_precision(jk.skip_together(tx))),
    ],
    ids=["bare", "mixed", "both", "inside"],
)
@each_road
def test_16_bit_tables_and_wrappers(backend, around, inside, step):
    dense, first = RULES["lamb"](RATE, backend=backend), start(jnp.bfloat16)
    tx = around(jk.lazy_rows(inside(dense), catch_up=TABLES))
    params, state = train(tx, first, GRADS[:20], step)
    rows = {"a": np.arange(0, ROWS, 2), "b": None, "head": None}
    params, state = caught_up(tx, *caught_up(tx, params, state, rows))
    expected = train(dense, optax.tree.cast(first, jnp.float32), DENSE_GRADS[:20])[0]
    masters = jk.master_params(state, params)
    assert_follows(masters, expected, first)
    assert_same_bits(params, optax.tree.cast(masters, jnp.bfloat16))


@pytest.mark.quick_only("lamb")
@pytest.mark.parametrize("name", ["centered", "lamb"])
def test_six_bytes_round_alike_on_each_back_end_and_without_bias(name):
    narrow = {"state_dtype": jnp.bfloat16, "master_weights": False, "stochastic_rounding": True}
    first, results = start(jnp.bfloat16), []
    for backend in ("xla", NATIVE):
        tx = jk.lazy_rows(RULES[name](RATE, backend=backend, **narrow), catch_up=TABLES)
        results.append(np.float32(caught_up(tx, *train(tx, first, GRADS))[0]["a"]))
    assert (results[0] == results[1]).mean() > 0.95
    expected = train(RULES[name](RATE), optax.tree.cast(first, jnp.float32), DENSE_GRADS)[0]["a"]
    moved = np.linalg.norm(expected - np.float32(first["a"]))
    assert np.linalg.norm(results[1] - expected) < 0.05 * moved


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_it_finds_its_state_in_a_partition(dtype):
    labels = {"a": "lamb", "b": "other lamb", "head": "adam"}

    def build(a, b):
        groups = {"lamb": a, "other lamb": b, "adam": optax.adam(0.01)}
        return jk.mixed_precision(optax.partition(groups, labels))

    dense = RULES["lamb"](RATE), RULES["lamb"](0.01, b1=0.5)
    lazy = [
        jk.lazy_rows(tx, catch_up={key: key == name for key in labels})
        for tx, name in zip(dense, "ab", strict=True)
    ]
    params, state = train(build(*lazy), start(dtype), GRADS[:20], own=lazy)
    for own in lazy:
        params, state = caught_up(own, params, state)
    expected = jk.master_params(*train(build(*dense), start(dtype), DENSE_GRADS[:20])[::-1])
    assert_follows(jk.master_params(state, params), expected, start(dtype))
    with pytest.raises(ValueError, match=r"2 states.*only its own tables"):
        jk.catch_up(jk.lazy_rows(dense[0], catch_up=True), state, params)


def test_a_checkpoint_in_mid_run_needs_no_catching_up():
    tx = jk.lazy_rows(RULES["lamb"](RATE), catch_up=TABLES)
    saved = serialization.to_bytes(train(tx, start(), GRADS[:15]))
    params, state = serialization.from_bytes((start(), tx.init(start())), saved)
    assert_close(jk.catch_up(tx, state, params), caught_up(tx, *train(tx, start(), GRADS[:15])))
    assert_same_bits(train(tx, params, GRADS[15:30], state=state), train(tx, start(), GRADS[:30]))


def test_a_dense_run_continues_with_catch_up_and_back_and_a_table_can_be_edited():
    dense = RULES["lamb"](RATE)
    tx = jk.lazy_rows(dense, catch_up=TABLES)
    params, dense_state = train(dense, start(), DENSE_GRADS[:15])
    params["a"] *= 3
    _, state = caught_up(tx, params, tx.init(start())._replace(inner_state=dense_state))
    ours, state = caught_up(tx, *train(tx, params, GRADS[15:30], state=state))
    expected = train(dense, params, DENSE_GRADS[15:30], state=dense_state)
    assert_close((ours, state.inner_state), expected, 1e-5)


@pytest.mark.quick_only("step-(native|auto)|apply-xla")
@each_backend
@each_road
def test_tables_that_are_lazy_frozen_or_given_a_dense_gradient(backend, step):
    dense = RULES["lamb"](RATE, backend=backend, lr_scale={"a": 1.0, "b": 1.0, "head": 0.0})
    first = start() | {"head": jnp.array([-0.0, 1, 2])}
    tx = jk.lazy_rows(dense, catch_up={"a": True, "b": False, "head": True})
    grads = [g | {"a": g["a"].to_dense()} for g in GRADS[:10]]
    params, _ = caught_up(tx, *train(tx, first, grads, step, rows=lambda _: None))
    assert_follows(params["a"], train(dense, first, DENSE_GRADS[:10])[0]["a"], first["a"])
    assert_close(params["b"], train(jk.lazy_rows(dense), first, grads)[0]["b"])
    assert_same_bits(params["head"], first["head"])


@pytest.mark.slow
def test_other_dtypes_in_one_tree(x64):
    first = start(jnp.float64)
    first["b"] = first["b"].astype(jnp.float32)
    first["c"] = first["a"].astype(jnp.complex64) * (1 + 1j)
    grads = [g | {"c": g["a"] * 1j} for g in GRADS[:20]]
    dense = RULES["lamb"](RATE)
    tx = jk.lazy_rows(dense, catch_up=TABLES | {"c": True})
    params, _ = caught_up(tx, *train(tx, first, grads))
    assert_follows(params, train(dense, first, list(map(densified, grads)))[0], first)


@pytest.mark.slow
def test_more_tables_than_one_call_takes():
    first = [jnp.full((12, 2), 1.0 + k) for k in range(70)]
    grads = [[jk.RowSparse([(t + k) % 12], np.ones((1, 2)), 12) for k in range(70)] for t in (0, 1)]
    dense = RULES["lamb"](0.1, backend=NATIVE)
    tx = jk.lazy_rows(dense, catch_up=True)
    params, _ = caught_up(tx, *train(tx, first, grads))
    assert_close(params, train(dense, first, list(map(densified, grads)))[0])


@pytest.mark.slow
def test_vmap_grad_and_injected_rates():
    def result(rate, lazy):
        tx = RULES["lamb"](rate)
        tx = jk.lazy_rows(tx, catch_up=True) if lazy else tx
        grads = [g["a"] for g in (GRADS if lazy else DENSE_GRADS)[:6]]
        table, state = train(tx, start()["a"], grads)
        return jnp.sin(jk.catch_up(tx, state, table)[0] if lazy else table).sum()

    rates = jnp.array([0.01, 0.1])
    ours, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(functools.partial(result, lazy=lazy))))(rates)
        for lazy in (True, False)
    )
    assert_close(ours, expected, 1e-4)

    def make(learning_rate):
        return jk.lazy_rows(RULES["adamw"](learning_rate), catch_up=TABLES)

    tx = optax.inject_hyperparams(make)(RATE)
    injected = train(tx, start(), GRADS[:10], update_and_apply, own=[make(0.0)])
    expected = train(RULES["adamw"](RATE), start(), DENSE_GRADS[:10])[0]
    assert_follows(caught_up(make(0.0), *injected)[0], expected, start())


@pytest.mark.stock_xla
@each_backend
def test_a_step_costs_the_batch_and_8_bytes_a_row(backend):
    tx = jk.skip_together(jk.lazy_rows(RULES["lamb"](RATE, backend=backend), catch_up=True))

    def step(table, state, ids):
        def loss(table):
            return jnp.sin(table[ids]).sum()

        table, state = jk.catch_up(tx, state, table, jk.touched_rows(loss, True)(table))
        return jk.step(tx, jk.sparse_value_and_grad(loss, True)(table)[1], state, table)

    table = jax.ShapeDtypeStruct((1_000_000, 64), "float32")
    state = jax.eval_shape(tx.init, table)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(table, state, np.arange(512)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3e6
    assert sum(4 * x.size for x in jax.tree.leaves(state.inner_state[:-1])) < 4.2 * len(table)


@pytest.mark.parametrize("rows", [1, 11, 100, 5000])
def test_the_state_of_a_small_table(rows):
    state = jk.lazy_rows(jk.adamw(0.1), catch_up=True).init(jnp.ones((rows, 2)))
    assert state.row_steps.nbytes + state.history.nbytes <= max(8 * rows, 48)


def test_rows_as_users_bring_them():
    tx = jk.lazy_rows(RULES["momentum"](0.1), catch_up=TABLES)
    params, state = train(tx, start(), GRADS[:3])
    expected = jk.catch_up(tx, state, params, {"a": jnp.array([3, 50]), "b": None, "head": None})
    assert (np.asarray(expected[0]["a"] != params["a"]).any(1).nonzero()[0] == [3, 50]).all()
    for ids in ([50, 3, 3, -1], np.array([[3], [50]], np.int64), np.uint8([3, 50, ROWS])):
        assert_same_bits(
            jk.catch_up(tx, state, params, {"a": ids, "b": [], "head": None}), expected
        )
    rows = {"a": jnp.array([3, 50, ROWS + 7, -9, 2**31 - 1]), "b": None, "head": None}
    assert_close(caught_up(tx, params, state, rows), expected)


@pytest.mark.parametrize(
    ("inner", "mask", "error", "message"),
    [
        (optax.adam(0.1), TABLES, TypeError, "through a chain, as optax's.*jk.adamw"),
        (jk.skip_together(optax.adam(0.1)), TABLES, TypeError, "jk.adamw"),
        (jk.lamb(0.1, per_slice_mask=True), TABLES, ValueError, r"\['a'\].*per_slice_mask"),
        (jk.rmsprop(0.1, weight_decay=0.1), TABLES, ValueError, "rmsprop.*weight_decay_mask"),
        (jk.adagrad(0.1, weight_decay=0.1), TABLES, ValueError, "adagrad.*weight_decay_mask"),
        (jk.adamw(0.1, 0.95, 0.9), TABLES, ValueError, "b2 at least b1"),
        (jk.adamw(0.1), False, ValueError, "marks no leaf"),
        (jk.adamw(0.1), {"table": True}, ValueError, r"catch_up\['table'\] has no leaf"),
        (jk.adamw(0.1), "a", TypeError, "True or False"),
    ],
)
def test_what_cannot_catch_up(inner, mask, error, message):
    with pytest.raises(error, match=message):
        jk.lazy_rows(inner, catch_up=mask).init(start())


def test_a_table_that_the_mask_forgot_is_named():
    def loss(params):
        return params["a"][jnp.arange(2)].sum() + params["b"][jnp.arange(2)].sum()

    tx, params = jk.lazy_rows(jk.adamw(0.1), catch_up=TABLES | {"b": False}), start()
    with pytest.raises(ValueError, match=r"does not mark params\['b'\].*Mark it"):
        jk.catch_up(tx, tx.init(params), params, jk.touched_rows(loss, TABLES)(params))


def test_wrong_calls():
    tx, params = jk.lazy_rows(jk.lamb(0.1), catch_up=TABLES), start()
    state, none = tx.init(params), dict.fromkeys(params)
    for other in (optax.chain(tx), jk.lazy_rows(jk.lamb(0.1)), jk.lamb(0.1), state):
        with pytest.raises(TypeError, match="pass the lazy_rows transformation itself"):
            jk.catch_up(other, state, params)
    with pytest.raises(TypeError, match="The order is"):
        jk.catch_up(tx, params, state)
    with pytest.raises(TypeError, match=r"rows\['a'\].*integers"):
        jk.catch_up(tx, state, params, none | {"a": np.ones(2)})
    with pytest.raises(ValueError, match=r"rows\['a'\].*outside a table of 60"):
        jk.catch_up(tx, state, params, none | {"a": [61]})
    with pytest.raises(ValueError, match="structure of params"):
        jk.catch_up(tx, state, params, np.arange(3))
    with pytest.raises(ValueError, match="structure of those"):
        jk.catch_up(tx, state, params["a"])
    with pytest.raises(ValueError, match="scalar"):
        jk.lazy_rows(jk.lamb(0.1), catch_up=True).init(1.0)
    with pytest.raises(ValueError, match="same catch_up mask"):
        jk.step(jk.lazy_rows(jk.lamb(0.1), catch_up=True), GRADS[0], state, params)
    with pytest.raises(TypeError, match="too coarse"):
        jk.step(tx, GRADS[0], state._replace(history=state.history.astype("bfloat16")), params)
    with pytest.raises(TypeError, match="must be the CatchUpState"):
        jk.step(tx, GRADS[0], state.inner_state, params)
