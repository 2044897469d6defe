"""8-bit state and integer masters give float32's result, in every kind of step."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from support import (
    FIVE_BYTES,
    IS_EMULATED,
    assert_same_bits,
    each_backend,
    each_factory,
    each_road,
    needs_native,
    run,
    update_and_apply,
)

import jaxopt_kernels as jk

pytestmark = pytest.mark.stock_xla

SHAPES = {"bias": (5,), "conv": (6, 4, 3, 3), "ragged": (8, 40), "w": (16, 64)}
CENTERED = functools.partial(jk.rmsprop, centered=True, momentum=0.9)
RULES = {
    "momentum": jk.momentum,
    "centered": CENTERED,
    "adagrad": jk.adagrad,
    "adamw": jk.adamw,
    "lamb": jk.lamb,
}
each_rule = pytest.mark.parametrize("make", RULES.values(), ids=RULES)


def tree(seed, scale=1.0, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {k: jnp.asarray(scale * rng.normal(size=s), jnp.bfloat16) for k, s in shapes.items()}


def flat(tree):
    return np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(tree)])


def distance(ours, expected, start):
    """Of the exact weights, over how far the expected ones have moved."""
    ours, expected = (flat(jk.master_params(state, params)) for params, state in (ours, expected))
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected - flat(start))


@pytest.mark.quick_only("native-step|xla-update_and_apply-(centered|lamb)")
@each_rule
@each_road
@each_backend
def test_it_follows_float32(make, step, backend):
    make = functools.partial(make, 0.01, weight_decay=0.01, max_grad_norm=20.0)
    start, grads = tree(0, 0.1), [tree(i) for i in range(1, 41)]
    ours = run(make(backend=backend, **FIVE_BYTES), start, grads, step)
    assert 0.001 < distance(ours, run(make(), start, grads, jk.step), start) < 0.035
    chex.assert_trees_all_equal_shapes_and_dtypes(ours[1], make(**FIVE_BYTES).init(start))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 14),
        ({"master_dtype": jnp.int16}, 12),
        (FIVE_BYTES, 5.125),
        ({"state_dtype": jnp.int8, "master_weights": False}, 4.125),
    ],
)
@pytest.mark.parametrize("make", [jk.adamw, jk.lamb])
def test_its_size(make, options, size):
    params = jnp.ones((3, 10, 96), jnp.bfloat16)
    arrays = jax.tree.leaves((params, make(0.1, **options).init(params)))
    assert sum(x.nbytes for x in arrays if x.ndim > 1) == size * params.size


@pytest.mark.parametrize(
    ("shape", "ranges"),
    [
        ((3, 4, 64), (3, 4, 2)),
        ((3, 4, 65), (3, 4, 1, 3)),
        ((3, 8), (3, 1, 1)),
        ((8, 64, 3, 3), (8, 1, 1, 1, 18)),
        ((0, 32), (0, 1)),
        ((1000, 7), None),
        ((1000,), None),
        ((), None),
    ],
)
def test_where_the_blocks_lie(shape, ranges):
    mu = jk.adamw(0.1, state_dtype=jnp.int8).init(jnp.ones(shape)).mu
    assert getattr(mu.ranges, "shape", None) == ranges
    assert (mu.codes.shape, mu.codes.dtype) == (shape, jnp.int8 if ranges else jnp.float32)


@needs_native
@pytest.mark.kernels
@pytest.mark.parametrize("make", [jk.adamw, jk.lamb])
def test_a_kernel_writes_no_wide_copy(make):
    tx = make(0.1, max_grad_norm=1.0, skip_nonfinite=True, backend="native", **FIVE_BYTES)
    params = [jax.ShapeDtypeStruct((1024, n), jnp.bfloat16) for n in (1024, 1000)]
    step = jax.jit(functools.partial(jk.step, tx), donate_argnums=(1, 2))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10_000


def steps_of(tx, gradient, count, shape=(8, 32)):
    """Each step's change, from float32 weights of 0. `gradient` is given the step and noise."""

    def step(state, t):
        grads = gradient(t, jax.random.normal(jax.random.key(t), shape))
        params, state = jk.step(tx, grads, state, jnp.zeros(shape))
        return state, params

    return np.float64(jax.lax.scan(step, tx.init(jnp.zeros(shape)), jnp.arange(count))[1])


IS_FIRST = np.arange(32)[None] == 0
HARD_GRADIENTS = {
    "tiny": lambda t, noise: 1e-7 * noise,
    "huge": lambda t, noise: 1e6 * noise,
    "100 times larger": lambda t, noise: noise * np.where(IS_FIRST, 100, 1),
    "10,000 times larger": lambda t, noise: noise * np.where(IS_FIRST, 1e4, 1),
    "a spike": lambda t, noise: noise * jnp.where(IS_FIRST & (t == 100), 1e4, 1),
    "one is 0": lambda t, noise: noise * ~IS_FIRST,
}


@pytest.mark.quick_only("native-(adamw|momentum-10,|adagrad-a spike)|xla-adamw-10,")
@pytest.mark.parametrize("gradient", HARD_GRADIENTS.values(), ids=HARD_GRADIENTS)
@pytest.mark.parametrize("name", ["adamw", "momentum", "adagrad", "centered"])
@each_backend
def test_hard_gradients_give_no_long_step(backend, name, gradient):
    ours, expected = (
        steps_of(RULES[name](1.0, backend=backend, state_dtype=x), gradient, 300)[..., 1:]
        for x in (jnp.int8, None)
    )
    assert abs(ours).max() < 1.6 * abs(expected).max()
    error = np.linalg.norm((ours - expected).sum(0)) / np.linalg.norm(expected.sum(0))
    assert error < (0.15 if name in ("adamw", "adagrad") else 0.3)


@each_backend
def test_a_gradient_that_falls_tenfold_gets_its_step_back(backend):
    def gradient(t, noise):
        return jnp.where(IS_FIRST & (t >= 500), 0.1, 1 + 0 * noise)

    tx = jk.adamw(1.0, state_dtype=jnp.int8, backend=backend)
    late = steps_of(tx, gradient, 8000)[-1000:]
    assert -late[..., 0].mean() == pytest.approx(0.98, abs=0.04)
    assert -late[..., 1:].mean() == pytest.approx(1, abs=0.01)


@pytest.mark.skipif(IS_EMULATED, reason="it takes minutes there")
@pytest.mark.quick_only("native")
@pytest.mark.parametrize("make", [jk.adamw, jk.adagrad, jk.momentum])
@each_backend
def test_100_000_steps_neither_stall_nor_drift(backend, make):
    def gradient(t, noise):
        return (noise + 0.3) * np.geomspace(1, 100, 32, dtype="f")[None]

    ours, expected = (
        steps_of(make(1.0, state_dtype=x, backend=backend), gradient, 100_000, (2, 32))
        for x in (jnp.int8, None)
    )
    for part in (slice(None), slice(-10_000, None)):
        ratios = ours[part].sum(0) / expected[part].sum(0)
        assert ratios.mean() == pytest.approx(1, abs=0.05 if make is jk.adagrad else 0.02)
        assert abs(ratios - 1).max() < (0.4 if make is jk.adagrad else 0.1)


@pytest.mark.quick_only("native-(adamw|centered)-nan|xla-adamw-inf")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@each_rule
@each_backend
def test_one_nonfinite_element_is_skipped_or_shows_as_nan(backend, make, bad):
    start, good = tree(0)["w"], tree(1)["w"]
    spoiled, make = good.at[2, 40].set(bad), functools.partial(make, 0.1, backend=backend)
    tx = make(skip_nonfinite=True, **FIVE_BYTES)
    params, state = run(tx, start, [good, spoiled, good], jk.step)
    assert state.skipped == 1
    clean = run(tx, start, [good, good], jk.step)
    assert_same_bits((params, state._replace(skipped=np.int32(0))), clean)

    tx = make(**FIVE_BYTES)
    params, clean = (
        np.float32(run(tx, start, [good, x, good], jk.step)[0]) for x in (spoiled, good)
    )
    assert np.isnan(params[2, 32:]).all()
    if make.func is not jk.lamb:  # Its ratio joins the elements.
        params[2, 32:] = clean[2, 32:]
        assert_same_bits(params, clean)


@each_backend
def test_a_rate_of_0_keeps_the_bits_of_the_weights(backend):
    tx = jk.adamw(0.1, lr_scale=np.array([0.0, 1.0]), backend=backend, **FIVE_BYTES)
    start = tree(0)["w"].reshape(2, 8, 64)
    params, state = run(tx, start, [start], jk.step)
    assert (params[0] == start[0]).all() and not state.master[0].any() and state.master[1].any()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make, **x: optax.chain(optax.clip_by_global_norm(9.0), make(**x), optax.scale(0.1)),
        lambda make, **x: optax.chain(jk.clip_by_global_norm(9.0), make(**x)),
        lambda make, **x: optax.MultiSteps(make(**x), 2),
        lambda make, **x: jk.skip_together(make(skip_nonfinite=True, **x)),
        lambda make, state_dtype=None, **x: jk.mixed_precision(make(state_dtype=state_dtype), **x),
        lambda make, state_dtype=None, **x: jk.mixed_precision(optax.adam(1e-3), **x),
        lambda make, **x: jk.partition(
            {"a": make(**x), "b": make()}, {"bias": "a", "conv": "b", "ragged": "a", "w": "a"}
        ),
        lambda make, **x: optax.inject_hyperparams(
            jk.adamw, ("state_dtype", "master_dtype"), jnp.float32
        )(1e-3, **x),
    ],
    ids=["scaled", "clipped", "steps", "together", "mixed", "optax's", "partition", "injected"],
)
def test_inside_other_transformations(wrap):
    start, grads = tree(0, 0.1), [tree(i) for i in range(1, 9)]
    ours, expected = (
        run(wrap(functools.partial(jk.adamw, 1e-3), **x), start, grads, jk.step)
        for x in (FIVE_BYTES, {})
    )
    assert jnp.int8 in [x.dtype for x in jax.tree.leaves(ours[1])]
    assert distance(ours, expected, start) < 0.03


def test_leaves_of_every_dtype(x64):
    values = np.random.default_rng(0).normal(size=(2, 4, 32))
    dtypes = jnp.float16, jnp.float32, jnp.float64, jnp.complex64
    start, grads = ([jnp.asarray(x, dtype) for dtype in dtypes] for x in values)
    (ours, state), (expected, _) = (
        run(jk.adamw(0.1, state_dtype=x), start, [grads] * 3, jk.step) for x in (jnp.int8, None)
    )
    assert [x.dtype.name for x in state.nu.codes] == ["uint8"] * 3 + ["float32"]
    for x, y in zip(ours, expected, strict=True):
        assert x.dtype == y.dtype and abs(x - y).max() < 0.005


def test_under_vmap():
    start, grads = tree(0, 0.1), [tree(1), tree(2)]

    def trained(seed):
        return run(jk.momentum(0.5, 0.5, seed=seed, **FIVE_BYTES), start, grads, jk.step)[1].trace

    stacked = jax.vmap(trained)(jnp.arange(2))
    assert_same_bits(jax.tree.map(lambda x: x[1], stacked), trained(1))
    assert (stacked.codes["w"][0] != stacked.codes["w"][1]).any()


@pytest.mark.parametrize(
    "restore",
    [
        lambda x, _: pickle.loads(pickle.dumps(x)),
        lambda x, target: serialization.from_bytes(target, serialization.to_bytes(x)),
    ],
    ids=["pickle", "flax"],
)
def test_a_checkpoint_resumes_bit_for_bit(restore):
    tx, start, grads = jk.lamb(0.1, **FIVE_BYTES), tree(0), [tree(i) for i in range(1, 5)]
    params, state = restore(run(tx, start, grads[:3], jk.step), (start, tx.init(start)))
    resumed = jax.jit(functools.partial(jk.step, tx))(grads[3], state, params)
    assert_same_bits(resumed, run(tx, start, grads, jk.step))


def sparse_steps(tx, table, step, count=30, catches_up=False):
    rng = np.random.default_rng(0)

    @jax.jit
    def one(table, state, ids, values):
        if catches_up:
            table, state = jk.catch_up(tx, state, table, ids)
        return step(tx, jk.RowSparse(ids, values, len(table)), state, table)

    state = tx.init(table)
    for _ in range(count):
        values = np.float32(rng.normal(size=(8, *table.shape[1:])))
        table, state = one(table, state, rng.integers(len(table) - 1, size=8), values)
    return jk.catch_up(tx, state, table) if catches_up else (table, state)


@pytest.mark.quick_only("native-step-.*-40|xla-update_and_apply-adamw-64")
@pytest.mark.parametrize("width", [40, 64, 550])
@each_rule
@each_road
@each_backend
def test_a_table_that_catches_up_follows_dense_float32(backend, step, make, width):
    start = tree(0, 0.1, {"table": (60, width)})["table"]
    tx = jk.lazy_rows(make(0.01, backend=backend, **FIVE_BYTES), catch_up=True)
    ours = sparse_steps(tx, start, step, catches_up=True)
    assert distance(ours, sparse_steps(make(0.01), start, jk.step), start) < 0.035


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        jk.lazy_rows,
        lambda tx: jk.lazy_rows(optax.chain(optax.clip(5.0), tx)),
    ],
    ids=["exact", "lazy", "lazy chain"],
)
@each_backend
def test_other_sparse_steps(backend, wrap):
    start = tree(0, 0.1, {"table": (60, 40)})["table"]
    ours, expected = (
        sparse_steps(wrap(jk.adamw(0.01, weight_decay=0, **x)), start, jk.step)
        for x in (FIVE_BYTES | {"backend": backend}, {})
    )
    assert distance(ours, expected, start) < 0.03
    assert_same_bits(ours[0][-1], start[-1])


def test_catching_up_inside_mixed_precision_and_by_row():
    start = tree(0, 0.1, {"table": (60, 40)})["table"]
    inner = jk.lazy_rows(jk.adamw(0.01, state_dtype=jnp.int8), catch_up=True)
    tx = jk.mixed_precision(inner, master_dtype=jnp.int8)
    ours = sparse_steps(tx, start, jk.step, catches_up=True)
    assert distance(ours, sparse_steps(jk.adamw(0.01), start, jk.step), start) < 0.03
    with pytest.raises(ValueError, match="have not caught up"):
        jk.master_params(*jk.step(tx, jk.RowSparse([0], start[:1], 60), ours[1], ours[0])[::-1])

    ours, expected = (
        sparse_steps(jk.lazy_rows(jk.adagrad(0.01, rowwise_mask=True, **x)), start, jk.step)
        for x in (FIVE_BYTES, {})
    )
    assert distance(ours, expected, start) < 0.001


@each_factory
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_dtype": jnp.int4}, "must be None, int8, bfloat16, float32 or float64, got int4"),
        ({"state_dtype": jnp.uint8}, "must be None, int8, bfloat16"),
        ({"state_dtype": jnp.float8_e4m3fn}, "must be None, int8, bfloat16"),
        ({"master_dtype": jnp.bfloat16}, "must be None, int8, int16 or float32, got bfloat16"),
        ({"master_dtype": jnp.int8, "master_weights": False}, "Leave one of them out"),
        ({"master_dtype": "int8", "stochastic_rounding": False}, "master_dtype=int8 needs stoch"),
        ({"state_dtype": np.int8, "stochastic_rounding": False}, "state_dtype=int8 needs stoch"),
    ],
)
def test_options_that_cannot_serve(factory, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        factory(0.1, **options)


def test_other_refusals():
    params, small, wide = tree(0), jk.adamw(0.1, **FIVE_BYTES), jk.adamw(0.1)
    with pytest.raises(TypeError, match=r"params\['x'\] is float16.*serves only bfloat16"):
        small.init(params | {"x": jnp.float16(1)})
    for old, new in [(small, wide), (wide, small), (wide, jk.adamw(0.1, state_dtype=jnp.int8))]:
        with pytest.raises(ValueError, match=r"jk\.convert_storage\(tx, state, params\)"):
            update_and_apply(new, params, old.init(params), params)
    with pytest.raises(TypeError, match="int8 cannot be differentiated"):
        jax.jvp(lambda g: jk.step(small, g, small.init(params), params)[0], [params], [params])
