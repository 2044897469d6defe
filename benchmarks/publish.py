"""Saves a run's results, and renders the manual's tables and chart from the saved file."""

import json
from importlib.util import find_spec
from pathlib import Path

from benchmarks import report
from benchmarks.results import Run

ROOT = Path(__file__).parents[1]


def _data(device: str, root: Path) -> Path:
    return root / "benchmarks" / "results" / f"{device}.json"


def save(run: Run, root: Path = ROOT) -> None:
    path = _data(run["device"], root)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")


def render(device: str, root: Path = ROOT) -> None:
    """Replaces the page's section for this kind of device, or adds one."""
    run: Run = json.loads(_data(device, root).read_text(encoding="utf-8"))
    kind, page = device.upper(), root / "docs" / "performance.md"
    parts = [f"## Results on {kind}\n", report.heading(run)]
    if find_spec("matplotlib"):
        from benchmarks import chart

        image = page.with_name(f"performance-{device}.svg")
        chart.draw(run, image)
        parts.append(f"![Each row's time over its floor]({image.name})\n")
    else:
        print("The chart is left out: matplotlib is not installed.")
    section = "\n".join([*parts, *report.tables(run["results"], with_targets=False)])
    start, end = f"<!-- {kind} results -->\n", f"<!-- end of {kind} results -->\n"
    before, _, rest = page.read_text(encoding="utf-8").partition(start)
    page.write_text(before + start + section + end + rest.partition(end)[2], encoding="utf-8")
