"""Importing, installing, and the documents."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import needs_native

ROOT = Path(__file__).parents[1]


def python(*args, **options):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_starts_no_back_end():
    # The number of devices can be set only before a back end starts.
    code = "import jaxopt_kernels, jax; jax.config.update('jax_num_cpu_devices', 3); "
    assert python("-c", code + "print(len(jax.devices('cpu')))") == "3\n"


@needs_native
def test_the_report_names_the_back_end():
    assert "native kernels: loaded" in python("-m", "jaxopt_kernels")


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("no-such-c++", "no C++ compiler was found"), ("false", "false failed")],
)
def test_without_a_working_compiler_it_builds_and_runs_on_xla(tmp_path, compiler, reason):
    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "jaxopt_kernels", tmp_path / "jaxopt_kernels", ignore=ignore)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    python("-c", build, cwd=tmp_path, env=os.environ | {"CXX": compiler})
    (wheel,) = tmp_path.glob("dist/*-py3-none-*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")

    report = python("-m", "jaxopt_kernels", cwd=tmp_path / "site")
    assert reason in report
    assert 'backend="auto" runs: XLA' in report
    step = "import jaxopt_kernels as jk; t = jk.lamb(.5); print(jk.step(t, 1., t.init(2.), 2.)[0])"
    assert float(python("-c", step, cwd=tmp_path / "site")) == pytest.approx(1)


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if snippets(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_of_a_page_run(page):
    exec("\n".join(snippets(page)), {"__name__": "snippets"})
