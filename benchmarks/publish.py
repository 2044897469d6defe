"""Saves a run's results, and renders everything that quotes them from the saved file."""

import json
from importlib.util import find_spec
from pathlib import Path

from benchmarks import headlines, report
from benchmarks.results import Run

ROOT = Path(__file__).parents[1]
_START, _END = "<!-- headlines -->\n", "<!-- end of headlines -->\n"
_LEGEND = """\
`python -m benchmarks --render {device}` writes this page from `{device}.json`.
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


def _file(device: str, suffix: str, root: Path) -> Path:
    return root / "benchmarks" / "results" / f"{device}.{suffix}"


def save(run: Run, root: Path = ROOT) -> None:
    path = _file(run["device"], "json", root)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")


def load(device: str, root: Path = ROOT) -> Run:
    return json.loads(_file(device, "json", root).read_text(encoding="utf-8"))


def _with_headlines(page: Path, run: Run) -> str:
    before, _, rest = page.read_text(encoding="utf-8").partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"{page} needs the lines {_START.strip()} and {_END.strip()}.")
    return f"{before}{_START}\n{headlines.text(run)}\n{_END}{after}"


def pages(run: Run, root: Path = ROOT, *, with_chart: bool) -> dict[Path, str]:
    """The text of the run's own page and, for a CPU's run, of those that quote its headlines."""
    device = run["device"]
    parts = [f"# Results on {device.upper()}\n", report.heading(run), _LEGEND.format(device=device)]
    if with_chart:
        parts.append(f"![Each row's time over its floor]({device}.svg)\n")
    parts += report.tables(run["results"], with_targets=False)
    texts = {_file(device, "md", root): "\n".join(parts)}
    if device == "cpu":
        for page in (root / "README.md", root / "docs" / "performance.md"):
            texts[page] = _with_headlines(page, run)
    return texts


def render(device: str, root: Path = ROOT) -> None:
    run, with_chart = load(device, root), bool(find_spec("matplotlib"))
    if with_chart:
        from benchmarks import chart

        chart.draw(run, _file(device, "svg", root))
    else:
        print("The chart is left out: matplotlib is not installed.")
    for page, text in pages(run, root, with_chart=with_chart).items():
        page.write_text(text, encoding="utf-8")
