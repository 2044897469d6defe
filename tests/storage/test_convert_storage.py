"""Moving a run between ways of storing it."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import FIVE_BYTES, assert_close, assert_same_bits, run

import jaxopt_kernels as jk
from jaxopt_kernels.interop.torch import import_optimizer

# Each with the params' dtype, and the error of its weights and of its slots.
STORAGES = {
    "float32": ({}, jnp.float32, 0, 0),
    "masters": ({}, jnp.bfloat16, 0, 0),
    "twelve": ({"master_dtype": jnp.int16}, jnp.bfloat16, 0, 0),
    "six": ({"master_weights": False, "state_dtype": jnp.bfloat16}, jnp.bfloat16, 2**-8, 2**-8),
    "five": (FIVE_BYTES, jnp.bfloat16, 2**-16, 0.04),
}


def tree(seed):
    rng = np.random.default_rng(seed)
    shapes = {"bias": (5,), "ragged": (3, 40), "w": (4, 64)}
    return {name: np.float32(rng.normal(size=s)) for name, s in shapes.items()}


@functools.cache
def trained(make):
    return run(make(0.1), tree(0), [tree(1), tree(2), tree(3)], jk.step)


def converted(make, storage, params, state):
    options, dtype, *_ = STORAGES[storage]
    tx = make(0.1, **options)
    params, state = jk.convert_storage(tx, state, params, dtype)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    return params, state


CENTERED = functools.partial(jk.rmsprop, centered=True, momentum=0.9)


@pytest.mark.quick_only("lamb|five-six")
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(STORAGES, 2)))
@pytest.mark.parametrize("make", [jk.lamb, jk.momentum, CENTERED, jk.adagrad])
def test_from_any_storage_to_any_other(make, first, second):
    expected = found = trained(make)
    for storage in (first, second, "float32"):
        found = converted(make, storage, *found)
    errors = [STORAGES[first][k] + STORAGES[second][k] for k in (2, 3)]
    for own, exact, error in zip(found, expected, errors, strict=True):
        assert_close(own, exact, error) if error else assert_same_bits(own, exact)
    assert found[1].count == 3


@pytest.mark.parametrize("storage", STORAGES)
def test_the_same_storage_keeps_its_bits_in_other_buffers(storage):
    old = converted(jk.lamb, storage, *trained(jk.lamb))
    saved = jax.tree.map(np.array, old)
    new = converted(jk.lamb, storage, *old)
    jax.tree.map(lambda x: x.delete(), old)
    assert_same_bits(new, saved)
    assert_same_bits(converted(jk.lamb, storage, *saved), saved)


def test_inside_wrappers_with_a_dtype_for_each_leaf():
    def make(state_dtype=None, master_dtype=None):
        ours = jk.adamw(0.1, state_dtype=state_dtype, master_dtype=master_dtype)
        mixed = jk.mixed_precision(
            optax.chain(optax.trace(0.5), jk.momentum(0.1, state_dtype=state_dtype)),
            master_dtype=master_dtype,
        )
        labels = {"bias": "frozen", "ragged": "mixed", "w": "ours"}
        return jk.partition({"ours": ours, "mixed": mixed, "frozen": optax.set_to_zero()}, labels)

    tx, (params, state) = make(**FIVE_BYTES), run(make(), tree(0), [tree(1)], jk.step)
    dtypes = {"bias": None, "ragged": jnp.bfloat16, "w": jnp.bfloat16}
    narrow, small = jk.convert_storage(tx, state, params, dtypes)
    assert [x.dtype.name for x in narrow.values()] == ["float32", "bfloat16", "bfloat16"]
    narrow, small = jk.step(tx, tree(2), small, narrow)
    assert_close(jk.master_params(small, narrow), jk.step(make(), tree(2), state, params)[0], 2e-3)


@pytest.mark.parametrize(
    ("partition", "tables"), [(jk.partition, {"bias": False, "w": True}), (optax.partition, None)]
)
def test_a_trainer_s_run(partition, tables):
    """It has rows that are behind, or masters that the trainer has put around all of it."""

    def loss(params, ids):
        return jnp.sin(jnp.float32(params["w"][ids])).sum() + jnp.float32(params["bias"]).sum()

    def make(**options):
        members = {"w": jk.adamw(0.01, **options), "bias": optax.adam(0.01)}
        tx = partition(members, {x: x for x in members})
        return tx, jk.trainer(loss, tx, tables=tables)

    def after_a_step(trainer, run):
        return optax.tree.cast(trainer.params(trainer.step(run, np.array([1]))[0]), jnp.float32)

    (wide_tx, wide), (tx, small) = make(), make(**FIVE_BYTES)
    old = wide.init({"bias": jnp.zeros(3, jnp.bfloat16), "w": jnp.zeros((99, 32), jnp.bfloat16)})
    for row in (1, 2, 3):
        old, _ = wide.step(old, np.array([row]))
    new = small.init(old.stored_params, opt_state=old.opt_state)
    assert sum(x.nbytes for x in jax.tree.leaves(new) if x.shape[:1] == (99,)) < 5.3 * 99 * 32
    params, state = jk.convert_storage(wide_tx, new.opt_state, new.stored_params, jnp.float32)
    in_float32 = wide.init(params, opt_state=state)
    params, state = jk.convert_storage(tx, state, params, jnp.bfloat16)
    back, expected = small.init(params, opt_state=state), after_a_step(wide, old)
    for trainer, run_ in [(small, new), (wide, in_float32), (small, back)]:
        assert_close(after_a_step(trainer, run_), expected, 0.01)


def test_out_of_mixed_precision():
    start, tx = optax.tree.cast(tree(0), jnp.bfloat16), jk.adamw(0.1, master_dtype=jnp.int16)
    params, state = run(jk.mixed_precision(jk.adamw(0.1)), start, [tree(1)], jk.step)
    new, own = jk.convert_storage(tx, state, params)
    assert_same_bits((jk.master_params(own, new), own.nu), (state.master, state.inner_state.nu))


@pytest.mark.parametrize("storage", ["twelve", "five"])
@pytest.mark.parametrize("frozen", [[], ["bias"]])
def test_a_pytorch_run_is_imported_into_it(storage, frozen):
    options, dtype, weight_error, slot_error = STORAGES[storage]
    model = tree(0)
    model["w"][0, 0] = 1 + 2**-8  # A cast rounds it down, which no rest can make up for.
    group = dict(lr=0.1, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False)
    moments = {"exp_avg": tree(1), "exp_avg_sq": jax.tree.map(np.square, tree(1))}
    names = [x for x in model if x not in frozen]
    saved = {
        "param_groups": [group | {"params": list(range(len(names)))}],
        "state": {
            i: {"step": 5} | {k: x[name] for k, x in moments.items()}
            for i, name in enumerate(names)
        },
    }
    params, tx, state = import_optimizer(saved, model, names=names, param_dtype=dtype, **options)
    expected, wide, wide_state = import_optimizer(saved, model, names=names)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    found, found_state = jk.convert_storage(wide, state, params, jnp.float32)
    assert_close(found["w"], expected["w"], weight_error)
    assert_close(found_state, wide_state, slot_error)


@pytest.mark.parametrize(
    ("tx", "edit", "dtype", "message"),
    [
        (jk.adamw(0.1), None, None, "has a LambState that tx has not"),
        (optax.chain(jk.lamb(0.1), jk.momentum(0.1)), None, None, "MomentumState that state has"),
        (jk.lamb(0.1), lambda x: x._asdict(), None, "Restore a checkpoint with the old one's init"),
        (jk.lamb(0.1), lambda x: x._replace(nu=None), None, r"state.nu\['bias'\] is not as tx"),
        (jk.lamb(0.1), lambda x: x._replace(count=np.zeros(2)), None, "under jax.vmap"),
        (jk.lamb(0.1), None, {"w": jnp.bfloat16}, "param_dtype must be a dtype, or a prefix"),
        (jk.lamb(0.1), None, jnp.int8, "param_dtype must be bfloat16, float16, float32"),
        (jk.lamb(0.1, **FIVE_BYTES), None, jnp.float16, "serves only bfloat16"),
    ],
)
def test_refusals(tx, edit, dtype, message):
    params, state = trained(jk.lamb)
    with pytest.raises((TypeError, ValueError), match=message):
        jk.convert_storage(tx, edit(state) if edit else state, params, dtype)
