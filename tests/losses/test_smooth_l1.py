import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from support import assert_close, assert_same_bits

import jaxopt_kernels as jk


def gradients(x, target, cotangent, beta):
    return jax.vjp(lambda *a: jk.smooth_l1_loss(*a, beta), x, target)[1](cotangent)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_beta_zero_is_l1_whether_static_or_traced(self):
        d, zeros, ones = jnp.array([-2.0, 0, 3]), jnp.zeros(3), jnp.ones(3)
        assert self.variant(jk.smooth_l1_loss)(d, zeros, 0.0).tolist() == [2, 0, 3]
        assert self.variant(jk.smooth_l1_grad)(d, zeros, ones, 0.0).tolist() == [-1, 0, 1]
        assert self.variant(gradients)(d, zeros, ones, 0.0)[0].tolist() == [-1, 0, 1]


@given(st.integers(0, 99), st.sampled_from([0.0, 0.125, 1.0, 3.0]))
def test_against_numpy(seed, beta):
    x, target, cotangent = np.random.default_rng(seed).normal(size=(3, 4, 9)).astype(np.float32)
    x[0, :3], target[0, :3] = [0, beta, -beta], 0
    d = np.float64(x) - target
    inside = abs(d) < beta
    loss = np.where(inside, d**2 / (2 * (beta or 1)), abs(d) - beta / 2)
    for reduction, expected in [("none", loss), ("sum", loss.sum()), ("mean", loss.mean())]:
        assert_close(jk.smooth_l1_loss(x, target, beta, reduction=reduction), expected)
    direct = jk.smooth_l1_grad(x, target, cotangent, beta)
    assert_close(direct, cotangent * np.where(inside, d / (beta or 1), np.sign(d)))
    np.testing.assert_array_equal(gradients(x, target, cotangent, beta), (direct, -direct))


def test_float16_does_not_overflow():
    x, one = jnp.float16(400), jnp.float16(1)
    assert_same_bits(jk.smooth_l1_loss(x, 0, 500), np.float16(160))
    assert_same_bits(jk.smooth_l1_grad(x, 0, 1, 500), np.float16(0.8))
    assert_same_bits(gradients(x, 0 * x, one, 500)[0], np.float16(0.8))
    assert jk.smooth_l1_loss(jnp.full(100_000, x), 0, 500, reduction="mean") == 160


def test_a_python_target_is_not_rounded_to_16_bits():
    assert jk.smooth_l1_loss(jnp.bfloat16(256), 257.0, 0.0) == 1


def test_where_leaves_out_even_nan():
    x, where = jnp.array([[0.5, 3.0], [jnp.nan, jnp.inf]]), np.array([[True], [False]])

    def mean(x, where):
        return jk.smooth_l1_loss(x, 0.0, reduction="mean", where=where)

    assert jk.smooth_l1_loss(x, 0.0, where=where).tolist() == [[0.125, 2.5], [0, 0]]
    value, gradient = jax.value_and_grad(mean)(x, where)
    assert (value, gradient.tolist()) == (1.3125, [[0.25, 0.5], [0, 0]])
    assert mean(x, where & False) == 0


def test_nonfinite_input_shows():
    x = jnp.array([jnp.nan, -jnp.inf])
    np.testing.assert_array_equal(jk.smooth_l1_loss(x, 0.0), [np.nan, np.inf])
    np.testing.assert_array_equal(jk.smooth_l1_grad(x, 0.0, 1.0), [np.nan, -1])


def test_second_derivative_and_derivative_for_beta():
    x = jnp.array([0.0, 1.0, 5.0])
    curvature = jax.vmap(jax.hessian(lambda x: jk.smooth_l1_loss(x, 0.0, 2.0)))(x)
    assert curvature.tolist() == [0.5, 0.5, 0]
    assert jax.jacobian(lambda b: jk.smooth_l1_loss(x, 0.0, b))(2.0).tolist() == [0, -0.125, -0.5]


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float64])
def test_untidy_input(dtype):
    loss = jk.smooth_l1_loss(np.array([1, 7], dtype), np.array([4, 7], dtype))
    assert_same_bits(loss, np.float32([2.5, 0]))


@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (3, 4)])
def test_weights_multiply_the_losses_but_not_the_count(shape):
    rng = np.random.default_rng(0)
    x, weights = np.float32(2 * rng.normal(size=(3, 4))), rng.integers(0, 4, shape) + (not shape)
    where, losses = np.arange(3)[:, None] > 0, np.asarray(jk.smooth_l1_loss(x, 0.0)) * weights
    for reduction, expected in [("none", losses), ("sum", losses.sum()), ("mean", losses.mean())]:
        assert_close(jk.smooth_l1_loss(x, 0.0, reduction=reduction, weights=weights), expected)
    value, gradient = jax.value_and_grad(jk.smooth_l1_loss)(
        x, 0.0, reduction="mean", where=where, weights=weights.tolist()
    )
    assert_close(value, losses[1:].sum() / 8)
    assert_close(gradient, np.clip(x, -1, 1) * weights * where / 8)


def test_weights_get_a_gradient_and_may_be_nan_where_they_do_not_count():
    def total(x, weights):
        return jk.smooth_l1_loss(x, 0.0, reduction="sum", where=[True, False], weights=weights)

    value, grads = jax.value_and_grad(total, (0, 1))(
        jnp.array([3, jnp.nan]), jnp.array([2, jnp.nan])
    )
    assert (value, [g.tolist() for g in grads]) == (5, [[2, 0], [2.5, 0]])


def test_weights_are_not_rounded_to_16_bits():
    loss = jk.smooth_l1_loss(jnp.float16(2.0**-10), 0, 0.0, weights=np.float32(2**20))
    assert_same_bits(loss, np.float16(1024))


@pytest.mark.parametrize("shape", [(3,), (2, 3, 4), (4, 1)])
def test_weights_that_do_not_broadcast_are_refused(shape):
    with pytest.raises(ValueError, match=r"^weights has shape"):
        jk.smooth_l1_loss(np.ones((3, 4)), 0.0, weights=np.ones(shape))
