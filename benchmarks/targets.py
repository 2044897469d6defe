"""What a row has to reach, and whether it did."""

from collections.abc import Mapping
from typing import NamedTuple

FLOOR = "the floor"
PEERS = "the fastest peer"
SECONDS, TEMPORARY_BYTES, DISTANCE = "s", "temporary bytes", "distance"
_TEMPORARIES_OF = "the temporaries of "


class Target(NamedTuple):
    """A speed to reach, as a multiple of that of a named row, of FLOOR or of PEERS.

    Against SECONDS, TEMPORARY_BYTES or DISTANCE, it is instead the most that the row may have.
    """

    speed: float
    against: str


def within(factor: float, against: str) -> Target:
    return Target(1 / factor, against)


def temporaries_within(factor: float, against: str) -> Target:
    return Target(factor, _TEMPORARIES_OF + against)


def is_peer(name: str) -> bool:
    return name.startswith(("optax", "flax", "PyTorch", "FBGEMM"))


def verdict(
    target: Target,
    row: str,
    seconds: Mapping[str, float],
    temporaries: Mapping[str, int],
    distance: float | None = None,
) -> str:
    """`seconds` has the time of each row that ran, and of FLOOR if there is one."""
    speed, against = target
    if against == SECONDS:
        return outcome(f"at most {speed:g} s", seconds[row] <= speed, f"{seconds[row]:.1f} s")
    if against == TEMPORARY_BYTES:
        goal = f"temporaries under {speed / 1e6:.3g} MB"
        return outcome(goal, temporaries[row] < speed, f"{temporaries[row] / 1e6:.2f} MB")
    if against.startswith(_TEMPORARIES_OF):
        ratio = temporaries[row] / temporaries[against.removeprefix(_TEMPORARIES_OF)]
        return outcome(f"within {speed:g}x of {against}", ratio <= speed, f"{ratio:.2f}x")
    if against == DISTANCE and distance is not None:
        return outcome(f"distance at most {speed:.0e}", distance <= speed, f"{distance:.1e}")
    goal = f"{speed:.3g}x {against}" if speed >= 1 else f"within {1 / speed:.3g}x of {against}"
    rivals = [t for n, t in seconds.items() if n == against or (against == PEERS and is_peer(n))]
    if not rivals:
        return f"{goal}: not measured"
    reached = min(rivals) / seconds[row]
    shown = reached if speed >= 1 else 1 / reached
    return outcome(goal, reached >= speed, f"{shown:.2f}x")


def outcome(goal: str, met: bool, figure: str) -> str:
    return f"{goal}: {'met' if met else '**missed**'} ({figure})"
