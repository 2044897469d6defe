"""`nnx.Optimizer` under a mesh, for a model in which only some leaves have a master."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from devices import make_mesh
from flax import nnx, serialization
from support import assert_same_bits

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


def test_checkpoints_are_the_same_with_and_without_a_mesh(tmp_path):
    plain = nnx.state(build(jk.lamb(0.1))[1])
    with jax.set_mesh(make_mesh(i=2)):
        meshed = nnx.state(build(jk.lamb(0.1))[1])
    packed = [serialization.to_bytes(nnx.to_pure_dict(x)) for x in (plain, meshed)]
    assert packed[0] == packed[1]
    assert_same_bits(*(serialization.from_bytes(nnx.to_pure_dict(meshed), x) for x in packed))
    with ocp.StandardCheckpointer() as checkpointer:
        for name, saved, target in [("a", plain, meshed), ("b", meshed, plain)]:
            checkpointer.save(tmp_path / name, saved)
            checkpointer.wait_until_finished()
            assert_same_bits(checkpointer.restore(tmp_path / name, target), target)


@pytest.mark.parametrize(
    "tx",
    [
        jk.lamb(0.1),
        jk.mixed_precision(optax.adam(0.1)),
        jk.lazy_rows(jk.adamw(0.1), catch_up=True),
        jk.mixed_precision(jk.lazy_rows(jk.adamw(0.1), catch_up=True)),
    ],
)
def test_a_state_made_from_variables_keeps_its_structure(tx):
    def step(state, params):
        if isinstance(optax.tree.get(state, "row_steps"), nnx.State):
            params, state = jk.catch_up(tx, state, params)
        return jk.step(tx, params, state, params)[1]

    with jax.set_mesh(make_mesh(i=2)):
        params = nnx.state(build(tx)[0], nnx.Param)
        state = tx.init(params)
        assert jax.tree.structure(jax.eval_shape(step, state, params)) == jax.tree.structure(state)
