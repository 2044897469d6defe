"""A whole step on an embedding table, gradient included."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxopt_kernels as jk
from benchmarks import pytorch
from benchmarks.harness import Contender, Runner, Workload, jax_runner
from benchmarks.optimizers import AUTO, RATE

ROWS, WIDTH, BATCH = 1_000_000, 64, 8192
# Steps cycle through this many batches, so that the rows are not already in cache.
BATCHES = 64


@functools.cache
def _pattern() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((10_000, WIDTH), np.float32)


def _table(rows: int) -> np.ndarray:
    return np.tile(_pattern(), (rows // len(_pattern()), 1))


def _ids(kind: str, rows: int) -> np.ndarray:
    rng, shape = np.random.default_rng(1), (BATCHES, BATCH)
    if kind == "zipf":
        # Frequency falls as 1 / rank, and the frequent rows lie anywhere in the table.
        weights = 1 / np.arange(1, rows + 1)
        return rng.permutation(rows)[rng.choice(rows, shape, p=weights / weights.sum())]
    return rng.integers(rows, size=shape) if kind == "uniform" else np.full(shape, 7)


def _loss(table: Any, ids: Any, targets: Any) -> Any:
    return ((table[ids] - targets) ** 2).sum() / 2


def _targets() -> np.ndarray:
    return np.random.default_rng(2).standard_normal((BATCH, WIDTH), np.float32)


def _jax(
    name: str,
    tx: optax.GradientTransformation,
    target: float | None = None,
    *,
    gradient: Callable[..., Any] = jk.sparse_value_and_grad(_loss, True),  # noqa: B008
    rows: int = ROWS,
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
        table = jnp.array(_table(rows), dtype)
        fixed = jnp.array(_ids(ids, rows)), jnp.array(_targets())
        carry = table, tx.init(table), jnp.int32(0)
        return jax_runner(step, carry, *fixed, outcome=lambda carry: carry[0] - _table(rows))

    return Contender(name, build, target, computes)


def _sparse_adam() -> Runner:
    table, targets = pytorch.tensor(_table(ROWS), requires_grad=True), pytorch.tensor(_targets())
    optimizer = torch.optim.SparseAdam([table], RATE)
    batches = itertools.cycle(pytorch.tensor(_ids("zipf", ROWS)))

    def step() -> None:
        optimizer.zero_grad()
        rows = torch.nn.functional.embedding(next(batches), table, sparse=True)
        (torch.nn.functional.mse_loss(rows, targets, reduction="sum") / 2).backward()
        optimizer.step()

    return pytorch.runner(step, lambda _: [table - pytorch.tensor(_table(ROWS))])


def _lamb(backend: str = AUTO, **options: Any) -> optax.GradientTransformation:
    return jk.lamb(RATE, weight_decay=0.01, backend=backend, **options)


def _lazy(
    name: str, target: float | None = None, *, skip: bool = False, **options: Any
) -> Contender:
    return _jax(name, jk.lazy_rows(_lamb(skip_nonfinite=skip)), target, **options)


def workloads() -> Iterator[Workload]:
    dense = _jax(
        "optax.lamb, dense gradient",
        optax.lamb(RATE, weight_decay=0.01),
        gradient=jax.value_and_grad(_loss),
        computes="exact",
    )
    lazy = functools.partial(_jax, computes="lazy")
    yield Workload(
        "Sparse, 1M x 64 table, against dense optax",
        36 * ROWS * WIDTH,
        [
            dense,
            _jax("jk.lamb", _lamb(), 3.5, computes="exact"),
            _jax('jk.lamb, "xla"', _lamb("xla"), computes="exact"),
            lazy("lazy_rows(jk.lamb)", jk.lazy_rows(_lamb()), 70),
            lazy('lazy_rows(jk.lamb), "xla"', jk.lazy_rows(_lamb("xla"))),
        ],
    )
    yield Workload(
        "Sparse, lazy, against PyTorch",
        None,
        [
            *(
                contender._replace(computes="adam")
                for contender in pytorch.contenders("PyTorch SparseAdam", _sparse_adam)
            ),
            _jax("lazy_rows(optax.adam)", jk.lazy_rows(optax.adam(RATE)), computes="adam"),
            lazy("lazy_rows(jk.lamb)", jk.lazy_rows(_lamb()), 2),
            lazy('lazy_rows(jk.lamb), "xla"', jk.lazy_rows(_lamb("xla")), 1),
            _jax("lazy_rows(jk.lamb), bfloat16", jk.lazy_rows(_lamb("auto")), dtype=jnp.bfloat16),
        ],
    )
    for skip in (False, True):
        yield Workload(
            "Sparse, lazy LAMB by table size" + (", with skip_nonfinite" if skip else ""),
            None,
            [
                _lazy("100 thousand rows", rows=100_000, skip=skip),
                _lazy("1 million rows", rows=ROWS, skip=skip),
                _lazy("10 million rows", 1 / 1.5, rows=10_000_000, skip=skip),
            ],
        )
    for name, backend in (("", AUTO), (', "xla"', "xla")):
        tx = jk.lazy_rows(_lamb(backend))
        yield Workload(
            f"Sparse, lazy LAMB by kind of ids{name}",
            None,
            [_jax("uniform", tx, ids="uniform"), _jax("all equal", tx, 1, ids="equal")],
        )
