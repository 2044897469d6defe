"""What is particular to running a kernel on each shard of a mesh."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import collectives, exchanged, make_mesh, sharded
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same_bits, each_backend, each_road, lowered, needs_native

import jaxopt_kernels as jk

pytestmark = [needs_native, pytest.mark.kernels]
each_kind = pytest.mark.parametrize("kind", ["Auto", "Explicit"])
SIX_BYTES = {"master_weights": False, "state_dtype": jnp.bfloat16}
SPECS = [P("a", "b"), P(None, "b", "a"), P(("b", "a")), P(None, None, "a"), P()]
ARRAYS = list(np.float32(np.random.default_rng(0).normal(size=(len(SPECS), 4, 6, 10))))


def placed(arrays, mesh, specs=SPECS):
    return jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])


def two_steps(tx, params, step=jk.step):
    state, grads = tx.init(params), params
    for _ in range(2):
        params, state = step(tx, grads, state, params)
    return params, state


@each_kind
@each_road
def test_a_clipped_step_exchanges_only_scalars(kind, step):
    make = functools.partial(
        jk.lamb, 0.1, max_grad_norm=1.0, skip_nonfinite=True, lr_scale=[1, 0, 2, 1, 1, 1, 1]
    )
    params = [*ARRAYS, np.ones((0, 2), "f"), np.float32(2)]
    split = placed(params, make_mesh(kind, a=2, b=2), [*SPECS, P(), P()])
    compiled = (
        jax.jit(functools.partial(two_steps, make(backend="native"), step=step))
        .lower(split)
        .compile()
    )
    assert {name for name, _ in collectives(compiled)} == {"all-reduce"}
    assert exchanged(compiled) <= 2 * 16 * 4  # Two sums for the norm and two for the ratio.
    assert_close(compiled(split), two_steps(make(backend="xla"), params))


@each_kind
def test_noise_follows_the_whole_leaf_however_it_is_split(kind):
    make = functools.partial(jk.momentum, 2**-9, 0.5, **SIX_BYTES)
    params = [x.astype(jnp.bfloat16) for x in ARRAYS]
    split = placed(params, make_mesh(kind, a=2, b=2))
    expected = jax.jit(functools.partial(two_steps, make(backend="xla")))(params)
    assert_same_bits(jax.jit(functools.partial(two_steps, make(backend="native")))(split), expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_clipping_under_shard_map(mesh, check_vma):
    def train(params, **options):
        return two_steps(jk.adamw(0.1, eps=0.1, max_grad_norm=1.0, **options), params)[0]

    specs = [P("i"), P() if check_vma else P("i")]
    on_shards = functools.partial(train, axis_name="i", backend="native")
    assert_close(
        sharded(on_shards, mesh, (specs,), specs, check_vma=check_vma)(ARRAYS[:2]),
        train(ARRAYS[:2]),
    )


def test_lazy_rows_runs_its_kernels_under_shard_map(mesh):
    def train(table, backend):
        tx = jk.lazy_rows(jk.lamb(0.1, axis_name="i", backend=backend))
        return jk.step(tx, jk.RowSparse([1, 1], table, 2), tx.init(table), table)[0]

    native, xla = (
        sharded(functools.partial(train, backend=b), mesh, P("i"), P("i"))
        for b in ("native", "xla")
    )
    assert_close(native(ARRAYS[0]), xla(ARRAYS[0]))


@pytest.mark.quick_only("native|auto")
@each_kind
@each_backend
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain, jk.mixed_precision])
def test_replicated_params_stay_so_beside_split_state_in_a_scan(kind, backend, wrap):
    tx, mesh = wrap(jk.lamb(0.1, backend=backend)), make_mesh(kind, i=2)
    w = ARRAYS[0].astype(jnp.bfloat16)
    split, whole = placed([w, w], mesh, [P("i"), P()])

    def train(params, state):
        step = lambda carry, _: (jk.step(tx, params, carry[1], carry[0]), None)  # noqa: E731
        return jax.lax.scan(step, (params, state), length=2)[0]

    params, state = jax.jit(train)(whole, tx.init(split))
    assert kind == "Auto" or params.sharding.is_fully_replicated
    assert_close(jk.master_params(state, params), jk.master_params(*two_steps(tx, w)[::-1]))


@each_kind
def test_native_runs_outside_jit(kind):
    tx = jk.lamb(0.1, backend="native")
    assert_close(
        two_steps(tx, placed(ARRAYS[:1], make_mesh(kind, a=2, b=2), SPECS[:1])),
        two_steps(tx, ARRAYS[:1]),
    )


@each_kind
@pytest.mark.parametrize("size", [1, 2])
def test_under_a_context_mesh(kind, size):
    train = jax.jit(functools.partial(two_steps, jk.lamb(0.1, backend="native", **SIX_BYTES)))
    with jax.set_mesh(make_mesh(kind, i=size)):
        actual = train(jax.device_put(ARRAYS[0], P(None, "i")))
    assert_close(actual[0], train(ARRAYS[0])[0], 1e-3)


def test_an_uneven_split_adds_no_padding_to_the_norms(mesh):
    split, tx = NamedSharding(mesh, P("i")), jk.lamb(0.1, max_grad_norm=1.0, backend="native")

    def train(x, constrain):
        return two_steps(tx, constrain(x[:3] + 1))

    constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=split)
    actual = jax.jit(train, static_argnums=1)(jax.device_put(ARRAYS[0], split), constrain)
    assert_close(actual, train(ARRAYS[0], lambda x: x))


def test_the_compilation_cache_tells_steps_on_automatic_axes_apart(mesh):
    x = jax.device_put(jnp.ones(4), NamedSharding(mesh, P("i")))

    def program(rate):
        text = lowered(functools.partial(two_steps, jk.momentum(rate, backend="native")), x)
        return re.sub(r'backend_config = "\d+"', "", text)  # An address, which may be used again.

    assert program(0.1) == program(0.1) != program(0.2)


def test_automatic_axes_still_allow_a_second_mesh_and_an_abstract_one(mesh):
    tx = jk.lamb(0.1)
    params = jax.device_put(ARRAYS[0], NamedSharding(make_mesh(a=2, b=2), P("a", "b")))
    batch = jax.device_put(ARRAYS[1], NamedSharding(make_mesh(data=4), P("data")))

    def train(params, batch):
        return two_steps(tx, params)[0] * batch

    assert "CustomSPMDPartitioning" in lowered(train, params, batch)
    assert_close(jax.jit(train)(params, batch), train(*ARRAYS[:2]))
    abstract = jax.ShapeDtypeStruct((4,), "f", sharding=NamedSharding(mesh.abstract_mesh, P("i")))
    assert jax.export.export(jax.jit(train), platforms=["cuda"])(abstract, abstract).nr_devices == 2


@each_kind
def test_vmap_and_grad_on_a_mesh_take_the_definition(kind):
    def loss(rate, x):
        return two_steps(jk.lamb(rate, max_grad_norm=1.0), x)[0].sum()

    slopes = jax.jit(jax.vmap(jax.grad(loss), (0, None)))
    (split,), rates = (
        placed(ARRAYS[:1], make_mesh(kind, a=2, b=2), SPECS[:1]),
        jnp.array([0.1, 0.2]),
    )
    assert_close(slopes(rates, split), slopes(rates, ARRAYS[0]), 1e-4)


def test_a_step_on_automatic_axes_can_be_serialized(mesh):
    x = jax.device_put(ARRAYS[0], NamedSharding(mesh, P("i")))
    compiled = (
        jax.jit(functools.partial(two_steps, jk.lamb(0.1, backend="native"))).lower(x).compile()
    )
    loaded = deserialize_and_load(*serialize(compiled), execution_devices=list(mesh.devices.flat))
    assert_same_bits(loaded(x), compiled(x))


def test_an_abstract_mesh_may_be_larger_than_this_machine():
    x = jax.ShapeDtypeStruct(
        (16,), "f", sharding=NamedSharding(AbstractMesh((16,), ("i",), (AxisType.Auto,)), P("i"))
    )
    traced = jax.jit(functools.partial(two_steps, jk.lamb(0.1))).trace(x)
    assert "jk_lamb" not in traced.lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="the older partitioner is going away")
def test_the_older_partitioner_gets_xla(mesh):
    train = functools.partial(two_steps, jk.lamb(0.1))
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        actual = jax.jit(train)(jax.device_put(ARRAYS[0], NamedSharding(mesh, P("i"))))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert_close(actual, train(ARRAYS[0]))


def test_params_with_reduced_axes():
    tx = jk.momentum(0.5)
    with jax.set_mesh(make_mesh("Explicit", i=2)):
        params, grads = jax.reshard(jnp.ones(2), P(reduced={"i"})), jnp.ones(2)
        state = tx.init(grads)
        updates, _ = jax.jit(tx.update)(grads, state, params)
    assert updates.tolist() == [-0.5, -0.5]
