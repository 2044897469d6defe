"""`jk.trainer` beside the steps that a user would write by hand, with optax or with `jk.step`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks import transformer, zipf
from benchmarks.harness import Contender, Runner, Workload, jitted
from benchmarks.machine import AUTO, ON_CPU
from benchmarks.targets import TEMPORARY_BYTES, Target, temporaries_within, within

OPTAX, BY_HAND, TRAINER = "optax", "jk.step", "jk.trainer"
ROWS, WIDTH, BATCH, BATCHES = 1_000_000, 64, 8192, 256
_TABLES = {"head": False, "table": True}
_adamw = functools.partial(jk.adamw, 1e-3, backend=AUTO)


class Loop(NamedTuple):
    init: Callable[[Any], Any]
    step: Callable[..., tuple[Any, Any]]  # Donates the run, and returns it and what is logged.
    params: Callable[[Any], Any]


def _by_hand(loss: Callable[..., Any], tx: Any, *, norms: bool = False) -> Loop:
    def step(run: Any, *batch: Any) -> Any:
        (old, state), grads = run, jax.grad(loss)(run[0], *batch)
        params, state = jk.step(tx, grads, state, old)
        logged = (grads, optax.tree.sub(params, old)) if norms else ()
        return (params, state), list(map(jk.global_norm, logged))

    return Loop(lambda params: (params, tx.init(params)), jitted(step), lambda run: run[0])


def _by_trainer(loss: Callable[..., Any], tx: Any, **options: Any) -> Loop:
    trainer = jk.trainer(loss, tx, **options)
    return Loop(trainer.init, trainer.step, trainer.params)


def _runner(
    loop: Loop, params: Any, batches: Sequence[Any], outcome: Callable[[Any], Any], calls: int = 1
) -> Runner:
    run, following = loop.init(params), itertools.cycle(batches)
    memory = jitted(loop.step).lower(run, *batches[0]).compile().memory_analysis()
    start = np.array(outcome(params), np.float32)

    def step() -> None:
        nonlocal run
        for _ in range(calls):
            run, _ = loop.step(run, *next(following))
        jax.block_until_ready(run)

    return Runner(
        step,
        lambda: [np.array(outcome(loop.params(run)), np.float32) - start],
        temporary_bytes=memory.temp_size_in_bytes,
        held_bytes=memory.argument_size_in_bytes,
    )


def _transformer(case: str, rows: dict[str, Any], *, scanned: bool = True) -> Workload:
    """Each row has its loop, its number of calls, of examples in each, and its targets."""
    shapes = transformer.shapes(24 if scanned else 12, scanned=scanned)

    def build(loop: Loop, calls: int, examples: int) -> Runner:
        batches = [(x,) for x in jnp.split(transformer.tokens(calls * examples), calls)]
        weights = transformer.weights(shapes)
        return _runner(loop, weights, batches, lambda x: jax.tree.leaves(x["layers"])[1], calls)

    contenders = [
        Contender(name, functools.partial(build, loop, calls, examples), targets)
        for name, (loop, calls, examples, *targets) in rows.items()
    ]
    name = f"A transformer of {_size(shapes) / 1e6:.0f}M, {'scanned' if scanned else 'unrolled'}"
    return Workload(
        name, None, contenders, case, tolerance=1e-2, checked_steps=1, rounds=3, wakes=False
    )


def _size(shapes: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(shapes))


def _transformers() -> Iterator[Workload]:
    by_hand, by_trainer = (functools.partial(f, transformer.loss) for f in (_by_hand, _by_trainer))
    size, theirs = _size(transformer.shapes(24, scanned=True)), optax.adamw(1e-3)
    clipped = _adamw(max_grad_norm=1.0)
    chain = optax.chain(optax.clip_by_global_norm(1.0), theirs)

    def bytes_each(count: float) -> Target:
        return Target(count * size, TEMPORARY_BYTES)

    plain = {OPTAX: (by_hand(theirs), 1, 2), BY_HAND: (by_hand(_adamw()), 1, 2)}
    early = by_trainer(_adamw()), 1, 2
    rows = plain | {TRAINER: (*early, bytes_each(1.2), within(1.05, BY_HAND))}
    yield _transformer("AdamW", rows)._replace(rounds=7)
    logging = {
        OPTAX: (by_hand(chain, norms=True), 1, 2),
        TRAINER: (by_trainer(clipped, norms=True), 1, 2, bytes_each(4.6)),
    }
    yield _transformer("clipped, with both norms", logging)
    multi_steps = f"{OPTAX}, MultiSteps", f"{BY_HAND}, MultiSteps"
    faster = [Target(1, name) for name in multi_steps]
    accumulating = {
        multi_steps[0]: (by_hand(optax.MultiSteps(chain, 4)), 4, 2),
        multi_steps[1]: (by_hand(optax.MultiSteps(clipped, 4)), 4, 2),
        TRAINER: (by_trainer(clipped, micro_batches=4), 1, 8, bytes_each(17 - 12), *faster),
    }
    yield _transformer("clipped, 4 micro-batches", accumulating)
    unrolled = plain | {TRAINER: (*early, temporaries_within(1, OPTAX))}
    yield _transformer("AdamW", unrolled, scanned=False)


def _table_loss(params: Any, ids: Any, targets: Any) -> Any:
    sharding = jax.typeof(params["table"]).sharding
    placed = sharding.update(spec=jax.P()) if any(sharding.spec) else None
    rows = params["table"].at[ids].get(out_sharding=placed)
    return jnp.square(jnp.float32(rows) + jnp.float32(params["head"])[None] - targets).sum() / 2


def _catching_up_by_hand() -> Loop:
    tx = jk.lazy_rows(_adamw(), catch_up=_TABLES)

    def step(run: Any, *batch: Any) -> Any:
        rows = jk.touched_rows(_table_loss, _TABLES)(run[0], *batch)
        params, state = jk.catch_up(tx, run[1], run[0], rows)
        value, grads = jk.sparse_value_and_grad(_table_loss, _TABLES)(params, *batch)
        return jk.step(tx, grads, state, params), value

    catch_up = jax.jit(lambda run: jk.catch_up(tx, run[1], run[0])[0])
    return Loop(lambda params: (params, tx.init(params)), jitted(step), catch_up)


def _two_optimizers(**options: Any) -> jk.Trainer:
    groups = {"table": _adamw(), "head": optax.adamw(1e-3)}
    tx = jk.partition(groups, {name: name for name in groups})
    return jk.trainer(_table_loss, tx, tables="auto", **options)


def _on_table(loop: Loop, dtype: Any = jnp.float32, devices: int = 1) -> Runner:
    params = optax.tree.cast({"head": np.ones(WIDTH), "table": zipf.table(ROWS, WIDTH)}, dtype)
    ids, targets = list(zipf.ids(ROWS, (BATCHES, BATCH))), zipf.targets(BATCH, WIDTH)
    whole = split = None
    if devices > 1:
        mesh = jax.make_mesh((devices,), ("i",), (jax.sharding.AxisType.Explicit,))
        whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("i")))
    params = jax.device_put(jax.tree.map(jnp.array, params), {"head": whole, "table": split})
    ids, targets = jax.device_put((ids, targets), whole)
    return _runner(loop, params, [(x, targets) for x in ids], lambda params: params["table"])


def _tables() -> Iterator[Workload]:
    small = Target(5e6, TEMPORARY_BYTES)

    def row(name: str, loop: Loop, *targets: Target, **options: Any) -> Contender:
        return Contender(name, functools.partial(_on_table, loop, **options), targets)

    def two(**options: Any) -> Loop:
        trainer = _two_optimizers(**options)
        return Loop(trainer.init, trainer.step, trainer.params)

    by_hand, name = "catch_up by hand, one optimizer", "A 1M x 64 table and a dense leaf"
    contenders = [
        row("optax, dense gradient", _by_hand(_table_loss, optax.adamw(1e-3)))._replace(calls=1),
        row(by_hand, _catching_up_by_hand()),
        row(TRAINER, two(), Target(0.9, by_hand), small),
    ]
    yield Workload(name, None, contenders, "AdamW on 8,192 ids", calls=50)

    trainer = _two_optimizers()
    evaluating = Loop(
        trainer.init, lambda run, *x: trainer.evaluate(run, _table_loss, *x), trainer.params
    )
    others = [
        row("4 micro-batches", two(micro_batches=4), small),
        row("bfloat16", two(), small, dtype=jnp.bfloat16),
        row("bfloat16, 4 micro-batches", two(micro_batches=4), small, dtype=jnp.bfloat16),
        row("evaluate", evaluating, small),
    ]
    yield Workload(name, None, [x._replace(computes=None) for x in others], TRAINER, calls=50)

    if ON_CPU or jax.device_count() == 4:
        split = functools.partial(row, dtype=jnp.bfloat16, devices=4)
        pair = [split(by_hand, _catching_up_by_hand()), split(TRAINER, two(), within(1.3, by_hand))]
        case = "bfloat16, split over four devices"
        yield Workload(name, None, pair, case, tolerance=1e-2, calls=20, devices=4)


def _compiling() -> Workload:
    def loss(layers: Any, x: Any) -> Any:
        for kernel, bias in layers:
            x += jnp.tanh(x @ kernel + bias[None])
        return jnp.square(x).mean()

    def build(make: Callable[..., Loop]) -> Runner:
        kernel, bias, x = (
            jax.ShapeDtypeStruct(s, jnp.float32) for s in [(512, 512), (512,), (64, 512)]
        )
        run = jax.eval_shape(make(loss, _adamw()).init, [(kernel, bias)] * 80)
        return Runner(lambda: jitted(make(loss, _adamw()).step).lower(run, x).compile())

    contenders = [
        Contender(BY_HAND, functools.partial(build, _by_hand)),
        Contender(TRAINER, functools.partial(build, _by_trainer), [within(1.2, BY_HAND)]),
    ]
    return Workload(
        "Trace and compile, 80 layers of two leaves", None, contenders, cold=True, rounds=9
    )


def workloads() -> Iterator[Workload]:
    yield from _transformers()
    yield from _tables()
    yield _compiling()
