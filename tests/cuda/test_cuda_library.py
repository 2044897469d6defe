"""The library that nvcc has built, as far as it can be tried without a GPU."""

import ctypes
import ctypes.util

import jax
import pytest

from jaxopt_kernels._src.backend import library

pytestmark = pytest.mark.skipif(not library.CUDA.path.exists(), reason="nvcc did not build it")


def test_it_loads_with_every_kernel_and_no_cuda_runtime_beside_it():
    assert library.why_unavailable("cuda") is None
    assert set(library.CUDA.kernels) == set(library.CPU.kernels) - library.CPU_ONLY
    assert b"libcudart.so" not in library.CUDA.path.read_bytes()
    assert not hasattr(ctypes.CDLL(str(library.CUDA.path)), "cudaLaunchKernel")


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="there is a driver")
def test_without_a_driver_it_says_so(monkeypatch):
    monkeypatch.setattr(library, "devices", lambda _: jax.devices())
    monkeypatch.setitem(library.BUILDS, "cuda", library.CUDA._replace(remedy="Not yet loaded."))
    assert library.why_unavailable("cuda") == "there is no NVIDIA driver."
    library.load_kernels()  # The CPU's kernels, and XLA, can still run.
