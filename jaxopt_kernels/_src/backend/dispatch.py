"""What `backend` means: when a native kernel runs in place of the XLA function that defines it."""

import functools
from collections.abc import Callable
from typing import Any

from jaxopt_kernels._src.backend import library
from jaxopt_kernels._src.backend.choice import Result, may_be_on_one_device, on_one_cpu

# A private value of `backend` for tests and benchmarks: raise rather than fall back.
REQUIRE_NATIVE = "_native"
_ELSEWHERE = "the program is exported, or is not for one CPU device."


def check_backend(backend: str) -> None:
    if backend not in ("auto", "xla", REQUIRE_NATIVE):
        raise ValueError(f"backend must be 'auto' or 'xla', got {backend!r}.")


def use_native(backend: str, args: Any, *, applies: bool = True) -> bool:
    """Whether a kernel may run on these arguments, given whether it handles their kind."""
    if backend == "xla":
        return False
    if not applies:
        reason: str | None = "no input is of a kind that the kernel handles."
    else:
        reason = library.why_unavailable() if may_be_on_one_device(args) else _ELSEWHERE
    if reason:
        _fall_back(backend, reason)
    return not reason


def call(
    backend: str, kernel: Callable[..., Result], xla: Callable[..., Result], *args: Any
) -> Result:
    """Runs the kernel on one CPU device. Across several, it would gather its operands."""
    if not use_native(backend, args):
        return xla(*args)
    elsewhere = functools.partial(_fall_back, backend, _ELSEWHERE)
    return on_one_cpu(kernel, xla, *args, elsewhere=elsewhere)


def _fall_back(backend: str, reason: str) -> None:
    if backend == REQUIRE_NATIVE:
        raise RuntimeError(f"A native kernel was required, but {reason}")
