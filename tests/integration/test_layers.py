"""The folders of the private source build on one another in one direction."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "jaxopt_kernels/_src"
FROM_THE_BOTTOM = [
    *("base", "backend", "losses", "norm", "rows", "storage", "step", "engine"),
    *("sparse_grad", "tables", "optimizers", "transforms", "trainer", "torch_import"),
]


def imported(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, file
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_every_folder_has_a_place_and_says_what_it_holds():
    openings = {x.parent.name: x.read_text(encoding="utf-8") for x in SOURCE.glob("*/__init__.py")}
    assert openings.keys() == {x.parent.name for x in SOURCE.glob("*/*.py")} == {*FROM_THE_BOTTOM}
    assert all(ast.get_docstring(ast.parse(text)) for text in openings.values())


@pytest.mark.parametrize("folder", FROM_THE_BOTTOM)
def test_no_folder_imports_from_one_above_it(folder):
    below = FROM_THE_BOTTOM[: FROM_THE_BOTTOM.index(folder) + 1]
    allowed = tuple(f"jaxopt_kernels._src.{name}." for name in below)
    for file in (SOURCE / folder).glob("*.py"):
        own = [x for x in imported(file) if x.startswith("jaxopt_kernels")]
        assert [x for x in own if not x.startswith(allowed)] == [], file
