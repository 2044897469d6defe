"""Importing, and the documents."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import needs_native

ROOT = Path(__file__).parents[2]


def python(*args):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_starts_no_back_end():
    # The number of devices can be set only before a back end starts.
    code = "import jaxopt_kernels, jax; jax.config.update('jax_num_cpu_devices', 3); "
    assert python("-c", code + "print(len(jax.devices('cpu')))") == "3\n"


@needs_native
def test_the_report_names_the_back_end():
    assert "native kernels: loaded" in python("-m", "jaxopt_kernels")


def test_the_package_imports_each_of_its_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    source = "".join(x.read_text(encoding="utf-8") for x in ROOT.glob("jaxopt_kernels/**/*.py"))
    imported = set(re.findall(r"^(?:from|import) (\w+)", source, re.M))
    # Users run their chex variant tests on the library.
    assert {re.match(r"\w+", x)[0] for x in project["dependencies"]} - imported == {"chex"}


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if snippets(page)]
PAGES.remove(ROOT / "docs/recipes.md")  # test_recipes.py runs it, section by section.


@pytest.mark.stock_xla
@pytest.mark.quick_only("README")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_of_a_page_run(page):
    exec("\n".join(snippets(page)), {"__name__": "snippets"})
