"""Installs the package outside the checkout, each way a user can, and runs the README's example."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from test_package import ROOT, snippets

pytestmark = [pytest.mark.slow, pytest.mark.stock_xla]


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # These tests are about packaging. The others have the optimized kernels.
    inherited |= {"CXXFLAGS": "-O0", "JAXOPT_KERNELS_CUDA": "0"}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """The working tree as a fresh clone would have it, with nothing built."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


@pytest.fixture
def python(tmp_path):
    """Runs Python in a new environment, which borrows every package but ours from this one."""
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "jaxopt_kernels" not in entry.name and entry.name != "__pycache__":
            (site_packages / entry.name).symlink_to(entry)
    return lambda *args, **variables: run(home / "bin/python", *args, cwd=home, **variables)


def build(kind, source, **variables):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    run(sys.executable, "-c", code, cwd=source, **variables)
    (archive,) = source.glob("dist/*")
    return archive


def wheel(source, **variables):
    archive = build("wheel", source, **variables)
    assert "-py3-none-" in archive.name
    return archive


def sdist(source):
    return build("sdist", source)


def git_url(source):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in ("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Snapshot"):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


def programs_of_the_readme_example(python, folder):
    """Runs the example, which checks its own loss, and returns all that JAX compiled for it."""
    example = snippets(ROOT / "README.md")[0]
    where = "\nimport sys; assert jk.__file__.startswith(sys.prefix), jk.__file__"
    python("-c", example + where, JAX_PLATFORMS="cpu", JAX_DUMP_IR_TO=str(folder))
    programs = "".join(path.read_text() for path in folder.glob("*.mlir"))
    assert programs
    return programs


@pytest.mark.parametrize("package", [wheel, sdist, git_url])
def test_the_example_runs_on_the_native_kernels(tmp_path, source, python, package):
    python("-m", "pip", "install", package(source))
    shutil.rmtree(source)
    assert "custom_call @jk_lamb" in programs_of_the_readme_example(python, tmp_path / "programs")


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("no-such-c++", "no C++ compiler was found"), ("false", "false failed")],
)
def test_without_a_working_compiler_it_runs_on_xla(tmp_path, source, python, compiler, reason):
    variables = {"CXX": compiler, "CUDACXX": "false", "JAXOPT_KERNELS_CUDA": "1"}
    python("-m", "pip", "install", wheel(source, **variables))
    report = python("-m", "jaxopt_kernels")
    assert reason in report.partition("CUDA kernels")[0]
    assert "false failed" in report.partition("CUDA kernels")[2]
    assert 'backend="auto" runs: XLA' in report
    assert "@jk_" not in programs_of_the_readme_example(python, tmp_path / "programs")


@pytest.mark.parametrize(
    ("switch", "release", "is_fetched"),
    [("1", "11.5", True), ("1", "12.1", False), ("", "11.5", False)],
)
def test_nvcc_is_fetched_only_if_asked_for_and_needed(
    tmp_path, source, switch, release, is_fetched
):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}\n")
    nvcc.chmod(0o755)
    code = "from setuptools import build_meta; print(build_meta.get_requires_for_build_wheel())"
    variables = {"CUDACXX": "", "CUDA_HOME": str(tmp_path), "PATH": str(tmp_path)}
    printed = run(sys.executable, "-c", code, cwd=source, JAXOPT_KERNELS_CUDA=switch, **variables)
    assert ("nvidia-cuda-nvcc" in printed) == is_fetched
