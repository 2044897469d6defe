"""The record of a run, as it is kept in JSON. The tables and the chart are made from it."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from benchmarks.targets import FLOOR, Target


class Row(TypedDict):
    name: str
    quartiles: list[float]  # In seconds.
    targets: Sequence[Target]
    has_floor: bool  # A row that computes something cheaper than the baseline has none.
    compile_seconds: float | None
    temporary_bytes: int | None
    held_bytes: NotRequired[int | None]
    distance: float | None  # From the outcome of the first row of its kind, relative to that.


class Result(TypedDict):
    name: str
    case: str
    compact: bool
    mean_targets: Sequence[Target]
    rounds: int
    floor_bytes: int | None
    floor_seconds: float | None
    rows: list[Row]


class Findings(TypedDict):
    """Figures that are not a workload's times."""

    lines: list[list[str]]  # A table, with its header.
    verdicts: list[str]


class Run(TypedDict):
    device: str
    hardware: str
    versions: dict[str, str]
    notes: list[str]
    results: list[Result]
    studies: NotRequired[dict[str, Findings]]


def medians(result: Result) -> dict[str, float]:
    floor = result["floor_seconds"]
    rows = {row["name"]: row["quartiles"][1] for row in result["rows"]}
    return rows | ({FLOOR: floor} if floor else {})


def title(name: str, case: str) -> str:
    return f"{name}, {case}" if case else name
