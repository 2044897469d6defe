"""Loads the compiled kernels, on first use: importing the package must not start a back end."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

INSTRUCTION_SETS = ("baseline", "AVX2", "AVX-512")
FLOATS = tuple(map(np.dtype, (jax.dtypes.bfloat16, np.float16, np.float32, np.float64)))
# A kernel has one name and one calling convention on all of these.
PLATFORMS = ("cpu",)
_LIBRARY = Path(__file__).parents[1] / "native" / "libkernels.so"
_KERNELS = (
    *("jk_momentum", "jk_rmsprop", "jk_adagrad", "jk_adamw", "jk_lamb"),
    *("jk_all_finite", "jk_sum_squares", "jk_merged_squares"),
    *("jk_merge_rows", "jk_pool_rows", "jk_look_up", "jk_take_rows", "jk_put_rows"),
    *("jk_channel_moments", "jk_channel_cotangent_sums", "jk_channel_affine"),
    *("jk_smooth_l1_sum", "jk_smooth_l1_grad"),
)

Shaped = jax.Array | jax.ShapeDtypeStruct


def load_kernels() -> None:
    """Registers the native kernels with XLA, or raises a `RuntimeError` that says why it cannot.

    Tracing a step does this by itself. Call it in a process that runs a step without tracing it,
    before loading an executable from `jax.experimental.serialize_executable`.
    """
    if reason := why_unavailable():
        raise RuntimeError(f"The native kernels are not available: {reason}")


@functools.cache
def _open() -> ctypes.CDLL:
    return ctypes.CDLL(str(_LIBRARY))


@functools.cache
def why_unavailable() -> str | None:
    """Registers the kernels with XLA. Returns None if that worked, and otherwise the reason."""
    if not _LIBRARY.exists():
        report = _LIBRARY.with_name("build_error.txt")
        if report.exists():
            reason = report.read_text(encoding="utf-8")
            return f"at installation, {reason}. Install a C++17 compiler, then reinstall."
        return "this source tree was never built. Run `pip install -e .` in it."
    try:
        # With the back end up, a rejected handler raises here and not in some later jnp call.
        jax.local_devices(backend="cpu")
        for name in _KERNELS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_open()[name]), platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        return f"they could not be loaded: {error}"
    return None


def instruction_set() -> int:
    """The index in INSTRUCTION_SETS of the widest set this processor has."""
    return int(_open().jk_best_isa())


def call(
    name: str,
    operands: Sequence[ArrayLike],
    results: Sequence[Shaped],
    *,
    numbers: Mapping[str, ArrayLike] | None = None,
    dtype: DTypeLike = np.float32,
    options: Mapping[str, int | Sequence[int]] | None = None,
    in_place: Mapping[int, int] | None = None,
) -> list[jax.Array]:
    """The bare call of a kernel. Its C++ side is native/ffi/arguments.h.

    Args:
        name: The kernel's symbol.
        operands: Its arrays.
        results: Their shapes and dtypes. Under `shard_map` the results count as replicated, so the
            caller must mark those that are not.
        numbers: Scalars, which may be traced.
        dtype: The dtype in which the numbers cross.
        options: Integers that are fixed when the program is traced.
        in_place: For each operand that a result overwrites, that result's index.
    """
    options = {"max_isa": instruction_set(), **(options or {})}
    attributes: dict[str, object] = {k: np.array(x, np.int64, ndmin=1) for k, x in options.items()}
    aliases = {operand + bool(numbers): result for operand, result in (in_place or {}).items()}
    if numbers:
        attributes["numbers"] = " ".join(numbers)
        operands = [jnp.asarray(list(numbers.values()), dtype), *operands]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    kernel = jax.ffi.ffi_call(name, shapes, input_output_aliases=aliases)
    return list(kernel(*operands, **attributes))
