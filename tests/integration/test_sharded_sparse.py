"""Sparse gradients with a split batch, and with a table that is split by rows."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import exchanged, make_mesh, sharded
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, minus, needs_native

import jaxopt_kernels as jk

ROWS, WIDTH, BATCH = 4000, 64, 32
_rng = np.random.default_rng(0)
TABLE = np.float32(_rng.normal(size=(ROWS, WIDTH)))
# The ids repeat within and across shards of the batch, and reach every shard of the table.
IDS = _rng.integers(0, 20, (BATCH // 2, 2), np.int32) * 200
TARGETS = np.float32(_rng.normal(size=(*IDS.shape, WIDTH)))
each_meaning = pytest.mark.parametrize("lazy", [False, True], ids=["exact", "lazy"])


def optimizer(lazy, axis_name=None):
    tx = jk.lamb(0.1, weight_decay=0.1, skip_nonfinite=True, axis_name=axis_name)
    clip = jk.clip_by_global_norm(1.0, axis_name=axis_name)
    return optax.chain(clip, jk.lazy_rows(tx) if lazy else tx)


def step(tx, look_up, table, state, ids, targets):
    def loss(table):
        return jnp.sum((look_up(table, ids) - targets) ** 2)

    return jk.step(tx, jk.sparse_value_and_grad(loss, True)(table)[1], state, table)


def index(table, ids):
    return table[ids]


@functools.cache
def on_one_device(lazy):
    tx = optimizer(lazy)
    return jax.jit(functools.partial(step, tx, index))(TABLE, tx.init(TABLE), IDS, TARGETS)


def check(program, lazy, mesh, table_spec, batch_spec):
    """The result is one device's, and its cost follows the batch."""

    def arguments(table):
        table = jax.device_put(table, NamedSharding(mesh, table_spec))
        batch = jax.device_put((IDS, TARGETS), NamedSharding(mesh, batch_spec))
        return table, optimizer(lazy).init(table), *batch

    args = arguments(TABLE.copy())
    shard = args[0].addressable_shards[0].data.shape
    compiled = jax.jit(program, donate_argnums=(0, 1)).lower(*args).compile()
    table, state = compiled(*args)
    expected, expected_state = on_one_device(lazy)
    assert_close(minus(table, TABLE), minus(expected, TABLE), 2e-5)
    assert_close(state, expected_state)
    for x in jax.tree.leaves((table, state)):
        assert x.ndim < 2 or x.addressable_shards[0].data.shape == shard

    # As documented, with one more merge for the clipping.
    block = 4 * BATCH * WIDTH
    blocks = 2 if table_spec == P() else 3 + 3 * lazy
    assert exchanged(compiled) <= blocks * block + 16 * BATCH + 16
    assert compiled.memory_analysis().temp_size_in_bytes <= 16 * block + 12 * shard[0] * (not lazy)


@pytest.mark.stock_xla
@pytest.mark.quick_only("^(?!replicated).*Explicit")
@each_meaning
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    ("table_spec", "batch_spec"),
    [(P(), P(("a", "b"))), (P(("a", "b")), P(("a", "b"))), (P("a"), P("b"))],
    ids=["replicated", "rows", "grid"],
)
def test_jit(lazy, kind, table_spec, batch_spec):
    def look_up(table, ids):
        return table.at[ids].get(out_sharding=batch_spec) if kind == "Explicit" else table[ids]

    on_one_device(lazy)  # Before the mesh is set.
    mesh = make_mesh(kind, a=2, b=2)
    with jax.set_mesh(mesh):
        check(functools.partial(step, optimizer(lazy), look_up), lazy, mesh, table_spec, batch_spec)


def look_up_in_shards(table, ids):
    local = ids - jax.lax.axis_index("i") * len(table)
    rows = table.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jax.lax.psum(rows, "i")


@pytest.mark.stock_xla
@each_meaning
@pytest.mark.parametrize(
    ("table_spec", "batch_spec", "look_up"),
    [(P(), P("i"), index), (P("i"), P(), look_up_in_shards)],
    ids=["replicated", "rows"],
)
def test_shard_map(lazy, table_spec, batch_spec, look_up):
    tx, mesh = optimizer(lazy, "i"), make_mesh(i=4)
    state = jax.tree.map(lambda x: table_spec if x.ndim == 2 else P(), optimizer(lazy).init(TABLE))
    specs = (table_spec, state, batch_spec, batch_spec)
    program = sharded(functools.partial(step, tx, look_up), mesh, specs, specs[:2])
    check(program, lazy, mesh, table_spec, batch_spec)


def test_pmap_joins_the_rows_by_hand():
    def mapped(ids, targets):
        _, grad = jk.sparse_value_and_grad(lambda t: jnp.sum((t[ids] - targets) ** 2), True)(TABLE)
        tx = optimizer(True)
        return jk.step(tx, jax.lax.all_gather(grad, "i", tiled=True), tx.init(TABLE), TABLE)[0]

    shards = (x.reshape(4, -1, *x.shape[1:]) for x in (IDS, TARGETS))
    for table in np.asarray(jax.pmap(mapped, "i", devices=jax.devices("cpu")[:4])(*shards)):
        assert_close(minus(table, TABLE), minus(on_one_device(True)[0], TABLE), 2e-5)


def test_shard_map_sums_every_kind_of_look_up_over_the_shards():
    def loss(table, ids):
        scanned = jax.lax.map(lambda i: jnp.sin(table[i]).sum(), ids).sum()
        shared = (table[3] * ids[0, 0]).sum() + table[1:3].sum()
        return jax.lax.psum(scanned + shared + jnp.cos(table[ids]).sum(), "i")

    def gradients(*args):
        return jk.sparse_value_and_grad(loss, True)(*args)[1].to_dense(), jax.grad(loss)(*args)

    assert_close(*sharded(gradients, make_mesh(i=4), (P(), P("i")), P())(TABLE[:20], IDS // 200))


def reads_in_control_flow(look_up, table, ids):
    """Reads the rows `ids`, `ids + 1` and `ids + 2`, and row 3."""
    frozen = jax.lax.stop_gradient(table)
    scanned = jax.lax.map(lambda k: look_up(frozen, ids + k).sum(), jnp.arange(1, 3)).sum()
    branch = jax.lax.cond(
        ids.min() >= 0,
        lambda: look_up(frozen, 0 * ids + 3).sum(),
        lambda: look_up(table, ids).sum(),
    )
    return look_up(table, ids).sum(), scanned + branch


def rows_in(ids):
    return set(np.asarray(ids).tolist()) - {-1}


READ = {int(row) + k for row in IDS.ravel() for k in range(3)} | {3}


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Explicit, not set"])
def test_touched_rows_under_jit(kind):
    mesh = make_mesh(kind.partition(",")[0], i=4)
    split = NamedSharding(mesh, P("i"))

    def look_up(table, ids):
        return table[ids] if kind == "Auto" else table.at[ids].get(out_sharding=split)

    def loss(table, ids):
        return reads_in_control_flow(look_up, table, ids), jk.embedding_bag(table, ids)

    def rows(table, ids):
        tx, rows = (
            jk.lazy_rows(jk.momentum(0.1), catch_up=True),
            jk.touched_rows(loss, True)(table, ids),
        )
        return rows, jk.catch_up(tx, tx.init(table), table, rows)

    with contextlib.nullcontext() if "not set" in kind else jax.set_mesh(mesh):
        assert rows_in(jax.jit(rows)(*jax.device_put((TABLE, IDS), split))[0]) == READ


def test_touched_rows_of_a_replicated_table_are_those_of_all_shards():
    def loss(table, ids):
        branch = jax.lax.cond(
            ids[0, 0] < 0, lambda: table[5].sum() * ids[0, 0], lambda: table[ids].sum()
        )
        return reads_in_control_flow(index, table, ids), branch

    rows = sharded(jk.touched_rows(loss, True), make_mesh(i=4), (P(), P("i")), P())
    assert rows_in(rows(TABLE, IDS)) == READ


def test_touched_rows_of_a_split_table_are_each_shard_s_own():
    loss = functools.partial(reads_in_control_flow, look_up_in_shards)
    rows = sharded(jk.touched_rows(loss, True), make_mesh(i=4), (P("i"), P()), P("i"))(TABLE, IDS)
    shards = enumerate(np.asarray(rows).reshape(4, -1))
    assert {row + k * ROWS // 4 for k, own in shards for row in rows_in(own)} == READ


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_the_methods_of_a_split_row_sparse(kind):
    def results(table, ids, values):
        grad = jk.RowSparse(ids, values, ROWS)
        merged, half = grad.merge(), table.astype(jnp.bfloat16)
        return merged.ids, merged.values, (grad + 2 * grad).to_dense(), table - grad, half + grad

    args = jax.device_put((TABLE, IDS, TARGETS), NamedSharding(make_mesh(kind, i=4), P("i")))
    expected = jax.jit(results)(TABLE, IDS, TARGETS)
    assert_close(jax.jit(results)(*args), expected)
    assert_close(results(*args), expected)


def test_clipping_refuses_a_replicated_table_s_gradient_that_is_still_split(mesh):
    def clip(grad, table):
        return jk.clip_by_global_norm(1.0, axis_name="i").update(grad, (), table)[0]

    with pytest.raises(ValueError, match="shards may share ids"):
        sharded(clip, mesh, (P("i"), P()), P("i"))(jk.RowSparse([1] * 4, np.ones(4), 3), np.ones(3))


@each_meaning
@pytest.mark.parametrize("table_spec", [P(), P("i")], ids=["replicated", "rows"])
@pytest.mark.parametrize("rows", [ROWS, 10**9])
def test_the_documented_exchange(lazy, table_spec, rows):
    mesh, tx = make_mesh(i=4), jk.lazy_rows(jk.lamb(0.1)) if lazy else jk.lamb(0.1)
    table = jax.ShapeDtypeStruct((rows, WIDTH), "float32", sharding=NamedSharding(mesh, table_spec))
    state = jax.tree.map(lambda x: table if x.ndim == 2 else x, jax.eval_shape(tx.init, table))
    batch = jax.device_put((IDS, TARGETS), NamedSharding(mesh, P("i")))
    compiled = jax.jit(functools.partial(step, tx, index)).lower(table, state, *batch).compile()
    blocks, rest = divmod(exchanged(compiled), 4 * BATCH * WIDTH)
    assert blocks == (1 if table_spec == P() else 5 if lazy else 2)
    assert rest <= 12 * BATCH


@pytest.mark.stock_xla
@pytest.mark.quick_only("float32-None|bfloat16-True")
@pytest.mark.parametrize("catch_up", [None, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@needs_native
def test_on_explicit_axes_rows_step_where_they_lie(dtype, catch_up):
    rows, tx = 4 * 10**6, jk.lazy_rows(jk.lamb(0.1, backend="native"), catch_up=catch_up)

    def look_up(table, ids):
        return table.at[ids].get(out_sharding=P("i")).astype(jnp.float32)

    with jax.set_mesh(make_mesh("Explicit", i=4)):
        table = jax.ShapeDtypeStruct((rows, WIDTH), dtype, sharding=P("i"))
        args = table, jax.eval_shape(tx.init, table), *jax.device_put((IDS, TARGETS), P("i"))
        train = jax.jit(functools.partial(step, tx, look_up), donate_argnums=(0, 1))
        compiled = train.lower(*args).compile()
    assert exchanged(compiled) <= 2 * 4 * BATCH * WIDTH + 12 * BATCH + 256
    assert compiled.memory_analysis().temp_size_in_bytes < rows // 4


def test_padding_id_is_refused_for_a_shard_of_a_table():
    gradient = jk.sparse_value_and_grad(
        lambda t: look_up_in_shards(t, IDS).sum(), True, padding_id=0
    )
    with pytest.raises(ValueError, match="that row of every shard"):
        sharded(gradient, make_mesh(i=4), P("i"), (P(), P("i")))(TABLE)
