"""What a checkpoint leaves unclear is asked for, and wrappers' forms import. No PyTorch needed."""

import functools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits, each_backend, each_road
from test_continued_runs import ADAGRAD, ADAM, LAMB
from test_interop_torch import BUFFERS, MODEL, RMSPROP, SGD, saved, stepped, two_groups

from jaxopt_kernels.interop.torch import import_optimizer


class Tensor:
    """What the importer uses of a PyTorch tensor."""

    device, layout = "cpu", "torch.strided"
    dtype = type("dtype", (), {"is_floating_point": True})()

    def __init__(self, array, requires_grad=True):
        self.array, self.shape, self.requires_grad = array, array.shape, requires_grad

    def detach(self):
        return self

    cpu = detach

    def numpy(self):
        return self.array


class Module:
    def __init__(self, parameters, **buffers):
        self.parameters, self.buffers = parameters, buffers

    def named_parameters(self, remove_duplicate):
        return self.parameters.items()

    def state_dict(self):
        return {name: Tensor(x.array) for name, x in self.parameters.items()} | self.buffers


def parameters(**more):
    return {name: Tensor(x) for name, x in (MODEL | more).items()}


def moved(imported, step=None):
    """The names of the leaves that a jitted, donated step changes."""
    params, tx, state = imported
    before, grads = jax.tree.map(np.array, params), jax.tree.map(jnp.ones_like, params)
    if step is None:
        after, _ = stepped(imported)
    else:
        after, _ = jax.jit(functools.partial(step, tx), donate_argnums=(1, 2))(grads, state, params)
    return {name for name in before if not np.array_equal(before[name], after[name])}


@pytest.mark.parametrize("value", [[0.25], [1, 1, 1]])
def test_a_copy_of_a_constant_weight_may_be_tied(value):
    model = {name: np.array(value, "f") for name in ("a", "b", "c")}
    optimizer = saved(state={}, params=["a"], param_names=None)
    with pytest.raises(ValueError, match=r"\['b', 'c'\] are not in .* If they are tied"):
        import_optimizer(optimizer, model)
    assert moved(import_optimizer(optimizer, model, lambda w: {"a": w["a"]})) == {"a"}
    assert moved(import_optimizer(optimizer, model, frozen=["b", "c"])) == {"a"}


@each_backend
@each_road
def test_a_module_shows_that_an_equal_weight_is_not_tied(backend, step):
    model = Module(parameters(target=MODEL["w"].copy()))
    assert moved(import_optimizer(saved(), model, backend=backend), step) == {"w", "b"}


@pytest.mark.parametrize("frozen", [None, ["twin"]])
def test_a_module_shows_a_tie(frozen):
    own = parameters()
    with pytest.raises(ValueError, match="'twin' is tied to 'w'"):
        import_optimizer(saved(), Module(own | {"twin": own["w"]}), frozen=frozen)


def test_arrays_that_share_memory_are_not_parted():
    w = MODEL["w"]
    with pytest.raises(ValueError, match="'w' and 'b' share their memory"):
        import_optimizer(saved(state={}), {"w": w, "b": w.T})
    assert moved(import_optimizer(saved(state={}), {"w": w[:, 1:], "b": w[:, 0]})) == {"w", "b"}


def test_a_module_shows_what_is_frozen():
    model = Module(parameters() | {"w": Tensor(MODEL["w"], requires_grad=False)})
    assert moved(import_optimizer(saved(), model)) == {"b"}


FREQUENCIES = (1e4 ** -np.linspace(0, 1, 4)).astype("f")


@each_backend
@each_road
def test_param_dtype_leaves_a_buffer_its_digits(backend, step):
    model = MODEL | {"inv_freq": FREQUENCIES}
    params, tx, state = import_optimizer(saved(), model, param_dtype=jnp.bfloat16, backend=backend)
    params, _ = step(tx, jax.tree.map(jnp.ones_like, params), state, params)
    assert_same_bits(params["inv_freq"], FREQUENCIES)
    assert_same_bits(params["b"], np.full(2, -0.5, jnp.bfloat16))


def test_param_dtype_casts_all_that_is_known_to_be_a_parameter():
    model = Module(parameters(base=np.ones(5, "f")), inv_freq=Tensor(FREQUENCIES))
    for source, wide in [(model, {"inv_freq"}), (model.state_dict(), {"inv_freq", "base"})]:
        params, _, _ = import_optimizer(saved(), source, frozen=["w"], param_dtype=jnp.bfloat16)
        assert {name for name, x in params.items() if x.dtype != jnp.bfloat16} == wide


def counted(options, buffers, *steps):
    state = {
        i: dict.fromkeys(buffers, 1 + weight) | {"step": step}
        for i, (weight, step) in enumerate(zip(MODEL.values(), steps, strict=True))
    }
    return saved(options, state, weight_decay=0)


@pytest.mark.parametrize("in_groups", [False, True])
@pytest.mark.parametrize(
    ("options", "buffers"),
    [(ADAM, ["exp_avg", "exp_avg_sq"]), (RMSPROP, ["square_avg"]), (ADAGRAD, ["sum"])],
)
def test_a_count_that_is_behind_asks_what_is_frozen(options, buffers, in_groups):
    optimizer = counted(options, buffers, 5, 2)
    if in_groups:
        (group,) = optimizer["param_groups"]
        optimizer["param_groups"] = [
            group | {"params": [i], "param_names": [name]} for i, name in enumerate(MODEL)
        ]
    with pytest.raises(ValueError, match=r"\['b'\] fewer times.* frozen="):
        import_optimizer(optimizer, MODEL)


@each_backend
@each_road
@pytest.mark.parametrize(("frozen", "trained"), [(["b"], {"w"}), ([], {"w", "b"})])
def test_frozen_settles_a_count_that_is_behind(frozen, trained, backend, step):
    optimizer = counted(ADAM, ["exp_avg", "exp_avg_sq"], 5, 2)
    imported = import_optimizer(optimizer, MODEL, frozen=frozen, backend=backend)
    assert moved(imported, step) == trained


def test_what_shows_no_stop_asks_nothing():
    late_group = [
        LAMB | {"params": [name], "step": n} for name, n in zip(MODEL, (5, 2), strict=True)
    ]
    for optimizer in (saved(state={}, momentum=0), {"state": {}, "param_groups": late_group}):
        assert moved(import_optimizer(optimizer, MODEL)) == {"w", "b"}


class Lamb:
    def step(self): ...

    def state_dict(self):
        return saved(LAMB, {})


def clamp(*_): ...


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_step_hook_is_refused(when, monkeypatch):
    optimizer = Lamb()
    setattr(optimizer, f"_optimizer_step_{when}_hooks", {0: clamp})
    with pytest.raises(ValueError, match=r"step hooks \['clamp'\].* Remove"):
        import_optimizer(optimizer, MODEL)

    shared = types.SimpleNamespace(**{f"_global_optimizer_{when}_hooks": {0: clamp}})
    monkeypatch.setitem(sys.modules, "torch.optim.optimizer", shared)
    with pytest.raises(ValueError, match="step hooks"):
        import_optimizer(Lamb(), MODEL)
    import_optimizer(optimizer.state_dict(), MODEL)


@pytest.mark.parametrize("step", [clamp, functools.partial(clamp)])
def test_a_replaced_step_is_refused(step):
    optimizer = Lamb()
    optimizer.step = step
    with pytest.raises(TypeError, match="takes its steps by"):
        import_optimizer(optimizer, MODEL)


def test_names_that_contradict_the_checkpoint_are_refused():
    with pytest.raises(ValueError, match="another order"):
        import_optimizer(saved(state={}), MODEL, names=["b", "w"])


SPELLINGS = [
    "a.{}",
    "_orig_mod.a.{}",
    "module.a.{}",
    "a._checkpoint_wrapped_module.{}",
    "_orig_mod.module.a._checkpoint_wrapped_module._fsdp_wrapped_module.{}",
]


@pytest.mark.parametrize("in_model", SPELLINGS[:3])
@pytest.mark.parametrize("in_optimizer", SPELLINGS)
def test_wrappers_may_be_in_either_sides_names(in_optimizer, in_model):
    model = {in_model.format(name): x for name, x in MODEL.items()}
    names = [in_optimizer.format(name) for name in MODEL]
    for optimizer, given in [(saved(param_names=names), None), (saved(param_names=None), names)]:
        _, _, state = import_optimizer(optimizer, model, names=given, frozen=names[:1])
        trace = state.inner_states["group0"].inner_state.trace
        assert_same_bits(jax.tree.leaves(trace), [BUFFERS[1]["momentum_buffer"]])
        assert trace[in_model.format("b")].tolist() == [4, 8]


def test_a_layer_called_module_is_not_taken_for_a_wrapper():
    model = {"w": MODEL["w"], "module.w": MODEL["b"]}
    for names in (["w", "module.w"], ["_orig_mod.w", "_orig_mod.module.w"]):
        _, _, state = import_optimizer(saved(param_names=names), model)
        assert state.trace["module.w"].tolist() == [4, 8]
    with pytest.raises(ValueError, match=r"may stand for any of \['w', 'module.w'\]"):
        import_optimizer(saved(param_names=["module.w", "module.module.w"]), model)


def test_only_what_convert_keeps_is_read():
    class Packed(Tensor):
        def numpy(self):
            raise TypeError("Got unsupported ScalarType.")

    model = MODEL | {"packed": Packed(np.ones(4))}
    assert_same_bits(import_optimizer(saved(), model, lambda w: w["b"])[0], MODEL["b"])
    with pytest.raises(TypeError, match=r"model\['packed'\] cannot be read.* Leave it out"):
        import_optimizer(saved(), model)


class DTensor(Tensor):
    def __init__(self, array, rows=None, is_partial=False):
        super().__init__(array)
        self.local = Tensor(array[:rows])
        self.placements = [types.SimpleNamespace(is_partial=lambda: is_partial)]

    def numpy(self):
        raise RuntimeError(".numpy() is not supported for tensor subclasses.")

    def to_local(self):
        return self.local


def test_a_dtensor_imports_only_if_this_process_has_all_of_it():
    def imported(**how):
        model, state = jax.tree.map(functools.partial(DTensor, **how), (MODEL, BUFFERS))
        return import_optimizer(saved(state=state), model)

    assert_same_bits(imported()[::2], import_optimizer(saved(), MODEL)[::2])
    for how in ({"rows": 1}, {"is_partial": True}):
        with pytest.raises(ValueError, match="full_state_dict=True"):
            imported(**how)


def flattened(*rates):
    flat = {}
    for name, buffers, rate in zip(MODEL, BUFFERS.values(), rates, strict=True):
        flat |= {f"state.a.{name}.{key}": x for key, x in buffers.items()}
        options = SGD | {"lr": rate, "param_names": [f"module.a.{name}"]}
        flat |= {f"param_groups.a.{name}.{key}": x for key, x in options.items()}
    return flat, {f"a.{name}": x for name, x in MODEL.items()}


def unprefixed(weights):
    return {name.removeprefix("a."): x for name, x in weights.items()}


@pytest.mark.parametrize("rate", [0.5, 0.25])
def test_a_flattened_state_is_put_back_into_groups(rate):
    usual = saved() if rate == 0.5 else two_groups()
    usual["param_groups"][-1]["lr"] = rate
    expected = stepped(import_optimizer(usual, MODEL))
    assert_same_bits(stepped(import_optimizer(*flattened(0.5, rate), unprefixed)), expected)


def test_the_groups_of_a_flattened_state_have_no_order():
    with pytest.raises(ValueError, match="order of its groups"):
        import_optimizer(*flattened(0.5, 0.25), learning_rate=[0.25, 0.5])
    import_optimizer(*flattened(0.5, 0.25), learning_rate=[0.5, 0.25])


def test_state_may_be_absent_only_if_the_optimizer_keeps_none():
    plain = {"param_groups": saved(momentum=0)["param_groups"]}
    assert stepped(import_optimizer(plain, MODEL))[0]["b"].tolist() == [0.5, 1.5]
    with pytest.raises(ValueError, match="no 'state'"):
        import_optimizer({"param_groups": saved()["param_groups"]}, MODEL)
