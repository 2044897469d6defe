"""What a row has to reach, and whether it did."""

from collections.abc import Mapping
from typing import NamedTuple

FLOOR = "the floor"
PEERS = "the fastest peer"


class Target(NamedTuple):
    """A speed to reach, as a multiple of that of a named row, of FLOOR or of PEERS."""

    speed: float
    against: str


def within(factor: float, against: str) -> Target:
    return Target(1 / factor, against)


def is_peer(name: str) -> bool:
    return name.startswith(("optax", "flax", "PyTorch"))


def verdict(target: Target, row: str, seconds: Mapping[str, float]) -> str:
    """`seconds` has the time of each row that ran, and of FLOOR if there is one."""
    speed, against = target
    goal = f"{speed:.3g}x {against}" if speed >= 1 else f"within {1 / speed:.3g}x of {against}"
    rivals = [t for n, t in seconds.items() if n == against or (against == PEERS and is_peer(n))]
    if not rivals:
        return f"{goal}: not measured"
    reached = min(rivals) / seconds[row]
    shown = reached if speed >= 1 else 1 / reached
    return f"{goal}: {'met' if reached >= speed else '**missed**'} ({shown:.2f}x)"
