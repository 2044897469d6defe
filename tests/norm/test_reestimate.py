import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from support import LAYER_BACKENDS, assert_close, assert_same_bits

import jaxopt_kernels as jk

# The batches' means differ, and so do their sizes.
X = np.float32(
    np.random.default_rng(0).normal(size=(12, 2)) * [1, 1e-3] + np.arange(12)[:, None] * [1, 1e-3]
)
BATCHES = np.split(X, [2, 9])
STALE = jk.BatchNormStats(jnp.array([50.0, -3]), jnp.array([9.0, 1e4]))


def update(stats, x, **options):
    return jk.batch_norm(x, None, None, stats, training=True, **options)[1]


def assert_those_of(stats, x):
    np.testing.assert_allclose(list(stats), [np.float64(x).mean(0), np.float64(x).var(0)], 1e-5)


@pytest.mark.parametrize("backend", LAYER_BACKENDS)
@pytest.mark.parametrize("rate", [0.01, 1.0])
def test_the_result_is_the_mean_and_variance_of_all_the_data(rate, backend):
    step = jax.jit(lambda stats, x: update(stats, x, update_rate=rate, backend=backend))
    stats = jk.reestimate_batch_norm(step, STALE, iter(BATCHES))
    assert isinstance(stats, jk.BatchNormStats)
    assert_those_of(stats, X)


def test_a_frozen_layer_keeps_its_statistics_and_normalizes_by_them():
    @jax.jit
    def step(stats, batch):
        x, frozen = jk.batch_norm(batch["x"], None, None, stats["stem"], training=False, eps=0)
        return {"stem": frozen, "head": update(stats["head"], x)}

    stem = jk.BatchNormStats(jnp.zeros(2), jnp.array([4.0, 16]))
    batches = [{"id": 7, "x": x} for x in BATCHES]
    stats = jk.reestimate_batch_norm(step, {"stem": stem, "head": STALE}, batches)
    assert_same_bits(stats["stem"], stem)
    assert_those_of(stats["head"], X / [2, 4])


def test_what_is_not_finite_does_not_count():
    spoiled = BATCHES[1] * np.float32([np.nan, 1])
    batches = [X * np.nan, X[:0], BATCHES[0], spoiled, BATCHES[2]]
    mean, var = jk.reestimate_batch_norm(jax.jit(update), STALE, batches)
    assert_those_of((mean[0], var[0]), np.concatenate(BATCHES[::2])[:, 0])
    assert_those_of((mean[1], var[1]), X[:, 1])


def test_statistics_that_were_lost_are_found_again():
    lost = jax.tree.map(lambda x: x * np.nan, STALE)
    assert_those_of(jk.reestimate_batch_norm(jax.jit(update), lost, BATCHES), X)


def test_masked_batches_are_weighted_by_their_samples():
    batches = [
        (x, np.arange(4)[:, None] < n) for x, n in zip(np.split(X, 3), [4, 0, 2], strict=True)
    ]
    step = jax.jit(lambda stats, batch: update(stats, batch[0], mask=batch[1]))
    stats = jk.reestimate_batch_norm(step, STALE, batches, weight=lambda batch: batch[1].sum())
    assert_those_of(stats, X[[0, 1, 2, 3, 8, 9]])


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_batches_that_are_split_over_a_mesh(kind):
    with jax.set_mesh(make_mesh(kind, i=2)):
        batches = [jax.device_put(x, jax.P("i")) for x in np.split(X, 2)]
        stale = jax.device_put(STALE, jax.P())
        stats = jk.reestimate_batch_norm(jax.jit(update), stale, batches)
    assert stats.var.sharding.is_equivalent_to(stale.var.sharding, 1)
    assert_those_of(stats, X)


def test_the_own_layers_of_linen():
    from flax import linen

    model = linen.Sequential([linen.BatchNorm(False) for _ in range(2)])
    variables = model.init(jax.random.key(0), X)

    @jax.jit
    def step(stats, x):
        _, new = model.apply(variables | {"batch_stats": stats}, x, mutable="batch_stats")
        return new["batch_stats"]

    stats = jk.reestimate_batch_norm(step, variables["batch_stats"], BATCHES)
    assert_those_of(jk.BatchNormStats(**stats["layers_0"]), X)
    assert_close(stats["layers_1"]["var"][0], 1, 1e-4)


def test_the_own_layers_of_nnx():
    from flax import nnx

    model = nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
    graph, stats, rest = nnx.split(model, nnx.BatchStat, ...)

    @jax.jit
    def step(stats, x):
        copy = nnx.merge(graph, stats, rest, copy=True)
        copy(x)
        return nnx.state(copy, nnx.BatchStat)

    nnx.update(model, jk.reestimate_batch_norm(step, stats, BATCHES))
    assert_those_of((model.layers[0].mean[...], model.layers[0].var[...]), X)


MISTAKES = {
    "No batch moved": {"batches": []},
    "in training mode": {"update": lambda stats, x: stats},
    "the new statistics alone": {"update": lambda stats, x: (x, update(stats, x))},
    r"has \['mean', 'scale'\]": {"stats": {"bn": {"mean": jnp.ones(2), "scale": jnp.ones(2)}}},
    "is bfloat16": {"stats": jax.tree.map(jnp.bfloat16, STALE)},
    "weight must return": {"weight": lambda batch: -1},
    r"lengths \[2, 12\].* Pass weight=": {"batches": [{"key": np.zeros(2), "x": X}]},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    arguments = {"update": update, "stats": STALE, "batches": BATCHES} | MISTAKES[message]
    with pytest.raises((TypeError, ValueError), match=message):
        jk.reestimate_batch_norm(**arguments)
