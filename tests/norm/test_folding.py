import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same_bits

import jaxopt_kernels as jk

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def norm(channels):
    return normal(channels), normal(channels), (normal(channels), np.exp(normal(channels)))


def test_a_folded_network_has_the_same_logits():
    def convolve(x, kernel, groups=1):
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", feature_group_count=groups)

    layers = [
        (lambda x, w, b: convolve(x, w) + b[None], normal(4, 3, 3, 3), normal(4, 1, 1), 0),
        (lambda x, w, b: convolve(x, w, 4) + b.reshape(1, 4, 1, 1), normal(4, 1, 3, 3), None, 0),
        (lambda x, w, b: x.mean((2, 3)) @ w + b[None], normal(4, 5), normal(5), -1),
    ]

    @jax.jit
    def both(x):
        folded = x
        for linear, kernel, bias, axis in layers:
            numbers = norm(kernel.shape[axis])
            x = linear(jnp.tanh(x), kernel, np.zeros(4, "f") if bias is None else bias)
            x, _ = jk.batch_norm(x, *numbers, training=False, axis=1, eps=0.01)
            weights = jk.fold_batch_norm(kernel, bias, *numbers, eps=0.01, axis=axis)
            folded = linear(jnp.tanh(folded), *weights)
        return folded, x

    assert_close(*both(normal(2, 3, 5, 5)), 1e-6)


def test_16_bit_weights_are_rounded_once():
    kernel, bias, numbers = jnp.bfloat16(normal(3, 4)), jnp.bfloat16(normal(4)), norm(4)
    wide = jk.fold_batch_norm(jnp.float32(kernel), jnp.float32(bias), *numbers)
    assert_same_bits(jk.fold_batch_norm(kernel, bias, *numbers), tuple(map(jnp.bfloat16, wide)))


def test_lists_of_integers_and_no_scale_or_bias():
    kernel, bias = jk.fold_batch_norm([[1], [3]], [2], None, None, ([1], [4]), eps=0)
    assert (kernel.tolist(), bias.tolist()) == ([[0.5], [1.5]], [0.5])


@pytest.mark.parametrize("shape", [(2, 2), (2, 3, 2), (2, 5, 2, 2), (5, 2, 2, 2)])
def test_an_axis_that_the_shape_leaves_open_is_asked_for(shape):
    with pytest.raises(ValueError, match=r"could lie.*-1 in flax.*0 in equinox.*1 for PyTorch"):
        jk.fold_batch_norm(normal(*shape), None, *norm(2))


@pytest.mark.parametrize("shape", [(3, 2), (3, 2, 2), (3, 3, 2, 2), (1, 1, 3, 1), (2,)])
def test_other_kernels_of_flax_need_no_axis(shape):
    arguments = normal(*shape), None, *norm(shape[-1])
    assert_same_bits(jk.fold_batch_norm(*arguments), jk.fold_batch_norm(*arguments, axis=-1))


def test_a_transposed_convolution_of_pytorch():
    kernel = np.float32([[1, 2], [3, 4]])[..., None]  # In, out, width.
    kernel, bias = jk.fold_batch_norm(kernel, None, None, None, ([0, 0], [1, 4]), eps=0, axis=1)
    assert (np.ones(2) @ kernel[..., 0] + bias).tolist() == [4, 3]


@pytest.mark.parametrize(
    ("bias", "options", "message"),
    [
        (None, {"axis": 0}, "stats.mean has shape"),
        (None, {"axis": 2}, "axis must be"),
        (np.ones((2, 2)), {}, "kernel_bias has shape"),
        (None, {"eps": -1}, "eps must be"),
    ],
)
def test_a_mistake_is_named(bias, options, message):
    with pytest.raises(ValueError, match=message):
        jk.fold_batch_norm(normal(3, 4), bias, *norm(4), **options)
