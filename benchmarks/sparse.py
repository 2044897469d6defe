"""A whole step on an embedding table, gradient included."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks import pytorch, zipf
from benchmarks.harness import Contender, Runner, Workload, jax_runner
from benchmarks.machine import AUTO
from benchmarks.optimizers import RATE, optax_lamb, our_lamb
from benchmarks.pytorch import torch
from benchmarks.targets import Target, within

ROWS, WIDTH, BATCH = 1_000_000, 64, 8192
# Steps cycle through this many batches, so that the rows are not already in cache.
BATCHES = 64
_DENSE, _LAZY = "optax.lamb, dense gradient", "lazy_rows(jk.lamb)"


def _table(rows: int, width: int = WIDTH) -> np.ndarray:
    return zipf.table(rows, width)


def ids_of(kind: str, rows: int, batch: int = BATCH) -> np.ndarray:
    rng, shape = np.random.default_rng(1), (BATCHES, batch)
    if kind == "zipf":
        return zipf.ids(rows, shape)
    return rng.integers(rows, size=shape) if kind == "uniform" else np.full(shape, 7)


def _loss(table: Any, ids: Any, targets: Any) -> Any:
    return ((table[ids] - targets) ** 2).sum() / 2


def _targets(width: int = WIDTH) -> np.ndarray:
    return zipf.targets(BATCH, width)


def _jax(
    name: str,
    tx: optax.GradientTransformation,
    *goals: Target,
    gradient: Callable[..., Any] = jk.sparse_value_and_grad(_loss, True),  # noqa: B008
    rows: int = ROWS,
    width: int = WIDTH,
    ids: str = "zipf",
    dtype: Any = jnp.float32,
    computes: str | None = None,
) -> Contender:
    def step(carry: Any, batches: Any, targets: Any) -> Any:
        table, state, t = carry
        _, grad = gradient(table, batches[t % BATCHES], targets)
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state, t + 1

    def build() -> Runner:
        table = jnp.array(_table(rows, width), dtype)
        fixed = jnp.array(ids_of(ids, rows)), jnp.array(_targets(width))
        carry = table, tx.init(table), jnp.int32(0)
        return jax_runner(step, carry, *fixed, outcome=lambda carry: carry[0] - _table(rows, width))

    return Contender(name, build, goals, computes)


def sparse_adam(rows: int = ROWS, width: int = WIDTH, batch: int = BATCH) -> Runner:
    table = pytorch.tensor(_table(rows, width), requires_grad=True)
    targets = pytorch.tensor(zipf.targets(batch, width))
    optimizer = torch.optim.SparseAdam([table], RATE)
    batches = itertools.cycle(pytorch.tensor(ids_of("zipf", rows, batch)))

    def step() -> None:
        optimizer.zero_grad()
        read = torch.nn.functional.embedding(next(batches), table, sparse=True)
        (torch.nn.functional.mse_loss(read, targets, reduction="sum") / 2).backward()
        optimizer.step()

    return pytorch.runner(step, lambda _: [table - pytorch.tensor(_table(rows, width))])


def _dense(**options: Any) -> Contender:
    return _jax(_DENSE, optax_lamb(), gradient=jax.value_and_grad(_loss), **options)


def _lazy(
    name: str, *goals: Target, backend: str = AUTO, skip: bool = False, **options: Any
) -> Contender:
    tx = jk.lazy_rows(our_lamb(backend=backend, skip_nonfinite=skip))
    return _jax(name, tx, *goals, **options)


def workloads() -> Iterator[Workload]:
    yield Workload(
        "Sparse, 1M x 64 table, against dense optax",
        36 * ROWS * WIDTH,
        [
            _dense(computes="exact"),
            _jax("jk.lamb", our_lamb(), Target(3.5, _DENSE), computes="exact"),
            _jax('jk.lamb, "xla"', our_lamb(backend="xla"), computes="exact"),
            _lazy(_LAZY, Target(70, _DENSE), computes="lazy"),
            _lazy(f'{_LAZY}, "xla"', backend="xla", computes="lazy"),
        ],
    )
    adam = "PyTorch SparseAdam"
    yield Workload(
        "Sparse, lazy, against PyTorch",
        None,
        [
            *pytorch.contenders(adam, sparse_adam, computes="adam"),
            _jax("lazy_rows(optax.adam)", jk.lazy_rows(optax.adam(RATE)), computes="adam"),
            _lazy(_LAZY, Target(2, adam), computes="lazy"),
            _lazy(f'{_LAZY}, "xla"', Target(1, adam), backend="xla", computes="lazy"),
            _lazy(f"{_LAZY}, bfloat16", backend="auto", dtype=jnp.bfloat16),
        ],
    )
    for case, skip in (("plain", False), ("skip_nonfinite", True)):
        sizes = [
            _lazy("100K rows", rows=100_000, skip=skip),
            _lazy("1M rows", skip=skip),
            _lazy("10M rows", within(1.5, "100K rows"), rows=10_000_000, skip=skip),
        ]
        yield Workload("Sparse, lazy LAMB by table size", None, sizes, case, compact=True)
    for case, backend in (('"auto"', AUTO), ('"xla"', "xla")):
        kinds = [
            _lazy("uniform", backend=backend, ids="uniform"),
            _lazy("all equal", Target(1, "uniform"), backend=backend, ids="equal"),
        ]
        yield Workload("Sparse, lazy LAMB by kind of ids", None, kinds, case, compact=True)
