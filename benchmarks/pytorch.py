"""Runs PyTorch on the kind of device that JAX uses."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.harness import Contender, Runner

DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"


def contenders(name: str, build: Callable[[], Runner]) -> list[Contender]:
    """PyTorch's entry, or none if this build of it cannot use JAX's device."""
    return [Contender(name, build)] if DEVICE == "cpu" or torch.cuda.is_available() else []


def tensor(array: np.ndarray, requires_grad: bool = False) -> Any:
    return torch.tensor(array, device=DEVICE, requires_grad=requires_grad)


def runner(step: Callable[[], Any], outcome: Callable[[Any], list[Any]]) -> Runner:
    """`outcome` gets what the last step returned."""
    last = None

    def blocking_step() -> None:
        nonlocal last
        last = None  # Freed first, so that the allocator can use its memory again.
        last = step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return Runner(blocking_step, lambda: [x.detach().cpu().numpy() for x in outcome(last)])
