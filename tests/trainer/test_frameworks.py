"""Models of flax and equinox, with scanned layers, a table and this library's batch norm."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import assert_follows, trained
from support import assert_close

import jaxopt_kernels as jk

ROWS = 8192
DATA = [(np.random.default_rng(k).integers(30, size=8), np.arange(8.0) / 8) for k in range(4)]


def error(x, targets):
    return ((x.mean(-1) - targets) ** 2).mean()


def of_linen():
    from flax import linen as nn

    from jaxopt_kernels.interop.linen import BatchNorm

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return jnp.tanh(nn.Dense(4, use_bias=False)(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            stack = nn.scan(
                Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )
            return stack()(BatchNorm(use_running_average=False)(nn.Embed(ROWS, 4)(ids)), None)[0]

    def loss(params, stats, ids, targets):
        x, stats = Model().apply({"params": params, **stats}, ids, mutable="batch_stats")
        return error(x, targets), stats

    variables = jax.jit(Model().init)(jax.random.key(0), DATA[0][0])
    return loss, variables.pop("params"), variables


def of_nnx():
    from flax import nnx

    from jaxopt_kernels.interop.nnx import BatchNorm

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.table, self.norm = nnx.Embed(ROWS, 4, rngs=rngs), BatchNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(0.25, rngs=rngs)
            make = nnx.vmap(lambda key: nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(key)))
            self.stack = make(jax.random.split(rngs(), 3))

        def __call__(self, ids):
            scan = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)
            return scan(self.dropout(self.norm(self.table(ids))), self.stack)

    graph, params, rest = nnx.split(Model(nnx.Rngs(0)), nnx.Param, ...)

    def loss(params, rest, ids, targets):
        model = nnx.merge(graph, params, rest, copy=True)
        return error(model(ids), targets), nnx.state(model, nnx.Not(nnx.Param))

    return loss, params, rest


def of_equinox():
    import equinox as eqx

    from jaxopt_kernels.interop.equinox import BatchNorm

    class Model(eqx.Module):
        table: eqx.nn.Embedding
        norm: BatchNorm
        stack: eqx.nn.Linear

        def __init__(self, key):
            self.table, self.norm = (
                eqx.nn.Embedding(ROWS, 4, key=key),
                BatchNorm(4, "batch", mode="batch"),
            )
            make = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, use_bias=False, key=key))
            self.stack = make(jax.random.split(key, 3))

        def __call__(self, id, state):
            x, state = self.norm(self.table(id), state)
            return jax.lax.scan(lambda x, layer: (jnp.tanh(layer(x)), None), x, self.stack)[
                0
            ], state

    model, state = eqx.nn.make_with_state(Model)(jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def loss(params, state, ids, targets):
        batched = jax.vmap(eqx.combine(params, rest), (0, None), (0, None), axis_name="batch")
        x, state = batched(ids, state)
        return error(x, targets), state

    return loss, params, state


@pytest.mark.parametrize("build", [of_linen, of_nnx, of_equinox])
def test_a_model_trains_as_under_optax(build, taken):
    (loss, first, model_state), tx = build(), optax.sgd(0.1, 0.9)
    trainer = jk.trainer(loss, jk.momentum(0.1), has_state=True, tables="auto")
    run = trained(trainer, trainer.init(first, model_state), DATA)
    assert (
        list(taken.values()) == [True] and (jax.tree.leaves(run.opt_state.row_steps)[0] < 4).any()
    )

    params, state, gradient = first, tx.init(first), jax.jit(jax.grad(loss, has_aux=True))
    for batch in DATA:
        grads, model_state = gradient(params, model_state, *batch)
        params, state = jk.step(tx, grads, state, params)
    assert_follows(*map(jax.tree.leaves, (trainer.params(run), params, first)))
    floats = [
        [x for x in jax.tree.leaves(s) if x.dtype == jnp.float32]
        for s in (run.model_state, model_state)
    ]
    assert_close(*floats, 1e-4)

    run, (value, _) = trainer.evaluate(
        trainer.with_params(run, params), loss, run.model_state, *DATA[0]
    )
    assert_close(value, loss(params, model_state, *DATA[0])[0], 1e-4)
