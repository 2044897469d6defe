"""Remembers how a traced array was made, so that a later stage can avoid computing it.

XLA fuses a producer into its consumers, but not into a kernel, and optax's combinators pass nothing
but arrays from stage to stage. So a stage notes what its result is made of, and a later one that
meets that very tracer may use the parts instead. XLA then drops the result if nothing else reads
it.

Only speed may depend on this. Eagerly, across a `jit` or a `cond`, or once a part has been freed,
nothing is recalled, and the array itself serves.
"""

import enum
import weakref
from typing import Any, NamedTuple

import jax


class Kind(enum.Enum):
    CLIPPED = enum.auto()  # From a gradient and the parts of a `Clip`.
    WIDENED = enum.auto()  # From the arrays of a stored weight, whose structure is the detail.
    READ = enum.auto()  # A table, with a gradient that waits for the look-ups in it.
    HELD = enum.auto()  # From a flag and an array, which it equals if the flag is true.


class Origin(NamedTuple):
    parts: list[jax.Array]
    detail: Any


# All references are weak: a tracer that is kept keeps its whole trace.
_NOTES: dict[tuple[int, Kind], tuple[weakref.ref, list[weakref.ref], Any]] = {}


def remember(x: object, kind: Kind, *parts: object, detail: object = None) -> None:
    if isinstance(x, jax.core.Tracer) and all(isinstance(part, jax.Array) for part in parts):
        key, forget = (id(x), kind), _NOTES.pop
        alive = weakref.ref(x, lambda _: forget(key, None))
        _NOTES[key] = alive, list(map(weakref.ref, parts)), detail


def recall(x: object, kind: Kind) -> Origin | None:
    if (note := _NOTES.get((id(x), kind))) is None:
        return None
    alive, references, detail = note
    parts = [part for reference in references if (part := reference()) is not None]
    return Origin(parts, detail) if alive() is x and len(parts) == len(references) else None
