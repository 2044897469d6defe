"""What `backend` means: when a native kernel runs in place of the XLA function that defines it."""

import functools
from collections.abc import Callable
from typing import Any

from jaxopt_kernels._src.native import library
from jaxopt_kernels._src.native.choice import Result, on_one_cpu

# A private value of `backend` for tests and benchmarks: raise rather than fall back.
REQUIRE_NATIVE = "_native"


def check_backend(backend: str, *, has_kernel: bool) -> None:
    if backend not in ("auto", "xla", REQUIRE_NATIVE):
        raise ValueError(f"backend must be 'auto' or 'xla', got {backend!r}.")
    if not has_kernel:
        _fall_back(backend, "this operation has no native kernel.")


def use_native(backend: str, *, applies: bool) -> bool:
    """Whether to go through `call`, given whether the kernel handles any of the input."""
    if backend == "xla":
        return False
    if not applies:
        _fall_back(backend, "no input is of a kind that the kernel handles.")
        return False
    if unavailable := library.why_unavailable():
        _fall_back(backend, unavailable)
    return not unavailable


def call(
    backend: str, kernel: Callable[..., Result], xla: Callable[..., Result], *args: Any
) -> Result:
    """Runs the kernel on one CPU device. Across several, it would gather its operands."""
    reason = "the program is exported, or is not for one CPU device."
    return on_one_cpu(kernel, xla, *args, elsewhere=functools.partial(_fall_back, backend, reason))


def _fall_back(backend: str, reason: str) -> None:
    if backend == REQUIRE_NATIVE:
        raise RuntimeError(f"A native kernel was required, but {reason}")
