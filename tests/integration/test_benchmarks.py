"""The benchmarks' verdicts and published tables, from made-up timings."""

from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def source_tree(monkeypatch):
    """The benchmarks are not installed with the package."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("speed", "against", "expected"),
    [
        (2, "flax", "2x flax: met (3.00x)"),
        (2, "the fastest peer", "2x the fastest peer: **missed** (1.50x)"),
        (1 / 1.15, "the floor", "within 1.15x of the floor: **missed** (1.25x)"),
        (1 / 1.5, "the floor", "within 1.5x of the floor: met (1.25x)"),
        (8, "s", "at most 8 s: met (2.0 s)"),
        (1e6, "temporary bytes", "temporaries under 1 MB: **missed** (1.50 MB)"),
        (
            1.4,
            "the temporaries of flax",
            "within 1.4x of the temporaries of flax: **missed** (1.50x)",
        ),
        (1e-3, "distance", "distance at most 1e-03: met (2.0e-04)"),
        (1, "absent", "1x absent: not measured"),
    ],
)
def test_verdict(speed, against, expected):
    from benchmarks.targets import verdict

    seconds = {"flax": 6.0, "PyTorch": 3.0, "jk": 2.0, "jk, other": 1.0, "the floor": 1.6}
    assert (
        verdict((speed, against), "jk", seconds, {"flax": 10**6, "jk": 1_500_000}, 2e-4) == expected
    )


def test_publishing_replaces_only_its_own_section(tmp_path):
    from benchmarks import publish, report

    def result(case, flax_seconds):
        rows = [
            {"name": name, "quartiles": [t] * 3, "targets": [], "has_floor": True}
            | dict.fromkeys(["temporary_bytes", "distance"])
            for name, t in [("flax", flax_seconds), ("jk", 0.001)]
        ]
        family = {"name": "Norm", "compact": True, "mean_targets": [(1.8, "flax")]}
        return family | {"case": case, "rounds": 9, "floor_seconds": 0.001, "rows": rows}

    page = tmp_path / "docs" / "performance.md"
    page.parent.mkdir()
    page.write_text("before\n<!-- CPU results -->\nstale\n<!-- end of CPU results -->\nafter\n")
    run = {"device": "cpu", "hardware": "Abacus", "versions": {}, "notes": []}
    publish.save(run | {"results": [result("a", 0.001), result("b", 0.004)]}, tmp_path)
    publish.render("cpu", tmp_path)

    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("after\n") and "stale" not in text
    assert "| Geometric mean | 2 | 1 | 1 |  |\n" in text and "Targets" not in text
    (printed,) = report.tables([result("a", 0.001), result("b", 0.004)], with_targets=True)
    assert "| Geometric mean | 2 | 1 | 1 |  | 1.8x flax: met (2.00x) |" in printed
