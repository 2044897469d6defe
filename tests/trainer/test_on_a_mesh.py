import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from devices import collectives, make_mesh
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from models import (
    SIX_BYTES,
    TABLES,
    assert_follows,
    batches,
    exact_gradient,
    plain,
    start,
    through,
    trained,
)
from support import NATIVE, assert_close, assert_same_bits, needs_cpu_kernels

import jaxopt_kernels as jk

each_kind = pytest.mark.parametrize("kind", ["Auto", "Explicit"])
SPECS = {"head": P(), "stack": P(None, None, "a"), "table": P("a")}


def placed(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def loss(params, ids, targets):
    """It says where its arrays lie, wherever explicit axes ask for that."""
    sharding, stack = jax.typeof(ids).sharding, params["stack"]
    if sharding.mesh.explicit_axes:
        rows = (
            params["table"].at[ids].get(out_sharding=sharding.update(spec=P(*sharding.spec, None)))
        )

        def layer(x, w):
            return jnp.tanh(x @ jax.reshard(w, sharding.update(spec=P()))) + x, None

        x = jax.lax.scan(layer, rows, stack)[0]
    else:
        x = through(stack, params["table"][ids])
    return ((jnp.float32(x @ params["head"]) - targets) ** 2).mean()


@each_kind
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_run_keeps_its_sharding_and_resumes_on_another_mesh(kind, micro_batches, tmp_path):
    tx = jk.adamw(0.01, weight_decay=0.1)
    trainer = jk.trainer(loss, tx, tables=TABLES, micro_batches=micro_batches, norms=True)
    data, saved = batches(6), None
    for devices, own in [(4, data[:3]), (2, data[3:])]:
        mesh = make_mesh(kind, a=devices)
        with jax.set_mesh(mesh), ocp.StandardCheckpointer() as checkpointer:
            run = trainer.init(placed(start(), mesh, SPECS))
            run = checkpointer.restore(saved, run) if saved else run
            shardings = [x.sharding for x in jax.tree.leaves(run)]
            run = trained(trainer, run, placed(own, mesh, P("a")))
            for x, before in zip(jax.tree.leaves(run), shardings, strict=True):
                assert x.sharding.is_equivalent_to(before, x.ndim)
            checkpointer.save(saved := tmp_path / str(devices), run)
            params = trainer.params(run)
    assert_follows(params, plain(loss, optax.adamw(0.01, weight_decay=0.1), start(), data), start())


@each_kind
def test_each_device_keeps_its_own_examples(kind):
    mesh = make_mesh(kind, a=2, b=2)
    trainer = jk.trainer(
        lambda w, x: (jnp.sin(x * w).mean(), x[:, 0]), optax.sgd(1.0), has_aux=True, micro_batches=2
    )
    run = trainer.init(placed(1.0, mesh, P()))
    x = placed(np.arange(16.0)[:, None].repeat(64, 1), mesh, P("a"))
    assert {kind for kind, _ in collectives(jax.jit(trainer.step).lower(run, x).compile())} == {
        "all-reduce"
    }
    examples = np.asarray(trainer.step(run, x)[1].aux)
    assert sorted(examples.ravel()) == list(range(16)) and (examples[:, :4] < 8).all()


def test_a_batch_must_divide_on_each_device():
    mesh, trainer = (
        make_mesh("Explicit", a=4),
        jk.trainer(lambda w, x: (w * x).sum(), optax.sgd(1.0), micro_batches=2),
    )
    with pytest.raises(
        ValueError, match=r"2 micro_batches on each device. Pad the batch to a multiple of 8"
    ):
        trainer.step(trainer.init(1.0), placed(np.ones(12), mesh, P("a")))


@each_kind
@pytest.mark.parametrize("spec", [P(None, "a"), P(None, None, "a")], ids=["rows", "columns"])
def test_a_split_stack_is_rounded_as_on_one_device(kind, spec):
    stack, x = jnp.bfloat16(np.random.default_rng(0).normal(size=(2, 3, 8, 12)))
    tx, mesh = jk.momentum(2.0**-9, backend=NATIVE, **SIX_BYTES), make_mesh(kind, a=4)
    trainer = jk.trainer(exact_gradient, tx)
    run, _ = trainer.step(trainer.init(placed(stack, mesh, spec)), placed(x, mesh, spec))
    assert_same_bits(run[:2], jk.step(tx, x, tx.init(stack), stack))


def test_a_stack_that_is_split_by_layers_takes_the_ordinary_step(taken):
    mesh, trainer = make_mesh(a=3), jk.trainer(exact_gradient, jk.momentum(1.0))
    run, _ = trainer.step(trainer.init(placed(jnp.ones((3, 2)), mesh, P("a"))), np.ones((3, 2)))
    assert not taken and not run.stored_params.any()


@each_kind
@pytest.mark.parametrize("make", [jk.adamw, jk.lamb])
def test_the_norms_cover_all_shards(kind, make):
    mesh, trainer = make_mesh(kind, a=4), jk.trainer(loss, make(0.1), tables=TABLES, norms=True)
    _, expected = trainer.step(trainer.init(start()), *batches(1)[0])
    with jax.set_mesh(mesh):
        run = trainer.init(placed(start(), mesh, SPECS))
        assert_close(trainer.step(run, *placed(batches(1)[0], mesh, P("a")))[1], expected, 2e-5)


@each_kind
def test_added_rows_are_split_as_the_table_is(kind):
    mesh, trainer = make_mesh(kind, a=4), jk.trainer(loss, jk.adamw(0.1), tables=TABLES)
    run = trainer.init(placed(start(jnp.bfloat16), mesh, SPECS))
    run = trainer.with_params(run, jax.device_get(start(rows=48)))
    inner = run.opt_state.inner_state
    for x in (run.stored_params, run.opt_state.row_steps, inner.master, inner.mu):
        assert x["table"].addressable_shards[0].data.shape[0] == 12
    assert_close(inner.master, start(rows=48), 2**-8)


@needs_cpu_kernels
@pytest.mark.stock_xla
def test_no_row_of_state_leaves_its_device():
    mesh, (ids, targets) = make_mesh("Explicit", a=4), batches(1, size=256)[0]

    def exchanges(tx):
        trainer = jk.trainer(loss, tx, tables="auto")
        with jax.set_mesh(mesh):
            run = trainer.init(placed(start(jnp.bfloat16, rows=100_000), mesh, SPECS))
            batch = placed((ids, targets), mesh, P("a"))
            compiled = jax.jit(trainer.step, donate_argnums=0).lower(run, *batch).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 100_000
        return sum(size for _, size in collectives(compiled))

    groups = {"table": jk.adamw(0.1), "rest": optax.lion(0.1)}
    both = exchanges(jk.partition(groups, {"head": "rest", "stack": "rest", "table": "table"}))
    # Adagrad by row has next to no state to send.
    assert both < exchanges(jk.adagrad(0.1, rowwise_mask=TABLES, master_weights=False)) + 256 * 4


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_it_steps_inside_a_shard_map(micro_batches):
    mesh, data = make_mesh("Explicit", a=4), batches(2)

    def mean(params, ids, targets):
        rows = jax.lax.pcast(params["table"], "a", to="varying")[ids]
        return jax.lax.pmean(
            ((through(params["stack"], rows) @ params["head"] - targets) ** 2).mean(), "a"
        )

    trainer = jk.trainer(mean, jk.adamw(0.01), micro_batches=micro_batches, norms=True)
    step = jax.jit(
        jax.shard_map(trainer.step, mesh=mesh, in_specs=(P(), P("a"), P("a")), out_specs=P())
    )
    run = trainer.init(placed(start(), mesh, P()))
    for batch in placed(data, mesh, P("a")):
        run, _ = step(run, *batch)
    assert_follows(run.stored_params, plain(loss, optax.adamw(0.01), start(), data), start())
