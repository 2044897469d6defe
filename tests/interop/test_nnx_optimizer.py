"""`nnx.Optimizer`, and the annotations that flax puts on a model's arrays."""

import functools

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from devices import make_mesh
from flax import linen, nnx
from support import assert_same_bits, each_road

import jaxopt_kernels as jk

each_transformation = pytest.mark.parametrize(
    "tx", [jk.lamb(0.1), jk.mixed_precision(optax.adam(0.1))], ids=["lamb", "mixed_precision"]
)


def build(tx, **options):
    dtypes = jnp.bfloat16, jnp.float32
    layers = [nnx.Linear(4, 4, param_dtype=x, rngs=nnx.Rngs(0), **options) for x in dtypes]
    model = nnx.Sequential(*layers)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit
def train(model, optimizer):
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))


@each_transformation
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_restore_from_the_abstract_state(tx, kind, tmp_path):
    split = {"kernel_metadata": {"out_sharding": (None, "i")}}
    mesh = make_mesh(kind, i=2)

    def placed(x):
        return x.update(sharding=jax.NamedSharding(mesh, x.sharding.spec))

    with jax.set_mesh(mesh), ocp.StandardCheckpointer() as checkpointer:
        trained = build(tx, **split)
        train(*trained)
        checkpointer.save(tmp_path / "1", nnx.state(trained))
        checkpointer.wait_until_finished()
        graph, abstract = nnx.split(nnx.eval_shape(lambda: build(tx, **split)))
        resumed = nnx.merge(
            graph, checkpointer.restore(tmp_path / "1", jax.tree.map(placed, abstract))
        )
        master = resumed[1].opt_state.master["layers"][0]["kernel"][...]
        assert master.sharding.spec == jax.P(None, "i")
        train(*trained)
        train(*resumed)
    assert_same_bits(nnx.state(resumed), nnx.state(trained))


def test_a_real_state_is_the_same_with_and_without_a_mesh():
    def state():
        return nnx.state(build(jk.lamb(0.1))[1])

    plain = state()
    with jax.set_mesh(make_mesh(i=2)):
        others = state(), jax.jit(state)(), jax.tree.map(jnp.zeros_like, nnx.eval_shape(state))
    assert plain["opt_state"]["master"]["layers"][1]["bias"].get_value() is None
    assert {jax.tree.structure(x) for x in others} == {jax.tree.structure(plain)}


class Normalized(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("of", [..., nnx.Param], ids=["everything", "params"])
@pytest.mark.parametrize("form", [lambda x: x, nnx.as_pure], ids=["variables", "pure"])
def test_masks_and_scales_made_from_the_model_s_state(of, form):
    model = Normalized()
    state = form(nnx.state(model, nnx.Param if form is nnx.as_pure else of))
    matrices = jax.tree.map(lambda x: x.ndim > 1, state)
    scales = jax.tree.map(lambda x: 1 / x.ndim, state)
    options = {"weight_decay": 3.0, "weight_decay_mask": matrices, "rowwise_mask": matrices}
    optimizer = nnx.Optimizer(
        model, jk.adagrad(0.5, 0.0, 0.0, lr_scale=scales, **options), wrt=nnx.Param
    )
    train(model, optimizer)
    assert (model.linear.kernel[0, 0], model.norm.scale[0]) == (0.75, 0.5)
    squares = optimizer.opt_state.sum_of_squares
    assert (squares["linear"]["kernel"][0], squares["norm"]["scale"][0]) == (16, 1)


def test_a_mask_that_lacks_a_variable_is_refused():
    model = Normalized()
    mask = jax.tree.map(lambda _: True, nnx.state(model, nnx.PathContains("norm")))
    with pytest.raises(ValueError, match=r"\['linear'\]\['bias'\] has no value in weight_decay_m"):
        train(model, nnx.Optimizer(model, jk.adamw(0.1, weight_decay_mask=mask), wrt=nnx.Param))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("annotation", [("i", None), jax.P("i", None)], ids=["tuple", "spec"])
def test_state_by_row_takes_the_annotation_of_the_rows(kind, annotation):
    tx = jk.adagrad(0.5, 0.0, 0.0, rowwise_mask=True)
    with jax.set_mesh(make_mesh(kind, i=2)):
        model = nnx.Dict(table=nnx.Param(jnp.ones((4, 2)), out_sharding=annotation))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        train(model, optimizer)
        assert (model["table"][...] == 0.5).all()
        assert optimizer.opt_state.sum_of_squares["table"][...].sharding.spec == jax.P("i")

        params = nnx.state(model)
        state = jk.step(tx, params, tx.init(params), params)[1]
    assert jax.tree.structure(state) == jax.tree.structure(jax.eval_shape(tx.init, params))


@each_road
def test_state_by_row_under_linen_s_partitioning(mesh, step):
    tx = jk.adagrad(0.5, 0.0, 0.0, rowwise_mask=True)
    params = {"table": linen.Partitioned(jnp.ones((4, 2)), ("i", None))}
    shardings = linen.get_sharding((params, jax.eval_shape(tx.init, params)), mesh)
    state = jax.jit(tx.init, out_shardings=shardings[1])(params)
    params, state = jax.jit(lambda p, s: step(tx, p, s, p), out_shardings=shardings)(params, state)
    assert (params["table"].value == 0.5).all()
    assert state.sum_of_squares["table"].names == ("i",)


CATCHING_UP = jk.lazy_rows(jk.momentum(0.5, 0.5), catch_up={"table": True, "bias": False})


@pytest.mark.parametrize(
    "tx",
    [CATCHING_UP, optax.masked(CATCHING_UP, {"table": True, "bias": False})],
    ids=["bare", "masked"],
)
def test_catching_up_under_linen_s_partitioning(mesh, tx):
    box = functools.partial(linen.Partitioned, names=("i", None))
    params = {"table": box(jnp.zeros((100, 2))), "bias": box(jnp.zeros((2, 2)))}
    shardings = linen.get_sharding((params, jax.eval_shape(tx.init, params)), mesh)

    @functools.partial(jax.jit, out_shardings=shardings)
    def step(params, state, row):
        grads = params | {"table": box(jk.RowSparse(row[None], jnp.ones((1, 2)), 100))}
        params, state = jk.step(tx, grads, state, params)
        return jk.catch_up(CATCHING_UP, state, params)

    state = jax.jit(tx.init, out_shardings=shardings[1])(params)
    for row in (7, 8):
        params, state = step(params, state, row)
    assert params["table"].value[7, 0] == -0.75


def test_catching_up_in_an_annotated_nnx_model(mesh):
    def build():
        shapes = {"table": (100, 2), "bias": (2, 2)}
        model = nnx.Dict(
            {k: nnx.Param(jnp.zeros(s), out_sharding=("i", None)) for k, s in shapes.items()}
        )
        tables = jax.tree.map(lambda x: len(x) == 100, nnx.state(model))
        tx = jk.lazy_rows(jk.momentum(0.5), catch_up=tables)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    with jax.set_mesh(mesh):
        model, optimizer = build()
        train(model, optimizer)
        nnx.eval_shape(build)
    assert (model["table"][...] == -0.5).all()
