"""The optimizers' kernels against XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from native_workload import SIZES
from support import (
    assert_close,
    assert_same_bits,
    minus,
    needs_native,
    run,
    update_and_apply,
)

import jaxopt_kernels as jk
from jaxopt_kernels._src.rows import operations as row_ops
from jaxopt_kernels._src.rows.terms import RowTerms

pytestmark = [needs_native, pytest.mark.kernels]
each_half = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
SOME = [i % 3 > 0 for i in range(len(SIZES))]
DECAY = {"weight_decay": 0.1, "weight_decay_mask": SOME}
SIX_BYTES = {"master_weights": False, "state_dtype": jnp.bfloat16}
RULES = {
    "momentum": functools.partial(jk.momentum, batch_size=3, dampening=0.25, **DECAY),
    "nesterov": functools.partial(jk.momentum, nesterov=True, lr_in_momentum=False),
    "rmsprop": functools.partial(jk.rmsprop, eps=0.5, initial_scale=1.0, **DECAY),
    "centered": functools.partial(jk.rmsprop, eps=0.5, centered=True, eps_in_sqrt=False),
    "three_slots": functools.partial(jk.rmsprop, eps=0.5, centered=True, momentum=0.5, **DECAY),
    "adagrad": functools.partial(jk.adagrad, eps=0.5, eps_in_sqrt=False, **DECAY),
    "adamw": functools.partial(
        jk.adamw,
        eps=0.1,
        max_grad_norm=30.0,
        lr_scale=[i % 4 / 2 for i in range(len(SIZES))],
        **DECAY,
    ),
    "lamb": functools.partial(
        jk.lamb, trust_ratio_mask=SOME[::-1], min_trust_ratio=0.9, max_trust_ratio=1.1, **DECAY
    ),
}


@pytest.mark.quick_only("float32.*(nesterov|three_slots|adagrad|adamw)|lamb")
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-6), (np.float64, 1e-13)])
def test_agrees_with_xla(x64, rule, dtype, tolerance):
    rng = np.random.default_rng(0)
    start, *grads = ([rng.normal(size=n).astype(dtype) for n in SIZES] for _ in range(3))
    schedule = optax.linear_schedule(0.5, 0.25, 2)
    expected, expected_state = run(RULES[rule](schedule, backend="xla"), start, grads)
    for step in (jk.step, update_and_apply):
        params, state = run(RULES[rule](schedule, backend="native"), start, grads, step)
        assert_close(minus(params, start), minus(expected, start), tolerance)
        for field, value in state._asdict().items():
            bound = 5e-6 if field == "trust_ratio" else tolerance
            assert_close(value, getattr(expected_state, field), bound)


def every_number(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def assert_same_numbers(actual, expected):
    """XLA flushes float32 subnormals, and a NaN's bits mean nothing."""
    a, b = (np.where(abs(x) < 2e-38, 0, x) for x in map(np.float32, (actual, expected)))
    np.testing.assert_array_equal(a, b)


@each_half
@np.errstate(all="ignore")
def test_every_16_bit_number_is_read_exactly(dtype):
    tx, zeros = jk.momentum(1.0, 0.0, backend="native"), jnp.zeros(2**16)
    assert_same_numbers(-run(tx, zeros, [every_number(dtype)], jk.step)[0], every_number(dtype))


@each_half
@np.errstate(all="ignore")
def test_masters_round_to_nearest_even_at_every_boundary(dtype):
    numbers = np.float64(every_number(dtype))
    beyond = np.where(np.isinf(numbers), np.sign(numbers) * 2.0 ** jnp.finfo(dtype).maxexp, numbers)
    ties = np.float32((beyond[:-1] + beyond[1:]) / 2)
    goals = np.concatenate([np.nextafter(ties, np.float32(way)) for way in (ties, -np.inf, np.inf)])
    goals = np.append(goals[~(abs(goals) < 2e-38)], np.float32([np.inf, -np.inf, 3e38, 1e-30]))
    tx = jk.momentum(1.0, 0.0, backend="native")
    params, state = run(tx, jnp.zeros(len(goals), dtype), [-goals], jk.step)
    assert_same_numbers(state.master, goals)
    assert_same_numbers(params, goals.astype(dtype))


@each_half
@pytest.mark.parametrize("master_weights", [True, False])
def test_16_bit_steps_have_xla_s_bits_where_the_arithmetic_is_exact(dtype, master_weights):
    rng = np.random.default_rng(0)
    start, grads = ([jnp.asarray(rng.normal(size=n), dtype) for n in SIZES] for _ in range(2))
    make = functools.partial(
        jk.momentum, 0.25, 0.5, master_weights=master_weights, stochastic_rounding=False
    )
    native = run(make(backend="native"), start, [grads] * 2, jk.step)
    tx = make(backend="xla")
    params, state = start, tx.init(start)
    for _ in range(2):  # Eagerly, since under jit XLA may skip a rounding.
        params, state = jk.step(tx, grads, state, params)
    assert_same_bits(native, (params, state))


@each_half
@pytest.mark.parametrize("make", [jk.momentum, jk.lamb])
def test_an_edit_anywhere_replaces_only_its_own_master(dtype, make):
    params = jnp.ones(200_003, dtype)
    edited = params.at[np.array([0, 70_000, -1])].set(5)

    def stepped(backend):
        tx = make(1e-5, weight_decay=0.1, backend=backend)
        state = tx.init(params)._replace(master=jnp.full(params.shape, 1 + 2**-12))
        return jax.jit(functools.partial(jk.step, tx))(params, state, edited)[1].master

    assert_close(stepped("native"), stepped("xla"), 2e-7)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64])
def test_the_finite_check_finds_one_bad_element_anywhere(x64, dtype):
    good = [np.full(n, jnp.finfo(dtype).max, dtype) for n in SIZES]
    check = jax.jit(jk.all_finite)
    assert "jk_all_finite" in check.lower(good).as_text()
    assert check(good)
    for i, size in enumerate(SIZES[1:], 1):
        for position, value in [(0, np.nan), (size // 2, -np.inf), (size - 1, np.inf)]:
            bad = good[i].copy()
            bad[position] = value
            assert not check([*good[:i], bad, *good[i + 1 :]])


@pytest.mark.stock_xla
@pytest.mark.parametrize("make", [jk.momentum, jk.rmsprop, jk.adamw, jk.lamb])
@pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 1.0, "lr_scale": [0, 1, 2], **SIX_BYTES}]
)
def test_a_donated_step_is_one_call_and_copies_no_leaf(make, options):
    tx = make(0.1, weight_decay=0.1, skip_nonfinite=True, **options)
    params = [jnp.ones(1001, dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16)]
    step = jax.jit(lambda p, s, g: jk.step(tx, g, s, p), donate_argnums=(0, 1))
    lines = step.lower(params, tx.init(params), params).compile().as_text().splitlines()
    assert sum('_target="jk_' in line for line in lines) == 2  # With the finite check, or the norm.
    assert not [x for x in lines if "[1001]" in x and (" copy(" in x or " fusion(" in x)]


@pytest.mark.parametrize("make", [jk.momentum, jk.rmsprop, jk.lamb])
def test_one_array_may_be_both_parameter_and_gradient(make):
    def stepped(backend):
        tx, x = make(0.1, weight_decay=0.1, backend=backend), jnp.linspace(1, 2, 40_000)
        return jax.jit(lambda x: jk.step(tx, [x, x], tx.init([x, x]), [x, x]), donate_argnums=0)(x)

    assert_close(stepped("native"), stepped("xla"))


@pytest.mark.quick_only("float32-shape[024]")
@pytest.mark.parametrize("shape", [(70_001,), (9000, 17), (5, 20_000), (300, 2, 3), (4, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.lazy_rows], ids=["exact", "lazy"])
def test_sparse_steps_agree_with_xla(x64, shape, dtype, wrap):
    rng, count = np.random.default_rng(0), min(2 * shape[0], 9001)
    table = rng.normal(size=shape).astype(dtype)
    ids, values = (
        rng.integers(-1, shape[0] + 1, (2, count)),
        rng.normal(size=(2, count, *shape[1:])),
    )
    grads = [
        [table, jk.RowSparse(i, v.astype(dtype), shape[0]), jk.RowSparse(i[:0], v[:0], shape[0])]
        for i, v in zip(ids, values, strict=True)
    ]
    native, xla = (
        run(wrap(jk.lamb(0.1, weight_decay=0.1, backend=backend)), [table] * 3, grads, jk.step)
        for backend in ("native", "xla")
    )
    assert_close(native, xla)


def test_merge_sorts_by_every_digit():
    rows = 2**31 - 2
    ids = jnp.array([2**30, 2**22, rows, 2**11, 1, 2**30, rows - 1])
    distinct, sums = row_ops.merge(RowTerms(ids, jnp.arange(7.0), rows), "native")
    assert distinct.tolist() == [1, 2**11, 2**22, 2**30, rows - 1, rows, rows]
    assert sums.tolist() == [4, 3, 1, 5, 6, 0, 0]


def test_lazy_rows_follows_the_back_end_of_its_optimizer():
    table, grad = jnp.ones((9, 2)), jk.RowSparse([1], np.ones((1, 2)), 9)
    for inner, native in [(optax.adam(0.1), True), (jk.lamb(0.1, backend="xla"), False)]:
        tx = jk.lazy_rows(inner)
        text = jax.jit(jk.step, static_argnums=0).lower(tx, grad, tx.init(table), table).as_text()
        assert [f"jk_{name}_rows" in text for name in ("merge", "take", "put")] == [native] * 3


@each_half
@pytest.mark.parametrize("grad_dtype", [None, jnp.float32])
def test_stochastic_rounding_has_xla_s_bits_where_the_arithmetic_is_exact(dtype, grad_dtype):
    rng = np.random.default_rng(0)
    start = [jnp.asarray(rng.normal(size=n), dtype) for n in (17, 513, 65537)]
    grads = [(x[::-1] * 2.0**-12).astype(grad_dtype or dtype) for x in start]
    make = functools.partial(jk.momentum, 0.25, 0.5, seed=3, **SIX_BYTES)
    expected = run(make(backend="xla"), start, [grads, start], jk.step)
    for step in (jk.step, update_and_apply):
        assert_same_bits(run(make(backend="native"), start, [grads, start], step), expected)


@pytest.mark.quick_only("lamb")
@pytest.mark.parametrize("rule", ["three_slots", "adamw", "lamb"])
def test_six_byte_steps_round_as_xla_s_do(rule):
    rng, sizes = np.random.default_rng(0), [0, 1, 31, 33, 513, 70_001, 5, 5, 5, 5, 5]
    start, *grads = ([jnp.bfloat16(rng.normal(size=n)) for n in sizes] for _ in range(3))

    def stored(backend, step):
        params, state = run(RULES[rule](0.1, backend=backend, **SIX_BYTES), start, grads, step)
        return np.float32(np.concatenate(params + state.mu + state.nu))

    expected = stored("xla", jk.step)
    for step in (jk.step, update_and_apply):
        # The float32 results differ in their last bits, which now and then tips a rounding.
        actual = stored("native", step)
        assert np.mean(actual != expected) < 1e-3
        assert_close(actual, expected, 2**-7)


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "tolerance"),
    [("float32", "bfloat16", 2**-7), ("float32", "float64", 5e-6), ("float64", "float32", 2e-7)],
)
def test_state_in_any_dtype_agrees_with_xla(x64, dtype, state_dtype, tolerance):
    start, grads = np.random.default_rng(0).normal(size=(2, 70_001)).astype(dtype)
    make = functools.partial(
        jk.lamb, 0.1, weight_decay=0.1, state_dtype=state_dtype, stochastic_rounding=False
    )
    expected, expected_state = run(make(backend="xla"), start, [grads])
    for step in (jk.step, update_and_apply):
        params, state = run(make(backend="native"), start, [grads], step)
        assert_close(minus(params, start), minus(expected, start), 2e-5)
        assert_close(state, expected_state, tolerance)


def test_leaves_beyond_one_call_keep_their_order():
    params = [np.full(2, i + 1.0, "f") for i in range(70)] + [np.full(2, 71.0, "F")]
    _, state = run(jk.lamb(0.1, eps=0), params[::-1], [[np.ones(2, "f")] * 71], jk.step)
    assert_close(state.trust_ratio, np.arange(71.0, 0, -1))
