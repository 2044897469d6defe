"""An optimizer that has only its equations gets all the rest. Lion serves as the example."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest
from devices import make_mesh
from jax.sharding import NamedSharding
from support import assert_close, assert_same_bits, densified, each_road, minus, random_tree, run

import jaxopt_kernels as jk
from jaxopt_kernels._src.base.arguments import BELOW_ONE, number
from jaxopt_kernels._src.base.pytrees import pytree
from jaxopt_kernels._src.engine.optimizer import Optimizer
from jaxopt_kernels._src.engine.options import Options
from jaxopt_kernels._src.engine.rule import Rule, Slot


class LionState(NamedTuple):
    count: jax.Array
    skipped: jax.Array
    consecutive_skips: jax.Array
    master: optax.Params
    mu: optax.Params


@pytree
class Lion(Rule):
    name = "lion"
    state_type = LionState

    b1: float
    b2: float

    def slots(self):
        return {"mu": Slot(lambda leaf: self.b2 * leaf.slots["mu"] + (1 - self.b2) * leaf.grad)}

    def change(self, leaf):
        share = self.b1 / self.b2  # m has advanced by b2, and the step looks ahead by b1.
        heading = share * leaf.slots["mu"] + (1 - share) * leaf.grad
        return -leaf.lr * leaf.plus_decay(jnp.sign(heading))


def lion(
    learning_rate,
    b1=0.9,
    b2=0.99,
    *,
    weight_decay=1e-3,
    weight_decay_mask=None,
    skip_nonfinite=False,
    master_weights=True,
    master_dtype=None,
    state_dtype=None,
    stochastic_rounding=True,
    seed=0,
    axis_name=None,
    backend="auto",
    max_grad_norm=None,
    lr_scale=None,
):
    options = Options.among(locals())
    rule = Lion(number("b1", b1, BELOW_ONE), number("b2", b2, BELOW_ONE))
    return Optimizer(rule, options).transformation()


GRADS = [random_tree(seed) for seed in (1, 2, 3)]


@each_road
def test_it_takes_optax_steps(step):
    params, rate = random_tree(0), optax.linear_schedule(0.1, 0.01, 3)
    ours = run(lion(rate, max_grad_norm=1.0), params, GRADS, step)[0]
    theirs = run(optax.chain(optax.clip_by_global_norm(1.0), optax.lion(rate)), params, GRADS)[0]
    assert_close(minus(ours, params), minus(theirs, params))


@each_road
def test_its_masters_keep_steps_that_16_bits_would_lose(step):
    params = random_tree(0, jnp.bfloat16)
    wide = optax.tree.cast(params, jnp.float32)
    after, state = run(lion(1e-4), params, GRADS, step)
    expected = run(optax.lion(1e-4), wide, GRADS)[0]
    assert_close(minus(jk.master_params(state, after), wide), minus(expected, wide), 2e-3)


@each_road
def test_it_takes_sparse_gradients_densely_or_lazily(step):
    table = random_tree(0)["w"]
    grads = [jk.RowSparse([1, 4, 1], x["w"][:3], 7) for x in GRADS]
    expected = run(optax.lion(0.1), table, densified(grads))[0]
    assert_close(run(lion(0.1), table, grads, step)[0], expected)
    lazy, listed = run(jk.lazy_rows(lion(0.1)), table, grads, step)[0], jnp.array([1, 4])
    assert_close(lazy[listed], expected[listed])
    assert_same_bits(jnp.delete(lazy, listed, 0), jnp.delete(table, listed, 0))


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_its_state_and_step_are_sharded_as_the_params_are(kind):
    split = NamedSharding(make_mesh(kind, i=2), jax.P("i"))
    params, grads = (random_tree(seed)["w"][:6] for seed in (0, 1))
    tx, placed = lion(0.1), jax.device_put(params, split)
    step = jax.jit(functools.partial(jk.step, tx))
    after, state = step(jax.device_put(grads, split), jax.jit(tx.init)(placed), placed)
    assert all(x.sharding.is_equivalent_to(split, 2) for x in (after, state.mu))
    assert_close(after, run(optax.lion(0.1), params, [grads])[0])


def test_it_says_what_it_lacks():
    with pytest.raises(RuntimeError, match=r"backend='native' cannot run lion.* no kernel"):
        run(lion(0.1, backend="native"), random_tree(0), GRADS)
    with pytest.raises(TypeError, match="cannot catch up through lion"):
        jk.lazy_rows(lion(0.1), catch_up=True)
