"""Adam, AdamW, Adagrad, Lamb and RMSpropTF go on from recorded checkpoints as PyTorch did."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BACKENDS, assert_close, assert_same_bits, minus
from test_interop_torch import FOLDER, MODEL, ONES, saved, stepped, under

import jaxopt_kernels as jk
from jaxopt_kernels.interop.torch import import_optimizer

CASES = {
    case["file"][len("continued_") : -len(".npz")]: case
    for case in json.loads((FOLDER / "manifest.json").read_text())["cases"]
    if case["op"] == "continued"
}


def transposed(weights):
    return {name: w.T for name, w in weights.items()}


@pytest.mark.quick_only("native|auto")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_twenty_steps_end_at_the_weights_of_pytorch(case, backend):
    arrays, groups = dict(np.load(FOLDER / case["file"])), case["hyper"]["param_groups"]
    model, final = under("model/", arrays), under("final/", arrays)
    state = {i: under(f"state/{i}/", arrays) for group in groups for i in group["params"]}
    is_wide = case["dtype"] == "float64"
    options = {"frozen": case["hyper"]["frozen"], "backend": backend}
    if "initial_lr" in groups[0]:
        options["learning_rate"] = [
            lambda t, peak=group["initial_lr"]: peak / (1 + t.astype(float) / 10)
            for group in groups
        ]
    ends = np.cumsum([w.size for w in model.values()])

    with jax.enable_x64(is_wide):
        checkpoint = {"state": state, "param_groups": groups}
        params, tx, state = import_optimizer(checkpoint, model, transposed, **options)
        step = jax.jit(functools.partial(jk.step, tx))
        for joined in arrays["x"]:
            parts = zip(model.items(), np.split(joined, ends[:-1]), strict=True)
            grads = transposed({name: g.reshape(w.shape) for (name, w), g in parts})
            params, state = step(grads, state, params)

    assert len(arrays["x"]) == 20
    start, final = transposed(model), transposed(final)
    assert_close(minus(params, start), minus(final, start), 1e-12 if is_wide else 1e-5)


ADAM = {"lr": 0.5, "betas": (0.5, 0.5), "eps": 0, "weight_decay": 0.5, "amsgrad": False}
LAMB = {"lr": 0.5, "betas": (0.5, 0.5), "eps": 0, "weight_decay": 0.5, "max_grad_norm": 1.0}
LAMB |= {"bias_correction": True, "grad_averaging": True, "always_adapt": False}
RMSPROP_TF = {"lr": 0.5, "momentum": 0, "alpha": 0.75, "eps": 0, "weight_decay": 0.5}
RMSPROP_TF |= {"centered": False, "lr_in_momentum": True}
ADAGRAD = {"lr": 0.5, "lr_decay": 0, "eps": 0, "weight_decay": 0, "initial_accumulator_value": 3}


@pytest.mark.parametrize(
    ("optimizer", "kind"),
    [
        (saved(ADAM, {}, decoupled_weight_decay=True), jk.AdamWState),
        (saved(ADAM, {}, weight_decay=0), jk.AdamWState),
        (saved(LAMB, {}), jk.LambState),
        (saved(LAMB, {}, weight_decay=0, decoupled_decay=True), jk.LambState),
        (saved(RMSPROP_TF, {}), jk.RMSPropState),
        (saved(ADAGRAD, {}), jk.AdagradState),
    ],
)
def test_one_group_gives_the_state_of_one_optimizer(optimizer, kind):
    assert isinstance(import_optimizer(optimizer, MODEL)[2], kind)


def test_sums_start_where_pytorch_would_start_them():
    assert import_optimizer(saved(ADAGRAD, {}), MODEL)[2].sum_of_squares["b"].tolist() == [3, 3]
    assert import_optimizer(saved(RMSPROP_TF, {}), MODEL)[2].nu["b"].tolist() == [1, 1]


def test_the_decay_of_adam_reads_the_master_and_reaches_every_row():
    model = jax.tree.map(lambda x: x + np.float32(1e-3), MODEL)
    optimizer = saved(ADAM, {}, decoupled_weight_decay=False)
    imported = import_optimizer(optimizer, model, param_dtype=jnp.bfloat16)
    rows = jk.RowSparse(np.array([1]), np.ones((1, 3), jnp.bfloat16), 2)
    _, state = stepped(imported, ONES | {"w": rows})
    assert_close(state.mu["w"], 0.5 * (0.5 * model["w"] + [[0], [1]]))


def test_lamb_groups_skip_together_after_clipping():
    groups = [LAMB | {"params": [i], "param_names": [name]} for i, name in enumerate(MODEL)]
    imported = import_optimizer({"state": {}, "param_groups": groups}, MODEL, skip_nonfinite=True)
    assert_same_bits(stepped(imported, ONES | {"w": ONES["w"] * np.inf})[0], MODEL)


MOMENTS = {"exp_avg": MODEL["w"], "exp_avg_sq": MODEL["w"]}
REFUSED = {
    "amsgrad=True": {"optimizer": saved(ADAM, {}, weight_decay=0, amsgrad=True)},
    "Adam's or AdamW's": {"optimizer": saved(ADAM, {})},
    "lacks 'step'": {"optimizer": saved(ADAM, {0: MOMENTS}, weight_decay=0), "frozen": []},
    r"\['betas'\] must be": {"optimizer": saved(ADAM, {}, betas=(1.0, 0.5))},
    "caution=True": {"optimizer": saved(LAMB, {}, caution=True)},
    "bias_correction=False": {"optimizer": saved(LAMB, {}, bias_correction=False)},
    "grad_averaging=False": {"optimizer": saved(LAMB, {}, grad_averaging=False)},
    "decoupled_decay=True, a form of Lamb": {"optimizer": saved(LAMB, {}, decoupled_decay=True)},
    "a form of RMSpropTF": {"optimizer": saved(RMSPROP_TF, {}, decoupled_decay=True)},
    "differ in max_grad_norm": {
        "optimizer": {
            "state": {},
            "param_groups": [
                LAMB | {"params": ["w"]},
                LAMB | {"params": ["b"], "max_grad_norm": 2},
            ],
        }
    },
    r"all of 'w', but params\[0\]": {
        "optimizer": saved(LAMB, {}),
        "convert": lambda w: list(w["w"]),
    },
    "all of 'w', but params is": {
        "optimizer": saved(LAMB, {}),
        "convert": lambda w: np.append(w["w"], w["b"]),
    },
    r"but never \['b'\]": {
        "optimizer": saved(
            ADAGRAD, {0: {"sum": MODEL["w"], "step": 2}, 1: {"sum": MODEL["b"], "step": 0}}
        )
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_matched_is_named(message):
    with pytest.raises(ValueError, match=message):
        import_optimizer(**{"model": MODEL} | REFUSED[message])


def test_an_object_with_a_step_of_its_own_is_refused_by_name():
    class Lamb:
        def step(self): ...

        def state_dict(self):
            return saved(LAMB, {})

    class Renamed(Lamb): ...

    class Decoupled(Lamb):
        def step(self): ...

    assert isinstance(import_optimizer(Renamed(), MODEL)[2], jk.LambState)
    with pytest.raises(TypeError, match=r"^Decoupled takes its steps by"):
        import_optimizer(Decoupled(), MODEL)


BUFFERED = MODEL | {"ids": np.arange(3), "causal": np.ones(2, bool)}


def without_ids(weights):
    del weights["ids"]
    return weights


@pytest.mark.parametrize("convert", [dict, lambda w: {k: w[k] for k in w}, without_ids])
def test_integer_buffers_are_not_parameters(convert):
    params, tx, state = import_optimizer(saved(), BUFFERED, convert)
    grads = jax.grad(lambda p: p["w"].sum() + p["b"].sum())(params)
    assert_same_bits(stepped((params, tx, state), grads), stepped(import_optimizer(saved(), MODEL)))


def test_an_integer_buffer_that_convert_asks_for_stays_as_it_is():
    imported = import_optimizer(saved(), BUFFERED, lambda w: (w["b"], w["ids"]))
    grads = jax.grad(lambda p: p[0].sum(), allow_int=True)(imported[0])
    assert [x.tolist() for x in stepped(imported, grads)[0]] == [[-0.5, -0.5], [0, 1, 2]]
