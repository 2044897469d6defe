"""The optimizers against their equations in float64 NumPy, on drawn options and data."""

import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from hypothesis import given
from support import BACKENDS, assert_close, minus, run, update_and_apply

import jaxopt_kernels as jk

RATES = np.float32([0.1, 0.2, 0.05, 0.02])
shapes = st.sampled_from([(), (1,), (17,), (5, 7), (2, 3, 4), (3, 700)])
share = st.sampled_from([0.0, 0.3, 0.9, 0.999])
common = {"weight_decay": st.sampled_from([0.0, 0.1])}
velocity = {"nesterov": st.booleans(), "lr_in_momentum": st.booleans()}


def heavy_ball(v, g, lr, beta, nesterov, lr_in_momentum, entering=1.0):
    if lr_in_momentum:
        v = beta * v - lr * entering * g
        return v, (beta * v - lr * g if nesterov else v)
    v = beta * v + entering * g
    return v, -lr * (g + beta * v if nesterov else v)


def momentum(p, grads, beta, batch_size, dampening, weight_decay, **form):
    v = 0
    for t, (g, lr) in enumerate(zip(grads, RATES, strict=True)):
        g = g / batch_size + weight_decay * p
        v, change = heavy_ball(v, g, lr, beta, entering=1 - dampening if t else 1, **form)
        p = p + change
    return p


def rmsprop(
    p, grads, decay, eps, momentum, centered, eps_in_sqrt, initial_scale, weight_decay, **form
):
    ms, mg, v = initial_scale, 0, 0
    for g, lr in zip(grads, RATES, strict=True):
        g = g + weight_decay * p
        ms, mg = decay * ms + (1 - decay) * abs(g) ** 2, decay * mg + (1 - decay) * g
        s = ms - abs(mg) ** 2 if centered else ms
        d = np.sqrt(s + eps) if eps_in_sqrt else np.sqrt(s) + eps
        v, change = heavy_ball(v, g / d, lr, momentum or 0, **form)
        p = p + change
    return p


def lamb(p, grads, b1, b2, eps, weight_decay, trust_ratio_mask, per_slice_mask, **bounds):
    m = v = 0
    axes = tuple(range(per_slice_mask, p.ndim))
    for t, (g, lr) in enumerate(zip(grads, RATES, strict=True), 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * abs(g) ** 2
        u = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * p
        r = np.sqrt(
            np.sum(abs(p) ** 2, axes, keepdims=True) / np.sum(abs(u) ** 2, axes, keepdims=True)
        )
        r = np.clip(r, bounds["min_trust_ratio"] or 0, bounds["max_trust_ratio"] or np.inf)
        p = p - lr * (r if trust_ratio_mask else 1) * u
    return p


def adamw(p, grads, **options):
    ratio = dict.fromkeys(["trust_ratio_mask", "per_slice_mask"], False)
    return lamb(p, grads, min_trust_ratio=None, max_trust_ratio=None, **ratio, **options)


def adagrad(p, grads, initial_accumulator_value, eps, eps_in_sqrt, rowwise_mask, weight_decay):
    s = initial_accumulator_value
    for g, lr in zip(grads, RATES, strict=True):
        g = g + weight_decay * p
        s = s + np.mean(abs(g) ** 2, tuple(range(1, p.ndim)) if rowwise_mask else (), keepdims=True)
        p = p - lr * g / (np.sqrt(s + eps) if eps_in_sqrt else np.sqrt(s) + eps)
    return p


def check(factory, reference, options, shape, seed, dtype, traced, step, backend):
    has_no_kernel = (
        dtype == np.complex64 or options.get("per_slice_mask") or options.get("rowwise_mask")
    )
    backend = "auto" if has_no_kernel else backend
    draws = np.random.default_rng(seed).normal(size=(2, 5, *shape))
    start, *grads = (draws[0] + 1j * draws[1] if dtype == np.complex64 else draws[0]).astype(dtype)
    wide = np.promote_types(dtype, np.float64)
    # Exact in float32, so that traced numbers are the same numbers.
    numbers = {k: float(np.float32(v)) for k, v in options.items() if isinstance(v, float)}
    expected = reference(start.astype(wide), [g.astype(wide) for g in grads], **options | numbers)

    def train(numbers):
        tx = factory(lambda t: jax.numpy.asarray(RATES)[t], **options | numbers, backend=backend)
        return run(tx, start, grads, step)[0]

    actual = jax.jit(train)(numbers) if traced else train(numbers)
    # Storing the weights in float32 costs up to half an ulp at each step.
    change = minus(expected, start)
    assert_close(minus(actual, start), change, 1e-5 + 3e-7 * abs(start).max() / abs(change).max())


data = {
    "shape": shapes,
    "seed": st.integers(0, 99),
    "traced": st.booleans(),
    "step": st.sampled_from([jk.step, update_and_apply]),
}
backends = st.sampled_from(BACKENDS)
dtypes = st.sampled_from([np.float32, np.complex64])


@given(
    options=st.fixed_dictionaries(
        {"beta": share, "batch_size": st.sampled_from([1, 32.0]), "dampening": share}
        | velocity
        | common
    ),
    dtype=dtypes,
    backend=backends,
    **data,
)
def test_momentum(**drawn):
    check(jk.momentum, momentum, **drawn)


@given(
    options=st.fixed_dictionaries(
        {
            "decay": st.sampled_from([0.01, 0.3, 0.9, 0.999]),
            "eps": st.sampled_from([0.0, 1e-8, 0.1]),
            "momentum": st.none() | share,
            "centered": st.booleans(),
            "eps_in_sqrt": st.booleans(),
            "initial_scale": st.sampled_from([0.0, 1.0]),
        }
        | velocity
        | common
    ),
    dtype=dtypes,
    backend=backends,
    **data,
)
def test_rmsprop(**drawn):
    check(jk.rmsprop, rmsprop, **drawn)


lamb_options = {
    "b1": share,
    "b2": share,
    "eps": st.sampled_from([0.0, 1e-6, 0.1]),
    "trust_ratio_mask": st.booleans(),
    "per_slice_mask": st.just(False),
    "min_trust_ratio": st.sampled_from([None, 1.1]),
    "max_trust_ratio": st.sampled_from([None, 1.3]),
} | common


@pytest.mark.quick_only("native")
@pytest.mark.parametrize("backend", BACKENDS)
@given(options=st.fixed_dictionaries(lamb_options), **data)
def test_lamb(backend, **drawn):
    check(jk.lamb, lamb, dtype=np.float32, backend=backend, **drawn)


@pytest.mark.slow
@given(
    options=st.fixed_dictionaries(lamb_options | {"per_slice_mask": st.booleans()}),
    dtype=dtypes,
    backend=backends,
    **data,
)
def test_lamb_by_slice_and_complex(**drawn):
    check(jk.lamb, lamb, **drawn)


adam_options = {name: lamb_options[name] for name in ("b1", "b2", "eps", "weight_decay")}


@given(options=st.fixed_dictionaries(adam_options), dtype=dtypes, backend=backends, **data)
def test_adamw(**drawn):
    check(jk.adamw, adamw, **drawn)


adagrad_options = {
    "initial_accumulator_value": st.sampled_from([0.0, 0.1]),
    "eps": st.sampled_from([0.0, 1e-7, 0.1]),
    "eps_in_sqrt": st.booleans(),
    "rowwise_mask": st.booleans(),
} | common


@given(options=st.fixed_dictionaries(adagrad_options), dtype=dtypes, backend=backends, **data)
def test_adagrad(**drawn):
    check(jk.adagrad, adagrad, **drawn)
