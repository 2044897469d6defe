"""Small inputs with known answers, of kinds that other libraries get wrong."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    BACKENDS,
    assert_close,
    each_backend,
    each_factory,
    each_road,
    minus,
    random_tree,
    run,
)

import jaxopt_kernels as jk


@pytest.fixture(params=BACKENDS)
def lamb(request):
    return functools.partial(jk.lamb, 0.1, eps=1e-12, backend=request.param)


def one_step(tx, params, grads=None):
    params = jnp.float32(params)
    return run(tx, params, [jnp.ones_like(params) if grads is None else jnp.float32(grads)])[0]


@pytest.mark.parametrize(("lr_in_momentum", "expected"), [(True, -0.2), (False, -0.119)])
def test_momentum_forms_differ_under_a_schedule(lr_in_momentum, expected):
    tx = jk.momentum(lambda t: jnp.where(t == 0, 0.1, 0.01), lr_in_momentum=lr_in_momentum)
    assert_close(run(tx, 0.0, [1.0, 1.0])[0], expected)


@pytest.mark.parametrize(("inside", "expected"), [(True, -7.071068), (False, -9.090909)])
def test_rmsprop_place_of_eps(inside, expected):
    assert_close(one_step(jk.rmsprop(1, 0.99, 0.01, eps_in_sqrt=inside), 0), expected)


def test_rmsprop_initial_scale():
    assert_close(one_step(jk.rmsprop(0.1, 0.9, 0, initial_scale=1), 0), -0.1)


def test_centered_rmsprop_keeps_its_digits_under_a_constant_gradient():
    tx = jk.rmsprop(1, 0.9, 1e-8, centered=True)
    _, moves = jax.lax.scan(lambda s, _: tx.update(0.7, s, 0.0)[::-1], tx.init(0.0), length=300)
    assert np.isfinite(moves).all()
    assert_close(moves[99], -193.96, 3e-5)
    assert_close(moves[129], -933.98, 3e-5)


@pytest.mark.parametrize("eps_in_sqrt", [True, False])
def test_rmsprop_zero_over_zero_is_zero(eps_in_sqrt):
    tx = jk.rmsprop(0.1, 0.75, 0, eps_in_sqrt=eps_in_sqrt)
    assert_close(one_step(tx, [1, 1], [0, 1]), [1, 0.8])


def test_lamb_zero_over_zero_is_zero(lamb):
    assert_close(one_step(lamb(eps=0), [3, 4], [0, 1]), [3, 3.5])


def test_lamb_trains_zero_weights(lamb):
    assert_close(one_step(lamb(), [0, 0], [1, -1]), [-0.1, 0.1])


def test_lamb_decay_and_trust_ratio_masks(lamb):
    assert_close(one_step(lamb(weight_decay=0.1), [3, 4]), [2.659775, 3.633603])
    plain = lamb(weight_decay=0.1, weight_decay_mask=False, trust_ratio_mask=False)
    assert_close(one_step(plain, [3, 4]), [2.9, 3.9])


def test_lamb_bounds_the_ratio(lamb):
    assert_close(one_step(lamb(max_trust_ratio=10), [30, 40]), [29, 39])


@pytest.mark.parametrize("layers", [[[1], [100]], [1, 100]])
def test_lamb_gives_stacked_layers_their_own_ratio(layers):
    params = jnp.float32(layers)
    params, state = run(jk.lamb(0.1, eps=1e-12, per_slice_mask=True), params, [params * 0 + 1])
    np.testing.assert_allclose(params.ravel(), [0.9, 90], rtol=1e-6)
    assert_close(state.trust_ratio, [50.5])


def test_lamb_logs_ratios_in_tree_order(lamb):
    params = {
        "a": jnp.full(4, 2.0),
        "b": jnp.bfloat16([5]),
        "c": None,
        "d": jnp.full(3, 7.0),
        "e": 9.0,
    }
    tx = lamb(trust_ratio_mask=lambda p: {key: key != "e" for key in p})
    assert_close(
        run(tx, params, [jax.tree.map(jnp.ones_like, params)])[1].trust_ratio, [2, 5, 7, 1]
    )


def test_lamb_norms_of_a_large_leaf_keep_their_digits(lamb):
    params = np.random.default_rng(0).uniform(1, 2, 3_000_017).astype(np.float32)
    _, state = run(lamb(), params, [np.ones_like(params)])
    assert_close(state.trust_ratio, [np.sqrt(np.mean(np.float64(params) ** 2))], 2e-6)


@each_factory
def test_a_mask_may_be_a_prefix(factory):
    params = {"decayed": random_tree(0), "spared": random_tree(0), "none": None}
    grads = [{"decayed": random_tree(1), "spared": random_tree(1), "none": None}]
    mask = {"decayed": True, "spared": np.False_, "none": True}
    masked, _ = run(factory(0.1, weight_decay=0.5, weight_decay_mask=mask), params, grads)
    assert_close(
        masked["decayed"], run(factory(0.1, weight_decay=0.5), params, grads)[0]["decayed"]
    )
    assert_close(masked["spared"], run(factory(0.1, weight_decay=0), params, grads)[0]["spared"])


def test_options_that_are_off_leave_nothing_in_the_program():
    tx, x = jk.momentum(0.1), jnp.ones(5)
    program = jax.jit(tx.update).lower(x, tx.init(x), x).as_text()
    on_arrays = re.findall(r'= "?(?:stablehlo\.)?(\w+).*tensor<5x\w+>$', program, re.M)
    assert sorted(on_arrays) == ["add", *["broadcast_in_dim"] * 2, "multiply", "multiply"]


def test_step_takes_any_transformation():
    tx = optax.scale(-1.0)
    assert jk.step(tx, 1.0, tx.init(3.0), 3.0, value=0.5)[0] == 2


@each_backend
@each_road
@pytest.mark.parametrize("name", ["adamw", "adagrad"])
def test_the_defaults_give_optax_s_numbers(name, backend, step):
    start, grads = random_tree(0), [random_tree(seed) for seed in range(1, 21)]
    schedule = optax.warmup_cosine_decay_schedule(0, 0.3, 5, 20)
    ours, _ = run(getattr(jk, name)(schedule, backend=backend), start, grads, step)
    assert_close(
        minus(ours, start), minus(run(getattr(optax, name)(schedule), start, grads)[0], start), 2e-5
    )


@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.lazy_rows], ids=["exact", "lazy"])
def test_row_wise_adagrad_keeps_one_number_for_each_row(wrap):
    tx = wrap(jk.adagrad(1.0, 0.0, 0.0, rowwise_mask=lambda p: {"table": True, "head": False}))
    params = {"table": jnp.zeros((3, 2)), "head": jnp.zeros((1, 2))}
    grads = {"table": jk.RowSparse([2, 2], [[1.0, 3], [0, 4]], 3), "head": jnp.array([[1.0, 7]])}
    params, state = run(tx, params, [grads], jk.step)
    assert_close(
        params, {"table": np.array([[0, 0], [0, 0], [-0.2, -1.4]]), "head": -np.ones((1, 2))}
    )
    assert_close(state.sum_of_squares, {"table": np.array([0, 0, 25]), "head": np.array([[1, 49]])})
