"""Formats results as Markdown, and puts them in the manual."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import jax

from benchmarks.harness import Result
from jaxopt_kernels._src.native import library

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def _hardware() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    text = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    if library.why_unavailable():
        return text
    return f"{text}, {library.INSTRUCTION_SETS[library.instruction_set()]}"


def heading(rounds: int) -> str:
    versions = ", ".join(f"{p} {metadata.version(p)}" for p in ("jax", "optax", "flax", "torch"))
    return f"{_hardware()}; {versions}; {rounds} rounds.\n"


def table(result: Result) -> str:
    floor = result.floor_bytes and result.floor_bytes / result.bytes_per_second
    lines = [f"### {result.name}\n"]
    if floor:
        lines.append(
            f"Floor: {floor * 1e3:.1f} ms, for {floor * result.bytes_per_second / 1e6:,.0f} MB at "
            f"{result.bytes_per_second / 1e9:.1f} GB/s.\n"
        )
    lines.append("| | ms (quartiles) | Speed | Target | Time / floor | Temporary MB | Compile s |")
    lines.append("|---|--:|--:|--:|--:|--:|--:|")
    baseline = result.timings[0].quartiles[1]
    for contender, (low, median, high), compile_seconds, temporary in result.timings:
        speed, target = baseline / median, contender.target
        cells = [
            contender.name,
            f"{median * 1e3:.3g} ({low * 1e3:.3g} to {high * 1e3:.3g})",
            f"{speed:.2f}x",
            "" if target is None else f"{target:.2g}x, {'met' if speed >= target else 'missed'}",
            f"{median / floor:.2f}" if floor else "",
            "" if temporary is None else f"{temporary / 1e6:.2f}",
            "" if compile_seconds is None else f"{compile_seconds:.1f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def publish(text: str) -> None:
    """Replaces the page's section for this kind of device, or adds one."""
    kind = jax.default_backend().upper()
    start, end = f"<!-- {kind} results -->\n", f"<!-- end of {kind} results -->\n"
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(start)
    section = f"{start}## Results on {kind}\n\n{text}{end}"
    PAGE.write_text(before + section + rest.partition(end)[2], encoding="utf-8")
