"""What 8-bit state and integer masters cost in time and save in memory."""

import functools
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_kernels as jk
from benchmarks import pytorch, transformer
from benchmarks.examples import FIVE_BYTES, language_model
from benchmarks.harness import Study, Workload, jitted
from benchmarks.headlines import PEAK_MEMORY
from benchmarks.optimizers import RATE, SIX_BYTES, by_step, jax_contender, our_lamb, torch_runner
from benchmarks.pytorch import torch
from benchmarks.results import Findings
from benchmarks.shapes import BERT, GPT, MATRICES, RESNET, TREES
from benchmarks.targets import Target, outcome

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


def _whole_step(dtype: Any, options: dict[str, Any] | None) -> tuple[int, int, float]:
    """The bytes of the run, those of the process at its peak, and a step's seconds."""
    if options is None:
        init, step = language_model.optax_loop(transformer.loss, 1e-3)
    else:
        trainer = jk.trainer(transformer.loss, jk.adamw(1e-3, backend="native", **options))
        init, step = trainer.init, trainer.step
    run, seconds = init(transformer.weights(transformer.shapes(24, scanned=True), dtype)), []
    for _ in range(3):
        start = time.perf_counter()
        run, _ = jax.block_until_ready(step(run, transformer.tokens(2)))
        seconds.append(time.perf_counter() - start)
    return sum(x.nbytes for x in jax.tree.leaves(run)), language_model.peak_bytes(), min(seconds)


def _peaks() -> Findings:
    size, clipped = optax.tree.size(transformer.shapes(24, scanned=True)), {"max_grad_norm": 1.0}
    masters, five = "`jk.trainer`, bfloat16 with masters", "`jk.trainer`, five bytes"
    rows = {
        "optax, float32": (jnp.float32, None),
        "`jk.trainer`, float32": (jnp.float32, clipped),
        masters: (jnp.bfloat16, clipped),
        five: (jnp.bfloat16, clipped | FIVE_BYTES),
        f"{five}, not clipped": (jnp.bfloat16, FIVE_BYTES),
    }
    title = f"Clipped AdamW on a transformer of {size / 1e6:.0f}M"
    lines, peaks = [[title, "Weights and state", "Peak of the process", "Step"]], {}
    for name, row in rows.items():
        held, peaks[name], seconds = language_model.in_own_process(_whole_step, *row)
        figures = f"{held / 1e9:.2f} GB", f"{peaks[name] / 1e9:.2f} GB", f"{seconds:.1f} s"
        lines.append([name, *figures])
    saved = (peaks[masters] - peaks[five]) / size
    goal = "at least 8.5 bytes a parameter below masters"
    return Findings(lines=lines, verdicts=[outcome(goal, saved >= 8.5, f"{saved:.2f}")])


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
    yield from map(_adamw_by_storage, (False, True))
    yield from map(_lamb_by_storage, (False, True))
    yield from map(_float32_on_avx2, (RESNET, BERT))
    yield _eight_bit_peers()
