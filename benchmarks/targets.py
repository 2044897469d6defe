"""What a row has to reach, and whether it did."""

from collections.abc import Mapping
from typing import NamedTuple

FLOOR = "the floor"
PEERS = "the fastest peer"
SECONDS, TEMPORARY_BYTES = "s", "temporary bytes"


class Target(NamedTuple):
    """A speed to reach, as a multiple of that of a named row, of FLOOR or of PEERS.

    Against SECONDS or TEMPORARY_BYTES, it is instead the most that the row may take.
    """

    speed: float
    against: str


def within(factor: float, against: str) -> Target:
    return Target(1 / factor, against)


def is_peer(name: str) -> bool:
    return name.startswith(("optax", "flax", "PyTorch"))


def verdict(
    target: Target, row: str, seconds: Mapping[str, float], temporary_bytes: int | None = None
) -> str:
    """`seconds` has the time of each row that ran, and of FLOOR if there is one."""
    speed, against = target
    if against == SECONDS:
        return _outcome(f"at most {speed:g} s", seconds[row] <= speed, f"{seconds[row]:.1f} s")
    if against == TEMPORARY_BYTES and temporary_bytes is not None:
        goal = f"temporaries under {speed / 1e6:.3g} MB"
        return _outcome(goal, temporary_bytes < speed, f"{temporary_bytes / 1e6:.2f} MB")
    goal = f"{speed:.3g}x {against}" if speed >= 1 else f"within {1 / speed:.3g}x of {against}"
    rivals = [t for n, t in seconds.items() if n == against or (against == PEERS and is_peer(n))]
    if not rivals:
        return f"{goal}: not measured"
    reached = min(rivals) / seconds[row]
    shown = reached if speed >= 1 else 1 / reached
    return _outcome(goal, reached >= speed, f"{shown:.2f}x")


def _outcome(goal: str, met: bool, figure: str) -> str:
    return f"{goal}: {'met' if met else '**missed**'} ({figure})"
