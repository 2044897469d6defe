"""Saves a run's results, and renders everything that quotes them from the saved file."""

import json
from importlib.util import find_spec
from pathlib import Path

from benchmarks import headlines, report
from benchmarks.results import Run

ROOT = Path(__file__).parents[1]
PAGES = "cpu", "cpu_steps", "cpu_storage", "gpu", "gpu_steps"
# The pages that the README and the manual quote: the marker there, and what stands inside it.
_QUOTED = {
    "cpu": ("headlines", headlines.text),
    "cpu_steps": ("steps", headlines.whole_steps),
    "cpu_storage": ("memory", headlines.memory),
}
_STEPS_LEGEND = """\
`python -m benchmarks --render {name}` writes this page from `{name}.json`.
The manual has [the method and the workloads](../../docs/performance.md#method).

*Speed* is the first row's median time over this row's, and *distance* is that of their weights,
over how far those have moved. *Held MB* has a step's arguments, and *Temporary MB* all else that
XLA reserves for it. On several devices, both are those of one.
"""
_STORAGE_LEGEND = """\
`python -m benchmarks --render {name}` writes this page from `{name}.json`.
The manual has [the method and the workloads](../../docs/performance.md#method).

A row that is named by its bytes is `jk.step` on bfloat16 weights and gradients, with
[that storage](../../docs/precision.md#five-bytes-a-parameter). *Speed* is the first row's median
time over this row's. *Distance* is that from the first row's weights or from float32's, over how
far those have moved. Steps on hard gradients are in units of the rate.
"""
_LEGEND = """\
`python -m benchmarks --render {name}` writes this page from `{name}.json`.
The manual has [the method and the workloads](../../docs/performance.md#method).

- *Speed* is the first row's median time over this row's.
- The *floor* is the time that memory needs for the bytes that must be read or written. For each
  float32 element those are 20 in momentum and RMSProp, 28 in AdamW, 36 in centered RMSProp with
  momentum and in exact sparse LAMB, 40 in LAMB (44 with clipping or `skip_nonfinite`), 32 in batch
  norm (8 in inference), and 12 in smooth L1.
- *Distance* is that of a row's result from the first row's, over the size of that. For an
  optimizer, the result is how far the weights have moved: in three steps, unless the title gives a
  number.
- *Temporary MB* is XLA's own figure, which leaves out the 30 or so bytes an id that a kernel takes
  to sort them.
- *Compile s* includes tracing. The "Trace and compile" tables have one sample a row, with JAX's
  caches emptied.
- `jk.step` rows call that function. `jk update` and optax rows call `update` and
  `optax.apply_updates`.
"""


def _file(name: str, suffix: str, root: Path) -> Path:
    return root / "benchmarks" / "results" / f"{name}.{suffix}"


def save(name: str, run: Run, root: Path = ROOT) -> None:
    path = _file(name, "json", root)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")


def load(name: str, root: Path = ROOT) -> Run:
    return json.loads(_file(name, "json", root).read_text(encoding="utf-8"))


def _quoting(page: Path, marker: str, text: str) -> str:
    start, end = f"<!-- {marker} -->\n", f"<!-- end of {marker} -->\n"
    before, _, rest = page.read_text(encoding="utf-8").partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} needs the lines {start.strip()} and {end.strip()}.")
    return f"{before}{start}\n{text}\n{end}{after}"


def pages(name: str, root: Path = ROOT, *, with_chart: bool) -> dict[Path, str]:
    """The text of a saved run's own page, and of those that quote its headlines."""
    run = load(name, root)
    title, legend = {
        "": ("Results", _LEGEND),
        "_steps": ("Whole steps", _STEPS_LEGEND),
        "_storage": ("Fewer bytes a parameter", _STORAGE_LEGEND),
    }[name.removeprefix(run["device"])]
    parts = [
        f"# {title} on {run['device'].upper()}\n",
        report.heading(run),
        legend.format(name=name),
    ]
    if with_chart:
        parts.append(f"![Each row's time over its floor]({name}.svg)\n")
    parts += report.tables(run["results"], with_targets=False)
    parts += [report.study(*x, with_targets=False) for x in run.get("studies", {}).items()]
    texts = {_file(name, "md", root): "\n".join(parts)}
    if name in _QUOTED:
        marker, headlines_of = _QUOTED[name]
        for page in (root / "README.md", root / "docs" / "performance.md"):
            texts[page] = _quoting(page, marker, headlines_of(run))
    return texts


def render(name: str, root: Path = ROOT) -> None:
    run = load(name, root)
    with_chart = any(result["floor_seconds"] for result in run["results"])
    if with_chart and not find_spec("matplotlib"):
        with_chart = False
        print("The chart is left out: matplotlib is not installed.")
    if with_chart:
        from benchmarks import chart

        chart.draw(run, _file(name, "svg", root))
    for page, text in pages(name, root, with_chart=with_chart).items():
        page.write_text(text, encoding="utf-8")
