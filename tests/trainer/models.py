"""Small losses, and the plain loop that a trainer must follow."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from support import assert_close, minus

ROWS, WIDTH, LAYERS = 40, 4, 3
TABLES = {"head": False, "stack": False, "table": True}
SIX_BYTES = {"master_weights": False, "state_dtype": jnp.bfloat16}


def start(dtype=jnp.float32, rows=ROWS):
    rng = np.random.default_rng(0)
    shapes = {"head": (WIDTH,), "stack": (LAYERS, WIDTH, WIDTH), "table": (rows, WIDTH)}
    return {name: jnp.asarray(rng.normal(size=s) / 2, dtype) for name, s in shapes.items()}


def through(stack, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w) + x, None), x, stack)[0]


def scores(params, ids):
    return jnp.float32(through(params["stack"], params["table"][ids]) @ params["head"])


def loss(params, ids, targets):
    return ((scores(params, ids) - targets) ** 2).mean()


def exact_gradient(stack, x):
    """Its gradient is x, in any order of arithmetic."""
    return jax.lax.scan(
        lambda total, own: (total + jnp.float32(own[0] * own[1]).sum(), None), 0.0, (stack, x)
    )[0]


def batches(count, size=8, rows=ROWS):
    """As NumPy brings them. The last rows are never looked up."""
    rng = np.random.default_rng(1)
    return [(rng.integers(rows - 5, size=size), rng.normal(size=size)) for _ in range(count)]


def plain(loss, tx, params, batches):
    @jax.jit
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params


def trained(trainer, run, batches):
    for batch in batches:
        run, _ = trainer.step(run, *batch)
    return run


def assert_follows(params, expected, first, tolerance=2e-4):
    assert_close(minus(params, first), minus(expected, first), tolerance)


def compiled_step(trainer, params, *batch):
    run = jax.eval_shape(trainer.init, params)
    return jax.jit(trainer.step, donate_argnums=0).lower(run, *batch).compile()


def copied(tree):
    return jax.tree.map(jnp.copy, tree)
