"""Code that knows nothing of RowSparse must give the dense result, or raise."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, densified

import jaxopt_kernels as jk

# As many ids as rows, so that a confusion of the two would not be caught by a shape.
PARAMS = {"table": jnp.arange(1.0, 9).reshape(4, 2)}
SPARSE = {"table": jk.RowSparse([3, 1, 3, -1], [[1.0, -2], [3, 4], [5, 6], [7, 8]], 4)}
DENSE = {"table": SPARSE["table"].to_dense()}
SCHEDULE = optax.linear_schedule(0.1, 0.2, 5)

TRANSFORMATIONS = {
    **{
        name: getattr(optax, name)(0.1)
        for name in [
            "adabelief",
            "adadelta",
            "adafactor",
            "adagrad",
            "adam",
            "adamax",
            "adamw",
            "amsgrad",
            "fromage",
            "lamb",
            "lars",
            "lion",
            "nadam",
            "novograd",
            "radam",
            "rmsprop",
            "rprop",
            "sgd",
            "sign_sgd",
            "sm3",
            "yogi",
            "add_decayed_weights",
            "adaptive_grad_clip",
            "clip",
            "clip_by_block_rms",
            "clip_by_global_norm",
            "ema",
            "scale",
            "trace",
        ]
    },
    **{
        name: getattr(optax, name)()
        for name in [
            "centralize",
            "identity",
            "keep_params_nonnegative",
            "normalize_by_update_norm",
            "scale_by_param_block_norm",
            "scale_by_sign",
            "scale_by_trust_ratio",
            "set_to_zero",
            "zero_nans",
        ]
    },
    "sgd_schedule": optax.sgd(SCHEDULE),
    "sgd_momentum": optax.sgd(0.1, 0.9),
    "add_noise": optax.add_noise(0.1, 0.5, key=0),
    "apply_every": optax.apply_every(1),
    "apply_if_finite": optax.apply_if_finite(jk.lamb(0.1), 1),
    "multi_steps": optax.MultiSteps(jk.lamb(0.1), 1),
    "inject_sgd": optax.inject_hyperparams(optax.sgd)(0.1),
    "inject_ours": optax.inject_hyperparams(jk.lamb)(SCHEDULE),
    "masked_ours": optax.masked(jk.lamb(0.1), {"table": True}),
    "partition_ours": optax.partition({"a": jk.lamb(0.1)}, {"table": "a"}),
    "chain_ours": optax.chain(jk.clip_by_global_norm(1.0), jk.lamb(0.1), optax.scale(2.0)),
}
OPERATIONS = {
    **{
        name: lambda g, tx=tx: optax.apply_updates(PARAMS, tx.update(g, tx.init(PARAMS), PARAMS)[0])
        for name, tx in TRANSFORMATIONS.items()
    },
    **{
        f"map_{name}": lambda g, f=f: jax.tree.map(f, g)
        for name, f in {
            "times": lambda x: 2 * x,
            "times_float": lambda x: x * 0.5,
            "divide": lambda x: x / 2,
            "plus": lambda x: x + 1,
            "negate": lambda x: -x,
            "square": jnp.square,
            "abs": jnp.abs,
            "sign": jnp.sign,
            "clip": lambda x: jnp.clip(x, -1, 1),
            "nan_to_num": jnp.nan_to_num,
            "cast": lambda x: x.astype(jnp.float32),
            "mean": jnp.mean,
            "copy": jnp.copy,
            "zeros_like": jnp.zeros_like,
            "ones_like": jnp.ones_like,
            "select": lambda x: jnp.where(True, x, x),
            "stop_gradient": jax.lax.stop_gradient,
        }.items()
    },
    "map_add": lambda g: jax.tree.map(jnp.add, g, g),
    "map_descend": lambda g: jax.tree.map(lambda p, g: p - 0.1 * g, PARAMS, g),
    "map_product": lambda g: jax.tree.map(lambda p, g: p * g, PARAMS, g),
    "map_jnp_add": lambda g: jax.tree.map(jnp.add, PARAMS, g),
    "tree_add": lambda g: optax.tree.add(g, g),
    "tree_add_scale": lambda g: optax.tree.add_scale(PARAMS, 2.0, g),
    "tree_scale": lambda g: optax.tree.scale(2.0, g),
    "tree_cast": lambda g: optax.tree.cast(g, jnp.float32),
    "tree_norm": optax.tree.norm,
    "tree_sum": optax.tree.sum,
    "tree_max": optax.tree.max,
    "tree_vdot": lambda g: optax.tree.vdot(g, g),
    "pmean": lambda g: jax.vmap(lambda _: jax.lax.pmean(g, "i"), out_axes=None, axis_name="i")(
        jnp.ones(2)
    ),
}
ON_THE_IDS = "key<fry>"
# Eagerly, an array of keys lacks the method. Under jit, the operation refuses its dtype.
BY_A_METHOD = "Cannot call abstract method|key<fry>"
_REFUSALS = {
    (ValueError, "pytree structure error|Custom node type mismatch"): """
        adabelief adadelta adagrad adam adamax adamw amsgrad fromage lamb lars lion nadam novograd
        radam rmsprop rprop sm3 yogi add_decayed_weights ema trace scale_by_param_block_norm
        scale_by_trust_ratio sgd_momentum apply_every multi_steps""",
    (ValueError, ON_THE_IDS): "adafactor sgd_schedule add_noise",
    (TypeError, ON_THE_IDS): """
        sgd sign_sgd clip scale scale_by_sign inject_sgd map_times map_times_float map_divide
        map_plus map_negate map_square map_abs map_sign map_clip map_mean map_add tree_add
        tree_scale tree_sum tree_max pmean""",
    (AssertionError, ON_THE_IDS): "tree_vdot",
    ((NotImplementedError, TypeError), BY_A_METHOD): """
        adaptive_grad_clip clip_by_block_rms clip_by_global_norm normalize_by_update_norm
        tree_norm""",
    ((NotImplementedError, ValueError), BY_A_METHOD): "map_cast tree_cast",
    (TypeError, "requires ndarray or scalar arguments"): "keep_params_nonnegative map_jnp_add",
    (TypeError, "cond branch outputs must have the same pytree structure"): "apply_if_finite",
    (TypeError, "has lost its ids"): "map_ones_like",
    (TypeError, "scales by a scalar only"): "map_product",
}
REFUSALS = {name: error for error, names in _REFUSALS.items() for name in names.split()}


@pytest.mark.parametrize("name", OPERATIONS)
def test_it_works_or_it_raises(name):
    operation = OPERATIONS[name]
    expected = jax.jit(operation)(DENSE)
    for run in (operation, jax.jit(operation)):
        if name in REFUSALS:
            with pytest.raises(REFUSALS[name][0], match=REFUSALS[name][1]):
                densified(run(SPARSE))
        else:
            assert_close(densified(run(SPARSE)), jax.tree.map(np.asarray, expected))


def test_ids_overwritten_under_jit_give_nan():
    assert not jax.jit(lambda g: jk.all_finite(jax.tree.map(jnp.ones_like, g)))(SPARSE)


def test_code_that_passes_over_the_ids_is_right_after_a_merge():
    grad = jk.RowSparse([1, 1, 2, 2, -1], [np.nan, 2, 3, 1, 9], 3).merge()
    tx = optax.zero_nans()
    scrubbed, _ = tx.update(grad, tx.init(jnp.zeros(3)))
    assert scrubbed.to_dense().tolist() == [0, 0, 4]
    assert optax.tree.norm(eqx.filter(scrubbed, eqx.is_inexact_array)) == 4
