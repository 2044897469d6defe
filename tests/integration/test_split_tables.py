"""Bags and catching up, on tables that are split by rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import collectives, make_mesh, sharded
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import NATIVE, assert_close, minus

import jaxopt_kernels as jk

ROWS, WIDTH, BAGS, LENGTH, STEPS = 120, 32, 8, 24, 14
_rng = np.random.default_rng(0)
TABLE = np.float32(_rng.normal(size=(ROWS, WIDTH)))
IDS = np.int32(_rng.integers(-1, ROWS - 9, (STEPS, BAGS, LENGTH)))
IDS[1:, :, 2:] = -1  # So that rows fall idle.
WEIGHTS = np.float32(_rng.normal(size=(BAGS, LENGTH)))
OPTIMIZERS = {
    "by row": lambda **o: jk.lazy_rows(jk.adagrad(0.1, rowwise_mask=True, **o)),
    "catching up": lambda **o: jk.lazy_rows(
        jk.lamb(0.05, eps=1e-3, weight_decay=0.1, max_grad_norm=1.0, skip_nonfinite=True, **o),
        catch_up=True,
    ),
}


def train_step(tx, table, state, ids, weights, **options):
    def loss(table):
        return jnp.sin(jk.embedding_bag(table, ids, weights=weights, **options)).sum()

    if isinstance(state, jk.CatchUpState):
        table, state = jk.catch_up(tx, state, table, jk.touched_rows(loss, True)(table))
    return jk.step(tx, jk.sparse_value_and_grad(loss, True)(table)[1], state, table)


def finish(tx, table, state):
    return jk.catch_up(tx, state, table) if isinstance(state, jk.CatchUpState) else (table, state)


@functools.cache
def on_one_device(name):
    tx = OPTIMIZERS[name]()
    run, step = (TABLE, tx.init(TABLE)), jax.jit(functools.partial(train_step, tx))
    for ids in IDS:
        run = step(*run, ids, WEIGHTS)
    return jax.jit(functools.partial(finish, tx))(*run)


def by_rows(tree, spec):
    return jax.tree.map(lambda x: spec if x.shape[:1] == (ROWS,) else P(), tree)


@pytest.mark.quick_only(r"(shard_map|Explicit)-rows-(native|auto)|Auto-rows-xla-catch")
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("backend", ["xla", NATIVE])
@pytest.mark.parametrize(
    ("table_spec", "batch_spec"),
    [(P(("a", "b")), P(("a", "b"))), (P("a"), P("b")), (P(), P("a"))],
    ids=["rows", "grid", "replicated"],
)
@pytest.mark.parametrize("kind", ["shard_map", "Explicit", "Auto"])
def test_a_bag_step_exchanges_ids_and_pooled_rows(kind, table_spec, batch_spec, backend, name):
    expected, expected_state = on_one_device(name)
    manual = kind == "shard_map"
    mesh = make_mesh("Explicit" if manual else kind, a=2, b=2)
    axes = table_spec[0] if manual and table_spec else None
    if backend == "native" and (kind == "Auto" or (kind == "Explicit" and not table_spec)):
        backend = "auto"
    tx = OPTIMIZERS[name](axis_name=axes, backend=backend)
    step = functools.partial(train_step, tx, axis_name=axes, backend=backend)
    last = functools.partial(finish, tx)

    with jax.set_mesh(mesh):
        table = jax.device_put(TABLE.copy(), table_spec)
        run = table, jax.jit(tx.init)(table)
        specs = by_rows(run, table_spec)
        if manual:
            step = sharded(step, mesh, (*specs, batch_spec, batch_spec), specs)
            last = sharded(last, mesh, specs, specs)
        batches = jax.device_put([(ids, WEIGHTS) for ids in IDS], batch_spec)
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*run, *batches[0]).compile()
        for batch in batches:
            run = compiled(*run, *batch)
        table, state = run = jax.jit(last)(*run)

    assert_close(minus(table, TABLE), minus(expected, TABLE), 1e-4)
    assert_close(state, expected_state, 1e-4)
    for x, spec in zip(jax.tree.leaves(run), jax.tree.leaves(specs), strict=True):
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim)
    if kind != "Auto":
        pooled, per_id = 4 * BAGS * WIDTH, 4 * BAGS * LENGTH
        total = sum(size for _, size in collectives(compiled))
        assert total <= 2 * pooled + 6 * per_id + 512 < ROWS * WIDTH * 4 / 2, collectives(compiled)


@pytest.mark.parametrize("kind", ["shard_map", "Explicit"])
def test_ragged_bags_and_the_gradient_of_their_weights(kind):
    mesh, ids = make_mesh("Explicit", i=4), IDS[0].ravel()
    segments = np.repeat(np.arange(BAGS, dtype=np.int32), LENGTH)

    def gradients(params, ids, segments, count=BAGS, axis_name=None):
        def loss(params):
            options = {"weights": params[1], "combiner": "mean", "axis_name": axis_name}
            return jnp.sin(jk.embedding_bag(params[0], ids, segments, count, **options)).sum()

        table, weights = jk.sparse_value_and_grad(loss, (True, False))(params)[1]
        return (params[0] + table, weights), jax.grad(loss)(params)

    params = TABLE, WEIGHTS.ravel()
    expected = jax.jit(gradients)(params, ids, segments)
    if kind == "shard_map":  # Each shard numbers its own bags.
        gradients = functools.partial(gradients, count=BAGS // 4, axis_name="i")
        gradients, segments = sharded(gradients, mesh, P("i"), P("i")), segments % (BAGS // 4)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(gradients)(*jax.device_put((params, ids, segments), P("i"))), expected)


@pytest.mark.parametrize("ragged", [False, True], ids=["rectangular", "ragged"])
@pytest.mark.parametrize("kind", ["shard_map", "Explicit", "Auto"])
def test_an_id_outside_a_split_table_makes_only_its_bag_nan(kind, ragged):
    mesh, manual = make_mesh("Auto" if kind == "Auto" else "Explicit", i=4), kind == "shard_map"

    def pooled(table, ids):
        segments = (np.indices(ids.shape)[0], len(ids)) if ragged else ()
        return jk.embedding_bag(table, ids, *segments, axis_name="i" if manual else None)

    ids, expected = IDS[0].copy(), np.array(jk.embedding_bag(TABLE, IDS[0]))
    ids[5, 3], expected[5] = ROWS, np.nan
    with jax.set_mesh(mesh):
        pooled = sharded(pooled, mesh, P("i"), P("i")) if manual else jax.jit(pooled)
        result = pooled(*jax.device_put((TABLE, ids), P("i")))
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_bag_on_a_shard_of_a_table_must_say_how_it_is_split():
    def pooled(spec, **options):
        def pool(table, ids):
            return jk.embedding_bag(table, ids, **options)

        return sharded(pool, make_mesh(i=4), (spec, P()), spec)(TABLE, IDS[0])

    with pytest.raises(ValueError, match=r"over \('i',\).*Pass axis_name.*axis_name=\(\)"):
        pooled(P("i"))
    assert_close(pooled(P(None, "i"), axis_name=()), jk.embedding_bag(TABLE, IDS[0]))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("inner", [optax.adam(0.1), jk.adagrad(0.1, rowwise_mask=True)])
def test_a_jitted_init_splits_the_state_as_the_table(kind, inner):
    table = jax.device_put(TABLE, NamedSharding(make_mesh(kind, i=4), P("i")))
    for x in jax.tree.leaves(jax.jit(jk.lazy_rows(inner).init)(table)):
        assert not x.ndim or len(x.addressable_shards[0].data) == ROWS // 4
