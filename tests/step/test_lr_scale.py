"""A rate for each leaf."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    assert_same_bits,
    each_backend,
    each_optimizer,
    each_road,
    random_tree,
    run,
)

import jaxopt_kernels as jk

PARAMS = random_tree(0)
GRADS = [random_tree(seed) for seed in (1, 2)]
SCHEDULE = optax.linear_schedule(0.2, 0.1, 2)


@pytest.mark.quick_only("lamb|centered")
@each_optimizer
@each_road
def test_a_leaf_steps_as_if_its_rate_were_scaled(make, step):
    params, _ = run(make(SCHEDULE, lr_scale={"w": 0.25, "b": 1}), PARAMS, GRADS, step)
    slow, _ = run(make(lambda t: 0.25 * SCHEDULE(t)), PARAMS, GRADS, step)
    assert_close(params["w"], slow["w"])
    assert_close(params["b"], run(make(SCHEDULE), PARAMS, GRADS, step)[0]["b"])


@each_backend
@each_road
@pytest.mark.parametrize("factory", [jk.momentum, jk.lamb])
@pytest.mark.parametrize(
    "options",
    [{}, {"master_weights": False, "state_dtype": "bfloat16"}],
)
def test_at_zero_a_leaf_keeps_its_bits_and_its_state_advances(factory, backend, step, options):
    start = [jnp.array([-0.0, 1, 2], dtype) for dtype in ("float32", "bfloat16")]
    grads = [jnp.array([-1, np.nan, 1], x.dtype) for x in start]
    _, state = run(factory(0.1, **options), start, [start])
    tx = factory(0.1, weight_decay=0.5, lr_scale=0, backend=backend, **options)
    params, after = jax.jit(step, static_argnums=0)(tx, grads, state, start)
    assert_same_bits((params, after.master), (start, state.master))
    assert after[4][0][2] != state[4][0][2]


def test_every_form_of_the_scales_gives_the_same():
    expected = run(jk.adamw(0.05), PARAMS, GRADS)[0]
    forms = [
        0.5,
        np.float32(0.5),
        jnp.array(0.5),
        {"w": 0.5, "b": 0.5},
        lambda p: dict.fromkeys(p, 0.5),
    ]
    for scales in forms:
        assert_close(run(jk.adamw(0.1, lr_scale=scales), PARAMS, GRADS)[0], expected)
    static = optax.inject_hyperparams(jk.adamw, "lr_scale")(0.1, lr_scale=forms[-1])
    assert_close(run(static, PARAMS, GRADS)[0], expected)


@each_backend
@each_road
def test_a_scale_may_be_traced(backend, step):
    @jax.jit
    def moved(scale):
        tx, params = jk.momentum(1.0, lr_scale=[scale, 1], backend=backend), [-0.0, -0.0]
        return step(tx, [-1.0, -1.0], tx.init(params), params)[0]

    assert_same_bits([moved(0.0), moved(0.5)], [list(np.float32([x, 1])) for x in (-0.0, 0.5)])
