"""Runs each kernel of the default devices beside XLA, and reports their gap and their times."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxopt_kernels as jk
from jaxopt_kernels._src.base.types import PyTree

# For a back end: a step that maps (weights, state) and an input to the next pair, and those two.
Setup: TypeAlias = Callable[[str], tuple[Callable[[PyTree, PyTree], PyTree], PyTree, PyTree]]
Factory: TypeAlias = Callable[..., optax.GradientTransformation]

_STEPS, _TIMED_STEPS, _RATE = 3, 7, 0.05
_SIX_BYTES = {"master_weights": False, "state_dtype": jnp.bfloat16}
_FIVE_BYTES = {"master_dtype": jnp.int8, "state_dtype": jnp.int8}


class Case(NamedTuple):
    name: str
    setup: Setup
    tolerance: float = 1e-4  # Of the gap between the weights, over how far they have moved.


def _normal(seed: int, shape: tuple[int, ...], dtype: str = "float32") -> jax.Array:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jnp.array(values.astype(jnp.dtype(dtype)))


def _dense(scale: int, make: Factory, dtype: str = "float32", **options: object) -> Setup:
    shapes = [(scale, 1024), (scale + 1, 257), (3, 3, 8, 16), (4099,), (7,), ()]

    def setup(backend: str) -> tuple[Callable[[PyTree, PyTree], PyTree], PyTree, PyTree]:
        tx = make(_RATE, weight_decay=0.01, backend=backend, **options)
        params, grads = ([_normal(seed, shape, dtype) for shape in shapes] for seed in (0, 1))
        return lambda carry, g: jk.step(tx, g, *carry[::-1]), (params, tx.init(params)), grads

    return setup


def _tables(
    scale: int, make: Factory, *, catch_up: bool = False, fused: bool = True, **options: object
) -> Setup:
    """One table is read in bags. In the other, a third of the ids are the same."""
    rows, count = 32 * scale, 8 * scale

    def setup(backend: str) -> tuple[Callable[[PyTree, PyTree], PyTree], PyTree, PyTree]:
        tx = jk.lazy_rows(make(_RATE, backend=backend, **options), catch_up=catch_up or None)

        def loss(tables: list[jax.Array], ids: jax.Array) -> jax.Array:
            bags = jk.embedding_bag(tables[0], ids.reshape(-1, 8), backend=backend)
            looked_up = tables[1][jnp.where(ids % 3 == 0, 5, ids)]
            return jnp.sum((bags - 9) ** 2) + jnp.sum((looked_up - 9) ** 2)

        def step(carry: PyTree, ids: jax.Array) -> PyTree:
            tables, (state, t) = carry
            ids = (ids + t % 2) % rows
            if catch_up:
                touched = jk.touched_rows(loss, True)(tables, ids)
                tables, state = jk.catch_up(tx, state, tables, touched)
            grads = jk.sparse_value_and_grad(loss, True)(tables, ids)[1]
            if fused:
                tables, state = jk.step(tx, grads, state, tables)
            else:
                updates, state = tx.update(grads, state, tables)
                tables = optax.apply_updates(tables, updates)
            return tables, (state, t + 1)

        tables = [_normal(0, (rows, 64)), _normal(1, (rows, 9))]
        ids = jnp.asarray(np.random.default_rng(0).integers(0, rows, count), np.int32)
        return step, (tables, (tx.init(tables), jnp.int32(0))), ids

    return setup


def _norms(scale: int, backend: str) -> tuple[Callable[[PyTree, PyTree], PyTree], PyTree, PyTree]:
    """The norm of the update stands in for the weights."""
    tx = jk.adamw(_RATE, max_grad_norm=1.0, backend=backend)
    trainer = jk.trainer(lambda w, x: jnp.sum((w - x) ** 2), tx, norms=True)

    def step(carry: PyTree, x: jax.Array) -> PyTree:
        run, report = trainer.step(carry[1], x)
        return report.update_norm, run

    weights, target = (_normal(seed, (scale, 1024)) for seed in (0, 1))
    return step, (jnp.float32(0), trainer.init(weights)), target


def cases(scale: int) -> list[Case]:
    dense, tables = functools.partial(_dense, scale), functools.partial(_tables, scale)
    guarded: dict[str, Any] = {"max_grad_norm": 1.0, "skip_nonfinite": True}
    return [
        Case("momentum, finite check", dense(jk.momentum, skip_nonfinite=True)),
        Case("RMSProp, centered", dense(jk.rmsprop, centered=True, momentum=0.9)),
        Case("Adagrad", dense(jk.adagrad)),
        Case("AdamW", dense(jk.adamw)),
        Case("LAMB, clipped", dense(jk.lamb, **guarded)),
        # A last bit of float32 now and then tips the rounding to 16 bits.
        Case("LAMB, bfloat16", dense(jk.lamb, "bfloat16"), 5e-3),
        Case("AdamW, float16", dense(jk.adamw, "float16"), 5e-3),
        Case("LAMB, six bytes", dense(jk.lamb, "bfloat16", **_SIX_BYTES), 5e-3),
        Case("AdamW, five bytes", dense(jk.adamw, "bfloat16", **_FIVE_BYTES), 5e-3),
        Case("RMSProp, 8-bit state", dense(jk.rmsprop, momentum=0.9, state_dtype=jnp.int8), 5e-3),
        Case("the trainer's norms", functools.partial(_norms, scale)),
        Case("lazy AdamW, clipped", tables(jk.adamw, max_grad_norm=100.0)),
        Case("lazy AdamW, by update", tables(jk.adamw, fused=False)),
        Case("row-wise Adagrad", tables(jk.adagrad, rowwise_mask=True)),
        Case("LAMB, catching up", tables(jk.lamb, catch_up=True)),
        Case(
            "8-bit AdamW, catching up", tables(jk.adamw, catch_up=True, state_dtype=jnp.int8), 5e-3
        ),
    ]


class _Run(NamedTuple):
    moved: np.ndarray
    repeats: bool  # Whether a second run gave the same bits.
    seconds: float


def _flat(weights: PyTree) -> np.ndarray:
    return np.concatenate([np.float32(x).ravel() for x in jax.tree.leaves(weights)])


def _run(setup: Setup, backend: str) -> _Run:
    step, start, given = setup(backend)
    compiled = jax.jit(step, donate_argnums=0).lower(start, given).compile()
    ends = []
    for _ in range(2):
        carry = jax.tree.map(jnp.copy, start)
        for _ in range(_STEPS):
            carry = compiled(carry, given)
        ends.append(_flat(carry[0]))
    times = []
    for _ in range(_TIMED_STEPS):
        begin = time.perf_counter()
        carry = jax.block_until_ready(compiled(carry, given))
        times.append(time.perf_counter() - begin)
    return _Run(
        ends[0] - _flat(start[0]), np.array_equal(ends[0], ends[1]), statistics.median(times)
    )


def _on_each_device(setup: Setup) -> list[np.ndarray]:
    """How far the weights move when all devices step at once, with a collective between steps."""
    (step, start, given), mesh = setup("native"), jax.sharding.Mesh(jax.local_devices(), "all")

    def steps(carry: PyTree, given: PyTree) -> PyTree:
        def step_and_meet(carry: PyTree, _: None) -> PyTree:
            carry = step(carry, given)
            own = jax.tree.leaves(carry[0])[0].ravel()[0] + lax.axis_index("all")
            return lax.optimization_barrier((carry, lax.psum(own, "all")))

        return lax.scan(step_and_meet, carry, length=_STEPS)

    everywhere = jax.jit(jax.shard_map(steps, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))
    (weights, _), _ = everywhere(*jax.device_put((start, given), jax.NamedSharding(mesh, jax.P())))
    copies = zip(*(x.addressable_shards for x in jax.tree.leaves(weights)), strict=True)
    return [_flat([x.data for x in own]) - _flat(start[0]) for own in copies]


def report(cases: list[Case]) -> Iterator[tuple[str, bool]]:
    """Each line of the report, and whether all is well with it."""
    has_several = jax.local_device_count() > 1
    if has_several:
        yield "Each step also runs on all devices at once, between collectives.", True
    yield f"{'step':26}{'gap':>9}{'kernel':>12}{'XLA':>12}", True
    for case in cases:
        try:
            ours, xla = (_run(case.setup, backend) for backend in ("native", "xla"))
            ends = [ours.moved, *(_on_each_device(case.setup) if has_several else [])]
        except RuntimeError as error:
            yield f"{case.name:26}FAILED: {error}", False
            continue
        gap = np.max([np.linalg.norm(x - xla.moved) for x in ends]) / np.linalg.norm(xla.moved)
        fault = None if ours.repeats else "two runs differ"
        if not gap <= case.tolerance:
            fault = f"the gap is over {case.tolerance:g}"
        times = "".join(f"{run.seconds * 1e3:9.3f} ms" for run in (ours, xla))
        yield f"{case.name:26}{gap:9.1e}{times}  {f'FAILED: {fault}' if fault else 'ok'}", not fault
