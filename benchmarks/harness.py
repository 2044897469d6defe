"""Times the contenders of one workload in turn, beside a probe of memory bandwidth."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

CHECKED_STEPS = 3
_PROBE_ELEMENTS = 2**26
# Both runtimes spin for a while after their work, and would slow the next contender.
_SETTLE_SECONDS = 0.03


class Runner(NamedTuple):
    """A step that blocks until done, and the arrays on which contenders must agree."""

    step: Callable[[], None]
    outcome: Callable[[], list[np.ndarray]]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


class Contender(NamedTuple):
    name: str
    build: Callable[[], Runner]
    target: float | None = None  # The speed to reach, as a multiple of the first contender's.
    computes: str | None = "the same"  # Contenders with one label must agree; None has no peer.


class Workload(NamedTuple):
    """The first contender is the baseline. `floor_bytes` must be read or written in any case."""

    name: str
    floor_bytes: int | None
    contenders: list[Contender]
    tolerance: float = 1e-3


class Timing(NamedTuple):
    contender: Contender
    quartiles: np.ndarray
    compile_seconds: float | None
    temporary_bytes: int | None


class Result(NamedTuple):
    name: str
    floor_bytes: int | None
    bytes_per_second: float
    timings: list[Timing]


def jax_runner(
    function: Callable[..., Any], carry: Any, *fixed: Any, outcome: Callable[[Any], Any]
) -> Runner:
    """Repeats `carry = function(carry, *fixed)`, compiled, with the carry donated."""
    start = time.perf_counter()
    jitted = jax.jit(function, donate_argnums=0, keep_unused=True)
    compiled = jitted.lower(carry, *fixed).compile()
    seconds = time.perf_counter() - start

    def step() -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry, *fixed))

    def arrays() -> list[np.ndarray]:
        return [np.array(x) for x in jax.tree.leaves(outcome(carry))]

    memory: Any = compiled.memory_analysis()
    return Runner(step, arrays, seconds, memory.temp_size_in_bytes)


def _check_agreement(workload: Workload, runners: list[Runner]) -> None:
    first: dict[str, tuple[str, list[np.ndarray]]] = {}
    for contender, runner in zip(workload.contenders, runners, strict=True):
        for _ in range(CHECKED_STEPS):
            runner.step()
        if contender.computes is None:
            continue
        outcome = runner.outcome()
        peer, expected = first.setdefault(contender.computes, (contender.name, outcome))
        for ours, theirs in zip(outcome, expected, strict=True):
            error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            if not error <= workload.tolerance:
                raise AssertionError(
                    f"{workload.name}: {contender.name} is {error:.1e} away from "
                    f"{peer}, so they do not compute the same thing."
                )


def measure(workload: Workload, rounds: int) -> Result:
    runners = [contender.build() for contender in workload.contenders]
    _check_agreement(workload, runners)
    probe = jax_runner(jnp.add, *(jnp.ones(_PROBE_ELEMENTS) for _ in range(2)), outcome=np.sum)
    samples: list[list[float]] = [[] for _ in range(len(runners) + 1)]
    for _ in range(rounds):
        for runner, times in zip([*runners, probe], samples, strict=True):
            time.sleep(_SETTLE_SECONDS)
            runner.step()  # Wakes this contender's threads.
            start = time.perf_counter()
            runner.step()
            times.append(time.perf_counter() - start)
    timings = [
        Timing(who, np.percentile(times, [25, 50, 75]), run.compile_seconds, run.temporary_bytes)
        for who, run, times in zip(workload.contenders, runners, samples, strict=False)
    ]
    bandwidth = 12 * _PROBE_ELEMENTS / float(np.median(samples[-1]))
    return Result(workload.name, workload.floor_bytes, bandwidth, timings)
