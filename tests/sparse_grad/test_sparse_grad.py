"""sparse_value_and_grad gives what jax.value_and_grad gives, or says why it cannot."""

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support import assert_close, densified

import jaxopt_kernels as jk

ROWS = 41
TABLE = jnp.cos(jnp.arange(ROWS * 3.0)).reshape(ROWS, 3)
IDS = jnp.array([[4, 0, 4], [9, -1, 2]])


@jax.custom_jvp
def steep_rows(table, ids):
    return table[ids]


steep_rows.defjvp(lambda primals, dots: (steep_rows(*primals), 3 * dots[0][primals[1]]))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


def recurrent(t, ids, cell=lambda h, x: jnp.tanh(h + x)):
    return lax.scan(lambda h, i: (cell(h, t[i]), h), jnp.zeros((3, 3)), ids)[0]


def branching(t, i):
    return lax.cond(i[0] > 5, lambda: t[i].sum() * t[1], lambda: t[i[0]])


LOOKUPS = {
    "index": lambda t, i: t[i],
    "numpy_ids": lambda t, i: t[np.array([3, 3, -2])],
    "uint8_ids": lambda t, i: t[abs(i).astype(jnp.uint8)],
    "last_row": lambda t, i: t[-1],
    "traced_scalar": lambda t, i: t[i[1, 1]],
    "slice": lambda t, i: t[2:5],
    "strided_slice": lambda t, i: t[1:9:3, 1:],
    "dynamic_slice": lambda t, i: lax.dynamic_slice(t, (i[1, 0] + 40, 1), (2, 2)),
    "windows": lambda t, i: jax.vmap(lambda k: lax.dynamic_slice_in_dim(t, k, 2))(i[1] * 9),
    "columns": lambda t, i: t[i, 1:],
    "elements": lambda t, i: t[i[0], jnp.array([2, 0, 1])],
    "take": lambda t, i: jnp.take(t, i, axis=0),
    "take_clip": lambda t, i: jnp.take(t, i * 9, axis=0, mode="clip"),
    "take_fill": lambda t, i: jnp.take(t, i * 9, axis=0, fill_value=0),
    "take_wrap": lambda t, i: jnp.take(t, i * 9, axis=0, mode="wrap"),
    "out_of_range": lambda t, i: t[i * 9],
    "take_along_axis": lambda t, i: jnp.take_along_axis(t, i, axis=0),
    "cast_first": lambda t, i: t.astype(jnp.float16)[i[1]].astype(jnp.float32),
    "several": lambda t, i: t[i[0]] * t[i[1]] + t[:3],
    "empty": lambda t, i: t[i[:0]],
    "unused": lambda t, i: jnp.ones(2),
    "stop_gradient": lambda t, i: t[i[0]] @ lax.stop_gradient(t).T,
    "jit": jax.jit(lambda t, i: jax.jit(lambda t: t[i])(t) * t[0, 0]),
    "vmap": lambda t, i: jax.vmap(jax.vmap(lambda k: t[k]))(i),
    "scan": recurrent,
    "scan_of_checkpoint": lambda t, i: lax.map(jax.checkpoint(lambda k: jnp.cos(t[k])), i),
    "nested_scan": lambda t, i: lax.map(lambda row: lax.map(lambda k: t[k], row), i),
    "carried": lambda t, i: lax.fori_loop(0, 2, lambda k, c: (c[0], c[1] * c[0][i[k]]), (t, t[:3]))[
        1
    ],
    "cond_true": lambda t, i: branching(t, i[1]),
    "cond_false": lambda t, i: branching(t, i[0]),
    "cond_in_scan": lambda t, i: lax.map(lambda k: branching(t, k), i),
    "vmap_in_cond": lambda t, i: lax.cond(
        i[0, 0] > 0, jax.vmap(lambda k: t[k]), lambda k: t[:2], i[1, :2]
    ),
    "scan_in_switch": lambda t, i: lax.switch(
        i[0, 0], [lambda: t[:3] * 0, lambda: recurrent(t, i)]
    ),
    "checkpoint": jax.checkpoint(lambda t, i: jnp.cos(t[i])),
    "custom_jvp": steep_rows,
    "custom_vjp": lambda t, i: reversed_gradient(jax.nn.softplus(t[i])),
}


@pytest.mark.quick_only("jit-|eager-(index|slice)")
@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_equals_jax_grad_with_only_the_rows_used(name, wrap):
    def loss(params, ids):
        return jnp.sin(params["scale"] * LOOKUPS[name](params["table"], ids)).sum()

    params, mask = {"table": TABLE, "scale": 0.5}, {"table": True, "scale": False}
    value, grads = wrap(jk.sparse_value_and_grad(loss, mask))(params, IDS)
    expected = jax.jit(jax.value_and_grad(loss))(params, IDS)
    assert_close((value, densified(grads)), expected)
    assert grads["table"].ids.size < ROWS / 2
    touched = np.flatnonzero(np.abs(expected[1]["table"]).sum(1))
    assert set(grads["table"].ids.tolist()) - {-1, ROWS} == set(touched)


def test_no_table_sized_value_is_computed():
    def loss(table):
        return sum(
            LOOKUPS[name](table, IDS).sum() for name in ("take", "cond_in_scan", "checkpoint")
        )

    def shapes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (x.aval.shape for x in equation.outvars)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from shapes(inner)

    assert TABLE.shape not in shapes(
        jax.make_jaxpr(jk.sparse_value_and_grad(loss, True))(TABLE).jaxpr
    )


def test_several_tables_with_aux_keywords_and_padding():
    params = {"a": TABLE, "b": TABLE[:, 0], "c": TABLE.reshape(ROWS, 1, 3), "dense": TABLE}

    def loss(params, *, ids):
        return sum(p[ids].sum() for p in params.values()), {"norm": optax.tree.norm(params)}

    def touched(padding_id):
        mask = lambda params: {key: key != "dense" for key in params}  # noqa: E731
        function = jk.sparse_value_and_grad(loss, mask, has_aux=True, padding_id=padding_id)
        value, grads = function(params, ids=jnp.array([0, 4]))
        assert_close(value, loss(params, ids=jnp.array([0, 4])))
        assert grads["dense"].sum() == 6
        return [[i for i in grads[key].ids.tolist() if 0 <= i < ROWS] for key in "abc"]

    assert touched(0) == [[4]] * 3
    assert touched({"a": 0, "b": 4, "c": None, "dense": None}) == [[4], [0], [0, 4]]


@pytest.mark.slow
def test_under_vmap_and_grad_and_in_bfloat16():
    def loss(table, ids, scale=1.0):
        return jnp.sin(scale * table[ids].astype(jnp.float32)).sum()

    sparse = jk.sparse_value_and_grad(loss, True)
    each = jax.vmap(lambda ids: sparse(TABLE, ids)[1].to_dense())(IDS)
    assert_close(each, jax.vmap(lambda ids: jax.grad(loss)(TABLE, ids))(IDS))
    second = jax.grad(lambda s: jk.global_norm(sparse(TABLE, IDS, s)[1]))(0.5)
    assert_close(second, jax.grad(lambda s: jk.global_norm(jax.grad(loss)(TABLE, IDS, s)))(0.5))
    assert sparse(TABLE.astype(jnp.bfloat16), IDS)[1].dtype == jnp.bfloat16


def penalty(t):
    return (t**2).sum()


COLUMNS = jnp.zeros((ROWS, 1), int)
DENSE_USES = {
    "t[0] @ t.T": lambda t: t[0] @ t.T,
    "(t**2).sum()": lambda t: t[0] + jax.jit(penalty)(t),
    "jnp.linalg.norm(t)": lambda t: jnp.linalg.norm(t),
    "lax.cond(i[0] > 5": lambda t: jax.vmap(lambda k: branching(t, k))(IDS),
    "t[:, 0]": lambda t: t[:, 0],
    "jnp.take_along_axis(t, COLUMNS": lambda t: jnp.take_along_axis(t, COLUMNS, 1),
    "t[:, IDS]": lambda t: t[:, IDS],
    "(2 * t)[IDS]": lambda t: (2 * t)[IDS],
    "lax.map(jnp.sin, t)": lambda t: lax.map(jnp.sin, t),
    "t.mean()": lambda t: lax.map(
        lambda i: lax.cond(i > 0, lambda: t.mean(), lambda: t[i, 0]), IDS[0]
    ),
    "c[0] + c[0]": lambda t: lax.fori_loop(0, 2, lambda _, c: (c[0] + c[0],), (t,))[0][IDS],
}


@pytest.mark.parametrize("source", DENSE_USES)
def test_a_dense_use_raises_with_the_path_and_the_line(source):
    function = jk.sparse_value_and_grad(lambda p: DENSE_USES[source](p["emb"]).sum(), True)
    with pytest.raises(
        ValueError, match=r"(?s)params\['emb'\].*test_sparse_grad.py:\d+.*untie"
    ) as error:
        function({"emb": TABLE})
    assert source in str(error.value)


@pytest.mark.parametrize(
    ("mask", "padding_id", "message"),
    [
        (False, None, "marks no leaf"),
        (True, None, r"params\['scale'\], a scalar"),
        ({"other": True}, None, "sparse_mask must have the structure"),
        ({"table": True, "scale": False}, ROWS, "padding_id.*from 0 to 40"),
        ({"table": True, "scale": False}, [0], "padding_id must be an int, or"),
    ],
)
def test_bad_arguments(mask, padding_id, message):
    function = jk.sparse_value_and_grad(lambda p: p["table"][0, 0], mask, padding_id=padding_id)
    with pytest.raises(ValueError, match=message):
        function({"table": TABLE, "scale": 1.0})


def by_name(name):
    return lambda params: jax.tree.map_with_path(lambda path, _: name in str(path), params)


def check_model(loss, params, mask):
    value, grads = jax.jit(jk.sparse_value_and_grad(loss, mask))(params)
    assert_close((value, densified(grads)), jax.value_and_grad(loss)(params))
    tx = optax.adagrad(0.1)
    lazy, _ = jk.step(jk.lazy_rows(tx), grads, tx.init(params), params)
    assert_close(lazy, jk.step(tx, densified(grads), tx.init(params), params)[0])


@pytest.mark.slow
def test_flax_linen():
    model = flax.linen.Sequential([flax.linen.Embed(ROWS, 3), flax.linen.Dense(2)])
    params = model.init(jax.random.key(0), IDS)
    check_model(lambda p: jnp.sin(model.apply(p, IDS)).sum(), params, by_name("embedding"))


def test_tied_weights_in_a_library_layer_name_the_users_line():
    layer = flax.linen.Embed(ROWS, 3)

    def loss(params):
        return layer.apply(params, jnp.ones(3), method="attend").sum()

    with pytest.raises(ValueError, match='method="attend"'):
        jk.sparse_value_and_grad(loss, True)(layer.init(jax.random.key(0), IDS))


def test_equinox():
    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.Embedding(ROWS, 3, key=key), eqx.nn.Linear(3, 2, key=key)])
    mask = eqx.tree_at(lambda m: m.layers[0].weight, jax.tree.map(lambda _: False, model), True)
    check_model(lambda m: jnp.sin(jax.vmap(m)(IDS[0])).sum(), model, mask)


def nnx_model():
    from flax import nnx

    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Embed(ROWS, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))


def test_flax_nnx_returns_its_state_through_aux():
    from flax import nnx

    graph, params, rest = nnx.split(nnx_model(), nnx.Param, ...)

    def loss(params):
        model = nnx.merge(graph, params, rest, copy=True)
        return jnp.sin(model(IDS)).sum(), nnx.state(model, nnx.BatchStat)

    value, grads = jk.sparse_value_and_grad(loss, by_name("embedding"), has_aux=True)(params)
    assert_close((value, densified(grads)), jax.value_and_grad(loss, has_aux=True)(params))
    assert jk.global_norm(value[1]["layers"][1]["mean"]) > 0
    check_model(
        lambda p: loss(p)[0] + loss(p)[1]["layers"][1]["var"].sum(), params, by_name("embedding")
    )


def test_a_module_that_changes_itself_raises_rather_than_lose_the_change():
    function = jk.sparse_value_and_grad(
        lambda model: jnp.sin(model(IDS)).sum(), by_name("embedding")
    )
    model = nnx_model()
    with pytest.raises(ValueError, match=r"changed .*mean.*has_aux"):
        function(model)
    model.eval()
    assert_close(function(model)[0], jnp.sin(model(IDS)).sum())


def test_padding_holds_zeros_even_where_its_gradient_is_infinite():
    function = jk.sparse_value_and_grad(
        lambda t: jnp.sqrt(t[IDS[0] // 4]).sum(), True, padding_id=0
    )
    assert function(jnp.array([0.0, 1, 4]))[1].values.tolist() == [0.5, 0, 0.5]


def test_a_table_of_one_row():
    layer = flax.linen.Embed(1, 3)
    params = layer.init(jax.random.key(0), IDS)
    check_model(lambda p: jnp.sin(layer.apply(p, 0 * IDS)).sum(), params, True)


def test_stacked_tables_raise_rather_than_outgrow_the_dense_gradient():
    function = jk.sparse_value_and_grad(lambda t: t[np.arange(3)[None], IDS].sum(), True)
    with pytest.raises(ValueError, match="end to end"):
        function(jnp.stack([TABLE] * 3))


def test_a_model_that_holds_more_than_parameters():
    model = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    with pytest.raises(TypeError, match=r"params.activation.*eqx.partition"):
        jk.sparse_value_and_grad(lambda m: m(jnp.ones(2)).sum(), True)(model)
