"""Runs PyTorch on the kind of device that JAX uses, if it is installed and can."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Contender, Runner
from benchmarks.machine import GLIBC, ON_CPU

try:
    import torch
except ImportError:
    torch = None

AVAILABLE = torch is not None and (ON_CPU or torch.cuda.is_available())
NOTES = [] if AVAILABLE else ["PyTorch is left out: it is missing, or cannot use this device."]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def contenders(name: str, build: Callable[[], Runner], **options: Any) -> list[Contender]:
    return [Contender(name, build, **options)] if AVAILABLE else []


def fused(name: str, **options: float) -> Callable[..., Any]:
    return lambda params, rate: getattr(torch.optim, name)(params, rate, fused=True, **options)


def eight_bit_optimizers() -> dict[str, Callable[..., Any]]:
    """AdamW from each of these packages that is installed. They are imported when it is made."""

    def make(module: str, params: list[Any], rate: float) -> Any:
        return importlib.import_module(module).AdamW8bit(params, rate, weight_decay=0.01)

    names = [x for x in ("bitsandbytes", "torchao") if AVAILABLE and importlib.util.find_spec(x)]
    return {name: functools.partial(make, f"{name}.optim") for name in names}


def tensor(array: np.ndarray, requires_grad: bool = False) -> Any:
    return torch.tensor(array, device="cpu" if ON_CPU else "cuda", requires_grad=requires_grad)


@contextlib.contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """PyTorch's counterpart of donation: glibc would give back large results' pages every step."""
    _mallopt({_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0})
    yield
    # What glibc's own adjustment arrives at in a program with large arrays.
    _mallopt({_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20})


def _mallopt(settings: dict[int, int]) -> None:
    if GLIBC:
        for setting in settings.items():
            GLIBC.mallopt(*setting)


def runner(step: Callable[[], Any], outcome: Callable[[Any], list[Any]]) -> Runner:
    """`outcome` gets what the last step returned."""
    last = None

    def blocking_step() -> None:
        nonlocal last
        with _keeping_freed_memory():
            last = None  # Freed first, so that the allocator can use its memory again.
            last = step()
        if not ON_CPU:
            torch.cuda.synchronize()

    return Runner(blocking_step, lambda: _arrays(outcome(last)))


def plain_runner(step: Callable[[], Any], outcome: Callable[[Any], list[Any]]) -> Runner:
    """With the allocator as it comes, and results that are dropped after each step."""

    def blocking_step() -> None:
        step()
        if not ON_CPU:
            torch.cuda.synchronize()

    return Runner(blocking_step, lambda: _arrays(outcome(step())))


def _arrays(tensors: list[Any]) -> list[np.ndarray]:
    return [x.detach().float().cpu().numpy() for x in tensors]
