"""Importing PyTorch checkpoints that were recorded as NumPy arrays. PyTorch is not needed."""

import copy
import functools
import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same_bits, minus

import jaxopt_kernels as jk
from jaxopt_kernels.interop.torch import import_batch_norm, import_optimizer

FOLDER = Path(__file__).parents[1] / "reference"
CASES = {
    case["file"][len("checkpoint_torch_") : -len(".npz")]: case
    for case in json.loads((FOLDER / "manifest.json").read_text())["cases"]
    if case["op"] == "checkpoint"
}


def under(prefix, arrays):
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}


def convert(w):
    return {
        "conv": w["conv.weight"].transpose(2, 3, 1, 0),
        "norm": (w["bn.weight"], w["bn.bias"]),
        "head": {"kernel": w["fc.weight"].T, "bias": w["fc.bias"][None]},
    }


def network(params, stats, x, training):
    layout = ("NCHW", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, params["conv"], (1, 1), "VALID", dimension_numbers=layout)
    x, stats = jk.batch_norm(
        x, *params["norm"], stats, training=training, unbiased_running_var=True
    )
    return jnp.tanh(x).mean((1, 2)) @ params["head"]["kernel"] + params["head"]["bias"], stats


@jax.jit
@functools.partial(jax.value_and_grad, has_aux=True)
def loss_and_grads(params, stats, x, target):
    y, stats = network(params, stats, x, training=True)
    return jnp.square(y - target).mean(), stats


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_recorded_run_goes_on_as_in_pytorch(case):
    arrays, hyper = dict(np.load(FOLDER / case["file"])), case["hyper"]
    groups, model, final = hyper["param_groups"], under("model/", arrays), under("final/", arrays)
    state = {i: under(f"state/{i}/", arrays) for group in groups for i in group["params"]}
    options = {"frozen": hyper["frozen"]} if hyper["frozen"] else {}
    if "param_names" not in groups[0]:
        options["names"] = hyper["names"]
    if steps := hyper["cosine_steps"]:
        rates = [optax.cosine_decay_schedule(group["initial_lr"], steps) for group in groups]
        options |= {"learning_rate": rates, "step": hyper["step"] if "SGD" in case["api"] else None}

    saved = {"state": state, "param_groups": groups}
    params, tx, state = import_optimizer(saved, model, convert, **options)
    stats, step = import_batch_norm(model)["bn"], jax.jit(functools.partial(jk.step, tx))
    losses = []
    for x, target in zip(arrays["x"], arrays["target"], strict=True):
        (loss, stats), grads = loss_and_grads(params, stats, x, target)
        params, state = step(grads, state, params)
        losses.append(loss)

    assert_close(np.array(losses), arrays["loss"])
    assert_close(minus(params, convert(model)), minus(convert(final), convert(model)), 5e-5)
    assert_close(tuple(stats), (final["bn.running_mean"], final["bn.running_var"]))
    assert_close(network(params, stats, arrays["x"][0], training=False)[0], arrays["y_eval"])


MODEL = {"w": np.arange(6, dtype="f").reshape(2, 3), "b": np.array([1, 2], "f")}
SGD = {"lr": 0.5, "momentum": 0.5, "dampening": 0, "weight_decay": 0, "nesterov": False}
RMSPROP = {"lr": 0.5, "momentum": 0, "alpha": 0.75, "eps": 0, "weight_decay": 0, "centered": False}
BUFFERS = {0: {"momentum_buffer": 2 * MODEL["w"]}, 1: {"momentum_buffer": np.array([4, 8], "f")}}
ONES = jax.tree.map(np.ones_like, MODEL)


def saved(options=SGD, state=BUFFERS, **changes):
    group = options | {"params": [0, 1], "param_names": ["w", "b"]} | changes
    return {"state": state, "param_groups": [{k: v for k, v in group.items() if v is not None}]}


def two_groups():
    groups = [SGD | {"params": [i], "param_names": [name]} for i, name in enumerate(MODEL)]
    return {"state": BUFFERS, "param_groups": groups}


def stepped(imported, grads=None, **extra):
    params, tx, state = imported
    grads = jax.tree.map(np.ones_like, params) if grads is None else grads
    return jax.jit(functools.partial(jk.step, tx))(grads, state, params, **extra)


def test_one_group_gives_a_plain_state():
    params, _, state = import_optimizer(saved(), MODEL, step=7)
    assert isinstance(state, jk.MomentumState)
    assert state.count == 7
    assert_same_bits((params, state.trace["b"]), (MODEL, BUFFERS[1]["momentum_buffer"]))


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (saved(lr=np.array([0.5], "f"), weight_decay=np.float32(0)), {}),
        (saved(state={str(k): v for k, v in BUFFERS.items()}), {}),
        (saved(state={90: BUFFERS[0], 17: BUFFERS[1]}, params=[90, 17]), {}),
        (saved(state={"w": BUFFERS[0], "b": BUFFERS[1]}, params=["w", "b"], param_names=None), {}),
        (saved(param_names=["module.w", "module.b"]), {"names": ("w", "b")}),
        (saved(param_names=None), {"names": MODEL.keys()}),
        (saved(param_names=None), {"names": (name for name in MODEL)}),
        (saved(param_names=None), {"names": [np.array(["w", "b"])]}),
        (saved(foreach=True, fused=False, name="body", maximize=False), {}),
        (saved(lr=0.1, initial_lr=1.0), {"learning_rate": 0.5}),
    ],
)
def test_other_spellings_of_a_checkpoint(optimizer, options):
    params, _ = stepped(import_optimizer(optimizer, MODEL, **options))
    assert params["b"].tolist() == [-0.5, -0.5]


@pytest.mark.parametrize("state", [{}, {0: {"momentum_buffer": None}, 1: {}}])
def test_the_first_step_is_not_damped(state):
    imported = import_optimizer(saved(state=state, dampening=0.5), MODEL, step=3)
    assert stepped(imported)[0]["b"].tolist() == [0.5, 1.5]


def test_later_steps_are_damped_without_a_count():
    assert stepped(import_optimizer(saved(dampening=0.5), MODEL))[0]["b"].tolist() == [-0.25] * 2


@pytest.mark.parametrize("step", [3, np.float32(3), np.array(3.0)])
def test_centered_rmsprop_keeps_a_variance_that_is_never_negative(step):
    buffers = {"step": step, "square_avg": np.array([5, 3.99], "f"), "grad_avg": np.full(2, 2, "f")}
    optimizer = saved(RMSPROP, {1: buffers}, centered=True, params=[1], param_names=["b"])
    _, _, state = import_optimizer(optimizer, MODEL, lambda w: w["b"])
    assert (state.count, state.nu.tolist(), state.trace) == (3, [1, 0], None)


def test_weights_may_be_split_joined_and_padded():
    def rearrange(w):
        return [*w["w"][:, 1:].T, np.pad(np.concatenate([w["w"][:, 0], w["b"]]), (0, 1))]

    _, _, state = import_optimizer(saved(), MODEL, rearrange)
    assert [x.tolist() for x in state.trace] == [[2, 8], [4, 10], [0, 6, 4, 8, 0]]


def test_what_pytorch_did_not_train_stays():
    model = MODEL | {"pos": np.arange(2, dtype="f"), "bn.running_mean": np.ones(2)}
    optimizer = saved(state={0: BUFFERS[0]}, weight_decay=0.5)
    params, _ = stepped(import_optimizer(optimizer, model, frozen=["b"]))
    assert {k for k in params if np.array_equal(params[k], model[k])} == {"b", "pos"}
    params, _ = stepped(import_optimizer(optimizer, model, frozen=[]))
    assert params["b"].tolist() == [0.25, 1]


def test_a_tied_weight_is_one_leaf_and_a_copy_can_be_frozen():
    model = MODEL | {"twin": MODEL["w"].copy()}
    params, _, _ = import_optimizer(saved(), model, lambda w: (w["w"], w["b"]))
    assert len(params) == 2
    params, _ = stepped(import_optimizer(saved(), model, frozen=["twin"]))
    assert_same_bits(params["twin"], MODEL["w"])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_checkpoints_get_masters_and_wide_state(dtype):
    model, state = jax.tree.map(lambda x: x.astype(dtype), (MODEL, BUFFERS))
    params, state = stepped(import_optimizer(saved(state=state, lr=2.0**-14), model))
    assert (params["b"].dtype, state.trace["b"].dtype) == (dtype, jnp.float32)
    assert jk.master_params(state, params)["b"].tolist() == [1 - 3 * 2.0**-14, 2 - 5 * 2.0**-14]


@pytest.mark.parametrize("optimizer", [saved(), two_groups()])
def test_param_dtype_keeps_the_digits_in_the_masters(optimizer):
    model = jax.tree.map(lambda x: x + np.float32(1e-3), MODEL)
    params, _, state = import_optimizer(optimizer, model, param_dtype=jnp.bfloat16)
    assert params["w"].dtype == jnp.bfloat16
    assert_same_bits(jk.master_params(state, params), model)


def test_options_for_narrow_state_are_passed_on():
    options = {"master_weights": False, "stochastic_rounding": True, "seed": 1}
    dtypes = {"param_dtype": jnp.bfloat16, "state_dtype": jnp.bfloat16}
    params, state = stepped(import_optimizer(saved(), MODEL, **options, **dtypes))
    assert (state.master, state.trace["b"].dtype) == (None, jnp.bfloat16)
    assert params["b"].tolist() == [-0.5, -0.5]


@pytest.mark.parametrize(("bad", "skip_update"), [(np.nan, False), (1, True)])
def test_all_groups_skip_together(bad, skip_update):
    imported = import_optimizer(two_groups(), MODEL, skip_nonfinite=True)
    params, state = stepped(imported, ONES | {"w": ONES["w"] * bad}, skip_update=skip_update)
    assert_same_bits(params, MODEL)
    assert state.inner_states["group1"].inner_state.skipped == 1


def test_a_frozen_weights_gradient_skips_nothing():
    imported = import_optimizer(saved(), MODEL, frozen="w", skip_nonfinite=True)
    params, _ = stepped(imported, ONES | {"w": ONES["w"] * np.nan})
    assert_same_bits(params, MODEL | {"b": np.full(2, -0.5, "f")})


def test_sparse_gradients_pass_through_groups_that_maximize():
    optimizer, rows = two_groups(), jk.RowSparse(np.array([1]), np.ones((1, 3), "f"), 2)
    optimizer["param_groups"][0]["maximize"] = True
    imported = import_optimizer(optimizer, MODEL, skip_nonfinite=True)
    params, _ = stepped(imported, ONES | {"w": rows})
    assert params["w"].tolist() == [[0, 0.5, 1], [2, 2.5, 3]]


def test_the_result_shares_no_memory_with_the_checkpoint():
    optimizer, model = copy.deepcopy((saved(), MODEL))
    params, _, state = import_optimizer(optimizer, model)
    model["b"] += 1
    optimizer["state"][1]["momentum_buffer"] += 1
    assert (params["b"].tolist(), state.trace["b"].tolist()) == ([1, 2], [4, 8])


def test_a_schedule_that_resumes_at_another_rate_warns():
    schedule = optax.linear_schedule(1.0, 0.0, 10)
    with pytest.warns(UserWarning, match=r"gives 0.9 at step 1, .* saved at 0.5") as caught:
        import_optimizer(saved(initial_lr=1.0), MODEL, learning_rate=schedule, step=1)
    assert caught[0].filename == __file__


ADAM = {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
MISTAKES = {
    "Adam family": {"optimizer": saved(ADAM)},
    "trust_coeff": {"optimizer": saved(trust_coeff=0.001)},
    "cycle_momentum": {"optimizer": saved(max_momentum=0.95, base_momentum=0.85)},
    r"\['momentum'\] must be at least 0 and below 1": {"optimizer": saved(momentum=1.0)},
    r"has \['slow_buffer'\]": {"optimizer": saved(state={0: {"slow_buffer": 1}})},
    r"lacks \['square_avg'\]": {"optimizer": saved(RMSPROP)},
    "no group's 'params' lists": {"optimizer": saved(params=[1, 2])},
    "pass the optimizer's entry": {"optimizer": {"model": MODEL, "optimizer": saved()}},
    "pass the model's entry": {"model": {"model": MODEL, "epoch": 3}},
    "The order is": {"optimizer": MODEL, "model": saved()},
    "PyTorch module or its state_dict": {"model": list(MODEL.values())},
    "by position only": {"optimizer": saved(param_names=None)},
    "Give names in the order": {"names": ["b", "w"]},
    r"lengths \[1, 1\]; got \[2\]": {"optimizer": two_groups(), "names": ["w", "b"]},
    "order matters": {"names": {"w", "b"}},
    "listed twice": {"names": ["w", "w"]},
    "The closest is 'w'": {"names": ["w_", "b"]},
    "frozen has 'x'": {"frozen": ["x"]},
    r"but never \['b'\]": {"optimizer": saved(state={0: BUFFERS[0]})},
    "which is not frozen": {"frozen": ["w", "b"]},
    r"learning_rate=\[0.5\] to stay": {"optimizer": saved(initial_lr=1.0)},
    "does not count its steps": {"learning_rate": optax.constant_schedule(0.5)},
    "2 entries for 1": {"learning_rate": [0.1, 0.2]},
    "step must be": {"step": 2.5},
    r"does not take \['weight_decay'\]": {"weight_decay": 0.1},
    "is computed": {"convert": lambda w: w["w"] * 2},
    "pass param_dtype": {"convert": lambda w: w["w"].astype(jnp.bfloat16)},
    "taken from elsewhere": {"convert": lambda w: MODEL},
    "more than once": {"convert": lambda w: (w["w"], w["w"].T)},
    "If they are tied": {"model": MODEL | {"twin": MODEL["w"].copy()}},
    "stepped differently": {
        "optimizer": two_groups(),
        "convert": lambda w: np.append(w["w"], w["b"]),
    },
    "is complex": {"model": MODEL | {"b": MODEL["b"] * 1j}},
    "too narrow to train": {"model": MODEL | {"b": MODEL["b"].astype(jnp.float8_e4m3fn)}},
    "import_batch_norm reads those": {"convert": lambda w: w["bn.running_mean"]},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        import_optimizer(**{"optimizer": saved(), "model": MODEL} | MISTAKES[message])


def test_batch_norm_buffers_by_layer():
    layer = {"running_mean": np.ones(2, jnp.bfloat16), "running_var": np.full(2, 3, np.float16)}
    expected = jk.BatchNormStats(np.ones(2, "f"), np.full(2, 3, "f"))
    assert_same_bits(import_batch_norm(layer), {"": expected})
    nested = MODEL | {f"a.0.{k}": v for k, v in layer.items()}
    assert_same_bits(import_batch_norm(nested), {"a.0": expected})
    with pytest.raises(ValueError, match=r"lacks \['bn.running_var'\]"):
        import_batch_norm({"bn.running_mean": np.ones(2)})
    with pytest.raises(ValueError, match="named_parameters"):
        import_batch_norm(MODEL)


def test_neither_torch_nor_flax_is_imported():
    code = "import sys, jaxopt_kernels.interop.torch; print({'torch', 'flax'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
