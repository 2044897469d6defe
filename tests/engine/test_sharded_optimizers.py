"""Dense leaves that are split over devices."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from devices import collectives, exchanged, make_mesh, sharded
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    each_backend,
    minus,
    run,
    update_and_apply,
)

import jaxopt_kernels as jk

_OPTIONS = {"weight_decay": 0.1, "skip_nonfinite": True}
RULES = {
    "momentum": functools.partial(jk.momentum, 0.1, nesterov=True, **_OPTIONS),
    # With a tiny eps, a last bit decides the step where the gradient and the decay cancel.
    "rmsprop": functools.partial(
        jk.rmsprop, 0.1, eps=1e-3, centered=True, momentum=0.9, **_OPTIONS
    ),
    "lamb": functools.partial(jk.lamb, 0.1, **_OPTIONS),
}
each_rule = pytest.mark.parametrize("make", RULES.values(), ids=RULES)
each_kind = pytest.mark.parametrize("kind", ["Auto", "Explicit"])
GRID_SPECS = {"both": P("a", "b"), "columns": P(None, "b"), "half": P(("a", "b")), "whole": P()}
SPECS = {"split": P("i"), "whole": P()}
PARAMS = {"split": jnp.arange(1.0, 13).reshape(4, 3), "whole": jnp.array([1.0, -2])}
GRADS = jax.tree.map(jnp.cos, PARAMS)


def first_step(tx, grads, params, **extra):
    return jk.step(tx, grads, tx.init(params), params, **extra)


def grid_tree(seed, bad=False):
    arrays = np.float32(np.random.default_rng(seed).normal(size=(4, 8, 64)))
    arrays[0, -1, -1] = np.nan if bad else 1
    tree = dict(zip(GRID_SPECS, arrays, strict=True))
    return tree | {"half": tree["half"].astype(jnp.bfloat16)}


GRID_GRADS = [grid_tree(1), grid_tree(2, bad=True), grid_tree(3)]


def placed(tree, mesh):
    return jax.device_put(tree, {name: NamedSharding(mesh, s) for name, s in GRID_SPECS.items()})


@functools.cache
def on_one_device(make):
    return run(make(), grid_tree(0), GRID_GRADS, jk.step)


def assert_as_on_one_device(make, params, state):
    expected, expected_state = on_one_device(make)
    weights = (jk.master_params(s, p) for p, s in [(params, state), (expected, expected_state)])
    assert_close(*(minus(w, grid_tree(0)) for w in weights), 2e-5)
    assert_close(state, expected_state)
    assert state.skipped == 1


def assert_only_numbers_are_exchanged(compiled):
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}
    # Two norms for each leaf, and finite flags, over two mesh axes.
    assert exchanged(compiled) <= 2 * (8 + 4) * len(GRID_SPECS)


def assert_sharded_like(state, params):
    for field in filter(lambda x: isinstance(x, dict), state):
        for name, x in field.items():
            assert x is None or x.sharding.is_equivalent_to(params[name].sharding, 2)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.product(name=list(RULES), kind=["Auto", "Explicit"])
    def test_mesh_axes(self, name, kind):
        tx, mesh = RULES[name](), make_mesh(kind, a=2, b=2)
        params = placed(grid_tree(0), mesh)
        state, step = self.variant(tx.init)(params), self.variant(functools.partial(jk.step, tx))
        assert_sharded_like(state, params)
        for grads in GRID_GRADS:
            params, state = step(placed(grads, mesh), state, params)
        assert_sharded_like(state, placed(grid_tree(0), mesh))
        assert_as_on_one_device(RULES[name], *jax.device_get((params, state)))

    @chex.variants(with_pmap=True)
    @parameterized.parameters(list(RULES))
    def test_pmap_over_replicas(self, name):
        tx, params = RULES[name](), grid_tree(0)
        state = self.variant(tx.init, backend="cpu")(params)
        step = self.variant(functools.partial(jk.step, tx), backend="cpu")
        for grads in GRID_GRADS:
            params, state = step(grads, state, params)
        assert_as_on_one_device(RULES[name], *jax.device_get((params, state)))


@pytest.mark.quick_only("lamb")
@each_rule
@each_kind
@pytest.mark.parametrize("step", [jk.step, update_and_apply])
@each_backend
def test_jit_gathers_nothing(make, kind, step, backend):
    tx, params = make(backend=backend), placed(grid_tree(0), make_mesh(kind, a=2, b=2))
    state = tx.init(params)
    compiled = jax.jit(functools.partial(step, tx)).lower(params, state, params).compile()
    assert_only_numbers_are_exchanged(compiled)
    mesh = params["both"].sharding.mesh
    for grads in GRID_GRADS:
        params, state = compiled(placed(grads, mesh), state, params)
    assert_as_on_one_device(make, *jax.device_get((params, state)))


@pytest.mark.parametrize(
    ("name", "slots", "per_leaf"), [("momentum", 1, 0), ("rmsprop", 3, 0), ("lamb", 2, 8)]
)
def test_the_documented_state_and_exchange(name, slots, per_leaf):
    params = jax.device_put([jnp.ones(64, jnp.bfloat16)] * 3, NamedSharding(make_mesh(i=4), P("i")))
    tx = RULES[name](skip_nonfinite=False)
    arrays = [x for x in jax.tree.leaves(tx.init(params)) if x.shape == (64,)]
    assert sum(x.addressable_shards[0].data.nbytes for x in arrays) == 3 * 16 * (4 * slots + 4)
    step = jax.jit(functools.partial(jk.step, tx))
    assert exchanged(step.lower(params, tx.init(params), params).compile()) == 3 * per_leaf


def test_in_shardings_alone_gather_nothing():
    shardings = jax.tree.map(lambda x: x.sharding, placed(grid_tree(0), make_mesh(a=2, b=2)))
    step = jax.jit(functools.partial(first_step, RULES["lamb"]()), in_shardings=(shardings,) * 2)
    assert_only_numbers_are_exchanged(step.lower(grid_tree(1), grid_tree(0)).compile())


def all_steps(tx, params, gradients):
    state = tx.init(params)
    for grads in gradients:
        params, state = jk.step(tx, grads, state, params)
    return params, state


@each_rule
@each_backend
def test_shard_map(make, backend):
    shapes = jax.eval_shape(make().init, grid_tree(0))
    specs = type(shapes)(*(GRID_SPECS if isinstance(x, dict) else P() for x in shapes))
    steps = functools.partial(all_steps, make(axis_name=("a", "b"), backend=backend))
    mapped = sharded(
        steps, make_mesh(a=2, b=2), (GRID_SPECS, [GRID_SPECS] * 3), (GRID_SPECS, specs)
    )
    compiled = mapped.lower(grid_tree(0), GRID_GRADS).compile()
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}
    assert_as_on_one_device(make, *jax.device_get(compiled(grid_tree(0), GRID_GRADS)))


@each_rule
@each_backend
def test_pmap_over_shards(make, backend):
    steps = functools.partial(all_steps, make(axis_name="i", backend=backend))
    mapped = jax.pmap(steps, "i", devices=jax.devices("cpu")[:4])
    shards = jax.tree.map(lambda x: x.reshape(4, 2, 64), (grid_tree(0), GRID_GRADS))
    assert {kind for kind, _ in collectives(mapped.lower(*shards).compile())} == {"all-reduce"}
    results = jax.device_get(mapped(*shards))
    assert results[1].skipped.tolist() == [1] * 4
    whole = jax.tree.map(lambda x: x.reshape(8, 64) if x.ndim == 3 else x[0], results)
    assert_as_on_one_device(make, *whole)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@each_backend
def test_stochastic_rounding_has_one_device_s_noise_on_shards_and_replicas(kind, backend):
    options = {"master_weights": False, "stochastic_rounding": True, "state_dtype": jnp.bfloat16}
    params = dict.fromkeys(SPECS, jnp.ones((8, 64), jnp.bfloat16))

    def step(params, axis_name=None):
        return first_step(
            jk.momentum(2**-9, axis_name=axis_name, backend=backend, **options), params, params
        )[0]

    if kind == "Manual":
        result = sharded(lambda p: step(p, "i"), make_mesh(i=4), (SPECS,), SPECS)(params)
    else:
        shardings = {name: NamedSharding(make_mesh(kind, i=4), s) for name, s in SPECS.items()}
        result = jax.jit(step)(jax.device_put(params, shardings))
    for name, expected in jax.device_get(jax.jit(step)(params)).items():
        assert 0.4 < np.mean(expected == 1) < 0.6
        for shard in result[name].addressable_shards:
            assert_same_bits(shard.data, expected[shard.index])


@each_kind
@each_backend
def test_norms_clipping_and_the_finite_check_under_jit(kind, backend):
    def results(grads):
        clipped = jk.clip_by_global_norm(1.0, backend=backend).update(grads, ())[0]
        return jk.global_norm(grads, backend=backend), jk.all_finite(grads), clipped

    grads = placed(grid_tree(1), make_mesh(kind, a=2, b=2))
    compiled = jax.jit(results).lower(grads).compile()
    assert_only_numbers_are_exchanged(compiled)
    assert_close(compiled(grads), jax.jit(results)(grid_tree(1)))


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


@each_rule
@pytest.mark.parametrize("by_flag", [True, False])
def test_all_shards_skip_together(mesh, make, by_flag):
    tx = make(skip_nonfinite=not by_flag, axis_name="i")

    def step(grads, params):
        extra = {"skip_update": jnp.isnan(grads[0])} if by_flag else {}
        params, state = first_step(tx, grads, params, **extra)
        return params, state.skipped

    params, skipped = sharded(step, mesh, P("i"), (P("i"), P()))(
        jnp.array([1, jnp.nan]), jnp.ones(2)
    )
    assert (params.tolist(), skipped) == ([1, 1], 1)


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


@each_rule
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("step", [jk.step, update_and_apply])
def test_explicitly_sharded_state_with_replicated_params(make, dtype, step):
    tx, w = make(), PARAMS["split"].astype(dtype)
    expected = run(tx, w, [w])[0]
    with jax.set_mesh(make_mesh("Explicit", i=2)):
        split, whole = jax.device_put(w, P("i")), jax.device_put(w, P())
        actual = jax.jit(functools.partial(step, tx))(split, tx.init(split), whole)[0]
    assert_close(actual, expected)


def stepping(factory, step=jk.step, **options):
    def function(x, axis_name):
        tx = factory(1.0, axis_name=axis_name, **options)
        return step(tx, x, tx.init(x), x)[0]

    return function


SUMS = {
    "max_grad_norm": stepping(jk.momentum, max_grad_norm=1.0),
    "max_grad_norm_by_update": stepping(jk.adamw, update_and_apply, max_grad_norm=1, backend="xla"),
    "ratio": stepping(jk.lamb),
    "ratio_by_update": stepping(jk.lamb, update_and_apply, backend="xla"),
    "skip_nonfinite": stepping(jk.momentum, skip_nonfinite=True),
    "skip_together": stepping(
        lambda lr, axis_name: jk.skip_together(optax.sgd(lr), axis_name=axis_name)
    ),
    "global_norm": lambda x, axis_name: x / jk.global_norm(x, axis_name=axis_name),
    "clip": lambda x, axis_name: jk.clip_by_global_norm(1, axis_name=axis_name).update(x, ())[0],
    "all_finite": lambda x, axis_name: x * jk.all_finite(x, axis_name=axis_name),
}
UNEVEN = jnp.array([1.0, 10, 100, 1000])


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_over_a_split_leaf_needs_its_axis(mesh, name):
    def mapped(axis_name, spec, **options):
        function = functools.partial(SUMS[name], axis_name=axis_name)
        return sharded(function, mesh, spec, spec, **options)(UNEVEN)

    with pytest.raises(ValueError, match=r"only one shard.*axis_name='i'.*axis_name=\(\)"):
        mapped(None, P("i"))
    alone = jax.jit(functools.partial(SUMS[name], axis_name=None))
    apart = np.concatenate([alone(x) for x in UNEVEN.reshape(2, 2)])
    assert_close(mapped((), P("i")), apart)
    assert_close(mapped(None, P()), alone(UNEVEN))
    # Nothing shows there whether a leaf is split.
    assert_close(mapped(None, P("i"), check_vma=False), apart)


def test_what_takes_no_sum_across_shards_needs_no_axis(mesh):
    for function in (
        stepping(jk.adamw, max_grad_norm=np.inf),
        stepping(jk.lamb, per_slice_mask=True),
        stepping(jk.lamb, trust_ratio_mask=False),
    ):
        alone = functools.partial(function, axis_name=None)
        assert_close(sharded(alone, mesh, P("i"), P("i"))(UNEVEN), jax.jit(alone)(UNEVEN))


def state_specs(tx, state, specs):
    return optax.tree.map_params(
        tx,
        lambda slot, spec: None if slot is None else P(*spec[: slot.ndim]),
        state,
        specs,
        transform_non_params=lambda _: P(),
        is_leaf=lambda x: x is None,
    )


@pytest.mark.parametrize(
    "make", [jk.lamb, functools.partial(jk.adagrad, rowwise_mask=True)], ids=["lamb", "rowwise"]
)
def test_a_table_steps_inside_a_shard_map_and_catches_up_outside(mesh, make):
    table, spec = jnp.linspace(1, 2, 400).reshape(200, 2), P("i", None)
    tx = jk.lazy_rows(make(0.1, max_grad_norm=1.0, axis_name="i"), catch_up=True)
    specs = spec, state_specs(tx, tx.init(table), spec)

    def step(shard, state, local_id):
        shard, state = jk.catch_up(tx, state, shard, local_id)
        return jk.step(tx, jk.RowSparse(local_id, jnp.cos(shard[local_id]), 100), state, shard)

    mapped, dense = sharded(step, mesh, (*specs, P("i")), specs), make(0.1, max_grad_norm=1.0)
    ours, theirs = (table, tx.init(table)), (table, dense.init(table))
    for ids in np.array([[3, 105], [7, 150]]):
        ours = mapped(*ours, ids % 100)
        theirs = jk.step(dense, jk.RowSparse(ids, jnp.cos(table[ids]), 200), *theirs[::-1])
    caught_up = jax.jit(functools.partial(jk.catch_up, tx))(*ours[::-1])[0]
    assert_close(minus(caught_up, table), minus(theirs[0], table), 1e-4)


def restored_and_stepped(tx, params, folder, caplog):
    """How often a step is compiled for a state that orbax has restored."""
    import orbax.checkpoint as ocp

    step = jax.jit(lambda params, state: jk.step(tx, params, state, params))
    with ocp.StandardCheckpointer() as checkpointer:
        params, saved = step(params, tx.init(params))
        checkpointer.save(folder / "state", saved)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(folder / "state", tx.init(params))
    assert_same_bits(state, saved)
    step.clear_cache()
    caplog.clear()
    with jax.log_compiles():
        for _ in range(3):
            params, state = step(params, state)
    return caplog.text.count("Finished XLA compilation")


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "One"])
@pytest.mark.parametrize("factory", [jk.adamw, jk.lamb])
def test_a_state_restored_onto_an_eager_init_steps_and_compiles_once(
    factory, kind, tmp_path, caplog
):
    if kind == "One":
        params = jax.device_put(grid_tree(0), jax.devices("cpu")[1])
    else:
        params = placed(grid_tree(0), make_mesh(kind, a=2, b=2))
    assert restored_and_stepped(factory(0.1), params, tmp_path, caplog) == 1


WRAPPED = {
    "mixed_precision": jk.mixed_precision(jk.adamw(0.1)),
    "skip_together": jk.skip_together(optax.adam(0.1)),
    "catch_up": jk.lazy_rows(jk.lamb(0.1), catch_up=True),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_so_does_a_wrapper_s_state(name, tmp_path, caplog):
    params = jax.device_put([jnp.ones((64, 2))], NamedSharding(make_mesh(i=2), P("i")))
    assert restored_and_stepped(WRAPPED[name], params, tmp_path, caplog) == 1
