"""The few rows that `make gpu-report` times. On a CPU they are cut down, and have no targets."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_kernels as jk
from benchmarks import gpu, machine, pytorch, report, transformer
from benchmarks.catching_up import LAZY
from benchmarks.examples import FIVE_BYTES, language_model
from benchmarks.harness import Contender, Runner, Study, Workload, measure
from benchmarks.machine import AUTO, ON_CPU
from benchmarks.optimizers import (
    OPTAX_CHAIN,
    RATE,
    README_LAMB,
    by_step,
    fused_runner,
    jax_contender,
    tree_workload,
)
from benchmarks.results import Findings
from benchmarks.shapes import BERT, RESNET
from benchmarks.targets import FLOOR, Target, outcome, within

_LARGE_TREE = RESNET if ON_CPU else BERT
_SHAPES = transformer.shapes(2 if ON_CPU else 140, scanned=True)
_TRANSFORMER = f"Clipped AdamW on a transformer of {optax.tree.size(_SHAPES) / 1e6:,.0f}M"
_OPTAX, _TRAINER = "optax, float32 weights", "jk.trainer, five bytes"


def _clipped_lamb() -> Iterator[Workload]:
    for tree in dict.fromkeys([RESNET, _LARGE_TREE]):
        peer = jax_contender(tree, "optax clip and LAMB", OPTAX_CHAIN)
        target = Target(2, peer.name) if tree == RESNET else within(1.2, FLOOR)
        ours = jax_contender(tree, "jk.step", README_LAMB, target, how=by_step)
        yield tree_workload("Clipped LAMB", tree, 44, peer, ours)


def _adamw() -> Iterator[Workload]:
    tree, fused = _LARGE_TREE, "PyTorch fused AdamW"
    make = functools.partial(jk.adamw, RATE, weight_decay=0.01, backend=AUTO)
    row = functools.partial(jax_contender, tree, how=by_step)
    peer = functools.partial(fused_runner, tree, "AdamW", weight_decay=0.01)
    contenders = [
        row("float32", make(), Target(1, fused)),
        row("five bytes", make(**FIVE_BYTES), Target(1.3, "float32"), dtype=jnp.bfloat16),
        row('float32, "xla"', make(backend="xla")),
        *pytorch.contenders(fused, peer),
    ]
    contenders[1] = contenders[1]._replace(computes=None)
    yield tree_workload("AdamW", tree, 28, *contenders)


def _loss(params: Any, tokens: jax.Array) -> jax.Array:
    return transformer.loss(optax.tree.cast(params, jnp.bfloat16), tokens)


def _whole_step(name: str) -> Runner:
    if name == _OPTAX:
        dtype, (init, step) = jnp.float32, language_model.optax_loop(_loss, 1e-3)
    else:
        trainer = jk.trainer(_loss, jk.adamw(1e-3, max_grad_norm=1.0, backend=AUTO, **FIVE_BYTES))
        dtype, init, step = jnp.bfloat16, trainer.init, trainer.step
    run = init(transformer.weights(_SHAPES, dtype))
    return transformer.runner(step, run, examples=2 if ON_CPU else 16)


def _peak_bytes(name: str) -> int:
    runner = _whole_step(name)
    for _ in range(2):
        runner.step()
    statistics = jax.devices()[0].memory_stats()
    return statistics["peak_bytes_in_use"] if statistics else language_model.peak_bytes()


def _peaks() -> Findings:
    peaks = {x: language_model.in_own_process(_peak_bytes, x) for x in (_OPTAX, _TRAINER)}
    lines = [[_TRANSFORMER, "Peak"], *([name, f"{x / 1e9:.2f} GB"] for name, x in peaks.items())]
    share = peaks[_TRAINER] / peaks[_OPTAX]
    verdict = outcome("at most half of optax's peak", share <= 0.5, f"{share:.2f}")
    return Findings(lines=lines, verdicts=[verdict])


def _whole_steps() -> Iterator[Workload | Study]:
    yield Study("Peak memory", _peaks)  # First, while this process holds none.
    contenders = [
        Contender(name, functools.partial(_whole_step, name), targets, computes=None)
        for name, targets in [(_OPTAX, []), (_TRAINER, [Target(1, _OPTAX)])]
    ]
    yield Workload(_TRANSFORMER, None, contenders, checked_steps=1, wakes=False)


def _table() -> Iterator[Workload]:
    workload = next(gpu.workloads())
    yield workload._replace(contenders=[x for x in workload.contenders if x.name != LAZY])


ROWS = {"lamb": _clipped_lamb, "adamw": _adamw, "table": _table, "step": _whole_steps}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=ROWS)
    print(machine.hardware())
    if AUTO != "native":
        print("The CUDA kernels are not available, so ALL OF THESE ROWS RUN ON XLA.")
    for item in ROWS[parser.parse_args().name]():
        if isinstance(item, Study):
            print(report.study(item.title, item.run(), with_targets=not ON_CPU))
        else:
            print(*report.tables([measure(item, rounds=9)], with_targets=not ON_CPU))
