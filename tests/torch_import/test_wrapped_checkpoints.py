"""Runs under PyTorch's own wrappers, as objects and as they are saved. These need it installed."""

import importlib
import io

import pytest
from support import assert_same_bits

from jaxopt_kernels.interop.torch import import_batch_norm, import_optimizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::torch")]


@pytest.fixture
def torch(tmp_path, monkeypatch):
    module = pytest.importorskip("torch")
    for name in ("fsdp", "checkpoint.format_utils", "checkpoint.state_dict"):
        importlib.import_module(f"torch.distributed.{name}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = module.distributed.FileStore(str(tmp_path / "store"), 1)
    module.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield module
    module.distributed.destroy_process_group()


def compiled(torch, model):
    return torch.compile(model, backend="eager")


def with_a_compiled_layer(torch, model):
    model[0] = compiled(torch, model[0])
    return model


def data_parallel(torch, model):
    return torch.nn.parallel.DistributedDataParallel(model)


def checkpointed(torch, model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model[0] = checkpoint_wrapper(model[0])
    return model


def all_three(torch, model):
    return compiled(torch, data_parallel(torch, checkpointed(torch, model)))


def fully_sharded(torch, model):
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.fsdp.fully_shard(checkpointed(torch, model)[0], mesh=mesh)
    return torch.distributed.fsdp.fully_shard(model, mesh=mesh)


def run(torch, wrap, kind="AdamW"):
    """Two steps, with weights of one shape in an order that is not the model's."""
    torch.manual_seed(0)
    nn = torch.nn
    model = wrap(torch, nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)))
    named = list(model.named_parameters())
    groups = [{"params": named[:1:-1], "lr": 0.01}, {"params": named[:2]}]
    optimizer = getattr(torch.optim, kind)(groups, lr=0.1)
    for x in torch.randn(2, 4, 3):
        optimizer.zero_grad()
        model(x).sin().sum().backward()
        optimizer.step()
    return optimizer, model


def by_layer(weights):
    return {".".join(x for x in k.split(".") if "mod" not in x): w for k, w in weights.items()}


def contents(optimizer, model):
    params, _, state = import_optimizer(optimizer, model, by_layer)
    return params, state, list(import_batch_norm(model).values())


@pytest.mark.parametrize(
    "wrap",
    [compiled, with_a_compiled_layer, data_parallel, checkpointed, all_three, fully_sharded],
)
def test_a_wrapped_run_imports_as_the_bare_run_does(torch, wrap):
    bare_optimizer, bare_model = run(torch, lambda _, model: model)
    optimizer, model = run(torch, wrap)
    file, tools = io.BytesIO(), torch.distributed.checkpoint.state_dict
    torch.save([optimizer.state_dict(), model.state_dict()], file)
    checkpoints = [
        (optimizer, model),
        (optimizer, model.state_dict()),
        (optimizer.state_dict(), model),
        (optimizer.state_dict(), bare_model.state_dict()),
        (bare_optimizer.state_dict(), model.state_dict()),
        torch.load(io.BytesIO(file.getvalue())),
    ]
    for how in ({}, {"full_state_dict": True}, {"flatten_optimizer_state_dict": True}):
        options = tools.StateDictOptions(**how)
        checkpoints.append(tools.get_state_dict(model, optimizer, options=options)[::-1])
    for checkpoint in checkpoints:
        assert_same_bits(contents(*checkpoint), contents(bare_optimizer, bare_model))


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_on_disk(torch, tmp_path, flatten, kind):
    dcp, (optimizer, model) = torch.distributed.checkpoint, run(torch, fully_sharded, kind)
    options = dcp.state_dict.StateDictOptions(flatten_optimizer_state_dict=flatten)
    weights, state = dcp.state_dict.get_state_dict(model, optimizer, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path / "shards")
    dcp.format_utils.dcp_to_torch_save(tmp_path / "shards", tmp_path / "joined.pt")
    joined = torch.load(tmp_path / "joined.pt")
    assert_same_bits(contents(joined["optimizer"], joined["model"]), contents(optimizer, model))
