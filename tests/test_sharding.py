"""Leaves and batches that are split over two devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    each_public_optimizer,
    run,
    update_and_apply,
)

import jaxopt_kernels as jk

SPECS = {"split": P("i"), "whole": P()}
PARAMS = {"split": jnp.arange(1.0, 13).reshape(4, 3), "whole": jnp.array([1.0, -2])}
GRADS = jax.tree.map(jnp.cos, PARAMS)


def sharded(function, mesh, in_specs, out_specs, **options):
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    )


def first_step(tx, grads, params, **extra):
    return jk.step(tx, grads, tx.init(params), params, **extra)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("check_vma", [True, False])
def test_lamb_norms_cover_all_shards(mesh, backend, check_vma):
    tx = jk.lamb(0.1, eps=1e-12, axis_name="i", backend=backend)
    step = sharded(lambda *a: first_step(tx, *a)[0], mesh, P("i"), P("i"), check_vma=check_vma)
    assert_close(step(jnp.ones(2), jnp.array([3.0, 4])), [2.646447, 3.646447])


@pytest.mark.parametrize("per_slice", [True, False])
def test_lamb_with_split_and_replicated_leaves(mesh, per_slice):
    make = functools.partial(jk.lamb, 0.1, weight_decay=0.1, per_slice_mask=per_slice)

    def step(tx, grads, params):
        params, state = first_step(tx, grads, params)
        return params, state.trust_ratio

    split = sharded(
        functools.partial(step, make(axis_name="i")), mesh, (SPECS, SPECS), (SPECS, P())
    )
    assert_close(split(GRADS, PARAMS), step(make(), GRADS, PARAMS))


@each_public_optimizer
@pytest.mark.parametrize("by_flag", [True, False])
def test_all_shards_skip_together(mesh, make, by_flag):
    tx = make(0.1, skip_nonfinite=not by_flag, axis_name="i")

    def step(grads, params):
        extra = {"skip_update": jnp.isnan(grads[0])} if by_flag else {}
        params, state = first_step(tx, grads, params, **extra)
        return params, state.skipped

    params, skipped = sharded(step, mesh, P("i"), (P("i"), P()))(
        jnp.array([1, jnp.nan]), jnp.ones(2)
    )
    assert (params.tolist(), skipped) == ([1, 1], 1)


@each_public_optimizer
@pytest.mark.parametrize("committed", [True, False], ids=["placed", "in_shardings"])
def test_jit_gathers_nothing(mesh, make, committed):
    tx, shardings = make(0.1), {key: NamedSharding(mesh, spec) for key, spec in SPECS.items()}
    args = jax.device_put((GRADS, PARAMS), (shardings, shardings)) if committed else (GRADS, PARAMS)
    step = jax.jit(functools.partial(first_step, tx), in_shardings=(shardings, shardings))
    assert "all-gather" not in step.lower(*args).compile().as_text()
    assert_close(step(*args), run(tx, PARAMS, [GRADS]))


@each_public_optimizer
def test_state_is_sharded_like_the_params(mesh, make):
    params = jax.device_put(jnp.ones((4, 3), jnp.bfloat16), NamedSharding(mesh, P("i")))
    for init in (make(0.1).init, jax.jit(make(0.1).init)):
        slots = [x for x in jax.tree.leaves(init(params)) if x.ndim == 2]
        assert {x.addressable_shards[0].data.shape for x in slots} == {(2, 3)}


def test_norm_and_clipping_count_a_replicated_leaf_once(mesh):
    def clip(grads, axis_name):
        tx = jk.clip_by_global_norm(1.0, axis_name=axis_name)
        return tx.update(grads, tx.init(grads))[0], jk.global_norm(grads, axis_name=axis_name)

    split = sharded(functools.partial(clip, axis_name="i"), mesh, (SPECS,), (SPECS, P()))
    assert_close(split(PARAMS), clip(PARAMS, None))


def test_vmap_may_name_the_axis():
    norms = jax.vmap(functools.partial(jk.global_norm, axis_name="i"), axis_name="i")
    assert norms(jnp.array([3.0, 4])).tolist() == [5, 5]


def test_all_finite_sees_every_shard(mesh):
    check = sharded(functools.partial(jk.all_finite, axis_name="i"), mesh, P("i"), P())
    assert check(jnp.ones(2))
    assert not check(jnp.array([1, jnp.inf]))


def test_batch_statistics_weight_shards_by_their_counts(mesh):
    def statistics(x, mask):
        return jk.batch_statistics(x, mask=mask, axis_name="i")

    split = sharded(statistics, mesh, P("i"), P())
    x = jnp.array([1, 2, 3, 10, jnp.nan, 7])[:, None]
    assert_close(split(x, np.arange(6)[:, None] < 4), (np.array([4]), np.array([12.5])))
    assert_close(split(x, np.arange(6)[:, None] < 3), (np.array([2]), np.array([2 / 3])))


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


@pytest.fixture
def explicit_mesh():
    return jax.make_mesh(
        (2,), ("i",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )


@each_public_optimizer
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("step", [jk.step, update_and_apply])
def test_explicitly_sharded_state_with_replicated_params(explicit_mesh, make, dtype, step):
    tx, w = make(0.1, skip_nonfinite=True), PARAMS["split"].astype(dtype)
    expected = run(tx, w, [w])[0]
    with jax.set_mesh(explicit_mesh):
        split, whole = jax.device_put(w, P("i")), jax.device_put(w, P())
        actual = jax.jit(functools.partial(step, tx))(split, tx.init(split), whole)[0]
    assert_close(actual, expected)


@pytest.mark.parametrize(("x_spec", "stats_spec"), [(P(None, "i"), P()), (P("i"), P("i"))])
def test_running_statistics_keep_their_explicit_sharding(explicit_mesh, x_spec, stats_spec):
    normalize = jax.jit(lambda x, stats: jk.batch_norm(x, None, None, stats, training=True)[1])
    x, stats = jnp.arange(8.0).reshape(4, 2), jk.batch_norm_init(2)
    with jax.set_mesh(explicit_mesh):
        placed = jax.device_put(stats, stats_spec)
        actual = normalize(jax.device_put(x, x_spec), placed)
    assert jax.typeof(actual.mean) == jax.typeof(placed.mean)
    assert_close(actual, normalize(x, stats))


def test_the_norm_of_a_split_sparse_gradient_needs_its_shards_joined(mesh):
    grad = jk.RowSparse([1, 1, 1, 1], np.ones(4), 3)
    with pytest.raises(ValueError, match="shards may share ids"):
        sharded(functools.partial(jk.global_norm, axis_name="i"), mesh, P("i"), P())(grad)

    def joined(grad):
        return jk.global_norm(jax.lax.all_gather(grad, "i", tiled=True))[None]

    assert sharded(joined, mesh, P("i"), P("i"))(grad).tolist() == [4, 4]
