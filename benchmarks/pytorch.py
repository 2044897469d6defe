"""Runs PyTorch on the kind of device that JAX uses, if it is installed and can."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Contender, Runner
from benchmarks.machine import ON_CPU

try:
    import torch
except ImportError:
    torch = None

AVAILABLE = torch is not None and (ON_CPU or torch.cuda.is_available())
NOTES = [] if AVAILABLE else ["PyTorch is left out: it is missing, or cannot use this device."]


def contenders(name: str, build: Callable[[], Runner], **options: Any) -> list[Contender]:
    return [Contender(name, build, **options)] if AVAILABLE else []


def tensor(array: np.ndarray, requires_grad: bool = False) -> Any:
    return torch.tensor(array, device="cpu" if ON_CPU else "cuda", requires_grad=requires_grad)


def runner(step: Callable[[], Any], outcome: Callable[[Any], list[Any]]) -> Runner:
    """`outcome` gets what the last step returned."""
    last = None

    def blocking_step() -> None:
        nonlocal last
        last = None  # Freed first, so that the allocator can use its memory again.
        last = step()
        if not ON_CPU:
            torch.cuda.synchronize()

    return Runner(blocking_step, lambda: [x.detach().float().cpu().numpy() for x in outcome(last)])
