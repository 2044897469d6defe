"""Batch norm and smooth L1 on batches that are split over devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import collectives, exchanged, make_mesh, sharded
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same_bits

import jaxopt_kernels as jk

X = np.float32(np.random.default_rng(0).normal(100, 1, (8, 5, 4)))
SCALE, BIAS = np.float32([[2, -1, 0.5, 1], [0, 1, 2, 3]])
# The four shards have 10, 3, 0 and 6 valid positions.
UNEVEN = (np.arange(5) < np.array([[5], [5], [1], [2], [0], [0], [2], [4]]))[..., None]


def normalize(x, scale, bias, mask, axis_name=None):
    options = {"mask": mask, "axis_name": axis_name, "unbiased_running_var": True}
    return jk.batch_norm(x, scale, bias, jk.batch_norm_init(4), training=True, **options)


def both_ways(function, x, dy, mask, scale=SCALE, bias=BIAS):
    y, pull_back, stats = jax.vjp(lambda *a: function(*a, mask), x, scale, bias, has_aux=True)
    return y, stats, pull_back(dy)


@pytest.mark.quick_only("^all")
@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map", "pmap"])
@pytest.mark.parametrize("mask", [None, UNEVEN, UNEVEN & False], ids=["all", "uneven", "empty"])
def test_batch_norm_equals_one_device(how, mask):
    args = X if mask is None else np.where(mask, X, np.float32("nan")), np.sin(X), mask
    synced = functools.partial(normalize, axis_name="i")
    if how == "pmap":
        args = jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), args)
        program = jax.pmap(
            functools.partial(both_ways, synced), "i", devices=jax.devices("cpu")[:4]
        )
    elif how == "shard_map":
        mapped = sharded(synced, make_mesh(i=4), (P("i"), P(), P(), P("i")), (P("i"), P()))
        program = jax.jit(functools.partial(both_ways, mapped))
    else:
        args = jax.device_put(args, NamedSharding(make_mesh(how, i=4), P("i")))
        program = jax.jit(functools.partial(both_ways, normalize))
    y, stats, (dx, d_scale, d_bias) = jax.device_get(program(*args))
    if how == "pmap":  # Each device has the statistics, and its share of the gradients.
        y, dx, d_scale, d_bias = (
            y.reshape(X.shape),
            dx.reshape(X.shape),
            d_scale.sum(0),
            d_bias.sum(0),
        )
        stats = jax.tree.map(lambda x: x[-1], stats)
    expected = jax.jit(functools.partial(both_ways, normalize))(X, np.sin(X), mask)
    assert_close((y, stats, (dx, d_scale, d_bias)), expected)

    compiled = program.lower(*args).compile()
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}
    assert exchanged(compiled) <= 7 * SCALE.nbytes + 4


def test_a_shard_map_over_no_samples_keeps_the_statistics():
    synced = functools.partial(normalize, axis_name="i")
    mapped = sharded(synced, make_mesh(i=4), (P("i"), P(), P(), None), (P("i"), P()))
    assert_same_bits(mapped(X[:, :0], SCALE, BIAS, None)[1], jk.batch_norm_init(4))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_inference_statistics_and_smooth_l1_gather_nothing(kind):
    def results(x, where):
        frozen, _ = jk.batch_norm(x, SCALE, BIAS, jk.batch_norm_init(4), training=False)
        loss = jax.value_and_grad(jk.smooth_l1_loss)
        losses = [loss(x, 100.0, reduction="mean", where=w) for w in (None, where)]
        return frozen, jk.batch_statistics(x, mask=where), losses, jk.smooth_l1_grad(x, 100.0, x)

    args = jax.device_put((X, UNEVEN), NamedSharding(make_mesh(kind, i=4), P("i")))
    compiled = jax.jit(results).lower(*args).compile()
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}
    assert_close(compiled(*args), jax.jit(results)(X, UNEVEN))


def test_batch_statistics_weight_shards_by_their_counts(mesh):
    def statistics(x, mask):
        return jk.batch_statistics(x, mask=mask, axis_name="i")

    split = sharded(statistics, mesh, P("i"), P())
    x = jnp.array([1, 2, 3, 10, jnp.nan, 7])[:, None]
    assert_close(split(x, np.arange(6)[:, None] < 4), (np.array([4]), np.array([12.5])))
    assert_close(split(x, np.arange(6)[:, None] < 3), (np.array([2]), np.array([2 / 3])))


@pytest.mark.slow
@pytest.mark.parametrize("mask", [None, np.array([[True, False]]), np.arange(6)[:, None] != 1])
def test_batch_norm_across_shards_equals_one_device(mesh, mask):
    x, scale = jnp.sin(jnp.arange(12.0)).reshape(6, 2), jnp.array([2.0, -1])

    def normalize(x, scale, mask, axis_name=None):
        stats = jk.batch_norm_init(2)
        options = {"mask": mask, "axis_name": axis_name, "unbiased_running_var": True}
        return jk.batch_norm(x, scale, None, stats, training=True, **options)

    def outputs(function):
        y, pull_back, stats = jax.vjp(lambda *a: function(*a, mask), x, scale, has_aux=True)
        return y, stats, pull_back(x**2)

    specs = (P("i"), P(), P("i") if mask is not None and len(mask) == 6 else P())
    split = sharded(functools.partial(normalize, axis_name="i"), mesh, specs, (P("i"), P()))
    assert_close(outputs(split), outputs(normalize))


def test_a_replicated_batch_counts_once(mesh):
    def normalize(x, axis_name=None):
        options = {"unbiased_running_var": True, "axis_name": axis_name}
        return jk.batch_norm(x, None, None, jk.batch_norm_init(1), training=True, **options)

    x = jnp.array([[1.0], [3.0]])
    replicated = sharded(functools.partial(normalize, axis_name="i"), mesh, P(), P())
    assert_same_bits(replicated(x), jax.jit(normalize)(x))


@pytest.mark.parametrize(("x_spec", "stats_spec"), [(P(None, "i"), P()), (P("i"), P("i"))])
def test_running_statistics_keep_their_explicit_sharding(x_spec, stats_spec):
    normalize = jax.jit(lambda x, stats: jk.batch_norm(x, None, None, stats, training=True)[1])
    x, stats = jnp.arange(8.0).reshape(4, 2), jk.batch_norm_init(2)
    with jax.set_mesh(make_mesh("Explicit", i=2)):
        placed = jax.device_put(stats, stats_spec)
        actual = normalize(jax.device_put(x, x_spec), placed)
    assert jax.typeof(actual.mean) == jax.typeof(placed.mean)
    assert_close(actual, normalize(x, stats))
