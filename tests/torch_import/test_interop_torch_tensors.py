"""Importing from PyTorch's own objects. These tests need it installed."""

import copy
import io

import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same_bits, minus

import jaxopt_kernels as jk
from jaxopt_kernels.interop.torch import import_batch_norm, import_optimizer

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def weights(model):
    return {name: p.detach().float().numpy().copy() for name, p in model.named_parameters()}


def train(model, optimizer, x):
    """Takes a step, and returns its gradients. Those that PyTorch lacks must have no effect."""
    optimizer.zero_grad()
    model(x).sin().sum().backward()
    grads = {
        name: np.ones(p.shape, "f") if p.grad is None else p.grad.to_dense().numpy().copy()
        for name, p in model.named_parameters()
    }
    optimizer.step()
    return grads


def assert_goes_on_alike(imported, model, optimizer, x):
    (params, tx, state), start = imported, weights(model)
    for _ in range(3):
        params, state = jk.step(tx, train(model, optimizer, x), state, params)
    assert_close(minus(params, start), minus(weights(model), start), 5e-5)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "foreach": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True, "fused": True}),
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "maximize": True}),
        ("Adam", {"maximize": True}),
        ("AdamW", {"fused": True}),
        ("Adagrad", {"lr_decay": 0.1}),
    ],
)
def test_an_optimizer_shows_its_own_order_and_what_is_frozen(torch, kind, options, steps):
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)), torch.randn(4, 3)
    model[0].bias.requires_grad_(False)
    groups = [{"params": layer.parameters()} for layer in reversed(model)]
    groups[0]["lr"] = torch.tensor([0.02])
    optimizer = getattr(torch.optim, kind)(groups, lr=0.01, weight_decay=0.1, **options)
    for _ in range(steps):
        train(model, optimizer, x)
    assert_goes_on_alike(import_optimizer(optimizer, model), model, optimizer, x)


def test_a_saved_checkpoint_with_tied_weights(torch):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight, x, file = model[0].weight, torch.tensor([0, 2]), io.BytesIO()
    optimizer = torch.optim.RMSprop(model.named_parameters())
    train(model, optimizer, x)
    torch.save([optimizer.state_dict(), model.state_dict()], file)
    checkpoint = torch.load(io.BytesIO(file.getvalue()))
    with pytest.raises(ValueError, match="If they are tied"):
        import_optimizer(*checkpoint)
    with pytest.raises(ValueError, match=r"'1.weight' is tied to '0.weight'"):
        import_optimizer(optimizer, model)
    imported = import_optimizer(*checkpoint, lambda w: {"0.weight": w["0.weight"]})
    assert_goes_on_alike(imported, model, optimizer, x)


def test_a_sparse_momentum_buffer(torch):
    model = torch.nn.Embedding(5, 3, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    train(model, optimizer, torch.tensor([0, 2, 2]))
    assert_goes_on_alike(import_optimizer(optimizer, model), model, optimizer, torch.tensor([1, 2]))


def test_bfloat16_tensors_keep_their_values(torch):
    model = torch.nn.BatchNorm1d(3, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.randn(4, 3, dtype=torch.bfloat16)).exp().sum().backward()
    optimizer.step()
    params, _, state = import_optimizer(optimizer, model)
    assert params["bias"].dtype == jnp.bfloat16
    assert_same_bits(state.master, weights(model))
    assert state.trace["bias"].tolist() == optimizer.state[model.bias]["momentum_buffer"].tolist()
    assert import_batch_norm(model)[""].var.tolist() == model.running_var.tolist()


@pytest.mark.parametrize(
    "kind", ["Adamax", "NAdam", "RAdam", "SparseAdam", "Adadelta", "ASGD", "Muon"]
)
def test_other_optimizers_are_refused(torch, kind):
    model = torch.nn.Linear(2, 2, bias=False)
    optimizer = getattr(torch.optim, kind)(model.parameters())
    with pytest.raises(TypeError, match=f"^{kind} takes its steps"):
        import_optimizer(optimizer, model)
    with pytest.raises(ValueError, match="the options of none of them"):
        import_optimizer(optimizer.state_dict(), model, names=["weight"])


def test_a_subclass_is_refused_only_if_it_has_its_own_step(torch):
    class Renamed(torch.optim.SGD): ...

    class SGD(torch.optim.SGD):
        def step(self): ...

    model = torch.nn.Linear(2, 2)
    assert isinstance(import_optimizer(Renamed(model.parameters()), model)[2], jk.MomentumState)
    with pytest.raises(TypeError, match=r"^SGD takes its steps by test_"):
        import_optimizer(SGD(model.parameters()), model)


@pytest.mark.parametrize(("kind", "is_decoupled"), [("Adam", False), ("AdamW", True)])
def test_the_class_tells_the_decay_of_an_older_pytorch(torch, kind, is_decoupled):
    model, x = torch.nn.Linear(3, 3), torch.randn(4, 3)
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, weight_decay=0.5)
    del optimizer.param_groups[0]["decoupled_weight_decay"]
    imported = import_optimizer(optimizer, model)
    optimizer.param_groups[0]["decoupled_weight_decay"] = is_decoupled
    assert_goes_on_alike(imported, model, optimizer, x)


def test_two_empty_parameters(torch):
    model, x = torch.nn.Linear(3, 3), torch.randn(4, 3)
    model.a, model.b = (torch.nn.Parameter(torch.empty(0)) for _ in range(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert_goes_on_alike(import_optimizer(optimizer, model), model, optimizer, x)


@pytest.mark.parametrize("second", ["trained", "frozen", "left out"])
@pytest.mark.parametrize(
    ("width", "view"),
    [(3, lambda w: w.T), (2, lambda w: w.T), (3, lambda w: w), (3, lambda w: w[1:])],
    ids=["square", "transposed", "same", "slice"],
)
def test_a_weight_and_a_view_of_it_stay_tied(torch, width, view, second):
    layers = torch.nn.Linear(3, width), torch.nn.Linear(width, 3, bias=False)
    model, x = torch.nn.Sequential(*layers), torch.randn(4, 3)
    model[1].weight = torch.nn.Parameter(view(model[0].weight.detach()), second != "frozen")
    groups = [{"params": model[1].parameters(), "lr": 0.03}, {"params": model[0].parameters()}]
    optimizer = torch.optim.Adam(groups[second == "left out" :], lr=0.1)
    train(model, optimizer, x)
    frozen = ["1.weight"] if second == "left out" else None
    assert_goes_on_alike(import_optimizer(optimizer, model, frozen=frozen), model, optimizer, x)

    if second == "trained":
        optimizer.param_groups[0]["weight_decay"] = 0.1
        with pytest.raises(ValueError, match=r"share their memory.* weight decay"):
            import_optimizer(optimizer, model)


def test_columns_of_one_storage_are_not_tied(torch):
    model, x = torch.nn.Linear(3, 3), torch.randn(4, 3)
    storage = torch.randn(3, 4)
    model.weight, model.bias = map(torch.nn.Parameter, (storage[:, 1:], storage[:, 0]))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    assert_goes_on_alike(import_optimizer(optimizer, model), model, optimizer, x)


def test_a_step_hook_is_refused_until_it_is_removed(torch):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for register in (optimizer.register_step_post_hook, register_optimizer_step_pre_hook):
        with register(lambda *_: None), pytest.raises(ValueError, match="step hooks"):
            import_optimizer(optimizer, model)
        import_optimizer(optimizer, model)


def test_a_compiled_step_is_the_optimizers_own(torch):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert isinstance(import_optimizer(optimizer, model)[2], jk.MomentumState)


def test_one_prelu_used_twice_in_a_cloned_checkpoint(torch):
    prelu, x = torch.nn.PReLU(), torch.randn(4, 3)
    model = torch.nn.Sequential(prelu, torch.nn.Linear(3, 3), prelu)
    optimizer = torch.optim.Adam(model.named_parameters(), lr=0.1)
    train(model, optimizer, x)
    checkpoint = optimizer.state_dict(), {k: x.clone() for k, x in model.state_dict().items()}
    with pytest.raises(ValueError, match="If they are tied"):
        import_optimizer(*checkpoint)
    imported = import_optimizer(*checkpoint, lambda w: {k: w[k] for k in w if k != "2.weight"})
    assert_goes_on_alike(imported, model, optimizer, x)


def test_a_target_network_that_has_just_been_synchronised(torch):
    model, x = torch.nn.Linear(3, 3), torch.randn(4, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    train(model, optimizer, x)
    model.target = copy.deepcopy(model)
    assert_goes_on_alike(import_optimizer(optimizer, model), model, optimizer, x)


def test_param_dtype_casts_parameters_and_no_buffers(torch):
    model = torch.nn.Linear(3, 3)
    model.register_buffer("inv_freq", 1e4 ** -torch.linspace(0, 1, 4))
    optimizer = torch.optim.AdamW([model.weight])
    params, _, _ = import_optimizer(optimizer, model, param_dtype=jnp.bfloat16)
    assert (params["weight"].dtype, params["bias"].dtype) == (jnp.bfloat16, jnp.bfloat16)
    assert_same_bits(params["inv_freq"], model.inv_freq.numpy())


@pytest.mark.parametrize("is_trained_now", [False, True])
def test_only_objects_show_why_a_count_is_behind(torch, is_trained_now):
    model, x = torch.nn.Linear(3, 3), torch.randn(4, 3)
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.1)
    for is_trained in (not is_trained_now, is_trained_now):
        model.bias.requires_grad_(is_trained)
        train(model, optimizer, x)
    with pytest.raises(ValueError, match=r"\['bias'\] fewer times"):
        import_optimizer(optimizer.state_dict(), model.state_dict())
    assert_goes_on_alike(import_optimizer(optimizer, model), model, optimizer, x)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_tensors_that_numpy_lacks(torch):
    model, x = torch.nn.Linear(3, 3), torch.randn(4, 3)
    model.base = torch.nn.Linear(3, 3).requires_grad_(False).to(torch.float8_e4m3fn)
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.1)
    model.register_buffer("coo", torch.eye(3).to_sparse())
    model.register_buffer("csr", torch.eye(3).to_sparse_csr())
    train(model, optimizer, x)
    params, _, _ = import_optimizer(optimizer, model)
    assert params["base.weight"].dtype == jnp.float8_e4m3fn
    assert params["base.weight"].tolist() == model.base.weight.tolist()
    assert params["coo"].tolist() == params["csr"].tolist() == np.eye(3).tolist()

    model.register_buffer("huge", torch.empty(2**20, 2**20, layout=torch.sparse_coo))
    model.register_buffer("float4", torch.empty(2, dtype=torch.float4_e2m1fn_x2))
    model.register_buffer("meta", torch.empty(2, device="meta"))
    model.quantized = torch.ao.nn.quantized.dynamic.Linear(3, 3)
    for source in (model, model.state_dict()):
        params, _, _ = import_optimizer(optimizer, source, lambda w: w["weight"])
        assert params.tolist() == model.weight.tolist()
    for name in ("float4", "meta"):
        with pytest.raises(TypeError, match=rf"model\['{name}'\] cannot be read"):
            import_optimizer(optimizer, model, lambda w, name=name: (w["weight"], w[name]))


def test_one_cycle_is_refused_only_if_it_cycles_the_momentum(torch):
    def imported(cycle_momentum):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, cycle_momentum=cycle_momentum)
        return import_optimizer(optimizer, model, learning_rate=0.1)

    assert isinstance(imported(False)[2], jk.MomentumState)
    with pytest.raises(ValueError, match="cycle_momentum"):
        imported(True)
