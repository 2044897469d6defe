"""Picks the few figures that the README and the manual quote, and formats them as Markdown."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import report
from benchmarks.results import Row, Run, medians

PEAK_MEMORY = "Peak memory of a whole step"


class Headline(NamedTuple):
    """Two rows of a workload. Without a case, their geometric means over all its cases."""

    label: str
    workload: str
    ours: str
    peer: str
    peer_label: str
    case: str | None = None


HEADLINES = [
    Headline(
        label="Clipped LAMB on ResNet-50's parameters",
        workload="Clipped LAMB with skip_nonfinite",
        case="ResNet-50",
        ours="jk.step, max_grad_norm",
        peer="optax clip and LAMB",
        peer_label="optax",
    ),
    Headline(
        label="Tracing and compiling it",
        workload="Trace and compile, clipped LAMB",
        ours="jk.step, max_grad_norm, 161 leaves",
        peer="optax clip and LAMB, 161 leaves",
        peer_label="optax",
    ),
    *(
        Headline(
            label=f"{name}, the same parameters",
            workload=name,
            case="ResNet-50",
            ours="jk.step",
            peer=peer,
            peer_label=peer_label,
        )
        for name, peer, peer_label in [
            ("AdamW", "optax.adamw", "optax"),
            ("AdamW", "PyTorch fused AdamW", "fused PyTorch"),
            ("Momentum", "optax.sgd", "optax"),
        ]
    ),
    *(
        Headline(
            label=label,
            workload="Catching up, 1M x 64 table",
            case=case,
            ours="catch_up",
            peer="optax, dense gradient",
            peer_label="dense optax",
        )
        for label, case in [
            ("AdamW on a 1M \N{MULTIPLICATION SIGN} 64 table and 8,192 ids, catching up", "AdamW"),
            ("LAMB, the same", "LAMB"),
        ]
    ),
    *(
        Headline(
            label=f"Row-wise Adagrad on {label}",
            workload="Recommender tables",
            case=case,
            ours="jk.step",
            peer="FBGEMM, row-wise Adagrad",
            peer_label="FBGEMM",
        )
        for label, case in [
            ("26 tables", "26 tables, one id an example"),
            ("2,048 bags of 100 ids", "2,048 bags of 100 ids"),
        ]
    ),
    *(
        Headline(
            label=label, workload=workload, ours="jk.batch_norm", peer="flax", peer_label="flax"
        )
        for label, workload in [
            (
                "Batch norm, forward and backward, not donated, mean of five shapes",
                "Batch norm, float32 training, not donated",
            ),
            ("Batch norm in inference, donated", "Batch norm, inference"),
        ]
    ),
    Headline(
        label="A whole ResNet-18 step on 8 images",
        workload="ResNet-18 training step",
        ours="interop.linen.BatchNorm and jk.lamb",
        peer="flax and optax",
        peer_label="flax and optax",
    ),
]


def _two_digits(number: float) -> str:
    return f"{number:.0f}" if number >= 9.95 else f"{number:.1f}"


def _time(seconds: float) -> str:
    return f"{_two_digits(seconds)} s" if seconds >= 1 else f"{_two_digits(seconds * 1e3)} ms"


def _rows(run: Run) -> Iterator[str]:
    for line in HEADLINES:
        times = [
            medians(result)
            for result in run["results"]
            if result["name"] == line.workload and line.case in (None, result["case"])
        ]
        if not times or line.peer not in times[0]:  # PyTorch and FBGEMM are optional.
            continue
        ours, peer = (
            statistics.geometric_mean(t[name] for t in times) for name in (line.ours, line.peer)
        )
        speed = f"{_two_digits(peer / ours)}\N{MULTIPLICATION SIGN}"
        yield f"| {line.label} | {_time(ours)} | {line.peer_label} {_time(peer)} | {speed} |"


def _distance(run: Run) -> Iterator[str]:
    distances = [
        row["distance"]
        for result in run["results"]
        for row in result["rows"]
        if row["name"] == "catch_up" and row["distance"] is not None
    ]
    if distances:
        yield (
            f"\nIn the benchmark's training runs, catching up ends at most "
            f"{100 * max(distances):.2g}% of the weights' movement from the dense result."
        )


def text(run: Run) -> str:
    header = ["| Step, in float32 | Ours | Peer | Speed |", "|---|--:|--:|--:|"]
    return "\n".join([report.heading(run), *header, *_rows(run), *_distance(run)]) + "\n"


def whole_steps(run: Run) -> str:
    """The trainer beside optax, in each workload that has both."""

    def figures(row: Row) -> str:
        size = (row.get("held_bytes") or 0) + (row["temporary_bytes"] or 0)
        return f"{size / 1e9:.2f} GB, {_time(row['quartiles'][1])}"

    lines = [
        report.heading(run),
        "| Whole step, in float32 | `jk.trainer` | optax |",
        "|---|--:|--:|",
    ]
    for result in run["results"]:
        peer, ours = result["rows"][0], result["rows"][-1]
        if peer["name"].startswith("optax"):
            lines.append(
                f"| {result['name']}: {result['case']} | {figures(ours)} | {figures(peer)} |"
            )
    return "\n".join(lines) + "\n"


def memory(run: Run) -> str:
    return f"{run['hardware']}; jax {run['versions']['jax']}.\n\n" + report.plain_table(
        run["studies"][PEAK_MEMORY]
    )
