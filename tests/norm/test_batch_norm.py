import functools

import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
from hypothesis import given
from support import LAYER_BACKENDS, assert_close, assert_same_bits, lowered, needs_cpu_kernels

import jaxopt_kernels as jk

FRESH = jk.batch_norm_init(1)


def train(values, **options):
    y, stats = jk.batch_norm(
        jnp.asarray(values)[:, None], None, None, FRESH, training=True, **options
    )
    return y[:, 0], stats


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_running_statistics(self):
        for unbiased, var in [(False, 1.0), (True, 1.1)]:
            step = self.variant(functools.partial(train, unbiased_running_var=unbiased))
            assert_close(jnp.concatenate(step(jnp.array([1.0, 3]))[1]), [0.2, var])

    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_a_large_mean_does_not_cancel(self):
        assert_close(self.variant(train)(jnp.array([9999.0, 10001]))[0], [-0.999995, 0.999995])


@pytest.mark.slow
@given(
    shape=st.sampled_from([(6, 3), (2, 3, 5), (3, 2, 4, 3), (2, 3, 2, 2, 3)]),
    axis=st.sampled_from([-1, 0, 1, -2]),
    offset=st.sampled_from([0, 1e4]),
    masked=st.booleans(),
    training=st.booleans(),
    seed=st.integers(0, 99),
)
def test_against_numpy(shape, axis, offset, masked, training, seed):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=shape) + offset)
    others = tuple(i for i in range(x.ndim) if i != axis % x.ndim)
    scale, bias, mean, var = np.float32(rng.uniform(0.5, 2, (4, shape[axis])))
    mask = np.ones(shape, bool)
    if masked:
        mask = np.expand_dims(
            np.arange(shape[others[0]]) > 0, [i for i in range(x.ndim) if i != others[0]]
        )
    options = {"axis": axis, "mask": mask if masked else None}
    y, stats = jk.batch_norm(
        x, scale, bias, (mean, var), training=training, update_rate=0.25, **options
    )

    batch = [f(np.float64(x), others, where=mask) for f in (np.mean, np.var)]
    assert_close(list(jk.batch_statistics(x, **options)), batch)
    m, v, s, b = (
        np.expand_dims(a, others) for a in (*(batch if training else (mean, var)), scale, bias)
    )
    assert_close(y, mask * (s * (np.float64(x) - m) / np.sqrt(v + 1e-5) + b))
    rate = 0.25 * training
    assert_close(
        list(stats), [(1 - rate) * mean + rate * batch[0], (1 - rate) * var + rate * batch[1]]
    )


def test_a_large_batch_keeps_its_digits():
    x = np.float32(np.random.default_rng(0).normal(1e4, 1, (2_000_000, 2)))
    assert_close(
        list(jax.jit(jk.batch_statistics)(x)), [f(np.float64(x), 0) for f in (np.mean, np.var)]
    )


@pytest.mark.parametrize("training", [True, False])
def test_first_and_second_derivatives_in_both_modes(x64, training):
    x, scale, bias = jnp.sin(jnp.arange(24.0)).reshape(4, 3, 2), jnp.array([2.0, -1]), jnp.ones(2)
    stats, mask = jk.batch_norm_init(2, jnp.float64), np.arange(4).reshape(4, 1, 1) > 0
    normalize = jax.jit(lambda *a: jk.batch_norm(*a, stats, training=training, mask=mask)[0])
    jax.test_util.check_grads(normalize, (x, scale, bias), order=2, eps=1e-5)


def test_a_masked_nan_reaches_nothing():
    x, mask = jnp.array([1, 3, 8, jnp.nan]), np.arange(4)[:, None] < 3
    y, stats = train(x, mask=mask, update_rate=1)
    assert (y[3], stats.mean) == (0, 4)
    gradient = jax.grad(lambda x: train(x, mask=mask)[0][0])(x)
    assert_close(gradient, [0.108873, -0.152422, 0.043549, 0], 1e-5)


def test_only_the_channel_that_is_not_finite_keeps_its_statistics():
    x = jnp.array([[1, 1, 1], [jnp.inf, jnp.nan, 3]])
    _, stats = jk.batch_norm(x, None, None, jk.batch_norm_init(3), training=True)
    assert_close(jnp.stack(stats), [[0, 0, 0.2], [1, 1, 1]])


def test_an_empty_batch_keeps_the_statistics():
    assert_same_bits(train(jnp.ones(0))[1], FRESH)
    nothing = functools.partial(train, mask=np.zeros((2, 1), bool))
    assert_same_bits(nothing(jnp.ones(2)), (jnp.zeros(2), FRESH))
    assert jax.grad(lambda x: nothing(x)[0].sum())(jnp.ones(2)).tolist() == [0, 0]


@pytest.mark.parametrize(("unbiased", "var"), [(False, 0.9), (True, 1)])
@pytest.mark.parametrize("eps", [1e-5, 0])
def test_one_sample(unbiased, var, eps):
    options = {"training": True, "unbiased_running_var": unbiased, "eps": eps}
    y, stats = jk.batch_norm([[5.0]], [2.0], [0.25], FRESH, **options)
    assert y == 0.25
    assert_close(jnp.concatenate(stats), [0.5, var])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_input_has_float32_statistics(dtype):
    y, stats = train(jnp.tile(jnp.array([-512, 1024], dtype), 5000), update_rate=1)
    assert_same_bits(y[:2], jnp.array([-1, 1], dtype))
    assert stats.var.dtype == jnp.float32
    assert_close(jnp.concatenate(stats), [256, 768**2])


@pytest.mark.parametrize("training", [True, False])
def test_returned_statistics_carry_no_gradient(training):
    def total(x, stats, rate):
        return sum(
            jk.batch_norm(x, None, None, stats, training=training, update_rate=rate)[1]
        ).sum()

    gradients = jax.grad(total, (0, 1, 2))(jnp.array([[1.0], [3]]), FRESH, 0.1)
    assert jk.global_norm(gradients) == 0


def test_vmap_and_scan():
    batches = jnp.array([[1.0, 3], [0, 8]])
    assert_close(jax.vmap(train)(batches)[1].mean, [[0.2], [0.4]])

    def step(stats, x):
        return jk.batch_norm(x[:, None], None, None, stats, training=True)[::-1]

    assert_close(jax.lax.scan(step, FRESH, batches)[0].mean, [0.58])


def test_integer_input_is_normalized_as_float():
    assert_same_bits(train(np.uint8([0, 255, 7])), train(np.float32([0, 255, 7])))


@pytest.mark.parametrize("backend", LAYER_BACKENDS)
def test_a_variance_that_overflows_shows_in_the_output_and_the_gradients(backend):
    def normalize(x, scale):
        return jk.batch_norm(x, scale, None, FRESH, training=True, backend=backend)

    x = jnp.array([[1e20], [-1e20], [3e20]])
    y, pull_back, stats = jax.vjp(normalize, x, jnp.ones(1), has_aux=True)
    assert all(np.isnan(a).all() for a in (y, *pull_back(jnp.ones_like(y))))
    assert_same_bits(stats, FRESH)


@pytest.mark.parametrize("training", [True, False])
def test_one_sample_at_a_time_under_vmap(training):
    def normalize(x, mask, **options):
        stats = jk.batch_norm_init(3)
        y, stats = jk.batch_norm(x, None, None, stats, training=training, mask=mask, **options)
        return y, (stats, jk.batch_statistics(x, mask=mask, **options))

    x, mask = jnp.sin(jnp.arange(12.0)).reshape(4, 3), np.arange(4)[:, None] > 0
    mapped = jax.vmap(functools.partial(normalize, axis_name="i"), 0, (0, None), "i")
    assert_close(jax.jit(mapped)(x, mask), jax.jit(normalize)(x, mask))


@pytest.mark.parametrize(
    ("backend", "training"), [*((x, True) for x in LAYER_BACKENDS), ("auto", False)]
)
def test_the_statistics_of_the_batch_are_returned_with_their_gradient(backend, training):
    options = {"training": training, "backend": backend, "unbiased_running_var": True}

    def returned(x):
        stats = jk.batch_norm_init(2)
        return jk.batch_norm(x, None, None, stats, return_batch_stats=True, **options)

    def apart(x):
        y, stats = jk.batch_norm(x, None, None, jk.batch_norm_init(2), **options)
        return y, stats, jk.BatchNormStats(x.mean(0), x.var(0))

    def with_gradient(function):
        def total(x):
            y, _, (mean, var) = results = function(x)
            return jnp.sin(y).sum() + (mean**2).sum() + (var**2).sum(), results

        return jax.jit(jax.grad(total, has_aux=True))(jnp.sin(jnp.arange(10.0)).reshape(5, 2) + 1)

    assert_close(with_gradient(returned), with_gradient(apart))


@needs_cpu_kernels
def test_returning_the_statistics_adds_no_pass():
    def normalize(x, **options):
        return jk.batch_norm(x, None, None, FRESH, training=True, backend="native", **options)

    program = lowered(functools.partial(normalize, return_batch_stats=True), jnp.ones((64, 1)))
    assert program.count("custom_call @jk_channel_moments") == 1
    assert "stablehlo.reduce" not in program
