"""`lazy_rows` refuses what would depend on its blocks' zero rows or length, and nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import make_mesh, sharded
from jax import P
from jax.sharding import NamedSharding
from optax import chain
from support import NATIVE, OPTIMIZERS, assert_close, densified, each_backend, each_road, run

import jaxopt_kernels as jk
from jaxopt_kernels._src.tables import lazy_rows, padding

ROWS = 2000
PARAMS = {"table": np.ones((ROWS, 4), np.float32), "bias": np.ones(4, np.float32)}
GRADS = PARAMS | {"table": jk.RowSparse([1, 1, 5, -1], np.ones((4, 4), np.float32), ROWS)}
DENSE_ONLY = {"table": False, "bias": True}
PADDING = r"update of params\['table'\] would depend on the rows of zeros.*optax.masked"
LENGTH = "depends on a table's length.*by path"
WARM_UP = optax.warmup_cosine_decay_schedule(0.0, 0.1, 100, 1000)
ADAM, RMS = optax.adam(0.1), optax.clip_by_block_rms(1.0)
NOISE = optax.add_noise(1e-6, 0.55, key=0)


def is_long(params):
    return jax.tree.map(lambda x: len(x) > 100, params)


def by_leaf(function):
    return optax.stateless_with_tree_map(lambda g, _: function(g))


def rms_of_the_last_step():
    def update(grads, old, params=None):
        new = jax.tree.map(lambda g: jnp.sqrt(jnp.mean(g**2)), grads)
        return jax.tree.map(jnp.divide, grads, old), new

    return optax.GradientTransformation(
        lambda params: jax.tree.map(lambda _: jnp.ones(()), params), update
    )


def logs_a_mean():
    return optax.GradientTransformation(
        lambda _: jnp.zeros(()), lambda g, *_: (g, jnp.mean(g["table"]))
    )


def after_100_steps(function):
    def update(grads, count, params=None):
        return jax.tree.map(lambda g: jnp.where(count > 100, function(g), g), grads), count + 1

    return optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), update)


def needs_the_dense_leaf(params):
    return {name: x.ndim > 1 for name, x in params.items()}


UNSOUND = {
    "block_rms": (RMS, PADDING),
    "block_rms_never_reached": (chain(ADAM, optax.clip_by_block_rms(1e6)), PADDING),
    "block_rms_at_rate_0": (chain(optax.adam(WARM_UP), RMS, optax.scale(0.0)), PADDING),
    "param_block_rms": (chain(optax.scale_by_param_block_rms(), ADAM), PADDING),
    "noise_then_clipping": (chain(NOISE, optax.clip_by_global_norm(100.0)), PADDING),
    "noise_then_our_clipping": (chain(NOISE, jk.adamw(0.1, max_grad_norm=1.0)), PADDING),
    "eps_0_then_a_ratio": (optax.lamb(0.1, eps=0.0), PADDING),
    "injected_eps_0": (optax.inject_hyperparams(optax.lamb)(0.1, eps=0.0), PADDING),
    "mean_of_the_last_step": (rms_of_the_last_step(), PADDING),
    "mean_in_a_late_branch": (optax.conditionally_transform(RMS, lambda t: t > 10**6), PADDING),
    "mean_after_a_warm_up": (after_100_steps(lambda g: g - g.mean()), PADDING),
    "mean_of_columns": (by_leaf(lambda g: g - g.mean(0, keepdims=True)), PADDING),
    "minimum": (by_leaf(lambda g: g * jnp.abs(g).min()), PADDING),
    "masked_by_a_function": (optax.masked(RMS, needs_the_dense_leaf), PADDING),
    "in_our_wrappers": (jk.skip_together(jk.mixed_precision(chain(RMS, ADAM))), PADDING),
    "before_rounding": (chain(RMS, jk.adamw(0.1, state_dtype=jnp.bfloat16)), PADDING),
    "rate_by_length": (by_leaf(lambda g: g * (0.1 if len(g) > 100 else 1.0)), PADDING),
    "decay_by_length": (optax.add_decayed_weights(0.1, is_long), LENGTH),
    "state_by_length": (optax.masked(ADAM, is_long), LENGTH),
    "our_decay_by_length": (chain(jk.adamw(0.1, weight_decay_mask=is_long)), LENGTH),
    "rate_for_each_row": (
        optax.masked(by_leaf(lambda g: g * np.ones((ROWS, 1))), {"table": True, "bias": False}),
        LENGTH,
    ),
    "schedule_free": (optax.contrib.schedule_free_adamw(0.1), "schedule_free on a table"),
}
OPTAX = "adabelief adadelta adagrad adam adamax adamw amsgrad fromage lamb lars lion nadam novograd"
SOUND = {
    **{name: getattr(optax, name)(0.1) for name in [*OPTAX.split(), "radam", "rmsprop", "yogi"]},
    "warm_up": optax.adamw(WARM_UP, mask=needs_the_dense_leaf),
    "eps_0": optax.adam(0.1, eps=0.0),
    "global_norm": chain(optax.clip_by_global_norm(1.0), ADAM),
    "clipped_twice": chain(*[optax.clip_by_global_norm(1e-5)] * 2),
    "small_norms": chain(optax.scale_by_param_block_norm(), optax.scale_by_trust_ratio(1.0)),
    "mean_of_each_row": optax.centralize(),
    "logged_mean": logs_a_mean(),
    "noisy_sgd": optax.noisy_sgd(0.1, key=0),
    "noise_of_another_generator": optax.add_noise(0.1, 0.5, jax.random.key(0, impl="rbg")),
    "clipping_then_noise": chain(optax.clip_by_global_norm(1.0), NOISE),
    "partition": optax.partition({0: ADAM, 1: jk.lamb(0.1)}, {"table": 1, "bias": 0}),
    "injected": optax.inject_hyperparams(optax.lamb)(WARM_UP),
    "apply_if_finite": optax.apply_if_finite(ADAM, 3),
    "our_wrappers": jk.skip_together(jk.mixed_precision(ADAM)),
    "our_ratio_by_row": chain(jk.lamb(0.1, per_slice_mask=True)),
    "our_rounding": chain(jk.adamw(0.1, state_dtype=jnp.bfloat16, stochastic_rounding=True)),
    "lazy_rows_twice": jk.lazy_rows(ADAM),
    "block_rms_on_dense_leaves": chain(optax.masked(RMS, DENSE_ONLY), ADAM),
    "schedule_free_on_dense_leaves": optax.masked(optax.contrib.schedule_free_sgd(), DENSE_ONLY),
    **{
        f"our_{name}": chain(jk.clip_by_global_norm(1.0), make(0.1, skip_nonfinite=True))
        for name, make in OPTIMIZERS.items()
    },
}


def stepped(inner, params=PARAMS, grads=GRADS, **extra):
    tx = jk.lazy_rows(inner)
    return jk.step(tx, grads, tx.init(params), params, **extra)[0]


def trace(inner, **options):
    jax.eval_shape(lambda: stepped(inner, **options))


@pytest.fixture
def verdicts(monkeypatch):
    """Whether each check that came to an end found an update affected. One may give up instead."""
    found, run_programs = [], padding._run

    def spy(programs, arguments):
        results = run_programs(programs, arguments)
        if not arguments:
            found.append(any(x.is_affected for x in results))
        return results

    monkeypatch.setattr(padding, "_run", spy)
    return found


@pytest.mark.parametrize("name", UNSOUND)
def test_what_depends_on_the_block_is_refused_in_the_step(name):
    inner, message = UNSOUND[name]
    tx = jk.lazy_rows(inner)
    state = jax.eval_shape(tx.init, PARAMS)
    for step in (functools.partial(jk.step, tx), tx.update):
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(step, GRADS, state, PARAMS)


@pytest.mark.quick_only("^(?!our_.*_(xla|native|auto))|momentum|lamb")
@pytest.mark.parametrize("name", SOUND)
def test_what_is_sound_is_checked_and_passes(name, verdicts):
    trace(SOUND[name])
    assert verdicts[-1] is False


@pytest.mark.parametrize("row", [(), (1,), (300,), (2, 3)], ids=str)
def test_rows_of_any_shape(row, verdicts):
    shape = {"params": {"table": np.ones((ROWS, *row), np.float32)}}
    shape["grads"] = {"table": jk.RowSparse([0], np.ones((1, *row), np.float32), ROWS)}
    trace(chain(jk.momentum(0.1, backend="xla"), jk.lamb(0.1, backend=NATIVE)), **shape)
    assert verdicts[-1] is False
    with pytest.raises(ValueError, match=PADDING):
        trace(RMS, **shape)


def test_dense_gradients_have_no_padding():
    trace(RMS, grads=densified(GRADS))


def test_the_error_names_the_table_that_is_affected():
    params, grads = ({"first": x["table"]} | x for x in (PARAMS, GRADS))
    inner = optax.masked(RMS, {"first": False, "table": True, "bias": False})
    with pytest.raises(ValueError, match=PADDING):
        trace(inner, params=params, grads=grads)


def with_rate(stage, rate, **options):
    return stepped(chain(stage, optax.adam(rate)), **options)["table"]


def under_jit(stage):
    return jax.jit(functools.partial(with_rate, stage)).trace(0.1)


def under_vmap(stage):
    return jax.eval_shape(jax.vmap(functools.partial(with_rate, stage)), jnp.ones(2))


def under_grad(stage):
    return jax.eval_shape(jax.grad(lambda rate: with_rate(stage, rate).sum()), 0.1)


def under_shard_map(stage):
    def step(rate, params):
        return with_rate(stage, rate[0], params=params)

    return sharded(step, make_mesh(i=2), P("i"), P("i")).trace(
        jnp.ones(2), jax.tree.map(lambda x: np.concatenate([x, x]), PARAMS)
    )


def on_a_mesh(kind, stage):
    with jax.set_mesh(mesh := make_mesh(kind, i=2)):
        params = jax.device_put(PARAMS, NamedSharding(mesh, P("i")))
        step = jax.jit(lambda rate, params: with_rate(stage, rate, params=params))
        return step.trace(jnp.float32(0.1), params)


def injected_around(stage):
    tx = optax.inject_hyperparams(lambda rate: jk.lazy_rows(chain(stage, optax.adam(rate))))(0.1)
    return jax.jit(tx.update).trace(GRADS, tx.init(PARAMS), PARAMS)


def with_a_keyword(stage):
    inner = chain(stage, optax.polyak_sgd(), optax.contrib.reduce_on_plateau())
    return jax.jit(lambda value: stepped(inner, value=value)).trace(1.0)


CONTEXTS = {
    "eager": lambda stage: with_rate(stage, 0.1),
    "jit": under_jit,
    "vmap": under_vmap,
    "grad": under_grad,
    "shard_map": under_shard_map,
    "automatic": functools.partial(on_a_mesh, "Auto"),
    "explicit": functools.partial(on_a_mesh, "Explicit"),
    "injected": injected_around,
    "keyword": with_a_keyword,
}


@pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
def test_the_check_works_wherever_the_step_runs(context):
    context(optax.clip_by_global_norm(1.0))
    with pytest.raises(ValueError, match=PADDING):
        context(RMS)


def test_a_stage_that_sums_over_shards_is_not_refused(mesh):
    def step(params):
        return stepped(jk.clip_by_global_norm(1.0, axis_name="i"), params=params)

    sharded(step, mesh, P(), P()).trace(PARAMS)


def test_the_check_calls_no_callback():
    calls = []

    def logged(g):
        jax.lax.cond(g.sum() > 0, lambda: jax.debug.callback(calls.append, g), lambda: None)
        jax.debug.callback(calls.append, g)
        return g

    def on_the_host(g):
        like = jax.ShapeDtypeStruct(g.shape, g.dtype)
        return jax.pure_callback(lambda g: calls.append(g) or g, like, g)

    with pytest.raises(ValueError, match=PADDING):
        trace(chain(by_leaf(logged), RMS))
    trace(by_leaf(on_the_host))
    jax.effects_barrier()
    assert not calls


def test_eager_steps_check_once_and_a_refusal_stays(monkeypatch):
    checks = []
    monkeypatch.setattr(
        lazy_rows, "check_padding", lambda *args: checks.append(padding.check_padding(*args))
    )
    sound, unsound = jk.lazy_rows(optax.sgd(0.1)), jk.lazy_rows(RMS)
    for _ in range(2):
        sound.update(GRADS, sound.init(PARAMS), PARAMS)
        with pytest.raises(ValueError, match=PADDING):
            unsound.update(GRADS, unsound.init(PARAMS), PARAMS)
    assert len(checks) == 1


def test_dense_leaves_add_nothing_to_the_check(monkeypatch):
    def operations(count):
        dense = {f"dense{i}": np.ones(i + 1, np.float32) for i in range(count)}
        inner = chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))
        calls.clear()
        trace(inner, params=PARAMS | dense, grads=GRADS | dense)
        return len(calls)

    calls, evaluate = [], padding._evaluate
    monkeypatch.setattr(padding, "_evaluate", lambda *args: calls.append(0) or evaluate(*args))
    assert operations(20) == operations(0) > 0


@each_road
@pytest.mark.parametrize("around", [lambda tx: tx, functools.partial(chain, optax.clip(1))])
def test_catching_up_inside_lazy_rows_is_refused_in_the_step(around, step):
    tx = jk.lazy_rows(around(jk.lazy_rows(jk.adamw(1e-2), catch_up=True)))
    state = tx.init(PARAMS["table"])
    with pytest.raises(ValueError, match=r"catches up.*chain\(jk.lazy_rows\(optax.clip"):
        step(tx, GRADS["table"], state, PARAMS["table"])


@each_road
@each_backend
def test_a_lazy_stage_before_catching_up_gives_the_dense_result(backend, step):
    catching_up = jk.lazy_rows(jk.adamw(1e-2, backend=backend), catch_up=True)
    tx = chain(jk.lazy_rows(optax.clip(1)), catching_up)
    rng, first = np.random.default_rng(0), jnp.ones((20, 4))
    grads = [
        jk.RowSparse(rng.integers(20, size=4), rng.normal(0, 2, (4, 4)), 20) for _ in range(30)
    ]

    @jax.jit
    def train_step(table, state, grad):
        table, state = jk.catch_up(catching_up, state, table, grad.ids)
        return step(tx, grad, state, table)

    table, state = first, tx.init(first)
    for grad in grads:
        table, state = train_step(table, state, grad)
    expected, _ = run(chain(optax.clip(1), jk.adamw(1e-2)), first, densified(grads))
    assert_close(jk.catch_up(catching_up, state, table)[0] - 1, expected - 1, 1e-3)


def test_a_member_with_an_axis_name_does_not_hide_the_padding(mesh):
    def trace(stage):
        tx = jk.lazy_rows(optax.chain(stage, jk.lamb(0.1, max_grad_norm=1.0, axis_name="i")))

        @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
        def step(table):
            return jk.step(tx, jk.RowSparse([1, 2], table[:2], 32), tx.init(table), table)[0]

        jax.eval_shape(step, jnp.ones((64, 4)))

    trace(optax.clip(0.1))
    with pytest.raises(ValueError, match="rows of zeros"):
        trace(optax.clip_by_block_rms(0.1))
