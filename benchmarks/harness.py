"""Times the contenders of one workload in turn, beside a probe of memory bandwidth."""

import functools
import gc
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.machine import GLIBC, ON_CPU
from benchmarks.results import Findings, Result, Row, title
from benchmarks.targets import Target

MIN_ROUNDS, MAX_ROUNDS, BUDGET_SECONDS = 9, 41, 6.0
# Both runtimes spin for a while after their work, and would slow the next contender.
_SETTLE_SECONDS = 0.03


class Runner(NamedTuple):
    """A step that blocks until done, and the arrays on which contenders must agree."""

    step: Callable[[], None]
    outcome: Callable[[], list[np.ndarray]] = list
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    held_bytes: int | None = None  # Of the arguments.


class Contender(NamedTuple):
    name: str
    build: Callable[[], Runner]  # Arrays are made here, so that they go when the workload ends.
    targets: Sequence[Target] = ()
    computes: str | None = "the same"  # Contenders with one label must agree; None has no peer.
    calls: int | None = None  # In place of the workload's.


class Workload(NamedTuple):
    """The first contender is the baseline. Consecutive cases of one name share a table."""

    name: str
    floor_bytes: int | None  # What must be read or written in any case.
    contenders: list[Contender]
    case: str = ""
    compact: bool = False  # One line for the case. Only the last contender may have targets.
    mean_targets: Sequence[Target] = ()  # For that contender's geometric mean over the cases.
    tolerance: float = 1e-3
    checked_steps: int = 3
    calls: int = 1  # Steps in one sample.
    rounds: int | None = None  # By default, as many as fit.
    cold: bool = False  # Time one step, with JAX's caches empty.
    wakes: bool = True  # Whether a step goes before each sample. A long one needs none.
    devices: int = 1  # If the process has fewer, it runs in one that simulates them.
    avx2: bool = False  # Whether it runs in a process in which nothing uses wider instructions.

    @property
    def title(self) -> str:
        return title(self.name, self.case)


class Study(NamedTuple):
    title: str
    run: Callable[[], Findings]


def jitted(function: Callable[..., Any]) -> Any:
    return jax.jit(function, donate_argnums=0, keep_unused=True)


def jax_runner(
    function: Callable[..., Any], carry: Any, *fixed: Any, outcome: Callable[[Any], Any]
) -> Runner:
    """Repeats `carry = function(carry, *fixed)`, compiled, with the carry donated."""
    start = time.perf_counter()
    compiled = jitted(function).lower(carry, *fixed).compile()
    seconds = time.perf_counter() - start

    def step() -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry, *fixed))

    def arrays() -> list[np.ndarray]:
        return [np.array(x, np.float32) for x in jax.tree.leaves(outcome(carry))]

    return Runner(step, arrays, seconds, compiled.memory_analysis().temp_size_in_bytes)


@functools.cache
def _probe() -> tuple[Runner, int]:
    """An addition in place, or on a GPU a copy, with the bytes that it moves."""
    size = 2**26 if ON_CPU else 2**28
    function, passes = (jnp.add, 3) if ON_CPU else (lambda _, x: jnp.copy(x), 2)
    return jax_runner(function, jnp.ones(size), jnp.ones(size), outcome=np.sum), 4 * size * passes


def _gaps(workload: Workload, runners: list[Runner]) -> dict[str, float]:
    """Warms the contenders up, and raises unless each agrees with the first of its kind."""
    first: dict[str, tuple[str, list[np.ndarray]]] = {}
    gaps = {}
    for contender, runner in zip(workload.contenders, runners, strict=True):
        for _ in range(workload.checked_steps):
            runner.step()
        if contender.computes is None:
            continue
        if contender.computes not in first:
            first[contender.computes] = contender.name, runner.outcome()
            continue
        peer, expected = first[contender.computes]
        pairs = zip(runner.outcome(), expected, strict=True)
        gap = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])
        if not gap <= workload.tolerance:
            raise AssertionError(
                f"{workload.title}: {contender.name} is {gap:.1e} away from {peer}, so they do "
                "not compute the same thing."
            )
        gaps[contender.name] = float(gap)
    return gaps


def _sample(runner: Runner, workload: Workload, calls: int) -> float:
    time.sleep(_SETTLE_SECONDS)
    if workload.cold:
        jax.clear_caches()
    elif workload.wakes:
        runner.step()  # Wakes this contender's threads.
    start = time.perf_counter()
    for _ in range(calls):
        runner.step()
    return (time.perf_counter() - start) / calls


def _rounds(workload: Workload, runners: list[Runner], rounds: int | None) -> np.ndarray:
    """Seconds, by round and runner."""
    rounds = (workload.rounds or 1) if workload.cold else rounds or workload.rounds
    calls = [x.calls or workload.calls for x in workload.contenders] + [workload.calls]
    fewest, most = (rounds, rounds) if rounds else (MIN_ROUNDS, MAX_ROUNDS)
    samples: list[list[float]] = []
    deadline = time.perf_counter() + BUDGET_SECONDS
    while len(samples) < (fewest if time.perf_counter() > deadline else most):
        samples.append([_sample(x, workload, n) for x, n in zip(runners, calls, strict=False)])
    return np.array(samples)


def _release_memory() -> None:
    gc.collect()  # Cycles may still hold the last workload's arrays.
    if GLIBC:
        GLIBC.malloc_trim(0)  # It would keep gigabytes of freed leaves, which no table can reuse.


def measure(workload: Workload, rounds: int | None = None) -> Result:
    """Without `rounds`, takes as many as fit in the time budget."""
    _release_memory()
    probe, probe_bytes = _probe()  # First and once, so that every floor is from the same pages.
    runners = [contender.build() for contender in workload.contenders]
    gaps = {} if workload.cold else _gaps(workload, runners)
    if workload.floor_bytes:
        samples = _rounds(workload, [*runners, probe], rounds)
        floor = float(np.median(samples[:, -1])) * workload.floor_bytes / probe_bytes
    else:
        samples, floor = _rounds(workload, runners, rounds), None
    rows = [
        Row(
            name=contender.name,
            quartiles=[float(f"{t:.4g}") for t in np.percentile(times, [25, 50, 75])],
            targets=contender.targets,
            has_floor=bool(floor) and contender.computes == workload.contenders[0].computes,
            compile_seconds=runner.compile_seconds,
            temporary_bytes=runner.temporary_bytes,
            held_bytes=runner.held_bytes,
            distance=gaps.get(contender.name),
        )
        for contender, runner, times in zip(workload.contenders, runners, samples.T, strict=False)
    ]
    return Result(
        name=workload.name,
        case=workload.case,
        compact=workload.compact,
        mean_targets=workload.mean_targets,
        rounds=len(samples),
        floor_bytes=workload.floor_bytes,
        floor_seconds=floor,
        rows=rows,
    )
