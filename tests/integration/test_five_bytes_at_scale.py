"""8-bit state on meshes, in flax's boxes, and in the trainer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import collectives, make_mesh, sharded
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    FIVE_BYTES,
    assert_close,
    assert_same_bits,
    each_backend,
    each_road,
    minus,
    run,
)
from trainer import models

import jaxopt_kernels as jk

each_kind = pytest.mark.parametrize("kind", ["Auto", "Explicit"])
FITTING = [((4, 128), P("a", "b")), ((2, 6, 40), P("b", "a")), ((4, 128), P(None, ("a", "b")))]
CUTTING = [((4, 96), P("a", "b")), ((2, 120), P(None, "a")), ((4, 8, 3, 3), P("b", "a"))]


def exact(seed, shape):
    """Few enough digits that momentum's arithmetic is the same on every back end."""
    return jnp.asarray(np.random.default_rng(seed).integers(-99, 99, shape) / 64, jnp.bfloat16)


def placed(cases, mesh, seed):
    return [jax.device_put(exact(seed, s), NamedSharding(mesh, spec)) for s, spec in cases]


def momentum(**options):
    return jk.momentum(2.0**-6, 0.5, **FIVE_BYTES, **options)


def types(tree):
    return [jax.typeof(x) for x in jax.tree.leaves(tree)]


@pytest.mark.quick_only("native-step|xla-update_and_apply-Explicit")
@each_kind
@each_road
@each_backend
def test_the_stored_form_does_not_depend_on_the_sharding(backend, step, kind):
    mesh, tx = make_mesh(kind, a=2, b=2), momentum(backend=backend)
    start, *grads = (placed(FITTING + CUTTING, mesh, seed) for seed in range(3))
    found = run(tx, start, grads, step)
    whole = jax.tree.map(np.asarray, (start, grads))
    assert_same_bits(found, run(momentum(), *whole, jk.step))
    if kind == "Explicit":
        assert types(found[1][3:]) == types(tx.init(start)[3:])


@each_kind
@each_backend
def test_whole_blocks_stay_on_their_shards(backend, kind):
    params = placed(FITTING, make_mesh(kind, a=2, b=2), 0)
    tx = jk.lamb(0.1, max_grad_norm=1.0, backend=backend, **FIVE_BYTES)
    state = jax.jit(tx.init)(params)
    for x in jax.tree.leaves((state.master, state.mu, state.nu)):
        assert x.addressable_shards[0].data.size * 4 == x.size
    compiled = jax.jit(functools.partial(jk.step, tx)).lower(params, state, params).compile()
    assert {name for name, _ in collectives(compiled)} == {"all-reduce"}
    whole = jax.tree.map(np.asarray, params)
    found, expected = compiled(params, state, params), run(tx, whole, [whole], jk.step)
    assert_close(*(jk.master_params(state, x) for x, state in (found, expected)), 2**-15)


@each_kind
def test_a_checkpoint_restores_onto_another_mesh(kind, tmp_path):
    import orbax.checkpoint as ocp

    tx, cases = momentum(), FITTING + CUTTING
    before, after = make_mesh(kind, a=2, b=2), make_mesh(kind, a=1, b=2)
    saved = run(tx, placed(cases, before, 0), [placed(cases, before, 1)], jk.step)
    target = placed(cases, after, 0)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", (target, tx.init(target)))
    step = jax.jit(lambda run, grads: jk.step(tx, grads, run[1], run[0]))
    assert_same_bits(step(restored, placed(cases, after, 2)), step(saved, placed(cases, before, 2)))

    wide = jk.convert_storage(jk.momentum(0.1), restored[1], restored[0], jnp.float32)
    back = jk.convert_storage(tx, wide[1], wide[0], jnp.bfloat16)
    assert_close(jk.master_params(*back[::-1]), wide[0], 0)
    assert all(len(x.devices()) == 2 for x in jax.tree.leaves(back))
    for x, codes, param in zip(wide[1].trace, back[1].trace.codes, target, strict=True):
        assert all(own.sharding.is_equivalent_to(param.sharding, x.ndim) for own in (x, codes))
    step(back, target)


@each_backend
def test_under_shard_map_a_split_through_a_block_is_refused(backend, mesh):
    tx = momentum(axis_name="i", backend=backend)

    def step(shape, spec):
        params = exact(0, shape)
        state = tx.init(params)
        specs = jax.tree.map(lambda x: spec if x.ndim else P(), state)
        function = sharded(functools.partial(jk.step, tx), mesh, (spec, specs, spec), (spec, specs))
        return function(params, state, params), params

    found, params = step((4, 120), P("i"))
    assert_same_bits(found, run(momentum(), params, [params], jk.step))
    (new, state), params = step((4, 128), P(None, "i"))
    assert_close(jk.master_params(state, new), jnp.float32(params) * (1 - 2**-6), 2**-15)
    with pytest.raises(ValueError, match="divisible"):
        step((4, 120), P(None, "i"))


@each_backend
def test_a_table_that_is_split_by_rows(backend):
    tx = jk.lazy_rows(momentum(backend=backend), catch_up=True)

    @jax.jit
    def trained(table):
        state = tx.init(table)
        for ids in np.array([[1, 30], [2, 1]]):
            table, state = jk.catch_up(tx, state, table, ids)
            table, state = jk.step(tx, jk.RowSparse(ids, exact(1, (2, 40)), 40), state, table)
        return jk.catch_up(tx, state, table)

    (table,) = placed([((40, 40), P("a"))], make_mesh("Explicit", a=2), 0)
    assert_same_bits(trained(table), trained(np.asarray(table)))


@each_kind
def test_with_flax_s_annotations(kind):
    from flax import nnx

    def trained(**options):
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "a"))
        layer = functools.partial(nnx.Linear, param_dtype=jnp.bfloat16, kernel_init=init)
        layers = nnx.List([layer(8, n, rngs=nnx.Rngs(0)) for n in (96, 40)])
        optimizer = nnx.Optimizer(layers, jk.adamw(0.01, **options), wrt=nnx.Param)
        for _ in range(2):
            nnx.jit(lambda x, own: own.update(x, nnx.state(x, nnx.Param)))(layers, optimizer)
        return jax.tree.leaves(nnx.state(layers))

    with jax.set_mesh(make_mesh(kind, a=2)):
        for ours, expected in zip(trained(**FIVE_BYTES), trained(), strict=True):
            assert abs(np.float32(ours) - np.float32(expected)).max() < 0.05 * 0.01


def wide_start():
    rng, shapes = np.random.default_rng(0), {"head": (32,), "stack": (3, 32, 32), "table": (40, 32)}
    return {name: jnp.asarray(rng.normal(size=s) / 6, jnp.bfloat16) for name, s in shapes.items()}


@pytest.mark.quick_only("native|xla-early")
@pytest.mark.parametrize(
    ("options", "trainer_options"),
    [
        ({}, {"norms": True}),
        ({"max_grad_norm": 1.0, "skip_nonfinite": True}, {"tables": models.TABLES}),
        ({}, {"micro_batches": 2}),
    ],
    ids=["early", "clipped with a table", "micro-batches"],
)
@each_backend
def test_the_trainer_follows_its_float32_state(backend, options, trainer_options):
    start, ends = wide_start(), []
    for storage in (FIVE_BYTES | {"backend": backend}, {}):
        trainer = jk.trainer(models.loss, jk.adamw(1e-3, **options, **storage), **trainer_options)
        run = models.trained(trainer, trainer.init(start), models.batches(9))
        run, report = trainer.step(run, *models.batches(10)[-1])
        moved = jax.tree.leaves(minus(trainer.params(run), start))
        ends.append((np.concatenate([x.ravel() for x in moved]), report.update_norm))
    (ours, our_norm), (expected, norm) = ends
    assert np.linalg.norm(ours - expected) < 0.07 * np.linalg.norm(expected)
    assert_close(our_norm, norm, 0.02)


@each_backend
def test_a_stack_that_is_stepped_by_layer_gets_the_bits_of_the_whole(backend, taken):
    tx, stack = momentum(backend=backend), exact(0, (3, 4, 64))
    grads = [exact(seed, stack.shape) for seed in (1, 2)]
    trainer = jk.trainer(models.exact_gradient, tx)
    found = models.trained(trainer, trainer.init(stack), [(x,) for x in grads])
    assert taken == {0: True}
    assert_same_bits(found[:2], run(tx, stack, grads, jk.step))


@pytest.mark.stock_xla
@each_backend
def test_stepping_by_layer_copies_no_stack(backend):
    stack = jax.ShapeDtypeStruct((64, 128, 128), jnp.float32)
    trainer = jk.trainer(
        lambda stack, x: models.through(stack, x).sum(),
        jk.adamw(0.1, state_dtype=jnp.int8, backend=backend),
    )
    memory = models.compiled_step(trainer, stack, jnp.ones((1, 128))).memory_analysis()
    assert memory.temp_size_in_bytes < 0.9 * stack.size


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int16])
def test_with_params_keeps_the_digits_that_it_is_given(dtype):
    tx = jk.adamw(0.01, state_dtype=jnp.int8, master_dtype=dtype)
    trainer = jk.trainer(models.loss, tx)
    old = models.trained(trainer, trainer.init(wide_start()), models.batches(2))
    table = np.float32(np.random.default_rng(0).normal(size=(45, 32)))
    table[0, 0] = 1 + 2**-8
    new = trainer.with_params(old, trainer.params(old) | {"table": table})
    before, after = (jk.master_params(x.opt_state, x.stored_params) for x in (old, new))
    assert_same_bits(after["stack"], before["stack"])
    np.testing.assert_allclose(after["table"], table, 2.0 ** -(7 + jnp.iinfo(dtype).bits))
    assert_same_bits(new.opt_state.nu.ranges["table"][:40], old.opt_state.nu.ranges["table"])
    assert np.isfinite(trainer.step(new, *models.batches(1, rows=50)[0])[1].loss)


def test_optax_finds_the_trees_that_are_like_the_params():
    tx, params = jk.adamw(0.1, **FIVE_BYTES), wide_start()
    ranks = optax.tree.map_params(tx, jnp.ndim, tx.init(params))
    assert ranks.mu.ranges == {"head": None, "stack": 3, "table": 2}
