"""The 8-bit codes and the integer masters, bit by bit."""

import functools
import re
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from hypothesis import strategies as st
from saved.write import CASES, FILES
from support import (
    FIVE_BYTES,
    assert_same_bits,
    each_backend,
    each_road,
    needs_cpu_kernels,
    needs_native,
    run,
)

import jaxopt_kernels as jk

pytestmark = pytest.mark.stock_xla

# Whole blocks; a short one; rows shorter than one; over several axes; past a tile and a chunk.
SHAPES = [
    (3, 64),
    (5, 100),
    (9, 8),
    (4, 5, 3, 3),
    (2, 3, 40),
    (130, 544),
    (131, 531),
    (0, 32),
    (7,),
]
CENTERED = functools.partial(jk.rmsprop, centered=True, momentum=0.5)


def documented():
    """The functions that the manual gives for reading a checkpoint without this library."""
    page, names = Path(__file__).parents[2] / "docs/formats.md", {}
    exec(re.search(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)[1], names)
    return names


def wide(state, params):
    make = {jk.AdamWState: jk.adamw, jk.MomentumState: jk.momentum, jk.RMSPropState: CENTERED}
    return jk.convert_storage(make[type(state)](0.1), state, params, jnp.float32)


def hard_numbers(seed, shape):
    """Powers of two times small integers, so that no back end rounds their squares."""
    rng = np.random.default_rng(seed)
    spread = rng.choice([0, 2, 12, 40], (shape[0], *[1] * (len(shape) - 1)))
    exponents = rng.integers(-30, 20) - np.round(spread * rng.random(shape))
    numbers = rng.integers(-100, 100, shape) * 2.0**exponents
    odd = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 2.0**70, -0.0], shape)
    return jnp.asarray(np.where(rng.random(shape) < 0.002, odd, numbers), jnp.bfloat16)


@needs_native
@pytest.mark.kernels
@pytest.mark.parametrize("gradient_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(jk.adamw, b1=0.0, b2=0.0, weight_decay=0.0),
        functools.partial(jk.momentum, beta=0.0),
        functools.partial(jk.adagrad, initial_accumulator_value=0.0),
    ],
    ids=["adamw", "momentum", "adagrad"],
)
def test_the_back_ends_give_the_same_codes(make, gradient_dtype):
    params = [jnp.ones(s, jnp.bfloat16) for s in SHAPES]
    txs = [make(2.0**-3, backend=x, **FIVE_BYTES) for x in ("xla", "native")]
    steps, state = [jax.jit(functools.partial(jk.step, tx)) for tx in txs], txs[0].init(params)

    @hypothesis.settings(max_examples=10)
    @hypothesis.given(st.integers(0, 2**31 - 2))
    def check(seed):
        grads = [hard_numbers([seed, i], s).astype(gradient_dtype) for i, s in enumerate(SHAPES)]
        results = [step(grads, state._replace(count=jnp.int32(seed)), params) for step in steps]
        slots = [[(x.codes[:-1], x.ranges) for x in own[4:]] for _, own in results]
        assert_same_bits(*slots)
        if isinstance(state, jk.MomentumState):  # The others' steps have a root and a quotient.
            assert_same_bits(*((weights, own.master) for weights, own in results))

    check()


@needs_cpu_kernels
@pytest.mark.parametrize("make", [jk.adamw, functools.partial(jk.lamb, max_trust_ratio=2.0**-8)])
def test_adam_s_own_loops_give_the_bits_of_the_general_ones(make):
    """A float32 gradient takes the general ones."""
    rng = np.random.default_rng(0)
    params, *grads = jnp.asarray(rng.normal(size=(4, 3, 700, 96)), jnp.bfloat16)
    params = params.at[0, 0, :2].set(jnp.array([0, -0.0], jnp.bfloat16))
    options = {"weight_decay": 0.1, "lr_scale": np.array([1, 0, 0.5]), "max_grad_norm": 2.0**8}
    tx = make(0.1, backend="native", **options, **FIVE_BYTES)
    assert_same_bits(
        run(tx, params, grads, jk.step), run(tx, params, list(map(jnp.float32, grads)), jk.step)
    )


@pytest.mark.parametrize("name", ["adamw_five_bytes", "rmsprop_int8_state_int16_masters"])
def test_the_manual_reads_the_saved_samples(name):
    read, saved = documented(), serialization.msgpack_restore(FILES[name].read_bytes())["run"]
    restored = serialization.from_state_dict(jax.eval_shape(CASES[name].start), saved)
    params, state = wide(restored["state"], restored["params"])
    for leaf in ("conv", "ragged", "w"):
        of = {k: (x["codes"][leaf], x["ranges"][leaf]) for k, x in saved["state"].items() if k in
              ("mu", "nu", "trace")}  # fmt: skip
        found = {"nu": read["squares"](*of["nu"])}
        if "trace" in of:
            found |= {k: read["signed"](*of[k]) for k in ("mu", "trace")}
        else:
            found["mu"] = read["directions"](*of["mu"], found["nu"])
        assert_same_bits(found, {k: getattr(state, k)[leaf] for k in found})
        assert np.count_nonzero(found["mu"]) > 0.9 * found["mu"].size
        weight = read["weights"](saved["params"][leaf], saved["state"]["master"][leaf])
        assert_same_bits(weight, params[leaf])


@each_backend
@pytest.mark.parametrize("outlier", [1, 1e4])
def test_rounding_has_no_bias(backend, outlier):
    block = np.float32(np.random.default_rng(0).normal(size=32)) * np.r_[outlier, [1] * 31]
    grads, params = jnp.tile(block, (4096, 1)), jnp.zeros((4096, 32))
    adam, descent = (
        wide(*run(make(state_dtype=jnp.int8, backend=backend), params, [grads], jk.step)[::-1])[1]
        for make in (functools.partial(jk.adamw, 1, 0, 0), functools.partial(jk.momentum, 1, 0))
    )
    for found, expected in [(adam.mu, block), (adam.nu, block**2), (descent.trace, -block)]:
        found = np.float64(found)
        spacing = np.ptp(found, axis=0)
        assert (abs(found.mean(0) - expected) <= spacing / 30 + 1e-4 * abs(expected)).all()
        assert (spacing < 0.3 * np.maximum(abs(expected), 1)).all()


@each_backend
def test_squares_that_do_not_change_are_not_rounded_again(backend):
    tx = jk.adagrad(0.1, 0.0, state_dtype=jnp.int8, backend=backend)
    first = jnp.asarray(np.random.default_rng(0).lognormal(0, 2, (50, 40)), jnp.float32)
    once, later = (run(tx, first, [first, *[0 * first] * n], jk.step)[1] for n in (0, 5))
    read = documented()["squares"]
    assert_same_bits(*(read(*map(np.asarray, x.sum_of_squares)) for x in (once, later)))


@each_backend
@each_road
def test_an_int16_master_has_the_bits_of_a_float32_one(backend, step):
    rng = np.random.default_rng(0)
    start = jnp.asarray(rng.normal(size=999), jnp.bfloat16).at[:2].set(jnp.bfloat16([1, -1]))
    grads = np.float32(rng.normal(size=(5, 999)) * 10.0 ** rng.uniform(-9, 1, 999))
    grads[:, :2] = 0
    grads[-1, :2] = -(2.0**-8), 2.0**-8  # Ties.
    (params, state), (whole, expected) = (
        run(jk.momentum(1.0, 0.0, master_dtype=x, backend=backend), start, grads, step)
        for x in (jnp.int16, None)
    )
    assert state.master.dtype == jnp.int16
    assert_same_bits(jk.master_params(state, params), expected.master)
    assert params[:2].tolist() == [1 + 2**-7, -1 - 2**-7] and whole[:2].tolist() == [1, -1]
    assert_same_bits(params[2:], whole[2:])


@each_backend
@each_road
def test_steps_below_an_int8_master_s_spacing_count_on_average(backend, step):
    tx, start = jk.momentum(2.0**-19, 0.0, master_dtype=jnp.int8, backend=backend), np.ones(4096)
    params, state = run(tx, jnp.bfloat16(start), [np.float32(start)] * 32, step)
    moved = (1 - np.float64(jk.master_params(state, params))) * 2**16
    assert (moved % 1 == 0).all() and abs(moved.mean() - 4) < 0.15


@each_backend
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int16])
@pytest.mark.parametrize("rest", [-1, 1])
def test_an_edited_weight_holds_whatever_its_rest(backend, dtype, rest):
    edited = jnp.array([0, -0.0, np.inf, -np.inf, np.nan, 3, -0.7], jnp.bfloat16)
    tx = jk.momentum(1.0, master_dtype=dtype, backend=backend)
    state = tx.init(edited)._replace(master=jnp.full(7, rest * jnp.iinfo(dtype).max, dtype))
    assert_same_bits(jk.master_params(state, edited)[:4], jnp.float32(edited[:4]))
    params, _ = jk.step(tx, jnp.zeros(7), state, edited)
    np.testing.assert_array_equal(np.float32(params), np.float32(edited))


@each_backend
@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int16])
def test_no_nan_becomes_a_number(backend, dtype):
    nans = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7FFF8000]).view(np.float32)
    tx = jk.momentum(1.0, master_dtype=dtype, backend=backend)
    assert np.isnan(np.float32(run(tx, jnp.ones(4, jnp.bfloat16), [nans], jk.step)[0])).all()


def test_an_integer_master_has_a_derivative():
    def weight(lr):
        tx, params = jk.momentum(lr, master_dtype=jnp.int16), jnp.ones((), jnp.bfloat16)
        return jk.master_params(*run(tx, params, [2.0, 2.0], jk.step)[::-1])

    assert jax.grad(weight)(0.01) == pytest.approx(-2 - 3.8, rel=2**-7)
