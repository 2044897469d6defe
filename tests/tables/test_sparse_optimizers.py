"""Exact and lazy steps on a RowSparse gradient."""

import functools
import re
from pathlib import Path

import chex
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import make_mesh
from hypothesis import given, settings
from jax.sharding import NamedSharding
from support import (
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    densified,
    each_optimizer,
    each_optimizer_on_auto,
    random_tree,
    run,
    update_and_apply,
)

import jaxopt_kernels as jk

ROWS = 7
PARAMS = random_tree(0)
OPTAX = {
    "adam": optax.adam(0.1),
    "adamw": optax.adamw(optax.linear_schedule(0.1, 0.01, 3), weight_decay=0.1),
    "adagrad": optax.adagrad(0.1),
    "clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, 0.9)),
    "partition": optax.partition({"w": optax.adam(0.1), "b": jk.lamb(0.1)}, {"w": "w", "b": "b"}),
    "injected": optax.inject_hyperparams(optax.rmsprop)(0.1),
}
INNER = OPTAX | {name: make(0.1) for name, make in OPTIMIZERS.items()}
each_inner = pytest.mark.parametrize("name", INNER)
batches = st.lists(
    st.lists(st.integers(-1, ROWS), min_size=5, max_size=5) | st.just([]), min_size=1, max_size=3
)


def gradient(ids, seed=1):
    values = np.random.default_rng(seed).normal(size=(len(ids), 3))
    return random_tree(seed) | {"w": jk.RowSparse(ids, values, ROWS)}


@functools.cache
def jitted_step(name, lazy):
    tx = jk.lazy_rows(INNER[name]) if lazy else INNER[name]
    return jax.jit(functools.partial(update_and_apply, tx))


@pytest.mark.quick_only("lamb|centered")
@pytest.mark.parametrize("name", OPTIMIZERS)
@settings(max_examples=10)
@given(batches=batches)
def test_the_exact_step_is_the_dense_step(name, batches):
    step = jitted_step(name, False)
    sparse = dense = PARAMS, INNER[name].init(PARAMS)
    for seed, ids in enumerate(batches, 1):
        sparse = step(gradient(ids, seed), *sparse[::-1])
        dense = step(densified(gradient(ids, seed)), *dense[::-1])
    assert_close(sparse, dense)


@pytest.mark.quick_only("lamb|centered|adam$")
@each_inner
@settings(max_examples=10)
@given(batches=batches)
def test_the_lazy_step_is_the_inner_step_on_the_listed_rows_alone(name, batches):
    tx, params = INNER[name], PARAMS
    state = jk.lazy_rows(tx).init(params)
    for seed, ids in enumerate(batches, 1):
        grads, listed = gradient(ids, seed), np.isin(np.arange(ROWS), ids)

        def tables(function, tree):
            return jax.tree.map(
                lambda x: function(np.asarray(x)) if x.shape == (ROWS, 3) else x, tree
            )

        # Zeroing the other rows takes them out of every sum, and keeps one shape to compile.
        only_listed = functools.partial(tables, lambda x, listed=listed: x * listed[:, None])
        expected = jitted_step(name, False)(*only_listed((densified(grads), state, params)))
        before, after = (params, state), jitted_step(name, True)(grads, state, params)
        assert_close(only_listed(after), only_listed(expected))
        for old, new in zip(*map(jax.tree.leaves, (before, after)), strict=True):
            if old.shape == (ROWS, 3):
                assert_same_bits(np.asarray(new)[~listed], np.asarray(old)[~listed])
        params, state = after


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_unlisted_rows_coast_unless_lazy(self):
        for tx, expected in [(jk.momentum(0.1), -0.19), (jk.lazy_rows(jk.momentum(0.1)), -0.1)]:
            table, step = jnp.zeros(2), self.variant(functools.partial(jk.step, tx))
            state = tx.init(table)
            for row in (0, 1):
                table, state = step(jk.RowSparse([row], [1.0], 2), state, table)
            assert_close(table, [expected, -0.1])


def test_repeated_ids_are_merged_before_the_step():
    tx = jk.lazy_rows(jk.rmsprop(0.1, 0.9, 0))
    assert_close(run(tx, jnp.zeros(2), [jk.RowSparse([1, 1], [1.0, 2], 2)])[0], [0, -0.316228])


def test_padding_alone_moves_no_row():
    tx = jk.lazy_rows(optax.adamw(0.1, weight_decay=0.5))
    assert_same_bits(run(tx, jnp.ones(2), [jk.RowSparse([-1], [1.0], 2)])[0], jnp.ones(2))


def test_a_listed_row_with_a_zero_gradient_is_touched():
    tx = jk.lazy_rows(jk.momentum(0.1, weight_decay=1.0))
    assert_close(run(tx, jnp.ones(2), [jk.RowSparse([1], [0.0], 2)])[0], [1, 0.9])


def test_micro_batches_add_up():
    total = jk.RowSparse([0], [1.0], 3) + jk.RowSparse([0, 2], [2.0, 4], 3)
    assert_close(run(jk.momentum(0.1), jnp.zeros(3), [total])[0], [-0.3, 0, -0.4])


@pytest.mark.quick_only("lamb|adam$|partition")
@each_inner
def test_lazy_rows_skips_for_every_inner_transformation(name):
    tx = jk.lazy_rows(INNER[name])
    params, state = run(tx, PARAMS, [gradient([1, 2])])
    params["w"] = params["w"].at[1].set(-0.0)
    bad = {"w": gradient([1, 3])["w"] * np.nan, "b": params["b"] * np.nan}
    step = jax.jit(functools.partial(jk.step, tx))
    after = step(bad, state, params, skip_update=True)
    for (path, old), new in zip(
        jax.tree.leaves_with_path((params, state)), jax.tree.leaves(after), strict=True
    ):
        assert_same_bits(new, old + 1 if "skip" in jax.tree_util.keystr(path) else old)
    good = gradient([1, 3])
    assert_close(step(good, state, params, skip_update=False), step(good, state, params))


@pytest.mark.quick_only("lamb")
@each_optimizer
@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.lazy_rows], ids=["exact", "lazy"])
def test_a_16_bit_table_with_masters_and_skipping(make, wrap):
    tx, half = wrap(make(0.01, skip_nonfinite=True)), PARAMS["w"].astype(jnp.bfloat16)
    start, signed = PARAMS | {"w": half}, PARAMS | {"w": half.at[3].set(-0.0)}
    good = [gradient([1, 1, 4], seed) for seed in (1, 2)]
    bad = good[0] | {"w": gradient([3, 4, 5])["w"] * np.inf}
    assert_same_bits(run(tx, signed, [bad])[0], signed)
    wide, _ = run(tx, optax.tree.cast(start, jnp.float32), good)
    for step in (jk.step, update_and_apply):
        params, state = run(tx, start, [good[0], bad, good[1]], step)
        assert_close(jk.master_params(state, params), wide, 1e-6)
        assert_same_bits(params["w"], state.master["w"].astype(jnp.bfloat16))


def test_lazy_rows_keeps_each_dtype_and_takes_numpy_state():
    tx = jk.lazy_rows(jk.mixed_precision(optax.adam(0.1)))
    table = PARAMS["w"].astype(jnp.bfloat16)
    before = jax.tree.map(np.asarray, (table, tx.init(table)))
    after = jk.step(tx, gradient([1])["w"], *before[::-1])
    chex.assert_trees_all_equal_shapes_and_dtypes(after, before)


def test_tables_of_one_shape_beside_a_dense_leaf_of_that_shape():
    tx, table = jk.lazy_rows(optax.sgd(1.0, 0.5)), jnp.zeros(2)
    grads = [jk.RowSparse([0], [1.0], 2), jk.RowSparse([1], [2.0], 2), jnp.full(2, 3.0)]
    assert np.array(run(tx, [table] * 3, [grads] * 2)[0]).tolist() == [
        [-2.5, 0],
        [0, -5],
        [-7.5] * 2,
    ]


def test_lazy_rows_inside_a_partition_and_beside_a_frozen_integer():
    grads, inner = [gradient([1, 1, 4])], optax.adam(0.1)
    expected = run(jk.lazy_rows(inner), PARAMS, grads)[0]
    outside = optax.partition({"w": jk.lazy_rows(inner), "b": inner}, {"w": "w", "b": "b"})
    assert_close(run(outside, PARAMS, grads)[0], expected)
    frozen = jk.lazy_rows(optax.masked(inner, {"w": True, "b": True, "n": False}))
    assert_close(run(frozen, PARAMS | {"n": 3}, [grads[0] | {"n": 0}])[0], expected | {"n": 3})


def test_a_ratio_for_each_listed_row():
    tx = jk.lazy_rows(jk.lamb(0.1, eps=1e-12, per_slice_mask=True))
    grad = jk.RowSparse([0, 2, 2], np.ones((3, 1)), 3)
    assert_close(run(tx, jnp.array([[1.0], [5], [100]]), [grad])[0], [[0.9], [5], [90]])


@pytest.mark.slow
@each_optimizer_on_auto
@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.lazy_rows], ids=["exact", "lazy"])
def test_scan_vmap_and_grad(make, wrap):
    grads = [gradient([1, 1, 4]), gradient([-1, 0, 4], 2)]

    def train(lr, scale=1.0):
        tx = wrap(make(lr))

        def step(carry, g):
            return jk.step(tx, g | {"w": scale * g["w"]}, carry[1], carry[0]), None

        stacked = jax.tree.map(lambda *x: jnp.stack(x), *grads)
        return jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), stacked)[0][0]["w"]

    assert_close(
        jax.jit(jax.vmap(train))(jnp.array([0.3, 0.1]))[1],
        run(wrap(make(0.1)), PARAMS, grads)[0]["w"],
    )
    loss = jax.jit(lambda x: jnp.sin(train(0.1 * x, x)).sum())
    assert_close(jax.grad(loss)(1.0), (loss(1.01) - loss(0.99)) / 0.02, 5e-3)


@pytest.mark.stock_xla
@pytest.mark.quick_only("lamb|centered")
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.lazy_rows], ids=["exact", "lazy"])
def test_no_table_sized_gradient_is_formed(name, wrap):
    tx, table = (
        wrap(OPTIMIZERS[name](0.1, weight_decay=0.0)),
        jax.ShapeDtypeStruct((100_000, 64), "float32"),
    )

    def step(table, state, ids, skip):
        _, grad = jk.sparse_value_and_grad(lambda t: jnp.sin(t[ids]).sum(), True)(table)
        return update_and_apply(tx, grad, state, table, skip_update=skip)

    args = table, jax.eval_shape(tx.init, table), np.arange(64), False
    memory = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.5 * 4 * table.size


@pytest.mark.parametrize("tx", [jk.lamb(0.1), jk.lazy_rows(optax.adam(0.1))], ids=["exact", "lazy"])
def test_a_gradient_for_another_table(tx):
    for values, rows in [(np.ones((1, 2)), ROWS), (np.ones((1, 3)), ROWS + 1), (np.ones(1), ROWS)]:
        grads = PARAMS | {"w": jk.RowSparse([0], values, rows)}
        with pytest.raises(ValueError, match=rf"grads\['w'\].*num_rows={rows}.*\(7, 3\)"):
            tx.update(grads, tx.init(PARAMS), PARAMS)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (optax.MultiSteps(optax.adam(0.1), 2), "MultiSteps.*Add the micro-batches"),
        (optax.chain(optax.MultiSteps(optax.adam(0.1), 2)), "MultiSteps"),
        (optax.adafactor(0.1), "factored"),
        (optax.sm3(0.1), "factored"),
        (
            optax.masked(optax.adam(0.1), lambda p: jax.tree.map(lambda x: len(x) == ROWS, p)),
            "by path",
        ),
    ],
)
def test_what_lazy_rows_refuses(inner, message):
    with pytest.raises(ValueError, match=message):
        run(jk.lazy_rows(inner), PARAMS, [gradient([1])])


def test_wrong_calls_of_lazy_rows():
    tx = jk.lazy_rows(optax.adam(0.1))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(gradient([1]), tx.init(PARAMS))
    with pytest.raises(
        ValueError, match=r"\['w'\] has shape \(9, 3\), but these params need \(7, 3\)"
    ):
        tx.update(gradient([1]), tx.init(PARAMS | {"w": jnp.ones((9, 3))}), PARAMS)


@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 1)])
def test_state_by_row_is_gathered_with_its_rows(shape):
    def count_visits(grads, visits, params):
        return grads, visits + (grads != 0).any(1).reshape(-1, *shape[1:])

    tx = jk.lazy_rows(
        optax.GradientTransformation(lambda p: jnp.zeros((len(p), *shape[1:])), count_visits)
    )
    _, visits = run(tx, PARAMS["w"], [gradient(ids)["w"] for ids in ([1, 1, 4], [4, 6, -1])])
    assert visits.ravel().tolist() == [0, 1, 0, 0, 2, 0, 1]


def test_an_optimizer_that_never_sees_the_flag_is_skipped_too():
    inner = jk.lamb(0.1)
    deaf = optax.GradientTransformation(inner.init, lambda g, s, p: inner.update(g, s, p))
    step = jax.jit(functools.partial(jk.step, jk.lazy_rows(deaf)))
    state, one = inner.init(PARAMS), jnp.int32(1)
    after = step(gradient([1]), state, PARAMS, skip_update=True)
    assert_same_bits(after, (PARAMS, state._replace(skipped=one, consecutive_skips=one)))


def test_apply_every_is_refused_on_a_table_and_works_beside_one():
    def step(labels):
        groups = {"every": optax.apply_every(2), "sgd": optax.sgd(1.0)}
        tx = jk.lazy_rows(optax.partition(groups, labels))
        return jk.step(tx, gradient([0]), tx.init(PARAMS), PARAMS)[0]

    assert_same_bits(step({"w": "sgd", "b": "every"})["b"], PARAMS["b"])
    with pytest.raises(ValueError, match=r"apply_every on a table.*Add the micro-batches"):
        step({"w": "every", "b": "sgd"})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(jk.adamw(1e-3, weight_decay=0.0), optax.adam(1e-3)), (jk.adagrad(0.01), optax.adagrad(0.01))],
    ids=["adam", "adagrad"],
)
def test_1000_small_steps_on_a_bfloat16_table(ours, theirs):
    def trained(tx, dtype):
        table, grad = jnp.ones((3, 2), dtype), jk.RowSparse([1], jnp.ones((1, 2), dtype), 3)
        run = table, tx.init(table)
        table, state = jax.lax.fori_loop(0, 1000, lambda _, x: jk.step(tx, grad, *x[::-1]), run)
        return np.float32(
            table if tx is bare or dtype == "float32" else jk.master_params(state, table)
        )

    bare = jk.lazy_rows(theirs)
    expected = trained(bare, "float32")
    for tx in (
        jk.lazy_rows(ours),
        jk.mixed_precision(bare),
        jk.lazy_rows(jk.mixed_precision(theirs)),
    ):
        assert_close(trained(tx, "bfloat16") - 1, expected - 1, 1e-4)
    with pytest.raises(TypeError, match="mixed_precision"):
        trained(bare, "bfloat16")


@pytest.mark.parametrize(
    "inner",
    [optax.novograd(0.1), optax.apply_if_finite(optax.adam(0.1), 1)],
    ids=["novograd", "apply_if_finite"],
)
def test_a_16_bit_table_under_a_transformation_that_branches(inner):
    def trained(tx, dtype):
        grad = jk.RowSparse([1], jnp.ones((1, 2), dtype), 3)
        table, state = run(jk.lazy_rows(tx), jnp.ones((3, 2), dtype), [grad] * 2, jk.step)
        return jk.master_params(state, table) if tx is not inner else np.float32(table)

    expected = trained(inner, "float32")
    assert_close(trained(jk.mixed_precision(inner), "bfloat16"), expected)
    try:
        bare = trained(inner, "bfloat16")
    except (TypeError, ValueError) as error:
        assert "mixed_precision" in str(error)
    else:
        assert_close(bare, expected, 2**-7)


WRAPPERS = {
    "mixed": jk.mixed_precision,
    "skip": jk.skip_together,
    "skip_mixed": lambda tx: jk.skip_together(jk.mixed_precision(tx)),
    "mixed_skip_lazy": lambda tx: jk.mixed_precision(jk.skip_together(jk.lazy_rows(tx))),
    "lazy_skip_mixed": lambda tx: jk.lazy_rows(jk.skip_together(jk.mixed_precision(tx))),
}


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_jitted_init_splits_a_wrapper_s_state_as_the_params(wrap, kind):
    mesh, specs = make_mesh(kind, i=2), {"rows": jax.P("i"), "columns": jax.P(None, "i")}
    params = {
        name: jax.device_put(np.ones((4, 4), dtype), NamedSharding(mesh, specs[name]))
        for name, dtype in [("rows", jnp.bfloat16), ("columns", jnp.float32)]
    }
    tx = wrap(optax.chain(optax.scale_by_rss(0.1), optax.lion(1e-4)))
    state = jax.jit(tx.init)(params)
    assert_same_bits(state, tx.init(params))
    arrays = [(path[-1].key, x) for path, x in jax.tree.leaves_with_path(state) if x.ndim]
    assert len(arrays) >= 4
    for name, x in arrays:
        assert x.sharding.is_equivalent_to(params[name].sharding, 2)


@pytest.mark.parametrize("wrap", [jk.mixed_precision, jk.skip_together])
def test_a_wrapper_leaves_factored_state_as_it_is_split(wrap):
    inner = optax.scale_by_factored_rms(min_dim_size_to_factor=2)
    with jax.set_mesh(make_mesh("Explicit", i=2)):
        param = jax.device_put(np.ones((4, 4)), jax.P("i"))
        ours, theirs = jax.jit(wrap(inner).init)(param).inner_state, jax.jit(inner.init)(param)
    assert [x.sharding.is_fully_replicated for x in ours] == [
        x.sharding.is_fully_replicated for x in theirs
    ]


@pytest.mark.slow
def test_the_manual_s_micro_batches_are_summed_in_float32():
    page = (Path(__file__).parents[2] / "docs/sparse.md").read_text(encoding="utf-8")
    names = {"jax": jax, "jnp": jnp, "jk": jk}
    exec(re.search(r"def is_sparse.*?\n\n\n(?=@jax)", page, re.S)[0], names)
    values = [jnp.full(1, x, jnp.bfloat16) for x in (1, *[2**-8] * 15)]
    parts = [{"dense": x, "table": jk.RowSparse([0], x, 1)} for x in values]
    mean = jax.tree.map(names["mean"], *parts, is_leaf=names["is_sparse"])
    tx, params = jk.momentum(1.0, 0.0), dict.fromkeys(mean, jnp.zeros(1, jnp.bfloat16))
    params, state = jk.step(tx, mean, tx.init(params), params)
    for master in jk.master_params(state, params).values():
        assert master[0] == pytest.approx(-0.066162, abs=1e-6)
