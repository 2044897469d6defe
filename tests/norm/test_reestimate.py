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


def test_a_huge_variance():
    assert_those_of(jk.reestimate_batch_norm(jax.jit(update), STALE, [X * 1e14]), X * 1e14)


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


VIEWS = np.float32([[[0], [2]], [[10], [12]]])


def by_hand(stats, x):
    batch = jk.BatchNormStats(x.mean(0), x.var(0))
    return jax.tree.map(lambda old, new: old + 0.1 * (new - old), stats, batch)


def in_turn(step):
    return lambda stats, views: step(step(stats, views[0]), views[1])


def scanned(stats, views):
    return jax.lax.scan(lambda stats, x: (update(stats, x), x), stats, views)[0]


def looped(stats, views):
    views = jnp.asarray(views)
    return jax.lax.fori_loop(0, jnp.array(2), lambda i, stats: update(stats, views[i]), stats)


def averaged(stats, views):
    return jax.tree.map(lambda a, b: (a + b) / 2, *(update(stats, x) for x in views))


def in_a_branch(stats, x):
    return jax.lax.cond(x[0, 0] >= 0, update, lambda stats, _: stats, stats, x)


REPEATS = {
    "in turn": in_turn(update),
    "jitted": jax.jit(in_turn(jax.checkpoint(update))),
    "at a rate of 1": in_turn(lambda stats, x: update(stats, x, update_rate=1)),
    "by hand": in_turn(by_hand),
    "in branches": in_turn(in_a_branch),
    "scanned": scanned,
    "looped": looped,
    "averaged": averaged,
}


@pytest.mark.parametrize("name", REPEATS)
def test_a_layer_that_is_applied_twice_is_refused(name):
    with pytest.raises(ValueError, match=r"more than once.*separate batches"):
        jk.reestimate_batch_norm(REPEATS[name], jk.batch_norm_init(1), [VIEWS])


SINGLES = {
    "donated": jax.jit(update, donate_argnums=0),
    "by hand": by_hand,
    "in a branch": in_a_branch,
    "in a scan of one step": lambda stats, x: scanned(stats, x[None]),
    "read on the host": lambda stats, x: update(stats, jnp.asarray(x)[jnp.ravel(x) >= 0]),
}


@pytest.mark.parametrize("name", SINGLES)
def test_two_views_as_two_batches(name):
    stats = jk.reestimate_batch_norm(SINGLES[name], jk.batch_norm_init(1), VIEWS)
    assert_those_of(stats, VIEWS.reshape(4, 1))


@pytest.mark.parametrize("unrolled", [False, True])
def test_stacked_layers_are_each_applied_once(unrolled):
    def layer(x, own):
        stats, training = own
        branches = [
            lambda mode=mode: jk.batch_norm(x, None, None, stats, training=mode, eps=0)
            for mode in (True, False)
        ]
        return jax.lax.cond(training, *branches)

    @jax.jit
    def step(stats, x):
        if not unrolled:
            return jax.lax.scan(layer, x, (stats, np.array([True, True])))[1]
        for i in range(2):
            x, new = layer(x, (jk.BatchNormStats(stats.mean[i], stats.var[i]), True))
            stats = jax.tree.map(lambda stack, row, i=i: stack.at[i].set(row), stats, new)
        return stats

    mean, var = jk.reestimate_batch_norm(step, jax.tree.map(np.diag, STALE), [X])
    assert_those_of((mean[0], var[0]), X)
    assert_close(var[1], np.ones(2), 1e-5)


def test_a_layer_that_a_traced_flag_freezes():
    def frozen(stats, x):
        return jk.batch_norm(x, None, None, stats, training=False, eps=0)

    @jax.jit
    def step(stats, x):
        branches = (lambda stats, x: (x, update(stats, x))), frozen
        x, stem = jax.lax.cond(x[0, 0] > 99, *branches, stats[0], x)
        return [stem, update(stats[1], x)]

    stem = jk.BatchNormStats(jnp.zeros(2), jnp.array([4.0, 16]))
    stats = jk.reestimate_batch_norm(step, [stem, STALE], [X])
    assert_same_bits(stats[0], stem)
    assert_those_of(stats[1], X / [2, 4])


def test_a_layer_that_both_trains_and_normalizes_by_running_statistics_is_refused():
    @jax.jit
    def step(stats, x):
        y, _ = jk.batch_norm(x, None, None, stats[0], training=False)
        return [update(stats[0], x), update(stats[1], y)]

    with pytest.raises(ValueError, match="stats/1 depend on statistics that are being measured"):
        jk.reestimate_batch_norm(step, [STALE, STALE], [X])


def test_a_batch_that_has_the_running_statistics_counts():
    views = VIEWS - 1
    stats = jk.reestimate_batch_norm(by_hand, jk.batch_norm_init(1), views)
    assert_those_of(stats, views.reshape(4, 1))


@pytest.mark.parametrize("rate", [1e-4, 1e-7, 1e-12])
def test_a_tiny_rate_is_right_or_refused(rate):
    @jax.jit
    def step(stats, x):
        return [update(stats[0], x), update(stats[1], x, update_rate=rate)]

    stats = [jk.BatchNormStats(jnp.ones(1), jnp.ones(1))] * 2
    if rate < 1e-4:
        with pytest.raises(ValueError, match=r"stats/1 is so near to 1.*at most 0\.9999"):
            jk.reestimate_batch_norm(step, stats, VIEWS)
    else:
        np.testing.assert_allclose(
            jk.reestimate_batch_norm(step, stats, VIEWS)[1], [[6], [26]], 6e-4
        )


@pytest.mark.parametrize(
    ("momentum", "message"), [(0.9, "more than once"), (0.9999999, "near to 1")]
)
def test_what_is_refused_for_the_own_layer_of_linen(momentum, message):
    from flax import linen

    def step(stats, x):
        layer = linen.BatchNorm(False, momentum=momentum, use_scale=False, use_bias=False)
        return layer.apply({"batch_stats": stats}, x, mutable="batch_stats")[1]["batch_stats"]

    step = jax.jit(in_turn(step) if momentum == 0.9 else step)
    with pytest.raises(ValueError, match=message):
        jk.reestimate_batch_norm(step, jk.batch_norm_init(1)._asdict(), [VIEWS])


def test_other_members_are_kept():
    others = {"count": jnp.array(3), "key": jax.random.key(0), "u": jnp.ones(2, jnp.bfloat16)}

    def step(stats, x):
        return stats | {"count": stats["count"] + 1, "norm": update(stats["norm"], x)}

    stats = jk.reestimate_batch_norm(jax.jit(step, donate_argnums=0), others | {"norm": STALE}, [X])
    assert_those_of(stats.pop("norm"), X)
    assert all((stats[name] == others[name]).all() for name in others)


def test_the_spectral_norm_of_linen_is_kept():
    from flax import linen

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.SpectralNorm(linen.Dense(2))(x, update_stats=True)
            return x, linen.BatchNorm(False, use_fast_variance=False)(x)

    variables = jax.jit(Model().init)(jax.random.key(0), X)
    old = variables["batch_stats"]

    @jax.jit
    def apply(stats, x):
        (hidden, _), new = Model().apply(
            variables | {"batch_stats": stats}, x, mutable="batch_stats"
        )
        return hidden, new["batch_stats"]

    stats = jk.reestimate_batch_norm(lambda *args: apply(*args)[1], old, np.split(X, 2))
    assert_same_bits(stats["SpectralNorm_0"], old["SpectralNorm_0"])
    assert_those_of(jk.BatchNormStats(**stats["BatchNorm_0"]), apply(old, X)[0])


def test_the_spectral_norm_of_nnx_is_kept():
    from flax import nnx

    rngs = nnx.Rngs(0)
    linear = nnx.SpectralNorm(nnx.Linear(2, 2, rngs=rngs), rngs=rngs)
    model = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), linear)
    graph, old, rest = nnx.split(model, nnx.BatchStat, ...)

    def step(stats, x, times=1):
        copy = nnx.merge(graph, stats, rest, copy=True)
        for _ in range(times):
            copy(x)
        return nnx.state(copy, nnx.BatchStat)

    norm, spectral = jk.reestimate_batch_norm(jax.jit(step), old, [X])["layers"].values()
    assert_same_bits(spectral, old["layers"][1])
    assert_those_of(jax.tree.leaves(norm), X)
    with pytest.raises(ValueError, match="stats/layers/0 is applied more than once"):
        jk.reestimate_batch_norm(lambda *args: step(*args, times=2), old, [X])


MISTAKES = {
    "No batch moved": {"batches": []},
    "in training mode": {"update": lambda stats, x: stats},
    "the new statistics alone": {"update": lambda stats, x: (x, update(stats, x))},
    r"has \['mean', 'scale'\]": {"stats": {"bn": {"mean": jnp.ones(2), "scale": jnp.ones(2)}}},
    "it has none": {"stats": (jnp.zeros(2), jnp.ones(2))},
    "how much each counts. Pass weight=": {"batches": [X.reshape(2, 6, 2), X[:4].reshape(2, 2, 2)]},
    "is bfloat16": {"stats": jax.tree.map(jnp.bfloat16, STALE)},
    "weight must return": {"weight": lambda batch: -1},
    r"lengths \[2, 12\].* Pass weight=": {"batches": [{"key": np.zeros(2), "x": X}]},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    arguments = {"update": update, "stats": STALE, "batches": BATCHES} | MISTAKES[message]
    with pytest.raises((TypeError, ValueError), match=message):
        jk.reestimate_batch_norm(**arguments)


def _blended(stats, x):
    return jk.batch_norm(x, None, None, stats, training=True)[1]


def test_moving_the_statistics_does_not_hide_a_second_application():
    def update(stats, x):
        return _blended(_blended(jax.device_put(stats, jax.devices()[0]), x), x + 10)

    with pytest.raises(ValueError, match="more than once"):
        jk.reestimate_batch_norm(update, jk.batch_norm_init(1), [jnp.array([[0.0], [2.0]])])


def test_an_update_that_splits_a_key_and_batches_that_list_names():
    key, x = jax.random.key(0), jnp.array([[0.0], [2.0]])

    def update(stats, batch):
        nonlocal key
        key, _ = jax.random.split(key)
        return _blended(stats, batch["x"])

    batches = [{"x": x, "names": ["a", "b"]}, {"x": x[:1] + 10, "names": ["c"]}]
    mean, var = jk.reestimate_batch_norm(update, jk.batch_norm_init(1), batches)
    assert_close((mean, var), (np.array([4]), np.array([56 / 3])), 1e-4)
