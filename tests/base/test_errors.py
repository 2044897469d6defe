"""Bad input gets an error that names the cause and the fix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import each_factory

import jaxopt_kernels as jk

PARAMS = {"layer": {"w": jnp.ones((2, 3)), "b": jnp.ones(3)}}
OUT_OF_RANGE = {
    jk.momentum: {"beta": 1, "batch_size": 0, "dampening": 1.1},
    jk.rmsprop: {"decay": 1, "eps": -1e-8, "momentum": 1.5, "initial_scale": -1},
    jk.adagrad: {"initial_accumulator_value": -1, "eps": -1},
    jk.adamw: {"b1": 1, "b2": 1, "eps": -1},
    jk.lamb: {"b1": 1, "b2": 1, "eps": -1, "min_trust_ratio": -1, "max_trust_ratio": 0},
}


def with_w(leaf):
    return {"layer": PARAMS["layer"] | {"w": leaf}}


@each_factory
def test_numbers_out_of_range(factory):
    for name, bad in (OUT_OF_RANGE[factory] | {"learning_rate": -1, "weight_decay": -1}).items():
        for value in (bad, jnp.asarray(bad), np.nan, np.inf, -0.5):
            with pytest.raises(ValueError, match=f"^{name} must be .*, got"):
                factory(**{"learning_rate": 0.1, name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b1": "0.9"}, "b1 must be a number"),
        ({"b1": None}, "b1 must be a number"),
        ({"b1": 0.5j}, "b1 must be real"),
        ({"eps": jnp.ones(2)}, r"eps must be a scalar, got shape \(2,\)"),
        ({"min_trust_ratio": 2, "max_trust_ratio": 1}, "must not exceed max_trust_ratio"),
        ({"backend": "cuda"}, "backend must be 'auto' or 'xla'"),
        ({"skip_nonfinite": "no"}, "skip_nonfinite must be True or False"),
        ({"trust_ratio_mask": jnp.array(True)}, "static_args='trust_ratio_mask'"),
        ({"per_slice_mask": {"w": np.ones(2, bool)}}, r"per_slice_mask\['w'\] must be True or"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jk.lamb(0.1, **options)


@each_factory
@pytest.mark.parametrize(
    ("grads", "message"),
    [
        (with_w(jnp.ones(3)), r"grads\['layer'\]\['w'\] has shape \(3,\).*\(2, 3\)"),
        (with_w(1.0), r"has shape \(\).*never broadcast"),
        (with_w(None), r"params\['layer'\]\['w'\] has no leaf in grads"),
        (PARAMS | {"more": 1.0}, r"grads\['more'\] has no leaf in params"),
        (PARAMS | {"more": None}, "expected PyTreeDef"),
        (with_w(jnp.ones((2, 3), int)), r"grads\['layer'\]\['w'\] must be float.*int32"),
        (with_w(jnp.ones((2, 3), complex)), "is complex, but its parameter is float32"),
    ],
)
def test_gradients_that_do_not_fit(factory, grads, message):
    tx = factory(0.1)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.jit(tx.update)(grads, tx.init(PARAMS), PARAMS)


@each_factory
@pytest.mark.parametrize("leaf", [jnp.arange(3), np.ones(2, bool), 3, "relu", jax.random.key(0)])
def test_a_leaf_that_cannot_be_trained(factory, leaf):
    with pytest.raises(TypeError, match=r"params\['layer'\]\['w'\] must be float.*optax.masked"):
        factory(0.1).init(with_w(leaf))


@each_factory
def test_wrong_calls(factory):
    tx = factory(0.1)
    state = tx.init(PARAMS)
    with pytest.raises(ValueError, match=r"tx.update\(grads, state, params\)"):
        tx.update(PARAMS, state)
    with pytest.raises(TypeError, match=r"The order is \(grads, state, params\)"):
        jk.step(tx, PARAMS, PARAMS, state)
    with pytest.raises(ValueError, match=r"skip_update must be one flag.*\(3,\)"):
        tx.update(PARAMS, state, PARAMS, skip_update=jnp.zeros(3, bool))
    with pytest.raises(ValueError, match="schedule's value must be a scalar"):
        factory(lambda t: jnp.ones(3)).update(PARAMS, state, PARAMS)
    with pytest.raises(ValueError, match="schedule's value must be finite and at least 0"):
        factory(optax.constant_schedule(-1.0)).update(PARAMS, state, PARAMS)
    with pytest.raises(ValueError, match="weight_decay_mask must have the structure of params"):
        factory(0.1, weight_decay_mask={"other": True}).update(PARAMS, state, PARAMS)


@each_factory
@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (with_w(jnp.ones(3)), PARAMS, r"\['w'\] is float32\[3\].*needs float32\[2, 3\]"),
        (PARAMS["layer"], PARAMS, "must have the structure of params"),
        (with_w(jnp.ones((2, 3), jnp.bfloat16)), PARAMS, r"state.master.*jk.step"),
        (PARAMS, with_w(jnp.ones((2, 3), jnp.bfloat16)), r"state.master.*\['w'\] is None"),
    ],
)
def test_state_made_for_other_params(factory, before, after, message):
    with pytest.raises(ValueError, match=message):
        factory(0.1).update(after, factory(0.1).init(before), after)


def test_state_made_with_other_options():
    plain, centered = jk.rmsprop(0.1), jk.rmsprop(0.1, centered=True)
    for made_by, used_by in [(plain, centered), (centered, plain)]:
        with pytest.raises(ValueError, match=r"state\.mu"):
            used_by.update(PARAMS, made_by.init(PARAMS), PARAMS)


@each_factory
@pytest.mark.parametrize(
    "mask", [lambda p: jax.tree.map(lambda x: x.ndim > 1, p), lambda p: dict.fromkeys(p, True)]
)
def test_a_mask_function_taken_for_a_schedule(factory, mask):
    tx = optax.inject_hyperparams(factory)(0.1, weight_decay=0.1, weight_decay_mask=mask)
    partial = optax.inject_hyperparams(functools.partial(factory, weight_decay_mask=mask))(0.1)
    for injected in (tx, partial):
        with pytest.raises(TypeError, match="static_args='weight_decay_mask'"):
            injected.init(PARAMS)


@each_factory
def test_16_bit_hyperparameters(factory):
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        optax.inject_hyperparams(factory)(0.1).init(jnp.ones(2, jnp.bfloat16))


def test_master_params_of_something_else():
    half = {"w": jnp.ones(2, jnp.bfloat16)}
    state = jk.lamb(0.1).init(half)
    with pytest.raises(ValueError, match=r"master_params\(state, params\)"):
        jk.master_params(half, state)
    with pytest.raises(ValueError, match=r"params\['w'\]"):
        jk.master_params(state, {"model": half})


def test_clipping():
    with pytest.raises(ValueError, match="max_norm must be finite and above 0"):
        jk.clip_by_global_norm(-1)
    with pytest.raises(TypeError, match=r"grads\['ids'\] must be float"):
        jk.clip_by_global_norm(1).update({"ids": jnp.arange(2)}, optax.EmptyState())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": jnp.ones(4)}, r"shape \(4,\).*shape \(4, 1\)"),
        ({"targets": 1j}, "targets must be real"),
        ({"beta": -1}, "beta must be finite and at least 0"),
        ({"reduction": "avg"}, "reduction must be 'none', 'mean' or 'sum'"),
        ({"where": jnp.ones(4, bool)}, r"where has shape \(4,\)"),
        ({"where": jnp.ones((4, 1))}, "where must be boolean"),
    ],
)
def test_smooth_l1(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jk.smooth_l1_loss(**{"predictions": jnp.ones((4, 1)), "targets": 0.0} | options)


def test_smooth_l1_grad_never_broadcasts():
    with pytest.raises(ValueError, match=r"cotangent has shape \(4,\).*\(4, 1\)"):
        jk.smooth_l1_grad(jnp.ones((4, 1)), 0.0, jnp.ones(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": -1}, r"shape \(2, 3, 5\) has 5 channels on axis 2. Pass axis=1"),
        ({"axis": 3}, "axis must be the index of the channel axis"),
        ({"axis": (0, 2)}, "axis must be the index of the channel axis"),
        ({"x": jnp.ones(3)}, "x must have a batch axis and a channel axis"),
        ({"scale": jnp.ones(1)}, r"scale has shape \(1,\)"),
        ({"bias": jnp.ones((1, 3, 1))}, r"bias has shape \(1, 3, 1\)"),
        ({"mask": jnp.ones(5, bool)}, r"mask has shape \(5,\).*rank"),
        ({"mask": jnp.ones((2, 1, 4), bool)}, r"mask has shape \(2, 1, 4\)"),
        ({"stats": None}, "batch_norm_init"),
        (
            {"stats": jk.batch_norm_init(3)._asdict()},
            r'BatchNormStats\(stats\["mean"\], stats\["var"\]\)',
        ),
        (
            {"backend": "native", "mask": jnp.ones((2, 1, 1), bool)},
            "cannot run batch_norm on x: it has a mask",
        ),
        ({"stats": (jnp.zeros(3, jnp.bfloat16),) * 2}, "stats.mean must be float32 or float64"),
        ({"update_rate": 1.5}, "update_rate must be between 0 and 1"),
        ({"eps": np.nan}, "eps must be finite"),
        ({"training": jnp.array(True)}, "training must be True or False.*static_argnames"),
        ({"backend": "cudnn"}, "backend must be"),
    ],
)
def test_batch_norm(options, message):
    good = {"x": jnp.ones((2, 3, 5)), "scale": None, "bias": None, "stats": jk.batch_norm_init(3)}
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        jk.batch_norm(**good | {"training": True, "axis": 1} | options)


def test_batch_norm_init():
    with pytest.raises(ValueError, match="num_features must be the number of channels"):
        jk.batch_norm_init((3, 3))
    with pytest.raises(TypeError, match="dtype must be float32 or float64"):
        jk.batch_norm_init(3, jnp.bfloat16)


@each_factory
@pytest.mark.parametrize("bad", [-1.0, np.nan])
def test_a_bad_limit_or_scale(factory, bad):
    with pytest.raises(
        ValueError, match=r"max_grad_norm must be .* above 0, or inf for no clipping"
    ):
        factory(0.1, max_grad_norm=bad)
    scales = {"layer": {"w": bad, "b": 1}}
    for given in (scales, lambda _: scales):
        with pytest.raises(
            ValueError, match=r"lr_scale\['layer'\]\['w'\] must be finite and at least 0"
        ):
            factory(0.1, lr_scale=given).update(PARAMS, factory(0.1).init(PARAMS), PARAMS)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"layer": {"w": 1}}, r"params\['layer'\]\['b'\] has no value in lr_scale.*jax.tree.map"),
        ({"layer": {"w": 1, "b": None}}, r"params\['layer'\]\['b'\] has no value in lr_scale"),
        ({"layer": 1, "head": 2}, r"lr_scale\['head'\] has no leaf in params"),
        ({"layer": np.ones(2)}, r"lr_scale has 2 numbers for params\['layer'\]\['b'\]"),
        (lambda params: None, r"has no value in lr_scale"),
        (lambda count: 1 - count, "A schedule belongs in learning_rate"),
        ({"layer": True}, r"lr_scale\['layer'\] must be a number"),
    ],
)
def test_scales_that_do_not_fit(scales, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jk.lamb(0.1, lr_scale=scales).update(PARAMS, jk.lamb(0.1).init(PARAMS), PARAMS)


def test_a_scale_function_taken_for_a_schedule():
    with pytest.raises(TypeError, match="static_args='lr_scale'"):
        optax.inject_hyperparams(jk.adamw)(0.1, lr_scale=lambda p: 0.5).init(PARAMS)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.uint8])
@pytest.mark.parametrize("name", ["count", "skipped"])
def test_a_counter_that_was_cast(dtype, name):
    tx = jk.lamb(0.1)
    with pytest.raises(TypeError, match=f"state.{name} is {dtype.dtype}.*int32"):
        tx.update(PARAMS, tx.init(PARAMS)._replace(**{name: jnp.zeros((), dtype)}), PARAMS)


@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.mixed_precision, jk.skip_together])
def test_a_state_restored_as_a_dict(wrap):
    tx = wrap(jk.lamb(0.1))
    state = tx.init(PARAMS)
    name = type(state).__name__
    with pytest.raises(
        TypeError, match=rf"tx.init\(params\) as the target.*jk.{name}\(\*\*state\)"
    ):
        tx.update(PARAMS, state._asdict(), PARAMS)
    assert type(tx.update(PARAMS, getattr(jk, name)(**state._asdict()), PARAMS)[1]) is type(state)


@pytest.mark.parametrize("wrap", [jk.mixed_precision, jk.skip_together, jk.lazy_rows])
def test_wrapping_a_factory(wrap):
    with pytest.raises(TypeError, match="wraps an optax transformation"):
        wrap(optax.adam)
