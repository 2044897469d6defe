"""Stochastic rounding and narrow state."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support
from support import (
    assert_close,
    assert_same_bits,
    each_backend,
    each_road,
    lowered,
    minus,
    random_tree,
    run,
    update_and_apply,
)

import jaxopt_kernels as jk

pytestmark = pytest.mark.stock_xla

N = 2**16
STOCHASTIC = {"master_weights": False}
SMALL = {**STOCHASTIC, "state_dtype": jnp.bfloat16}
CENTERED = functools.partial(jk.rmsprop, centered=True, momentum=0.9)
each_factory = pytest.mark.parametrize("make", [jk.momentum, CENTERED, jk.adamw, jk.lamb])


def rounded(value, dtype, step=jk.step, **options):
    tx = jk.momentum(1.0, 0.0, **STOCHASTIC, **options)
    return np.float64(run(tx, jnp.zeros(N, dtype), [jnp.full(N, -value, jnp.float32)], step)[0])


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (jnp.bfloat16, 1, 1.0078125),
        (jnp.bfloat16, -(2 - 2**-7), -2),
        (jnp.float16, 1, 1 + 2**-10),
        (jnp.float16, 0, 2**-24),
        (jnp.float16, -(2**-14 - 2**-24), -(2**-14)),
    ],
)
@each_backend
def test_a_quarter_of_the_way_goes_up_a_quarter_of_the_time(dtype, low, high, backend):
    values = rounded(low + (high - low) / 4, dtype, backend=backend)
    assert set(values) == {low, high}
    assert abs(np.mean(values == high) - 0.25) < 4 * np.sqrt(0.25 * 0.75 / N)
    np.testing.assert_array_equal(rounded(low + (high - low) / 4, dtype, update_and_apply), values)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@np.errstate(invalid="ignore")
@each_backend
def test_what_16_bits_can_hold_stays(dtype, backend):
    every = np.arange(N, dtype=np.uint16).view(dtype)
    numbers = every[~(abs(np.float32(every)) < 2e-38)]  # XLA flushes float32's subnormals.
    params = run(
        jk.momentum(1.0, backend=backend, **STOCHASTIC), numbers, [np.zeros(len(numbers))], jk.step
    )[0]
    np.testing.assert_array_equal(np.float32(params), np.float32(numbers))


def test_the_noise_is_independent_across_leaves_slots_steps_seeds_and_elements():
    zeros, halfway = jnp.zeros((256, 256), jnp.bfloat16), jnp.full((256, 256), -1 - 2**-8)
    draws = []
    for seed, count in [(0, 0), (0, 1), (1, 0)]:
        tx = jk.momentum(1.0, 0.0, seed=seed, **SMALL)
        state = tx.init([zeros] * 2)._replace(count=jnp.int32(count))
        params, state = jax.jit(jk.step, static_argnums=0)(tx, [halfway] * 2, state, [zeros] * 2)
        draws += params + state.trace
    one = jk.momentum(1.0, 0.0, **STOCHASTIC)
    parted = optax.partition({"a": one, "b": one}, ["a", "b"])
    draws += jax.tree.leaves(run(parted, [[zeros] * 2] * 2, [[[halfway] * 2] * 2])[0])
    draws += [np.roll(draws[0], 1, axis) for axis in (0, 1)]
    correlations = np.corrcoef(np.float64(draws).reshape(len(draws), -1))
    assert abs(correlations - np.eye(len(draws))).max() < 4.5 / np.sqrt(N)


@pytest.mark.parametrize(
    ("stochastic", "weight", "square"), [(True, 0.5, 0.6323), (False, 1, 0.25)]
)
def test_small_steps_add_up_on_average(stochastic, weight, square):
    options, ones = SMALL | {"stochastic_rounding": stochastic}, jnp.ones(1024, jnp.bfloat16)

    def after_1000_steps(tx):
        step = lambda _, carry: jk.step(tx, ones, carry[1], carry[0])  # noqa: E731
        return jax.lax.fori_loop(0, 1000, step, (ones, tx.init(ones)))

    assert_close(
        np.float64(after_1000_steps(jk.momentum(5e-4, 0, **options))[0]).mean(), weight, 0.01
    )
    nu = after_1000_steps(jk.rmsprop(0, 0.999, **options))[1].nu
    assert_close(np.float64(nu).mean(), square, 0.01)


def test_lamb_takes_6_bytes_a_parameter_instead_of_14():
    params = jnp.ones((10, 10), jnp.bfloat16)
    for options, size in [({}, 14), (SMALL, 6)]:
        arrays = jax.tree.leaves(run(jk.lamb(0.1, **options), params, [params]))
        assert sum(x.nbytes for x in arrays if x.ndim == 2) == size * params.size


@each_factory
def test_narrow_state_is_rounded_after_the_step_has_used_it(make):
    start, grads = random_tree(0) | {"z": jnp.complex64(1j)}, random_tree(1) | {"z": 1 + 1j}
    (params, state), (expected, wide) = (
        run(make(0.1, state_dtype=dtype, stochastic_rounding=False), start, [grads], jk.step)
        for dtype in ("bfloat16", None)
    )
    assert_close(minus(params, start), minus(expected, start))
    assert_close(state, wide, 2**-8)
    assert {x.dtype for x in jax.tree.leaves(state) if x.ndim == 2} == {jnp.dtype("bfloat16")}


@each_factory
@pytest.mark.parametrize("step", [jk.step, update_and_apply])
@each_backend
def test_a_skipped_step_changes_neither_bits_nor_later_noise(make, step, backend):
    tx, start = (
        make(0.1, skip_nonfinite=True, backend=backend, **SMALL),
        random_tree(0, jnp.bfloat16),
    )
    good, bad = random_tree(1), optax.tree.scale(jnp.nan, random_tree(1))
    params, state = run(tx, start, [good, bad, good], step)
    assert state.skipped == 1
    assert_same_bits(
        (params, state._replace(skipped=np.int32(0))), run(tx, start, [good] * 2, step)
    )


def test_a_master_is_rounded_to_nearest():
    start, grads = random_tree(0, jnp.bfloat16), [random_tree(1)]
    assert_same_bits(
        *(run(jk.lamb(0.1, stochastic_rounding=s), start, grads) for s in (True, False))
    )


def test_lazy_rows_rounds_only_the_listed_rows():
    tx, table = jk.lazy_rows(jk.momentum(1.0, **SMALL)), jnp.ones((3, N), jnp.bfloat16)
    table, _ = run(tx, table, [jk.RowSparse([1, 1], np.full((2, N), -(2.0**-10)), 3)])
    assert_close(np.float64(table).mean(1) - 1, np.array([0, 2**-9, 0]), 0.03)


def test_seeds_may_be_traced_and_the_step_differentiated():
    def mean_weight(lr, seed):
        tx, params = jk.momentum(lr, seed=seed, **STOCHASTIC), jnp.ones(99, jnp.bfloat16)
        return jnp.float32(jk.step(tx, params, tx.init(params), params)[0]).mean()

    values, slopes = jax.vmap(jax.value_and_grad(mean_weight), (None, 0))(0.002, jnp.arange(2))
    assert (
        values.tolist() == [mean_weight(0.002, 0), mean_weight(0.002, 1)] != values.tolist()[::-1]
    )
    assert_close(slopes, [-1, -1], 2**-7)


def test_under_inject_hyperparams():
    inject = functools.partial(optax.inject_hyperparams, hyperparam_dtype=jnp.float32)
    start, grads = random_tree(0, jnp.bfloat16), [random_tree(1)]
    with pytest.raises(TypeError, match="static_args='state_dtype'"):
        inject(jk.momentum)(0.5, **SMALL).init(start)
    params, state = run(inject(jk.momentum, "state_dtype")(0.5, seed=7, **SMALL), start, grads)
    assert_same_bits(params, run(jk.momentum(0.5, seed=7, **SMALL), start, grads)[0])
    assert "seed" not in state.hyperparams


@pytest.mark.parametrize(
    ("name", "value"),
    [("seed", -1), ("seed", 2**70), ("seed", 0.5), ("seed", [0, 1]), ("state_dtype", "int16")],
)
def test_bad_options(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        jk.lamb(0.1, **{name: value})


def test_state_of_another_dtype_is_refused():
    with pytest.raises(ValueError, match="same state_dtype"):
        jk.step(jk.lamb(0.1, state_dtype=jnp.bfloat16), 1.0, jk.lamb(0.1).init(1.0), 1.0)


@each_backend
def test_the_noise_is_as_documented(backend):
    def mix(x):
        for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:
            x = (x ^ x >> shift) * factor % 2**32
        return x ^ x >> 16

    key = 0
    for number in (7, 0, zlib.crc32(b"w")):  # The seed, the count and the path.
        key = mix(mix((key + 0x9E3779B9) % 2**32) ^ number)
    hashes = [x ^ x >> 16 for x in ((i * 0x9E3779B9 + key) % 2**32 for i in range(64))]

    tx = jk.momentum(1.0, 0.0, seed=7, backend=backend, **SMALL)
    zeros = {"w": jnp.zeros((8, 8), jnp.bfloat16)}
    params, state = run(tx, zeros, [{"w": jnp.full((8, 8), -1 - 2**-8)}], jk.step)
    for power, tree in enumerate((params, state.trace), 1):
        expected = [x * 0x915F77F5**power % 2**32 >= 2**31 for x in hashes]
        assert (tree["w"].ravel() > 1).tolist() == expected


def after(steps, tx, params, gradient, step):
    def body(t, carry):
        return step(tx, jnp.full_like(params, gradient(t)), carry[1], carry[0])

    return np.float64(jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))[0]).mean()


@each_backend
@each_road
def test_by_default_a_weight_without_a_master_does_not_stall(backend, step):
    tx = jk.adamw(1e-4, master_weights=False, backend=backend)
    assert abs(after(1000, tx, jnp.ones(1024, jnp.bfloat16), lambda _: 1, step) - 0.9) < 0.003


@each_backend
@each_road
def test_by_default_narrow_state_does_not_stall(backend, step):
    tx = jk.adamw(1e-3, weight_decay=0, state_dtype=jnp.bfloat16, backend=backend)
    moved = after(10_000, tx, jnp.zeros(256), lambda t: jnp.where(t < 100, 1, 0.01), step)
    assert abs(moved + 4.47) < 0.1


@support.each_factory
@each_road
def test_where_nothing_is_rounded_the_program_has_no_noise(factory, step):
    params = [jnp.ones(2), jnp.ones(2, jnp.bfloat16)]
    default, off = (
        lowered(lambda g, s, p, tx=tx: step(tx, g, s, p), params, tx.init(params), params)
        for tx in (factory(0.1), factory(0.1, stochastic_rounding=False))
    )
    assert default == off
    assert "salts" not in default


@support.each_factory
def test_float16_state_is_refused(factory):
    with pytest.raises(TypeError, match=r"not be float16.*optax.tree.cast_like\(state, tx.init"):
        factory(1e-3, state_dtype=jnp.float16)
