"""Describes the hardware and the software that a run measures."""

import ctypes
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import jax

from jaxopt_kernels._src.backend import library

# For the rows on a mesh. The others use the first.
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 2)))
DEVICE = jax.default_backend()
ON_CPU = DEVICE == "cpu"
_HAS_CUDA_KERNELS = bool(library.devices("cuda")) and not library.why_unavailable("cuda")
# "native" raises if a kernel is missing, so that no row can be mislabelled.
AUTO = "native" if ON_CPU or _HAS_CUDA_KERNELS else "auto"
FOR_LAYERS = "native" if ON_CPU else "auto"
GLIBC = ctypes.CDLL(None) if ON_CPU and platform.libc_ver()[0] == "glibc" else None


def hardware() -> str:
    if not ON_CPU:
        return f"{jax.devices()[0].device_kind}, backend={AUTO!r}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    text = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    if library.why_unavailable():
        return text
    return f"{text}, {library.INSTRUCTION_SETS[library.instruction_set()]}"


def versions() -> dict[str, str]:
    installed = metadata.packages_distributions()
    peers = "torch", "fbgemm_gpu", "bitsandbytes", "torchao"
    names = [installed[p][0] for p in ("jax", "optax", "flax", *peers) if p in installed]
    return {name: metadata.version(name) for name in names}
