"""What 8-bit state and integer masters cost in time and save in memory."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_kernels as jk
from benchmarks import pytorch, transformer
from benchmarks.examples import FIVE_BYTES, language_model
from benchmarks.harness import Contender, Runner, Study, Workload, jitted
from benchmarks.headlines import PEAK_MEMORY
from benchmarks.optimizers import RATE, by_step, jax_contender, our_lamb, torch_runner
from benchmarks.pytorch import torch
from benchmarks.results import Findings
from benchmarks.shapes import BERT, GPT, MATRICES, RESNET, TREES
from benchmarks.targets import Target, outcome

SIX_BYTES = {"master_weights": False, "state_dtype": jnp.bfloat16}
_adamw = functools.partial(jk.adamw, RATE, weight_decay=0.01, backend="native")
_narrow = functools.partial(jax_contender, how=by_step, dtype=jnp.bfloat16)


def _sizes() -> Findings:
    lines, held, spare = [["", "Bytes a parameter", "Temporary bytes"]], [], []
    for tree in (BERT, GPT):
        params = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in TREES[tree]]
        for name, make in [("AdamW", _adamw), ("LAMB", our_lamb)]:
            tx = make(max_grad_norm=1.0, **FIVE_BYTES)
            carry = params, jax.eval_shape(tx.init, params)
            step = jitted(functools.partial(by_step, tx)).lower(carry, params)
            size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(carry))
            temporary = step.compile().memory_analysis().temp_size_in_bytes
            held.append(size / sum(map(math.prod, TREES[tree])))
            spare.append(temporary / size)
            lines.append([f"Clipped {name}, {tree}", f"{held[-1]:.3f}", f"{temporary:,}"])
    return Findings(
        lines=lines,
        verdicts=[
            outcome("at most 5.2 bytes", max(held) <= 5.2, f"{max(held):.3f}"),
            outcome("temporaries under 1%", max(spare) < 0.01, f"{max(spare):.4%}"),
        ],
    )


_CLIPPED = {"max_grad_norm": 1.0}
_MASTERS, _FIVE = "`jk.trainer`, bfloat16 with masters", "`jk.trainer`, five bytes"
# Each has the weights' dtype, and the options of `jk.adamw`, or None for optax.
_WHOLE_STEPS: dict[str, tuple[Any, dict[str, Any] | None]] = {
    "optax, float32": (jnp.float32, None),
    "`jk.trainer`, float32": (jnp.float32, _CLIPPED),
    _MASTERS: (jnp.bfloat16, _CLIPPED),
    _FIVE: (jnp.bfloat16, _CLIPPED | FIVE_BYTES),
    f"{_FIVE}, not clipped": (jnp.bfloat16, FIVE_BYTES),
}
_SHAPES = transformer.shapes(24, scanned=True)
_TRANSFORMER = f"Clipped AdamW on a transformer of {optax.tree.size(_SHAPES) / 1e6:.0f}M"


def _whole_step(name: str) -> Runner:
    dtype, options = _WHOLE_STEPS[name]
    if options is None:
        init, step = language_model.optax_loop(transformer.loss, 1e-3)
    else:
        trainer = jk.trainer(transformer.loss, jk.adamw(1e-3, backend="native", **options))
        init, step = trainer.init, trainer.step
    return transformer.runner(step, init(transformer.weights(_SHAPES, dtype)), examples=2)


def _bytes_of(name: str) -> tuple[int, int]:
    """Those of the run, and those of the process at its peak."""
    runner = _whole_step(name)
    for _ in range(2):
        runner.step()
    return runner.held_bytes or 0, language_model.peak_bytes()


def _peaks() -> Findings:
    found = {name: language_model.in_own_process(_bytes_of, name) for name in _WHOLE_STEPS}
    lines = [[_TRANSFORMER, "Weights and state", "Peak of the process"]]
    lines += [[name, *(f"{x / 1e9:.2f} GB" for x in sizes)] for name, sizes in found.items()]
    saved = (found[_MASTERS][1] - found[_FIVE][1]) / optax.tree.size(_SHAPES)
    goal = "at least 8.5 bytes a parameter below masters"
    return Findings(lines=lines, verdicts=[outcome(goal, saved >= 8.5, f"{saved:.2f}")])


def _whole_steps() -> Workload:
    contenders = [
        Contender(name, functools.partial(_whole_step, name), computes=None)
        for name in ("optax, float32", _MASTERS, _FIVE)
    ]
    return Workload(_TRANSFORMER, None, contenders, checked_steps=1, rounds=5, wakes=False)


def _eight_bit_peers() -> Workload:
    peers = [
        contender
        for name, make in pytorch.eight_bit_optimizers().items()
        for dtype in ("float32", "bfloat16")
        for contender in pytorch.contenders(
            f"{name}, {dtype}",
            functools.partial(torch_runner, MATRICES, make, getattr(torch, dtype)),
            computes=None,
        )
    ]
    ours = _narrow(
        MATRICES, "jk.step, five bytes", _adamw(**FIVE_BYTES), *(Target(10, x.name) for x in peers)
    )
    peer = jax_contender(MATRICES, "optax.adamw, float32", optax.adamw(RATE, weight_decay=0.01))
    return Workload("8-bit AdamW", None, [peer, *peers, ours], MATRICES, tolerance=0.03)


def _adamw_by_storage(avx2: bool) -> Workload:
    peer = jax_contender(BERT, "optax.adamw, float32", optax.adamw(RATE, weight_decay=0.01))
    contenders = [
        peer,
        _narrow(BERT, "14 bytes", _adamw()),
        _narrow(BERT, "12 bytes", _adamw(master_dtype=jnp.int16)),
        _narrow(BERT, "five bytes", _adamw(**FIVE_BYTES), Target(0.9, peer.name)),
        _narrow(BERT, "four bytes", _adamw(state_dtype=jnp.int8, master_weights=False)),
    ]
    contenders[-1] = contenders[-1]._replace(computes=None)
    return Workload("AdamW", None, contenders, _case(BERT, avx2), tolerance=0.03, avx2=avx2)


def _lamb_by_storage(avx2: bool) -> Workload:
    masters = _narrow(BERT, "14 bytes", our_lamb())
    others = [
        _narrow(BERT, "six bytes", our_lamb(**SIX_BYTES), Target(1, masters.name)),
        _narrow(BERT, "five bytes", our_lamb(**FIVE_BYTES)),
    ]
    others[0] = others[0]._replace(computes=None)
    return Workload("LAMB", None, [masters, *others], _case(BERT, avx2), tolerance=0.03, avx2=avx2)


def _float32_on_avx2(tree: str) -> Workload:
    fused, make = "PyTorch fused AdamW", pytorch.fused("AdamW", weight_decay=0.01)
    peer = pytorch.contenders(fused, lambda: torch_runner(tree, make))
    ours = jax_contender(tree, "jk.step", _adamw(), Target(1, fused), how=by_step)
    return Workload("Float32 AdamW", None, [*peer, ours], _case(tree, True), avx2=True)


def _case(tree: str, avx2: bool) -> str:
    return f"{tree}, AVX2" if avx2 else tree


def workloads() -> Iterator[Workload | Study]:
    yield Study("Weights and state", _sizes)
    yield Study(PEAK_MEMORY, _peaks)
    yield _whole_steps()
    yield from map(_adamw_by_storage, (False, True))
    yield from map(_lamb_by_storage, (False, True))
    yield from map(_float32_on_avx2, (RESNET, BERT))
    yield _eight_bit_peers()
