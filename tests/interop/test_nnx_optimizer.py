"""`nnx.Optimizer` under a mesh, for a model in which only some leaves have a master."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from devices import make_mesh
from flax import nnx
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


def test_a_real_state_is_the_same_with_and_without_a_mesh():
    def state():
        return nnx.state(build(jk.lamb(0.1))[1])

    plain = state()
    with jax.set_mesh(make_mesh(i=2)):
        others = state(), jax.jit(state)(), jax.tree.map(jnp.zeros_like, nnx.eval_shape(state))
    assert plain["opt_state"]["master"]["layers"][1]["bias"].get_value() is None
    assert {jax.tree.structure(x) for x in others} == {jax.tree.structure(plain)}
