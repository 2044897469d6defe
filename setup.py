"""Builds the native kernels. If that fails, the package installs without them and says why."""

import ctypes
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

NATIVE = Path("jaxopt_kernels/_src/native")
COMMON_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG"]
CPU_FLAGS = [
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-math-errno",  # lets sqrt vectorise
    "-fno-trapping-math",  # lets a guarded division vectorise
    "-ffp-contract=off",  # every instruction set rounds alike
]
CUDA_FLAGS = [
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "--expt-relaxed-constexpr",  # lets device code call std::min
    "--fmad=false",  # rounds as the CPU does
    "--cudart=static",  # needs only the driver, whichever CUDA JAX has
]
# NVIDIA's own wheels, for someone who asks for the CUDA kernels and has no recent toolkit.
NVCC_WHEELS = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "cuda-runtime", "cuda-crt", "cuda-cccl", "nvvm")
]
CUDA_SWITCH = os.environ.get("JAXOPT_KERNELS_CUDA", "")
if CUDA_SWITCH not in ("", "0", "1"):
    sys.exit(f"JAXOPT_KERNELS_CUDA must be 1 or 0, or unset; got {CUDA_SWITCH!r}.")


class NotBuilt(Exception):
    """Says why."""


def run(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout.decode()
    except subprocess.CalledProcessError as error:
        output = (error.stdout + error.stderr).decode(errors="replace")
        raise NotBuilt(f"{command[0]} failed:\n{output[:2000]}") from None


def compile_library(command: list[str], sources: list[Path], library: Path) -> None:
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise NotBuilt("jaxlib's headers were not available to the build")
    command = [*command, "-isystem", str(Path(jaxlib.origin).with_name("include"))]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [Path(folder, f"{source.stem}.o") for source in sources]
        list(pool.map(lambda source, out: run(*command, "-c", source, "-o", out), sources, objects))
        run(*command, "-shared", *objects, "-o", library)


def build_for_cpu(library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise NotBuilt(f"no C++ compiler was found (there is no {compiler[0]})")
    flags = [*COMMON_FLAGS, *CPU_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    compile_library([*compiler, *flags], sorted(NATIVE.glob("cpu/*.cc")), library)


def find_nvcc() -> str | None:
    """The one that was named, or the first that is new enough."""
    if named := os.environ.get("CUDACXX"):
        return named
    homes = [os.environ.get("CUDA_HOME") or "/usr/local/cuda"]
    homes += [f"{folder}/nvidia/cu13" for folder in sys.path]
    for nvcc in filter(None, map(shutil.which, [*(f"{x}/bin/nvcc" for x in homes), "nvcc"])):
        printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        release = re.search(r"release (\d+)\.(\d+)", printed)
        if release and tuple(map(int, release.groups())) >= (12, 1):
            return nvcc
    return None


def has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def build_for_cuda(library: Path) -> None:
    if CUDA_SWITCH == "0":
        raise NotBuilt("JAXOPT_KERNELS_CUDA was 0")
    if not (nvcc := find_nvcc()):
        raise NotBuilt("no CUDA toolkit of version 12.1 or later was found")
    if not shutil.which(nvcc):
        raise NotBuilt(f"CUDACXX named {nvcc}, which is not a program")
    if not CUDA_SWITCH and not has_driver():
        raise NotBuilt("no NVIDIA driver was found")
    # Machine code for each generation since Ampere, and PTX for those that nvcc does not know.
    known = re.findall(r"sm_([89]\d|\d\d\d)\b", run(nvcc, "--list-gpu-code"))
    asked = re.findall(r"\d+", os.environ.get("CUDAARCHS", ""))
    generations = [x for x in known if (x in asked if asked else x.endswith("0"))]
    code = ",".join([*(f"sm_{number}" for number in generations), "compute_80"])
    # NVIDIA's wheels keep in lib what nvcc looks for in lib64.
    flags = [f"-gencode=arch=compute_80,code=[{code}]", f"-L{Path(nvcc).parents[1] / 'lib'}"]
    slowest = "optimizers", "narrow_loops", "wide_loops"  # They start first.
    sources = sorted(NATIVE.glob("cuda/*.cu"), key=lambda path: path.stem not in slowest)
    compile_library([nvcc, *COMMON_FLAGS, *CUDA_FLAGS, *flags], sources, library)


class BuildKernels(build_ext):
    """Builds plain shared libraries for ctypes, so that one wheel serves every Python."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        folder = NATIVE if self.inplace else Path(self.build_lib) / NATIVE
        folder.mkdir(parents=True, exist_ok=True)
        for name, build in [("libkernels", build_for_cpu), ("libcuda_kernels", build_for_cuda)]:
            library, report = folder / f"{name}.so", folder / f"{name}.error"
            library.unlink(missing_ok=True)
            report.unlink(missing_ok=True)
            try:
                build(library)
            except NotBuilt as reason:
                report.write_text(str(reason), encoding="utf-8")
                self.warn(f"installing without {name}: {reason}")


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "jaxopt_kernels._src.native.libkernels",
            sources=sorted(path.as_posix() for path in NATIVE.glob("cpu/*.cc")),
            optional=True,
        )
    ],
    setup_requires=NVCC_WHEELS if CUDA_SWITCH == "1" and not find_nvcc() else [],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
