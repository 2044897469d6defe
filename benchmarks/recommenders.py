"""Many tables, and long bags, with row-wise Adagrad: a whole step beside FBGEMM's and PyTorch's."""

import functools
import itertools
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_kernels as jk
from benchmarks import pytorch, zipf
from benchmarks.harness import Contender, Runner, Workload, jax_runner, jitted
from benchmarks.machine import AUTO, ON_CPU
from benchmarks.pytorch import torch
from benchmarks.targets import SECONDS, TEMPORARY_BYTES, Target

WIDTH, BATCH, BATCHES, RATE, EPS = 64, 2048, 64, 0.01, 1e-8
_FBGEMM, _PYTORCH = "FBGEMM, row-wise Adagrad", "PyTorch sparse Adagrad"


class Model(NamedTuple):
    """Each example has a bag of ids in each table. The loss is the pooled rows' squared error."""

    rows: tuple[int, ...]
    bag: int

    def ids(self) -> np.ndarray:
        """By batch, table, example and place in the bag."""
        shape = BATCHES, BATCH, self.bag
        return np.stack([zipf.ids(rows, shape, k) for k, rows in enumerate(self.rows)], 1)

    def tables(self) -> list[np.ndarray]:
        return [zipf.table(rows, WIDTH) for rows in self.rows]

    def targets(self) -> np.ndarray:
        return zipf.targets(BATCH, len(self.rows) * WIDTH)

    def movement(self, tables: list[Any], convert: Callable[..., Any] = np.asarray) -> list[Any]:
        return [x - convert(start) for x, start in zip(tables, self.tables(), strict=True)]


MANY = Model(tuple(map(round, np.geomspace(10, 1e6, 26))), bag=1)
BAGS = Model((1_000_000,), bag=100)


def _training(backend: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    options: dict[str, Any] = {"eps_in_sqrt": False, "rowwise_mask": True, "backend": backend}
    tx = jk.lazy_rows(jk.adagrad(RATE, 0.0, EPS, **options))

    def loss(tables: Any, ids: Any, targets: Any) -> Any:
        pooled = [
            x[own[:, 0]] if own.shape[1] == 1 else jk.embedding_bag(x, own, backend=backend)
            for x, own in zip(tables, ids, strict=True)
        ]
        return ((jnp.concatenate(pooled, 1) - targets) ** 2).sum() / 2

    def step(carry: Any, batches: Any, targets: Any) -> Any:
        tables, state, t = carry
        _, grads = jk.sparse_value_and_grad(loss, True)(tables, batches[t % BATCHES], targets)
        return *jk.step(tx, grads, state, tables), t + 1

    return tx.init, step


def _ours(model: Model, backend: str) -> Runner:
    (init, step), tables = _training(backend), list(map(jnp.array, model.tables()))
    fixed = jnp.array(model.ids()), jnp.array(model.targets())
    carry = tables, init(tables), jnp.int32(0)
    return jax_runner(step, carry, *fixed, outcome=lambda carry: model.movement(carry[0]))


def _backward(model: Model) -> Callable[[Any], None]:
    """The loss's gradient goes into a buffer that is kept, which halves FBGEMM's time."""
    targets = pytorch.tensor(model.targets())
    cotangent = torch.empty_like(targets)
    return lambda pooled: pooled.backward(torch.sub(pooled.detach(), targets, out=cotangent))


def _fbgemm(model: Model) -> Runner:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, WIDTH, *place) for rows in model.rows],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=RATE,
        eps=EPS,
    )
    tables = module.split_embedding_weights()
    for table, start in zip(tables, model.tables(), strict=True):
        table.copy_(pytorch.tensor(start))
    batches = itertools.cycle(pytorch.tensor(model.ids()).flatten(1))
    offsets, backward = model.bag * torch.arange(len(tables) * BATCH + 1), _backward(model)
    return pytorch.runner(
        lambda: backward(module(next(batches), offsets)),
        lambda _: model.movement(tables, pytorch.tensor),
    )


def _sparse_adagrad(model: Model) -> Runner:
    tables = [pytorch.tensor(x, requires_grad=True) for x in model.tables()]
    optimizer, backward = torch.optim.Adagrad(tables, RATE, eps=EPS), _backward(model)
    batches = itertools.cycle(pytorch.tensor(model.ids()))
    pool = functools.partial(torch.nn.functional.embedding_bag, mode="sum", sparse=True)

    def step() -> None:
        optimizer.zero_grad()
        backward(torch.cat(list(map(pool, next(batches), tables)), 1))
        with torch.sparse.check_sparse_tensor_invariants(False):
            optimizer.step()

    return pytorch.runner(step, lambda _: [])


def _workload(case: str, model: Model, *targets: Target) -> Workload:
    def built(build: Callable[..., Runner], *args: str) -> Callable[[], Runner]:
        return functools.partial(build, model, *args)

    has_fbgemm = ON_CPU and find_spec("fbgemm_gpu")
    contenders = [
        *(pytorch.contenders(_FBGEMM, built(_fbgemm)) if has_fbgemm else []),
        *pytorch.contenders(_PYTORCH, built(_sparse_adagrad), computes=None),
        Contender("jk.step", built(_ours, AUTO), (*targets, Target(3, _PYTORCH))),
        Contender('jk.step, "xla"', built(_ours, "xla")),
    ]
    return Workload("Recommender tables", None, contenders, case, calls=4)


def _compiling(count: int) -> Runner:
    init, step = _training(AUTO)
    rows = itertools.islice(itertools.cycle(MANY.rows), count)
    tables = [jax.ShapeDtypeStruct((n, WIDTH), jnp.float32) for n in rows]
    ids = jax.ShapeDtypeStruct((BATCHES, count, BATCH, 1), jnp.int32)
    targets = jax.ShapeDtypeStruct((BATCH, count * WIDTH), jnp.float32)
    carry = tables, jax.eval_shape(init, tables), jnp.int32(0)

    def compile_step() -> None:
        jitted(step).lower(carry, ids, targets).compile()

    return Runner(compile_step)


def workloads() -> Iterator[Workload]:
    yield _workload("26 tables, one id an example", MANY, Target(1.5, _FBGEMM))
    quarter = Target(BATCH * BAGS.bag * WIDTH, TEMPORARY_BYTES)
    yield _workload("2,048 bags of 100 ids", BAGS, Target(1, _FBGEMM), quarter)
    sizes = [
        Contender(f"jk.step, {count} tables", functools.partial(_compiling, count), targets)
        for count, targets in [(26, ()), (260, [Target(10, SECONDS)])]
    ]
    yield Workload("Trace and compile, recommender tables", None, sizes, cold=True)
