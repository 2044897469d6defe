"""Catching up beside the dense optimizer: its time, and how far its weights end from those."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks import zipf
from benchmarks.harness import Contender, Runner, Workload, jax_runner
from benchmarks.machine import AUTO
from benchmarks.targets import DISTANCE, Target, temporaries_within, within

WIDTH, BATCH, STEPS_TIMED = 64, 8192, 1100
ENTITIES, RELATIONS, TRIPLES = 40_000, 11, 256
DENSE, CAUGHT_UP, LAZY = "optax, dense gradient", "catch_up", "lazy_rows alone"
OPTIMIZERS = "LAMB", "AdamW", "momentum"


def _optimizer(name: str, rate: optax.Schedule, **ours: str) -> optax.GradientTransformation:
    """Ours if it is given a back end, and otherwise optax's."""
    if name != "momentum":
        return getattr(jk if ours else optax, name.lower())(rate, weight_decay=0.01, **ours)
    if ours:
        return jk.momentum(rate, lr_in_momentum=False, weight_decay=1e-4, backend=ours["backend"])
    return optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(rate, 0.9))


def runner(
    form: str,
    optimizer: str,
    rate: optax.Schedule,
    loss: Callable[..., Any],
    start: Callable[[], Any],
    data: Callable[[], Any],
    steps: int = 1,
    backend: str = AUTO,
) -> Runner:
    """Trains as the manual does, on `loss(params, t, data)`. One call takes `steps` steps."""
    mask = True if form == CAUGHT_UP else None
    tx, gradient = _optimizer(optimizer, rate), jax.value_and_grad(loss)
    if form != DENSE:
        tx = jk.lazy_rows(_optimizer(optimizer, rate, backend=backend), catch_up=mask)
        gradient = jk.sparse_value_and_grad(loss, True)

    def step(carry: Any, data: Any) -> Any:
        params, state, t = carry
        if mask:
            rows = jk.touched_rows(loss, True)(params, t, data)
            params, state = jk.catch_up(tx, state, params, rows)
        return *jk.step(tx, gradient(params, t, data)[1], state, params), t + 1

    def several(carry: Any, data: Any) -> Any:
        return jax.lax.fori_loop(0, steps, lambda _, carry: step(carry, data), carry)

    def movement(carry: Any) -> Any:
        params = jk.catch_up(tx, carry[1], carry[0])[0] if mask else carry[0]
        return jax.tree.map(np.subtract, params, start())

    params, fixed = jax.tree.map(jnp.array, (start(), data()))
    carry = params, jax.jit(tx.init)(params), jnp.int32(0)
    return jax_runner(step if steps == 1 else several, carry, fixed, outcome=movement)


def _schedule(peak: float, steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(peak / 100, peak, steps // 20, steps, peak / 100)


def squared_error(table: Any, t: Any, data: Any) -> Any:
    ids, targets = data
    return ((table[ids[t % len(ids)]] - targets) ** 2).sum() / 2


def _on_squared_error(form: str, optimizer: str, rows: int, backend: str = AUTO) -> Runner:
    def data() -> Any:
        return zipf.ids(rows, (STEPS_TIMED, BATCH)), zipf.targets(BATCH, WIDTH)

    start = functools.partial(zipf.table, rows, WIDTH)
    rate = optax.cosine_decay_schedule(0.01, 4 * STEPS_TIMED)
    return runner(form, optimizer, rate, squared_error, start, data, backend=backend)


def _speed(optimizer: str) -> Workload:
    def row(form: str, rows: int, *targets: Target, backend: str = AUTO) -> Contender:
        build = functools.partial(_on_squared_error, form, optimizer, rows, backend)
        name = form + ', "xla"' * (backend == "xla") + ", 10M rows" * (rows > 10**6)
        calls = 2 if form == DENSE else 100 if backend == "xla" else STEPS_TIMED
        return Contender(name, build, targets, "the same" if rows == 10**6 else None, calls)

    contenders = [
        row(DENSE, 10**6),
        row(CAUGHT_UP, 10**6, Target(60, DENSE)),
        row(CAUGHT_UP, 10**6, backend="xla"),
        row(CAUGHT_UP, 10**7, within(2.5, CAUGHT_UP), temporaries_within(1.5, CAUGHT_UP)),
    ]
    return Workload("Catching up, 1M x 64 table", None, contenders, optimizer, rounds=3)


def _by_size(rows: int) -> Workload:
    contenders = [
        Contender(form, functools.partial(_on_squared_error, form, "AdamW", rows))
        for form in (DENSE, CAUGHT_UP)
    ]
    name, case = "Catching up by table size", f"AdamW, {rows:,} rows"
    return Workload(name, None, contenders, case, compact=True, calls=10)


def _graph(steps: int, order: int) -> np.ndarray:
    """Heads, relations, true tails and random ones. A relation links entities of one class."""
    rng, shape = np.random.default_rng(0), (steps, TRIPLES)
    heads, relations = zipf.ids(ENTITIES, shape), rng.integers(RELATIONS, size=shape)
    classes = 10 + relations
    tails = zipf.ids(ENTITIES - 2 * RELATIONS, shape, 2) // classes * classes + heads % classes
    batches = np.stack([heads, relations, tails, rng.integers(ENTITIES, size=shape)], 1)
    return np.random.default_rng(order).permutation(batches) if order else batches


def _link_prediction(params: Any, t: Any, graph: Any) -> Any:
    """DistMult."""
    (entities, relations), batch = params, graph[t % len(graph)]
    true, false = (entities[batch[0]] * relations[batch[1]] * entities[batch[2:]]).sum(-1)
    return (jax.nn.softplus(-true) + jax.nn.softplus(false)).mean()


def _idle_rows(table: Any, t: Any, _: Any) -> Any:
    """Of 200 rows, 20 are busy, 100 are seen once, and 80 never."""
    key = jax.random.key(t)
    once = jnp.where(t % 1000 == 7, 20 + t // 1000 % 100, 0)
    ids = jnp.append(jax.random.randint(key, (3,), 0, 20), once)
    return ((table[ids] - jax.random.normal(key, (4, 8))) ** 2).mean()


def _distance(
    name: str, case: str, bound: float, calls: int, build: Callable[[str], Runner]
) -> Workload:
    contenders = [
        Contender(form, functools.partial(build, form), targets)
        for form, targets in [(DENSE, ()), (CAUGHT_UP, [Target(bound, DISTANCE)]), (LAZY, ())]
    ]
    return Workload(name, None, contenders, case, tolerance=math.inf, checked_steps=calls)


def _after_training(optimizer: str, order: int = 0) -> Workload:
    def start() -> Any:
        return [zipf.table(rows, 32) * np.float32(0.3) for rows in (ENTITIES, RELATIONS)]

    def build(form: str) -> Runner:
        rate = _schedule({"LAMB": 0.01, "AdamW": 0.01, "momentum": 1.0}[optimizer], 2000)
        return runner(form, optimizer, rate, _link_prediction, start, lambda: _graph(2000, order))

    name = "Catching up, 2,000 steps of link prediction"
    case = f"{optimizer}, shuffle {order}" if order else optimizer
    return _distance(name, case, 5e-3 if optimizer == "LAMB" else 1e-3, 2000, build)


def _after_long(optimizer: str) -> Workload:
    def build(form: str) -> Runner:
        start, rate = functools.partial(zipf.table, 200, 8), _schedule(1e-3, 100_000)
        return runner(form, optimizer, rate, _idle_rows, start, tuple, steps=100)

    name = "Catching up, 100,000 steps on 200 rows, timed by the hundred"
    return _distance(name, optimizer, 1e-2, 1000, build)


def workloads() -> Iterator[Workload]:
    yield from map(_speed, ("LAMB", "AdamW"))
    yield from map(_by_size, (1_000, 10_000, 30_000, 100_000))
    yield from map(_after_training, OPTIMIZERS)
    # Adam's distance depends on the order of the batches: one row can make up most of it.
    yield from (_after_training("AdamW", order) for order in (1, 2))
    yield from map(_after_long, OPTIMIZERS)
