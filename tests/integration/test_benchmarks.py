"""The benchmarks' verdicts and published tables, from made-up timings and the saved ones."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STALE = "before\n<!-- headlines -->\nstale\n<!-- end of headlines -->\nafter\n"


@pytest.fixture(autouse=True)
def source_tree(monkeypatch):
    """The benchmarks are not installed with the package."""
    monkeypatch.syspath_prepend(ROOT)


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


def result(case, flax_seconds):
    rows = [
        {"name": name, "quartiles": [t] * 3, "targets": [], "has_floor": True}
        | dict.fromkeys(["temporary_bytes", "distance"])
        for name, t in [("flax", flax_seconds), ("jk.batch_norm", 0.001)]
    ]
    family = {"name": "Batch norm, inference", "compact": True, "mean_targets": [(1.8, "flax")]}
    return family | {"case": case, "rounds": 9, "floor_seconds": 0.001, "rows": rows}


def published(device, root, text=STALE):
    """Publishes a made-up run, and returns the pages that quote headlines."""
    from benchmarks import publish

    pages = [root / "README.md", root / "docs" / "performance.md"]
    for page in pages:
        page.parent.mkdir(exist_ok=True)
        page.write_text(text)
    run = {"device": device, "hardware": "Abacus", "versions": {}, "notes": []}
    publish.save(device, run | {"results": [result("a", 0.001), result("b", 0.004)]}, root)
    publish.render(device, root)
    return [page.read_text(encoding="utf-8") for page in pages]


def test_publishing_replaces_only_its_own_section(tmp_path):
    from benchmarks import report

    for text in published("cpu", tmp_path):
        assert text.startswith("before\n") and text.endswith("after\n") and "stale" not in text
        assert "Abacus" in text and "| 1.0 ms | flax 2.0 ms | 2.0" in text
    text = (tmp_path / "benchmarks/results/cpu.md").read_text()
    assert "| Geometric mean | 2 | 1 | 1 |  |\n" in text and "Targets" not in text
    (printed,) = report.tables([result("a", 0.001), result("b", 0.004)], with_targets=True)
    assert "| Geometric mean | 2 | 1 | 1 |  | 1.8x flax: met (2.00x) |" in printed


def test_a_gpu_s_run_gets_its_own_page_and_leaves_the_headlines(tmp_path):
    assert published("gpu", tmp_path) == [STALE, STALE]
    assert (tmp_path / "benchmarks/results/gpu.md").read_text().startswith("# Results on GPU")


def test_a_page_that_lost_its_marker_is_refused(tmp_path):
    with pytest.raises(ValueError, match="end of headlines"):
        published("cpu", tmp_path, "before\n<!-- headlines -->\nthe rest of the page\n")


@pytest.mark.parametrize(
    "saved", sorted(ROOT.glob("benchmarks/results/*.json")), ids=lambda x: x.stem
)
def test_the_pages_are_what_the_saved_results_give(saved):
    from benchmarks import publish

    with_chart = saved.with_suffix(".svg").exists()
    for page, text in publish.pages(saved.stem, with_chart=with_chart).items():
        assert page.read_text(encoding="utf-8") == text, (
            f"Run python -m benchmarks --render {saved.stem}"
        )


def test_the_saved_results_have_every_headline():
    """A renamed workload or peer would otherwise drop its headline in silence."""
    from benchmarks import headlines, publish

    text = headlines.text(publish.load("cpu"))
    assert text.count("\n| ") == 1 + len(headlines.HEADLINES) and "catching up ends" in text
