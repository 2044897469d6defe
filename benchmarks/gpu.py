"""On a GPU: the targets that take the place of the CPU's, and a table of a size that suits it."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import optax

from benchmarks import catching_up, pytorch, sparse, zipf
from benchmarks.catching_up import CAUGHT_UP, DENSE, LAZY
from benchmarks.harness import Contender, Workload
from benchmarks.machine import ON_CPU
from benchmarks.shapes import BERT
from benchmarks.targets import FLOOR, PEERS, Target, within

WIDTH, BATCH = 128, 1024 if ON_CPU else 65_536
# A small GPU gets a shorter table, as a workload needs room for twelve.
_MEMORY = 2**29 if ON_CPU else jax.devices()[0].memory_stats()["bytes_limit"]
ROWS = min(10_000_000, _MEMORY // (12 * 4 * WIDTH))


def retarget(workload: Workload) -> Workload:
    def targets(contender: Contender) -> list[Target]:
        if contender.name != "jk.step, max_grad_norm":
            return [Target(1, PEERS)]
        return (
            [Target(1.4, PEERS), within(1.2, FLOOR)]
            if workload.case == BERT
            else [Target(2, PEERS)]
        )

    contenders = [x._replace(targets=targets(x)) if x.targets else x for x in workload.contenders]
    if workload.mean_targets:
        contenders[-1] = contenders[-1]._replace(targets=[Target(1, PEERS)])
    return workload._replace(contenders=contenders, mean_targets=())


def _on_table(form: str, *targets: Target, ids: str = "zipf") -> Contender:
    def data() -> Any:
        return sparse.ids_of(ids, ROWS, BATCH), zipf.targets(BATCH, WIDTH)

    rate, start = optax.constant_schedule(0.01), functools.partial(zipf.table, ROWS, WIDTH)
    build = functools.partial(
        catching_up.runner, form, "AdamW", rate, catching_up.squared_error, start, data
    )
    return Contender(form if ids == "zipf" else ids, build, targets, computes=None)


def workloads() -> Iterator[Workload]:
    """Each contender holds 15 GB, so a workload has at most three."""
    name, adam = f"AdamW on a {ROWS:,} x {WIDTH} table", "PyTorch SparseAdam"
    ours = [_on_table(form, Target(50, DENSE)) for form in (LAZY, CAUGHT_UP)]
    yield Workload(name, None, [_on_table(DENSE), *ours], "against dense optax", calls=10)
    build = functools.partial(sparse.sparse_adam, ROWS, WIDTH, BATCH)
    pair = [*pytorch.contenders(adam, build, computes=None), _on_table(LAZY, Target(3, adam))]
    yield Workload(name, None, pair, "against PyTorch", calls=10)
    kinds = [_on_table(LAZY, ids="uniform"), _on_table(LAZY, within(2, "uniform"), ids="equal")]
    yield Workload(name, None, kinds, "by kind of ids", calls=10)
