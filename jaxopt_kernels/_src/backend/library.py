"""Loads the compiled kernels, on first use: importing the package must not start a back end."""

import contextvars
import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.backend import cuda

INSTRUCTION_SETS = ("baseline", "AVX2", "AVX-512")
FLOATS = tuple(map(np.dtype, (jax.dtypes.bfloat16, np.float16, np.float32, np.float64)))
_NATIVE = Path(__file__).parents[1] / "native"

Shaped = jax.Array | jax.ShapeDtypeStruct
Result = TypeVar("Result")


class Build(NamedTuple):
    """One compiled library. A kernel has the same name and arguments in each."""

    path: Path
    xla_platform: str
    is_cuda: bool
    is_proven: bool  # Whether it has passed the tests on its hardware. Only then is it "auto".
    remedy: str

    @property
    def kernels(self) -> Mapping[str, int]:
        """The address of each kernel's handler, by name. The C++ side is native/ffi/exports.h."""
        found: dict[bytes, int] = {}
        take = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(found.__setitem__)
        _open(self.path).jk_list_kernels(take)
        return {name.decode(): address for name, address in found.items()}


CUDA = Build(
    _NATIVE / "libcuda_kernels.so",
    "CUDA",
    is_cuda=True,
    is_proven=False,
    remedy="Reinstall with `JAXOPT_KERNELS_CUDA=1 pip install --force-reinstall --no-deps .`.",
)
CPU = Build(
    _NATIVE / "libkernels.so",
    "cpu",
    is_cuda=False,
    is_proven=True,
    remedy="Install a C++17 compiler, then reinstall.",
)
BUILDS = {"cpu": CPU, "cuda": CUDA}  # By the platform that a program is lowered for.
# What the CUDA library lacks. It cannot be asked, as lowering for CUDA must work without it.
CPU_ONLY = {
    *("jk_look_up", "jk_smooth_l1_sum", "jk_smooth_l1_grad"),
    *("jk_channel_moments", "jk_channel_cotangent_sums", "jk_channel_affine"),
}
_called = contextvars.ContextVar("build", default=CPU)


class MissingKernel(Exception):
    """The build that is being called has no such kernel."""


def load_kernels() -> None:
    """Registers the native kernels with XLA, or raises a `RuntimeError` that says why it cannot.

    The CUDA kernels are included if they were built and the GPUs can run them. Tracing a step does
    this by itself. Call it in a process that runs a step without tracing it, before loading an
    executable from `jax.experimental.serialize_executable`. It returns nothing.

    >>> import jaxopt_kernels as jk
    >>> jk.load_kernels()  # doctest: +SKIP
    """
    if reason := why_unavailable():
        raise RuntimeError(f"The native kernels are not available: {reason}")
    if devices("cuda"):
        why_unavailable("cuda")  # A GPU that cannot take them may still run "auto".


def devices(platform: str) -> list[jax.Device]:
    try:
        return jax.devices(platform)
    except RuntimeError:  # JAX has no such back end here.
        return []


def why_unavailable(platform: str = "cpu") -> str | None:
    """Registers the kernels with XLA. Returns None if that worked, and otherwise the reason."""
    return _register(BUILDS[platform])


@functools.cache
def _open(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


@functools.cache
def _register(build: Build) -> str | None:
    if not build.path.exists():
        report = build.path.with_suffix(".error")
        if report.exists():
            return f"at installation, {report.read_text(encoding='utf-8')}. {build.remedy}"
        return "this source tree was never built. Run `pip install -e .` in it."
    try:
        # With the back ends up, a rejected handler raises here and not in some later jnp call.
        jax.local_devices()
        if build.is_cuda and (reason := _load_onto_gpus(build)):
            return reason
        for name, address in build.kernels.items():
            handler = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p)(address))
            jax.ffi.register_ffi_target(name, handler, platform=build.xla_platform)
    except (OSError, AttributeError, RuntimeError) as error:
        return f"they could not be loaded: {error}"
    return None


def _load_onto_gpus(build: Build) -> str | None:
    """Returns why one of this process's GPUs cannot run the kernels. See native/cuda/loading.cu."""
    load = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(("jk_load_kernels", _open(build.path)))
    own = {device.local_hardware_id for device in devices(build.xla_platform.lower())} - {None}
    with ThreadPoolExecutor() as pool:  # Loading changes its thread's current GPU.
        return next((reason.decode() for reason in pool.map(load, own) if reason), None)


def instruction_set() -> int:
    """The index in INSTRUCTION_SETS of the widest set this processor has."""
    return int(_open(CPU.path).jk_best_isa())


def calling(build: Build, function: Callable[..., Result]) -> Callable[..., Result]:
    """The function, with its calls of kernels written for this build."""

    def wrapped(*args: object) -> Result:
        token = _called.set(build)
        try:
            return function(*args)
        finally:
            _called.reset(token)

    return wrapped


def call(
    name: str,
    operands: Sequence[ArrayLike],
    results: Sequence[Shaped],
    *,
    numbers: Mapping[str, ArrayLike] | None = None,
    dtype: DTypeLike = np.float32,
    options: Mapping[str, int | Sequence[int]] | None = None,
    in_place: Mapping[int, int] | None = None,
    work: cuda.Work | None = None,
) -> list[jax.Array]:
    """The bare call of a kernel. Its C++ side is native/ffi/arguments.h.

    Args:
        name: The kernel's name.
        operands: Its arrays.
        results: Their shapes and dtypes. Under `shard_map` the results count as replicated, so the
            caller must mark those that are not.
        numbers: Scalars, which may be traced.
        dtype: The dtype of its arithmetic, in which the numbers cross.
        options: Integers that are fixed when the program is traced.
        in_place: For each operand that a result overwrites, that result's index.
        work: What it goes over, which a GPU must know beforehand.
    """
    build, count, options = _called.get(), len(results), dict(options or {})
    if build.is_cuda and name in CPU_ONLY:
        raise MissingKernel(name)
    if build.is_cuda:
        work = work or cuda.Work()
        sorted_ids, options["first_keys"] = cuda.sorted_ids(work)
        operands, results = [*operands, *sorted_ids], [*results, cuda.scratch(work, dtype)]
    else:
        options["max_isa"] = instruction_set()
    attributes: dict[str, object] = {k: np.array(x, np.int64, ndmin=1) for k, x in options.items()}
    aliases = {operand + bool(numbers): result for operand, result in (in_place or {}).items()}
    if numbers:
        attributes["numbers"] = " ".join(numbers)
        operands = [jnp.asarray(list(numbers.values()), dtype), *operands]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    kernel = jax.ffi.ffi_call(name, shapes, input_output_aliases=aliases)
    return list(kernel(*operands, **attributes))[:count]
