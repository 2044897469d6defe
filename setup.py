"""Builds the native kernels. If that fails, the package installs without them and says why."""

import importlib.util
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

NATIVE = Path("jaxopt_kernels/_src/native")
FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-math-errno",  # lets sqrt vectorise
    "-fno-trapping-math",  # lets a guarded division vectorise
    "-ffp-contract=off",  # every instruction set rounds alike
]


def compile_library(sources: list[str], library: Path) -> str | None:
    """Returns why the library could not be built, or None."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        return "jaxlib's headers were not available to the build"
    headers = Path(jaxlib.origin).with_name("include")
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = [*FLAGS, *shlex.split(os.environ.get("CXXFLAGS", "")), "-isystem", str(headers)]

    def run(*args: str | Path) -> None:
        subprocess.run([*compiler, *flags, *args], capture_output=True, check=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [Path(folder, f"{Path(source).stem}.o") for source in sources]
        try:
            list(pool.map(lambda source, out: run("-c", source, "-o", out), sources, objects))
            run("-shared", *objects, "-o", library)
        except OSError as error:
            return f"no C++ compiler was found ({error})"
        except subprocess.CalledProcessError as error:
            return f"{compiler[0]} failed:\n{error.stderr.decode(errors='replace')[-2000:]}"
    return None


class BuildKernels(build_ext):
    """Builds a plain shared library for ctypes, so that one wheel serves every Python."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        folder = NATIVE if self.inplace else Path(self.build_lib) / NATIVE
        folder.mkdir(parents=True, exist_ok=True)
        library, report = folder / "libkernels.so", folder / "build_error.txt"
        library.unlink(missing_ok=True)
        report.unlink(missing_ok=True)
        if reason := compile_library(self.extensions[0].sources, library):
            report.write_text(reason, encoding="utf-8")
            self.warn(f"installing without native kernels: {reason}")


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
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
