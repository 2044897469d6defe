"""Formats results as Markdown."""

import itertools
import statistics
from collections.abc import Iterable, Iterator

from benchmarks.results import Findings, Result, Row, Run, medians
from benchmarks.targets import FLOOR, verdict


def heading(run: Run) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in run["versions"].items())
    return " ".join([f"{run['hardware']}; {versions}.", *run["notes"]]) + "\n"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def _verdicts(row: Row, result: Result) -> str:
    sizes = {x["name"]: size for x in result["rows"] if (size := x["temporary_bytes"]) is not None}
    figures = row["name"], medians(result), sizes, row["distance"]
    return "; ".join(verdict(target, *figures) for target in row["targets"])


def _conditions(result: Result) -> str:
    size, floor, rounds = result["floor_bytes"], result["floor_seconds"], result["rounds"]
    parts = [f"{rounds} round{'s' * (rounds > 1)}"]
    if size and floor:
        parts.append(f"floor {_ms(floor)} ms at {size / floor / 1e9:.1f} GB/s")
    return ", ".join(parts)


def _by_contender(cases: list[Result]) -> Iterator[list[str]]:
    yield [
        "",
        "ms (quartiles)",
        "Speed",
        "Time / floor",
        "Held MB",
        "Temporary MB",
        "Compile s",
        "Distance",
        "Targets",
    ]
    for result in cases:
        seconds, baseline = medians(result), result["rows"][0]["quartiles"][1]
        for row in result["rows"]:
            low, median, high = row["quartiles"]
            temporary, compile_seconds = row["temporary_bytes"], row["compile_seconds"]
            first = row is result["rows"][0] and len(cases) > 1
            yield [
                f"**{result['case']}**: {row['name']}" if first else row["name"],
                _ms(median) + (f" ({_ms(low)} to {_ms(high)})" if result["rounds"] > 1 else ""),
                f"{baseline / median:.2f}x",
                f"{median / seconds[FLOOR]:.2f}" if row["has_floor"] else "",
                "" if (held := row.get("held_bytes")) is None else f"{held / 1e6:,.0f}",
                "" if temporary is None else f"{temporary / 1e6:.2f}",
                "" if compile_seconds is None else f"{compile_seconds:.1f}",
                "" if row["distance"] is None else f"{row['distance']:.1e}",
                _verdicts(row, result),
            ]


def _by_case(cases: list[Result]) -> Iterator[list[str]]:
    times = [medians(result) for result in cases]
    yield ["Median ms", *times[0], "Rounds", "Targets"]
    for result, seconds in zip(cases, times, strict=True):
        ours = result["rows"][-1]
        verdicts = _verdicts(ours, result)
        yield [result["case"], *map(_ms, seconds.values()), str(result["rounds"]), verdicts]
    if len(cases) > 1 and cases[0]["mean_targets"]:
        means = {name: statistics.geometric_mean(t[name] for t in times) for name in times[0]}
        verdicts = "; ".join(verdict(x, ours["name"], means, {}) for x in cases[0]["mean_targets"])
        yield ["Geometric mean", *map(_ms, means.values()), "", verdicts]


def _table(cases: list[Result], with_targets: bool) -> str:
    compact = cases[0]["compact"]
    columns = zip(*(_by_case(cases) if compact else _by_contender(cases)), strict=True)
    shown = (x for x in columns if any(x[1:]) and (with_targets or x[0] != "Targets"))
    header, *body = zip(*shown, strict=True)
    rule = ["---" if title == "Targets" or not i else "--:" for i, title in enumerate(header)]
    lines = [f"## {cases[0]['name']}", ""]
    lines += [f"| {' | '.join(cells)} |" for cells in (header, rule, *body)]
    if not compact:
        lines += ["", *(f"- {r['case'] or 'All rows'}: {_conditions(r)}." for r in cases)]
    return "\n".join(lines) + "\n"


def plain_table(findings: Findings) -> str:
    header, *body = findings["lines"]
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *body))


def study(title: str, findings: Findings, *, with_targets: bool) -> str:
    verdicts = "".join(f"\n- {x}" for x in findings["verdicts"]) + "\n" if with_targets else ""
    return f"## {title}\n\n{plain_table(findings)}{verdicts}"


def tables(results: Iterable[Result], *, with_targets: bool) -> Iterator[str]:
    by_name = itertools.groupby(results, lambda result: result["name"])
    return (_table(list(cases), with_targets) for _, cases in by_name)
