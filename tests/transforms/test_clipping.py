import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same_bits, random_tree

import jaxopt_kernels as jk


def clip(grads, max_norm):
    tx = jk.clip_by_global_norm(max_norm)
    return tx.update(grads, tx.init(grads))[0]


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_agrees_with_optax_in_float32(self):
        grads = random_tree(0) | {
            "complex": jnp.array([1 + 2j]),
            "none": None,
            "empty": jnp.ones(0),
        }
        assert_close(self.variant(jk.global_norm)(grads), optax.tree.norm(grads))
        expected, _ = optax.clip_by_global_norm(0.5).update(grads, optax.EmptyState())
        assert_close(self.variant(clip)(grads, 0.5), expected)
        assert_same_bits(self.variant(clip)(grads, 100.0), grads)


def test_float16_squares_do_not_overflow():
    assert_same_bits(clip(jnp.float16([300, 1]), 1.0), np.float16([1, 1 / 300]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_squares_beyond_float32_do_not_overflow(dtype):
    grads = jnp.array([3, 4], dtype) * 2.0**100
    assert jax.jit(jk.global_norm)(grads) == 5 * 2.0**100
    assert_close(clip(grads, 5.0), [3, 4])


def test_norm_of_many_bfloat16_ones():
    assert jk.global_norm(jnp.ones(10_000, jnp.bfloat16)) == 100


def test_untidy_and_empty_trees():
    assert jk.global_norm({"a": 3, "b": np.float64([4])}) == 5
    assert jk.global_norm({}) == 0
    assert clip({}, 1.0) == {}


def test_each_leaf_keeps_its_dtype(x64):
    grads = [jnp.ones(4, dtype) for dtype in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)]
    assert_same_bits(jax.jit(clip)(grads, 1.0), [g / 4 for g in grads])


def test_derivatives():
    assert_close(jax.grad(jk.global_norm)(jnp.array([3.0, 4])), [0.6, 0.8])
    assert jax.grad(jk.global_norm)(jnp.zeros(2)).tolist() == [0, 0]
    assert jax.grad(lambda g: clip(g, 1.0).sum())(jnp.zeros(2)).tolist() == [1, 1]


def test_a_factor_too_small_for_float32_does_not_zero_the_gradient():
    assert_close(jax.jit(clip)(jnp.array([3e37, 4e37]), 5e-3), [3e-3, 4e-3])


def test_the_gradient_of_an_integer_counts_for_nothing():
    grads = jax.grad(lambda tree: tree["x"] * 3, allow_int=True)({"x": 1.0, "n": jnp.arange(2)})
    assert (jk.global_norm(grads), jk.all_finite(grads)) == (3, True)
