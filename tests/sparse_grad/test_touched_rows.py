"""touched_rows lists every row that is read, or says why it cannot."""

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from support import assert_close, each_backend, each_road, minus
from test_sparse_grad import IDS, LOOKUPS, ROWS, TABLE

import jaxopt_kernels as jk

frozen = lax.stop_gradient


def listed(fun, *args, **options):
    return np.asarray(jax.jit(jk.touched_rows(fun, True, **options))(TABLE, *args))


def rows_in(ids):
    return set(np.asarray(ids).tolist()) - {-1}


def rows_read(fun, *args):
    """The rows whose values can be seen in the result."""
    fun, table = jax.jit(fun), np.asarray(TABLE)
    spoiled = (np.where(np.arange(ROWS)[:, None] == row, np.nan, table) for row in range(ROWS))
    return {row for row, x in enumerate(spoiled) if np.isnan(fun(x, *args)).any()}


def embedding(t, i):
    return jax.vmap(eqx.nn.Embedding(weight=t))(i[1])


READS = LOOKUPS | {
    "bags": lambda t, i: jk.embedding_bag(t, i),
    "ragged_bags": lambda t, i: jk.embedding_bag(t, i[1], i[0] - 1, 4),
    "bags_weighted_by_rows": lambda t, i: jk.embedding_bag(t, i, weights=t[7:9]),
    "linen": lambda t, i: flax.linen.Embed(ROWS, 3).apply({"params": {"embedding": t}}, i),
    "equinox": embedding,
    "before_the_first_row": lambda t, i: t[i - 45],
    "huge_ids": lambda t, i: t[i[0].astype(jnp.uint32) + np.uint32(2**31)],
    "named": lambda t, i: checkpoint_name(t, "table")[i],
    "offset": lambda t, i: (jnp.ones((ROWS, 3)) + t)[i],
    "straight_through": lambda t, i: (t + frozen(jnp.round(t * 8) / 8 - t))[i],
    "table_from_cond": lambda t, i: lax.cond(i[0, 0] > 0, lambda: t, lambda: jnp.ones_like(t))[i],
    "ids_in_a_carry": lambda t, i: lax.scan(lambda k, _: (k + 3, t[k]), i[0], length=2)[1],
    "ids_from_a_scan": lambda t, i: t[lax.scan(lambda k, j: (k + j, t[j]), 0, i[0])[0]],
    "ids_from_a_cond": lambda t, i: t[
        lax.cond(i[0, 0] > 0, lambda: (7, t[1]), lambda: (8, t[2]))[0]
    ],
    "unused_product": lambda t, i: jax.jit(lambda: (t[i], t @ t[0]))()[0],
    "unused_carry": lambda t, i: lax.scan(
        lambda c, k: ((c[0] + t[k], c[1] + t[k + 1]), None), (t[0], t[0]), i[0]
    )[0][0],
}


@pytest.mark.quick_only("^(?!numpy|uint8|strided|columns|nested|cond_false|vmap_in|scan_of|take_w)")
@pytest.mark.parametrize("name", READS)
def test_it_lists_what_is_read_with_or_without_a_gradient(name):
    def loss(table, ids):
        return jnp.sin(READS[name](table, ids)).sum()

    ids = listed(loss, IDS)
    assert rows_in(ids) == rows_read(loss, IDS)
    assert rows_in(listed(lambda t, i: (0.0, READS[name](frozen(t), i)), IDS)) == rows_in(ids)
    if name not in ("stop_gradient", "custom_jvp", "table_from_cond"):
        gradient = jax.eval_shape(lambda: jk.sparse_value_and_grad(loss, True)(TABLE, IDS)[1].ids)
        assert len(ids) == gradient.size


@pytest.mark.parametrize("padding_id", [None, 0, -1])
def test_the_padding_row_is_read(padding_id):
    ids = listed(lambda t, i: t[i].sum(), IDS, padding_id=padding_id)
    assert ids.tolist() == [4, 0, 4, 9, ROWS - 1, 2]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_table_that_is_also_a_further_argument(wrap):
    rows = jk.touched_rows(lambda table, target: (table[1] * target[2]).sum(), True)
    assert wrap(lambda table: rows(table, table))(TABLE).tolist() == [1, 2]
    assert wrap(lambda table: rows(table, 2 * table))(TABLE).tolist() == [1]


WHOLE = {
    "norm": lambda t: jnp.linalg.norm(t),
    "column": lambda t: t[:, 0],
    "columns": lambda t: t[:, IDS[0] // 2],
    "returned": lambda t: t.astype(jnp.bfloat16),
    "transposed": lambda t: t.T[:, IDS],
    "centred": lambda t: (t - t.mean(0, keepdims=True))[IDS],
    "scanned": lambda t: lax.map(jnp.sum, t),
    "stacked": lambda t: lax.map(lambda _: t, IDS)[0, 1],
    "while": lambda t: lax.while_loop(lambda x: x < 3, lambda x: x + abs(t[x.astype(int), 0]), 0.0),
    "nearest": lambda t: t[jnp.argmax(t @ t[3])],
}


@pytest.mark.parametrize("read", WHOLE.values(), ids=WHOLE)
def test_any_other_read_lists_every_row(read):
    assert listed(lambda t: (t[IDS].sum(), read(t))).tolist() == list(range(ROWS))


@jax.custom_vjp
def rows_with_neighbours(table, ids):
    return table[ids]


rows_with_neighbours.defvjp(
    lambda table, ids: (table[ids], (table, ids)),
    lambda kept, g: (jnp.zeros_like(kept[0]).at[kept[1] + 1].add(g * kept[0][kept[1] + 2]), None),
)


@pytest.mark.parametrize("each", [lambda f, ids: f(ids), lambda f, ids: jax.vmap(f)(ids), lax.map])
def test_a_derivative_rule_that_chooses_its_own_rows(each):
    def loss(table, ids):
        return each(lambda i: rows_with_neighbours(table, i), ids).sum(), table[30]

    assert rows_in(listed(loss, jnp.array([10, 20]))) == {10, 11, 12, 20, 21, 22, 30}


def row_of(x):
    return jnp.int32(abs(x) * 40) % ROWS


def shifted(carry, row):
    return (carry[1], carry[2], row_of(row[0])), None


def through_a_ref(table):
    ref = jax.new_ref(jnp.int32(0))
    ref[...] = row_of(table[0, 0])
    return ref[...]


DEPENDENT = {
    "b[row_of(a[IDS, 0])]": lambda a, b: b[row_of(a[IDS, 0])],
    "jnp.take(b, row_of(": lambda a, b: jnp.take(b, row_of(a[IDS, 0]), axis=0),
    "jk.embedding_bag(b, row_of(": lambda a, b: jk.embedding_bag(b, row_of(a[IDS, 0])),
    "b[jnp.argmax(a[:, 0])]": lambda a, b: b[jnp.argmax(a[:, 0])],
    "b[lax.cond(a[0, 0] > 0": lambda a, b: b[lax.cond(a[0, 0] > 0, lambda: 1, lambda: 2)],
    "b[row_of(a[0, 0])], ": lambda a, b: lax.cond(True, lambda: b[row_of(a[0, 0])], lambda: b[0]),
    "(row_of(x[0]), b[k])": lambda a, b: lax.scan(lambda k, x: (row_of(x[0]), b[k]), 0, a[:3])[1],
    "b[lax.scan(shifted": lambda a, b: b[lax.scan(shifted, (0, 0, 0), a[:3])[0][0]],
    "b[through_a_ref(a)]": lambda a, b: b[through_a_ref(a)],
}


@pytest.mark.parametrize("source", DEPENDENT)
def test_ids_that_depend_on_a_table_are_refused(source):
    def loss(params):
        return DEPENDENT[source](params["a"], params["b"]).sum()

    params = {"a": TABLE, "b": TABLE}
    message = r"(?s)in params\['b'\] depend on .* params\['a'\].*test_touched_rows.py:\d+.*own"
    with pytest.raises(ValueError, match=message) as error:
        jax.eval_shape(jk.touched_rows(loss, True), params)
    assert source in str(error.value)
    rows = jax.jit(jk.touched_rows(loss, {"a": False, "b": True}))(params)
    assert rows_in(rows["b"]) == rows_read(lambda b: loss(params | {"b": b}))


def test_a_branch_that_a_table_chooses_lists_the_rows_of_all():
    def loss(table, ids):
        return lax.cond(table[30, 0] > 0, lambda: table[ids].sum(), lambda: table[20].sum())

    assert rows_in(listed(loss, IDS[0])) == {0, 4, 20, 30}


def test_it_runs_none_of_the_loss_s_prints():
    def loss(table):
        jax.debug.callback(calls.append, IDS)
        jax.debug.callback(calls.append, table[30])
        return table[IDS[0]].sum()

    calls = []
    assert rows_in(listed(loss)) == {0, 4, 30}
    jax.effects_barrier()
    assert not calls


@pytest.mark.parametrize("name", ["scan", "cond_true"])
def test_eager_calls_compile_control_flow_once(caplog, name):
    rows = jk.touched_rows(jax.jit(READS[name]), True)
    with jax.log_compiles():
        first = rows(TABLE, IDS)
        caplog.clear()
        assert rows_in(rows(TABLE, IDS)) == rows_in(first) == rows_in(listed(READS[name], IDS))
        assert caplog.text.count("Compiling") == 1  # That of `listed`.


BATCHES = np.random.default_rng(0).integers(0, ROWS + 4, (12, 3))


def dense_run(optimizer, loss):
    def step(run, ids):
        grad = jax.grad(loss)(run[0], ids).at[0].set(0)
        return jk.step(optimizer, grad, run[1], run[0]), None

    return lax.scan(step, (TABLE, optimizer.init(TABLE)), BATCHES)[0][0]


def choose_ids(table, ids):
    return row_of(table[ids, 0])


def loss_with(table, ids, chosen):
    """Reads a target without a gradient, the padding row, and the last row for ids past it."""
    target = frozen(table[(ids + 7) % ROWS]) + table[:1]
    return jnp.sin(table[ids] * target + table[chosen]).sum()


@each_backend
@each_road
def test_catching_up_in_two_stages_gives_the_dense_run(backend, step):
    optimizer = jk.momentum(0.05, weight_decay=0.1, backend=backend)
    tx = jk.lazy_rows(optimizer, catch_up=True)

    @jax.jit(donate_argnums=(0, 1))
    def train_step(table, state, ids):
        table, state = jk.catch_up(tx, state, table, jk.touched_rows(choose_ids, True)(table, ids))
        chosen = choose_ids(table, ids)
        rows = jk.touched_rows(loss_with, True, padding_id=0)(table, ids, chosen)
        table, state = jk.catch_up(tx, state, table, rows)
        _, grad = jk.sparse_value_and_grad(loss_with, True, padding_id=0)(table, ids, chosen)
        return step(tx, grad, state, table)

    table, state = TABLE.copy(), tx.init(TABLE)
    for ids in BATCHES:
        table, state = train_step(table, state, ids)
    expected = dense_run(optimizer, lambda t, ids: loss_with(t, ids, choose_ids(t, ids)))
    table, _ = jax.jit(lambda: jk.catch_up(tx, state, table))()
    assert_close(minus(table, TABLE), minus(expected, TABLE), 1e-4)
