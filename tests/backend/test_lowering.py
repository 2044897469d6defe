"""Every public function lowers for GPUs and TPUs, with no CPU kernel and no float64 in it.

Lowering needs no such device. It shows that the program exists there, not that it is right or fast.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest
from support import needs_cpu_kernels

import jaxopt_kernels as jk

PLATFORMS = ("cuda", "rocm", "tpu")
# Large enough for every native kernel: smooth L1's starts at 65,536 elements.
ROWS, CHANNELS, LOOKUPS = 1024, 64, 256
# With x64, JAX writes a Python number as a float64 constant and converts it at once. Any other
# float64 is an array, the result of an operation, or a returned value.
FLOAT64 = r"x(complex<)?f64>|stablehlo\.(?!constant).*f64>+$|return .*f64>"


class Case(NamedTuple):
    run: Callable  # Of two arrays of ROWS x CHANNELS, and LOOKUPS ids.
    covers: tuple = ()
    has_kernel: bool = True


def optimizer(make, *, wrap=lambda tx: tx, sparse=False, fused=False, **options):
    def run(x, y, ids):
        tx = wrap(make(0.1, weight_decay=0.01, **options))
        grads = jk.RowSparse(ids, y[:LOOKUPS], ROWS) if sparse else y
        if fused:
            params, state = jk.step(tx, grads, tx.init(x), x, skip_update=ids[0] < 0)
            return params, state, jk.master_params(state, params)
        updates, state = tx.update(grads, tx.init(x), x)
        return optax.apply_updates(x, updates), state

    return run


def batch_norm(*, training, masked=False):
    def run(x, y, ids):
        mask = x[:, :1] > 0 if masked else None
        stats = jk.batch_norm_init(CHANNELS)
        return jk.batch_norm(x, y[0], y[1], stats, training=training, mask=mask)

    return run


def clipping(x, y, ids):
    grads, tx = (x, jk.RowSparse(ids, y[:LOOKUPS], ROWS)), jk.clip_by_global_norm(1.0)
    return tx.update(grads, tx.init((x, y))), jk.global_norm(grads), jk.all_finite(grads)


def row_sparse(x, y, ids):
    grad = jk.RowSparse(ids, y[:LOOKUPS], ROWS)
    return (2 * grad + grad).merge(), grad.to_dense(), x + grad


def sparse_grad(x, y, ids):
    def loss(params):
        return jnp.sum(params[0][ids] * params[1][:LOOKUPS])

    return jk.sparse_value_and_grad(loss, (True, False), padding_id=0)((x, y))


def bags(x, y, ids):
    def loss(table):
        return jnp.sum(jk.embedding_bag(table, ids.reshape(-1, 4), combiner="mean") * y[:1])

    tx = jk.lazy_rows(jk.lamb(0.1), catch_up=True)
    x, state = jk.catch_up(tx, tx.init(x), x, jk.touched_rows(loss, True)(x))
    return jk.step(tx, jk.sparse_value_and_grad(loss, True)(x)[1], state, x)


def whole_step(x, y, ids):
    def loss(params, ids):
        table, stack = params
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), table[ids], stack)[0].sum()

    tx = jk.partition({"table": jk.momentum(0.1), "stack": jk.adamw(0.1)}, ("table", "stack"))
    trainer = jk.trainer(loss, tx, tables=(True, False), norms=True)
    return trainer.step(trainer.init((x, y.reshape(-1, CHANNELS, CHANNELS))), ids)


def five_bytes(x, y, ids):
    """Its state has no derivative."""
    x, y = jax.lax.stop_gradient((x, y))
    small = jk.adamw(0.1, state_dtype=jnp.int8, master_dtype=jnp.int8)
    params, state = jk.convert_storage(small, jk.adamw(0.1).init(x), x, jnp.bfloat16)
    return jk.step(small, y, state, params)


STOCHASTIC = {"state_dtype": jnp.bfloat16, "master_weights": False}
CASES = {
    "momentum": Case(optimizer(jk.momentum, nesterov=True), (jk.momentum,), has_kernel=False),
    "fused momentum": Case(optimizer(jk.momentum, fused=True)),
    "rmsprop": Case(optimizer(jk.rmsprop, centered=True, momentum=0.9), (jk.rmsprop,)),
    "lamb": Case(optimizer(jk.lamb, max_trust_ratio=10.0), (jk.lamb,)),
    "adamw": Case(optimizer(jk.adamw, max_grad_norm=1.0, lr_scale=0.5), (jk.adamw,)),
    "adagrad by row": Case(optimizer(jk.adagrad, rowwise_mask=True, fused=True), (jk.adagrad,)),
    "bags that catch up": Case(bags, (jk.embedding_bag, jk.touched_rows, jk.catch_up)),
    "trainer": Case(whole_step, (jk.trainer, jk.partition)),
    "wrappers": Case(
        optimizer(jk.adagrad, wrap=lambda tx: jk.skip_together(jk.mixed_precision(tx)), fused=True),
        (jk.skip_together, jk.mixed_precision),
    ),
    "lamb by slice": Case(
        optimizer(jk.lamb, per_slice_mask=True, master_weights=False), has_kernel=False
    ),
    "fused step that skips": Case(
        optimizer(jk.lamb, fused=True, skip_nonfinite=True), (jk.step, jk.master_params)
    ),
    "exact sparse step": Case(optimizer(jk.rmsprop, sparse=True, skip_nonfinite=True)),
    "lazy sparse step": Case(
        optimizer(jk.lamb, sparse=True, wrap=jk.lazy_rows, fused=True), (jk.lazy_rows,)
    ),
    "narrow state": Case(optimizer(jk.rmsprop, state_dtype=jnp.bfloat16), has_kernel=False),
    "stochastic rounding": Case(optimizer(jk.lamb, **STOCHASTIC)),
    "lazy stochastic rounding": Case(
        optimizer(jk.momentum, sparse=True, wrap=jk.lazy_rows, fused=True, **STOCHASTIC)
    ),
    "five bytes": Case(five_bytes, (jk.convert_storage,)),
    "RowSparse": Case(row_sparse, has_kernel=False),
    "sparse gradient": Case(sparse_grad, (jk.sparse_value_and_grad,), has_kernel=False),
    "clipping": Case(clipping, (jk.clip_by_global_norm, jk.global_norm, jk.all_finite)),
    "smooth L1": Case(
        lambda x, y, _: jk.smooth_l1_loss(x, y, reduction="mean"), (jk.smooth_l1_loss,)
    ),
    "masked smooth L1": Case(
        lambda x, y, _: jk.smooth_l1_loss(x, y, where=y > 0, weights=y[0]), has_kernel=False
    ),
    "smooth L1 gradient": Case(
        lambda x, y, _: jk.smooth_l1_grad(x, y, 1.0), (jk.smooth_l1_grad,), has_kernel=False
    ),
    "batch norm": Case(batch_norm(training=True), (jk.batch_norm, jk.batch_norm_init)),
    "masked batch norm": Case(batch_norm(training=True, masked=True), has_kernel=False),
    "batch norm in inference": Case(batch_norm(training=False)),
    "folding": Case(
        lambda x, y, _: jk.fold_batch_norm(x, y[0], y[1], y[2], (y[3], y[4] ** 2)),
        (jk.fold_batch_norm,),
        has_kernel=False,
    ),
    "batch statistics": Case(
        lambda x, y, _: jk.batch_statistics(x), (jk.batch_statistics,), has_kernel=False
    ),
}


def trace(run, dtype):
    """One program with the plain call and its reverse mode, which take different code."""

    def float_results(x, y, ids):
        leaves = jax.tree.leaves(run(x, y, ids))
        return [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def forward_and_backward(x, y, ids):
        results, pull_back = jax.vjp(functools.partial(float_results, ids=ids), x, y)
        return run(x, y, ids), pull_back(results)

    array = jax.ShapeDtypeStruct((ROWS, CHANNELS), dtype)
    return jax.jit(forward_and_backward).trace(array, array, jax.ShapeDtypeStruct((LOOKUPS,), "i4"))


def lines_with(pattern, traced, platform):
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    return [line.strip() for line in program.splitlines() if re.search(pattern, line)]


def test_the_cases_cover_every_public_function():
    on_the_host = {jk.load_kernels, jk.reestimate_batch_norm}
    public = {getattr(jk, name) for name in jk.__all__} - on_the_host
    covered = {function for case in CASES.values() for function in case.covers}
    assert covered == {member for member in public if not inspect.isclass(member)}


@pytest.mark.quick_only("^(lamb|five bytes|clipping|batch norm|RowSparse)-bfloat16-x64")
@pytest.mark.parametrize("x64", [False, True], ids=["x32", "x64"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_accelerators_get_no_custom_call_and_no_float64(cuda_as_installed, name, dtype, x64):
    with jax.enable_x64(x64):
        traced = trace(CASES[name].run, dtype)
        for platform in PLATFORMS:
            assert lines_with(f"custom_call|{FLOAT64}", traced, platform) == [], platform


@needs_cpu_kernels
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.has_kernel])
def test_the_same_cases_get_a_kernel_on_the_cpu(name):
    assert lines_with(r"custom_call @jk_", trace(CASES[name].run, "float32"), "cpu")


@pytest.mark.parametrize(
    "widen", [lambda x: x.astype(float).astype(x.dtype), lambda x: x * jnp.sqrt(2.0)]
)
def test_float64_is_noticed(x64, widen):
    assert lines_with(FLOAT64, trace(lambda x, *_: widen(x), "float32"), "tpu")
