"""Draws each row's time over its floor, one line for each workload."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Run, medians, title
from benchmarks.targets import FLOOR

# A row takes the first style for which its name holds one of the words.
_STYLES = [
    (("PyTorch",), "PyTorch", "^", "#d55e00"),
    (("optax", "flax"), "optax or flax", "s", "#888888"),
    (('"xla"',), 'jk, "xla"', "x", "#009e73"),
    (("update",), "jk update", "+", "#0072b2"),
    (("bfloat16",), "jk.step, bfloat16", "d", "#56b4e9"),
    (("",), "jk", "o", "#0072b2"),
]


def draw(run: Run, path: Path) -> None:
    results = [result for result in run["results"] if result["floor_seconds"]]
    points: dict[str, list[tuple[float, int]]] = {style[1]: [] for style in _STYLES}
    for line, result in enumerate(results):
        seconds = medians(result)
        for name in (row["name"] for row in result["rows"] if row["has_floor"]):
            label = next(label for words, label, *_ in _STYLES if any(w in name for w in words))
            points[label].append((seconds[name] / seconds[FLOOR], line))

    figure = Figure((9, 1.3 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    for _, label, marker, color in _STYLES:
        if points[label]:
            x, y = zip(*points[label], strict=True)
            axes.plot(x, y, marker, color=color, label=label)
    axes.axvline(1, color="black", linewidth=1, zorder=1.8)  # Between the grid and the points.
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel(f"Time / floor; less is better\n{run['hardware']}")
    axes.set_yticks(range(len(results)), [title(r["name"], r["case"]) for r in results], fontsize=9)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.grid(color="#e8e8e8")
    figure.legend(loc="outside upper center", ncols=len(_STYLES), frameon=False)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jk"}):
        figure.savefig(path, metadata={"Date": None})
