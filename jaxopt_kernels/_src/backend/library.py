"""Loads the compiled kernels, on first use: importing the package must not start a back end."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

INSTRUCTION_SETS = ("baseline", "AVX2", "AVX-512")
FLOATS = tuple(map(np.dtype, (jax.dtypes.bfloat16, np.float16, np.float32, np.float64)))
_LIBRARY = Path(__file__).parents[1] / "native" / "libkernels.so"
_KERNELS = (
    *("jk_momentum", "jk_rmsprop", "jk_lamb", "jk_all_finite"),
    *("jk_merge_rows", "jk_take_rows", "jk_put_rows"),
    *("jk_channel_moments", "jk_channel_cotangent_sums", "jk_channel_affine"),
    *("jk_smooth_l1_sum", "jk_smooth_l1_grad"),
)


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
    operands: Sequence[Any],
    results: Sequence[Any],
    options: Sequence[int] = (),
    in_place: dict[int, int] | None = None,
) -> Sequence[jax.Array]:
    """The bare call of a kernel.

    `results` give shapes and dtypes, and `in_place` maps operands to results that overwrite them.
    """
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    return jax.ffi.ffi_call(name, shapes, input_output_aliases=in_place)(
        *operands, max_isa=np.int32(instruction_set()), options=np.array(options, np.int64)
    )
