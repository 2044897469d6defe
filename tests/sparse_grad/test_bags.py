"""`embedding_bag`, and its factored gradient."""

import functools

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from jax.test_util import check_grads
from support import NATIVE, assert_close, assert_same_bits, each_backend, each_road, minus

import jaxopt_kernels as jk

pytestmark = pytest.mark.kernels
ROWS, WIDTH = 12, 5
_rng = np.random.default_rng(0)
TABLE = jnp.asarray(_rng.normal(size=(ROWS, WIDTH)), jnp.float32)
IDS = np.array([[3, 0, 3, -1], [-1, -1, -1, -1], [10, 4, 0, 7]])
SEGMENTS = np.array([[2, 0, 2, 0], [1, 1, 1, 1], [0, 3, -9, -1]])
WEIGHTS = jnp.asarray(_rng.normal(size=IDS.shape), jnp.float32)
FORMS = {"rectangular": {}, "ragged": {"segment_ids": SEGMENTS, "num_segments": 4}}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def by_matrix(table, ids, segment_ids=None, num_segments=None, weights=None, combiner="sum"):
    """The same as a product with a matrix of bags by rows."""
    ids = np.asarray(ids)
    if segment_ids is None:
        segment_ids, num_segments = np.indices(ids.shape)[0], len(ids)
    in_bag = np.ravel(segment_ids)[:, None] == np.arange(num_segments)
    in_row = np.float32(ids.reshape(-1, 1) == np.arange(len(table)))
    sizes = (in_bag.T @ in_row).sum(1, keepdims=True) if combiner == "mean" else 1
    weighted = in_row if weights is None else in_row * weights.reshape(-1, 1)
    return jnp.tensordot(in_bag.T @ weighted / np.maximum(sizes, 1), table, 1)


def loss_of(pool, **options):
    return lambda params: jnp.sin(pool(params[0], IDS, weights=params[1], **options)).sum()


def gradient(table=TABLE, ids=IDS, weights=WEIGHTS):
    def loss(table):
        return jnp.sin(jk.embedding_bag(table, ids, weights=weights)).sum()

    return jk.sparse_value_and_grad(loss, True)(table)[1]


@each_backend
@each_form
@pytest.mark.parametrize("combiner", ["sum", "mean"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_values_and_gradients(backend, form, combiner, weights):
    params, options = (TABLE, weights), {"combiner": combiner, **form}
    ours, expected = (
        loss_of(jk.embedding_bag, backend=backend, **options),
        loss_of(by_matrix, **options),
    )

    @jax.jit
    def results(params):
        value, (table, weights) = jk.sparse_value_and_grad(ours, (True, False))(params)
        return jax.value_and_grad(ours)(params), (value, (table.to_dense(), weights))

    assert_close(results(params), (jax.jit(jax.value_and_grad(expected))(params),) * 2)
    pooled = jk.embedding_bag(TABLE, IDS, weights=weights, backend=backend, **options)
    assert_close(pooled, by_matrix(TABLE, IDS, weights=weights, **options))
    assert (pooled[1] == 0).all()


@functools.cache
def ragged_program(width):
    def run(table, ids, segments, weights):
        def loss(table):
            return jk.embedding_bag(table, ids, segments, 6, weights=weights, backend=NATIVE)

        grad = jk.sparse_value_and_grad(lambda t: (loss(t) ** 2).sum() / 2, True)(table)[1]
        tx = jk.lazy_rows(jk.momentum(1.0, 0.0, backend=NATIVE))
        return loss(table), jk.step(tx, grad, tx.init(table), table)[0]

    return jax.jit(run)


@pytest.mark.parametrize("width", [1, 83])  # 64 + 16 + 3 columns take each loop of the kernel.
@given(st.lists(st.tuples(st.integers(-3, ROWS + 2), st.integers(-1, 7)), min_size=20, max_size=20))
def test_any_ids_in_any_bags(width, pairs):
    table = np.float32(np.random.default_rng(1).normal(size=(ROWS, width)))
    (ids, segments), weights = np.array(pairs).T, np.linspace(-1, 1, 20, dtype=np.float32)
    pooled, stepped = ragged_program(width)(table, ids, segments, weights)
    matrix = np.asarray(by_matrix(np.eye(ROWS), ids, segments, 6, weights))
    spoiled = np.isin(np.arange(6), segments[(ids < -1) | (ids >= ROWS)])
    expected = np.where(spoiled[:, None], np.nan, matrix @ table)
    np.testing.assert_allclose(pooled, expected, atol=1e-5)
    reached = np.isin(np.arange(ROWS), ids[np.isin(segments, np.flatnonzero(spoiled))])
    expected = np.where(reached[:, None], np.nan, table - matrix.T @ matrix @ table)
    np.testing.assert_allclose(stepped, expected, atol=1e-4)
    idle = ~matrix.any(0)
    assert_same_bits(np.asarray(stepped)[idle], table[idle])


@pytest.mark.quick_only("native")
@each_backend
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_table_sums_in_float32(backend, dtype):
    table, ids = jnp.ones((2, 3), dtype), np.zeros((1, 3000), int)
    pool = functools.partial(jk.embedding_bag, ids=ids, backend=backend)
    assert_same_bits(pool(table, combiner="mean"), table[:1])
    grad = jk.sparse_value_and_grad(lambda t: pool(t).sum(), True)(table)[1]
    assert grad.dtype == dtype and grad.merge().values[0].tolist() == [3000] * 3
    assert jax.grad(lambda t: pool(t).sum())(table)[0, 0] == dtype(3000)


@pytest.mark.quick_only("native")
@each_backend
def test_padding_hides_a_nan_in_a_weight_a_row_or_a_cotangent(backend):
    table, weights = TABLE.at[-1].set(np.nan), jnp.where(IDS < 0, np.nan, WEIGHTS)

    def loss(params):  # Its derivative at the empty bag is not finite.
        pooled = jk.embedding_bag(params[0], IDS, weights=params[1], backend=backend)
        return jnp.sqrt((pooled**2).sum(1)).sum()

    value, grads = jk.sparse_value_and_grad(loss, (True, False))((table, weights))
    assert jk.all_finite((value, grads, grads[0].values, jax.grad(loss)((table, weights))))
    tx = jk.lazy_rows(jk.adamw(0.1, skip_nonfinite=True, backend=backend))
    assert jk.step(tx, grads[0], tx.init(TABLE), TABLE)[1].count == 1


@pytest.mark.quick_only("native")
@each_backend
def test_other_shapes(backend):
    pool = functools.partial(jk.embedding_bag, backend=backend)
    assert_close(pool(TABLE[:, 0], IDS), by_matrix(TABLE[:, 0], IDS))
    cube = TABLE[:, :4].reshape(ROWS, 2, 2)
    assert_close(pool(cube, IDS.reshape(3, 2, 2)).sum(1), by_matrix(cube, IDS))
    assert_close(pool(TABLE, IDS[0]), by_matrix(TABLE, IDS)[0])
    for shape in [(0, 3), (3, 0)]:
        ids = np.zeros(shape, int)
        assert_same_bits(pool(TABLE, ids, combiner="mean"), jnp.zeros((shape[0], WIDTH)))
        assert not gradient(ids=ids, weights=None).to_dense().any()
    assert pool(TABLE, [], []).shape == (0, WIDTH)
    assert_same_bits(pool(TABLE, [], [], 2), jnp.zeros((2, WIDTH)))


def test_input_as_users_bring_it():
    expected = jk.embedding_bag(TABLE, jnp.array([[1, 2]]), weights=jnp.array([[2.0, 3.0]]))
    for ids in ([[1, 2]], np.array([[1, 2]], np.int64), np.uint8([[1, 2]])):
        assert_same_bits(jk.embedding_bag(np.float64(TABLE), ids, weights=[[2, 3]]), expected)
    segments = np.array([0, 0, -(2**32)])
    assert_same_bits(
        jk.embedding_bag(TABLE.tolist(), [1, 2, 3], segments, 1, weights=[2, 3, 4]), expected
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64, np.int8])
@pytest.mark.parametrize("count", [None, 300])
def test_segment_ids_of_any_integer_dtype(dtype, count):
    pooled = jk.embedding_bag(TABLE, [1, 2], np.array([1, 0], dtype), count)
    assert_same_bits(pooled[:2], TABLE[np.array([2, 1])])
    assert len(pooled) == (count or 2) and not pooled[2:].any()


def test_an_id_that_counts_from_one_is_refused():
    with pytest.raises(ValueError, match=f"holds {ROWS}, which is outside"):
        jk.embedding_bag(TABLE, [[1, ROWS]])


@each_backend
@pytest.mark.parametrize("segments", [None, [[0, 0], [1, 1], [2, 2]]], ids=FORMS)
@pytest.mark.parametrize("combiner", ["sum", "mean"])
def test_a_traced_id_outside_the_table_makes_its_bag_nan(backend, segments, combiner):
    def pooled(table, ids):
        return jk.embedding_bag(table, ids, segments, combiner=combiner, backend=backend)

    table, jitted = TABLE[:4], jax.jit(pooled)
    for outside in (9, 4, -2):
        result = jitted(table, np.array([[0, 1], [2, outside], [3, -1]]))
        assert np.isnan(result[1]).all()
        assert_close(result[::2], by_matrix(table, [[0, 1], [3, -1]], combiner=combiner))


@each_backend
@each_road
def test_a_bag_with_an_id_outside_the_table_has_its_step_skipped(backend, step):
    tx = jk.lazy_rows(jk.momentum(0.1, skip_nonfinite=True, backend=backend))
    train = jax.jit(lambda ids: step(tx, gradient(ids=ids), tx.init(TABLE), TABLE)[0])
    assert (train(IDS) != TABLE).any()
    assert_same_bits(train(np.where(IDS == 10, ROWS, IDS)), TABLE)


@pytest.mark.parametrize("segments", [[0, 2], np.array([0, 2**32]), np.uint64([0, 2**63])])
def test_a_known_segment_id_past_the_last_bag_is_refused(segments):
    with pytest.raises(ValueError, match=f"holds {segments[1]}, but num_segments is 2.*larger"):
        jax.jit(lambda ids: jk.embedding_bag(TABLE, ids, segments, 2))(np.array([1, 2]))


@pytest.mark.slow
@each_form
def test_float64_and_further_derivatives(x64, form):
    params = TABLE.astype(float), WEIGHTS.astype(float)
    loss = loss_of(jk.embedding_bag, combiner="mean", **form)
    check_grads(jax.jit(loss), (params,), order=2)
    sparse = jk.sparse_value_and_grad(loss, (True, False))(params)[1][0]
    assert_close(sparse.to_dense(), jax.grad(loss)(params)[0], 1e-14)


@each_form
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap(form, axes):
    def pooled_and_gradient(table, weights):
        value, grad = jax.value_and_grad(loss_of(jk.embedding_bag, **form))((table, weights))
        sparse = jk.sparse_value_and_grad(loss_of(jk.embedding_bag, **form), (True, False))
        return value, grad, sparse((table, weights))[1][0].to_dense()

    pairs = zip((TABLE, WEIGHTS), axes, strict=True)
    args = [x if axis is None else jnp.stack([x, 2 * x]) for x, axis in pairs]
    second = [x if axis is None else x[1] for x, axis in zip(args, axes, strict=True)]
    batched = jax.jit(jax.vmap(pooled_and_gradient, axes))(*args)
    assert_close(jax.tree.map(lambda x: x[1], batched), jax.jit(pooled_and_gradient)(*second))


def one_bag(table, ids):
    return jnp.sin(jk.embedding_bag(table, ids)).sum()


LOSSES = {
    "vmap": lambda t: jax.vmap(one_bag, (None, 0))(t, IDS).sum(),
    "ragged vmap": lambda t: jnp.sin(
        jax.vmap(lambda i, s: jk.embedding_bag(t, i, s, 4))(IDS, SEGMENTS)
    ).sum(),
    "scan": lambda t: jax.lax.map(functools.partial(one_bag, t), IDS).sum(),
    "cond": lambda t: jax.lax.cond(t[0, 0] > 0, one_bag, lambda t, i: t[1].sum(), t, IDS),
    "checkpoint": lambda t: jax.checkpoint(jax.jit(one_bag))(t, IDS),
    "cast": lambda t: one_bag(t.astype(jnp.bfloat16), IDS[:, 1:2]).astype(jnp.float32),
    "with look-ups": lambda t: (
        one_bag(t, IDS) * t[IDS[2]].sum() * loss_of(jk.embedding_bag)((t, WEIGHTS))
    ),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_bags_anywhere_in_a_loss(loss):
    grad = jax.jit(jk.sparse_value_and_grad(loss, True))(TABLE)[1]
    assert_close(
        grad.to_dense(), jax.jit(jax.grad(loss))(TABLE), 1e-2 if loss is LOSSES["cast"] else 5e-6
    )
    assert ROWS - 1 not in grad.ids


def test_the_gradient_has_every_operation_of_a_row_sparse():
    grad = gradient()
    plain = jk.RowSparse(grad.ids, grad.values, ROWS)
    assert isinstance(grad, jk.RowSparse) and grad.values.shape == (IDS.size, WIDTH)
    assert (grad.shape, grad.dtype, grad.num_rows) == (plain.shape, plain.dtype, ROWS)
    assert repr(grad) == repr(plain)

    def doubled(x):
        return 2 * x if jnp.issubdtype(x.dtype, jnp.floating) else x

    def results(g):
        stack = jax.tree.map(lambda x: jnp.stack([x, x]), g)
        joined = jax.tree.map(lambda x: jnp.concatenate([x, x]), g)
        forms = g + g, g - plain / 2, plain + -g * 3, sum([g, g]), stack, joined, g.merge(size=6)
        forms += jax.tree.map(doubled, g), jax.tree.map(jnp.zeros_like, g)
        clipped = jk.clip_by_global_norm(0.1).update(g, ())[0]
        merged = g.merge()
        return [x.to_dense() for x in (*forms, clipped)], merged.ids, merged.values, TABLE - g

    assert_close(jax.jit(results)(grad), jax.jit(results)(plain))
    assert_close(jk.global_norm(grad), jk.global_norm(plain))
    with pytest.raises(TypeError, match="key<fry>"):
        jax.tree.map(lambda x: 2 * x, grad)
    with pytest.raises(TypeError, match="lost its ids"):
        jax.tree.map(jnp.ones_like, grad).to_dense()


OPTIMIZERS = {
    "by row": lambda **o: jk.lazy_rows(jk.adagrad(0.1, rowwise_mask=True, **o)),
    "clipped": lambda **o: jk.lazy_rows(jk.lamb(0.1, max_grad_norm=0.5, skip_nonfinite=True, **o)),
    "catching up": lambda **o: jk.lazy_rows(jk.adamw(0.1, **o), catch_up=True),
    "exact": lambda **o: jk.rmsprop(0.1, **o),
    "optax": lambda **_: jk.skip_together(jk.mixed_precision(jk.lazy_rows(optax.adam(0.1)))),
}


@pytest.mark.quick_only("native|auto")
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@each_backend
@each_road
def test_an_optimizer_takes_it_as_it_takes_the_rows(make, backend, step):
    def stepped(tx, grad):
        table, state = jax.jit(functools.partial(step, tx))(grad, tx.init(TABLE), TABLE)
        return minus(table, TABLE), state

    grad = gradient()
    expected = stepped(make(backend="xla"), jk.RowSparse(grad.ids, grad.values, ROWS))
    assert_close(stepped(make(backend=backend), grad), expected, 2e-5)


@pytest.mark.stock_xla
@pytest.mark.skipif(NATIVE != "native", reason="XLA writes the looked-up rows")
def test_a_step_never_writes_a_row_for_each_id():
    tx = jk.lazy_rows(jk.adagrad(0.1, rowwise_mask=True, max_grad_norm=1.0, backend="native"))

    def step(table, state, ids, weights):
        return jk.step(tx, gradient(table, ids, weights), state, table)

    table, ids = jax.ShapeDtypeStruct((100_000, 64), "float32"), np.zeros((256, 100), np.int32)
    args = table, jax.eval_shape(tx.init, table), ids, np.float32(ids)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < ids.size * 64 * 4 / 8


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((TABLE, WEIGHTS), {}, TypeError, "ids must be integers.*astype"),
        ((IDS, TABLE), {}, TypeError, r"The order is embedding_bag\(table, ids\)"),
        ((1.0, IDS), {}, ValueError, "scalar"),
        ((TABLE, [[ROWS + 1]]), {}, ValueError, "outside a table of 12"),
        ((TABLE, 3), {}, ValueError, "last axis of ids is the bag"),
        ((TABLE, IDS), {"num_segments": 3}, ValueError, "num_segments must be None"),
        ((TABLE, IDS), {"weights": WEIGHTS[0]}, ValueError, r"weights has shape \(4,\).*broadcast"),
        ((TABLE, IDS, [0, 1, 2]), {}, ValueError, r"segment_ids has shape \(3,\).*repeat"),
        ((TABLE, IDS, WEIGHTS), {}, TypeError, "segment_ids must be integers"),
        ((TABLE, IDS), {"combiner": "max"}, ValueError, "'sum' or 'mean'"),
        ((TABLE * 1j, IDS), {"backend": "native"}, RuntimeError, "complex"),
    ],
)
def test_bad_input(args, options, error, message):
    with pytest.raises(error, match=message):
        jk.embedding_bag(*args, **options)


def test_what_tracing_cannot_do():
    with pytest.raises(ValueError, match="cannot be left out"):
        jax.jit(jk.embedding_bag)(TABLE, IDS, SEGMENTS)
    with pytest.raises(NotImplementedError, match="pool by hand"):
        jax.grad(lambda weights: jk.global_norm(gradient(weights=weights)))(WEIGHTS)
