"""Checkpoints must keep loading, and must keep their meaning."""

import pickle
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization
from saved.write import CASES, FILES, FOLDER, BlocksCase, OptimizerCase
from support import assert_close, assert_same_bits, each_backend, minus

import jaxopt_kernels as jk

OTHER_WRITERS = FOLDER.with_name("format_1_other")
# Of `OptimizerCase(jk.adamw, state_dtype=jnp.float16)`, which can no longer be made.
FLOAT16_SLOTS = FOLDER.with_name("format_2_float16") / "adamw.msgpack"
each_file = pytest.mark.parametrize("name", sorted({*CASES, *FILES}))


def read(name):
    return serialization.msgpack_restore(FILES[name].read_bytes())


@each_file
def test_it_has_the_fields_shapes_and_dtypes_of_a_new_state(name):
    # Loading checks no shape or dtype, and drops what it is not asked for.
    def layout(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype), tree)

    saved, new = read(name)["run"], jax.eval_shape(CASES[name].start)
    assert layout(saved) == layout(serialization.to_state_dict(new))
    assert tuple(saved["state"]) == new["state"]._fields  # Some checkpoints go by position.


@pytest.mark.quick_only("auto")
@pytest.mark.parametrize("backend", ["xla", "auto"])
@each_file
def test_it_loads_whole_and_steps_as_it_did(name, backend):
    case, saved = CASES[name], read(name)
    run = serialization.from_state_dict(jax.eval_shape(case.start), saved["run"])
    assert_same_bits(serialization.to_state_dict(run), saved["run"])

    stepped = jax.jit(case.step, static_argnums=2)(run, saved["input"], backend)
    if isinstance(case, BlocksCase):  # The last bit of the arithmetic can tip an integer.
        expected = serialization.from_state_dict(run, saved["next"])
        before, now, then = map(case.in_float32, (run, stepped, expected))
        assert_close(minus(now[0], before[0]), minus(then[0], before[0]), 1e-3)
        assert_close(now[1], then[1], 0.05)
        return
    stepped = serialization.to_state_dict(stepped)
    assert_close(minus(stepped, saved["run"]), minus(saved["next"], saved["run"]), 1e-4)


def unpickled(_):
    return pickle.loads((OTHER_WRITERS / "runs.pickle").read_bytes())


def restored_by_orbax(target):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(OTHER_WRITERS / "orbax", target)


@pytest.mark.parametrize("load", [unpickled, restored_by_orbax])
def test_pickle_and_orbax_open_the_same_runs(load):
    saved = {path.stem: read(path.stem)["run"] for path in FOLDER.glob("*.msgpack")}
    target = {name: CASES[name].start() for name in saved}
    runs = load(target)
    assert jax.tree.structure(runs) == jax.tree.structure(target)
    assert_same_bits(serialization.to_state_dict(runs), saved)


@pytest.mark.parametrize(
    "path",
    [
        "norm.batch_norm.BatchNormStats",
        "optimizers.adagrad.AdagradState",
        "optimizers.adamw.AdamWState",
        "optimizers.lamb.LambState",
        "optimizers.momentum.MomentumState",
        "optimizers.rmsprop.RMSPropState",
        "transforms.caught_up_rows.CatchUpState",
        "transforms.mixed_precision.MixedPrecisionState",
        "transforms.skip_together.SkipTogetherState",
    ],
)
def test_a_pickle_finds_each_state_where_it_was_released(path):
    module, name = path.rsplit(".", 1)
    found = pickle.loads(f"cjaxopt_kernels._src.{module}\n{name}\n.".encode())
    assert found is getattr(jk, name) is pickle.loads(pickle.dumps(found))


@each_backend
def test_a_float16_state_steps_once_it_is_cast(backend):
    saved = serialization.msgpack_restore(FLOAT16_SLOTS.read_bytes())
    case = OptimizerCase(jk.adamw, state_dtype=jnp.bfloat16)
    tx, run = case.make(), serialization.from_state_dict(case.start(), saved["run"])
    step = jax.jit(lambda run, grads: case.step(run, grads, backend))
    with pytest.raises(TypeError, match=r"state.mu\['bias'\] is float16.*optax.tree.cast_like"):
        step(run, saved["input"])

    run["state"] = optax.tree.cast_like(run["state"], tx.init(run["params"]))
    stepped = serialization.to_state_dict(step(run, saved["input"]))
    before, now, then = (
        [x["params"]["bias"], x["state"]["master"]["w"]]
        for x in (saved["run"], stepped, saved["next"])
    )
    assert_close(minus(now, before), minus(then, before), 2**-7)
    assert_close(stepped["state"], saved["next"]["state"], 2**-6)


@pytest.mark.parametrize(
    "old",
    [optax.chain(optax.trace(0.5), jk.adamw(0.25)), jk.lazy_rows(optax.sgd(0.25, 0.5))],
    ids=["chain", "lazy_rows"],
)
def test_the_changelog_moves_a_refused_state_inside_mixed_precision(old):
    changelog = (FOLDER.parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
    names = {"jax": jax, "jnp": jnp}
    exec(re.search(r"^def inside_mixed_precision.*?(?=^```)", changelog, re.S | re.M)[0], names)
    params = jnp.ones(4, jnp.bfloat16)
    saved, wide = (
        jax.tree.map(lambda x: jnp.full_like(x, 1), old.init(x)) for x in (params, jnp.ones(4))
    )
    tx = jk.mixed_precision(old)
    state = names["inside_mixed_precision"](tx, saved, params)
    after, state = jk.step(tx, params, state, params)
    assert_close(jk.master_params(state, after), jk.step(old, jnp.ones(4), wide, jnp.ones(4))[0])
