"""The native kernel, and the choice between it and XLA."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import REQUIRE_NATIVE, assert_close, assert_same_bits, needs_native, run

import jaxopt_kernels as jk
from jaxopt_kernels._src import rows as row_ops
from jaxopt_kernels._src.native import library

pytestmark = needs_native
# Around the vector width, the chunk size, and the size at which threads join in.
SIZES = [0, 1, 15, 16, 17, 1023, 1025, 16383, 16384, 16385, 200_003]


def train(backend, dtype=np.float32):
    rng = np.random.default_rng(0)
    params, *grads = ([rng.normal(size=n).astype(dtype) for n in SIZES] for _ in range(3))
    return run(jk.lamb(0.1, weight_decay=0.1, backend=backend), params, grads)


def kernel_calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count("jk_lamb_moments")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-13)])
def test_agrees_with_xla(x64, dtype, tolerance):
    (params, state), (xla_params, xla_state) = train(REQUIRE_NATIVE, dtype), train("xla", dtype)
    assert_close((params, state.mu, state.nu), (xla_params, xla_state.mu, xla_state.nu), tolerance)
    assert_close(state.trust_ratio, xla_state.trust_ratio)


@pytest.mark.parametrize("shape", [(70_001,), (9000, 17), (5, 20_000), (300, 2, 3), (4, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("wrap", [lambda tx: tx, jk.lazy_rows], ids=["exact", "lazy"])
def test_sparse_steps_agree_with_xla(x64, shape, dtype, wrap):
    rng, count = np.random.default_rng(0), min(2 * shape[0], 9001)
    table = rng.normal(size=shape).astype(dtype)
    ids, values = (
        rng.integers(-1, shape[0] + 1, (2, count)),
        rng.normal(size=(2, count, *shape[1:])),
    )
    grads = [
        [table, jk.RowSparse(i, v.astype(dtype), shape[0]), jk.RowSparse(i[:0], v[:0], shape[0])]
        for i, v in zip(ids, values, strict=True)
    ]
    native, xla = (
        run(wrap(jk.lamb(0.1, weight_decay=0.1, backend=backend)), [table] * 3, grads)
        for backend in (REQUIRE_NATIVE, "xla")
    )
    assert_close(native, xla)


def test_merge_sorts_by_every_digit():
    rows = 2**31 - 2
    ids = jnp.array([2**30, 2**22, rows, 2**11, 1, 2**30, rows - 1])
    distinct, sums = row_ops.merge(ids, jnp.arange(7.0), rows, REQUIRE_NATIVE)
    assert distinct.tolist() == [1, 2**11, 2**22, 2**30, rows - 1, rows, rows]
    assert sums.tolist() == [4, 3, 1, 5, 6, 0, 0]


def test_lazy_rows_follows_the_back_end_of_its_optimizer():
    table, grad = jnp.ones((9, 2)), jk.RowSparse([1], np.ones((1, 2)), 9)
    for inner, native in [(optax.adam(0.1), True), (jk.lamb(0.1, backend="xla"), False)]:
        tx = jk.lazy_rows(inner)
        text = jax.jit(jk.step, static_argnums=0).lower(tx, grad, tx.init(table), table).as_text()
        assert [f"jk_{name}_rows" in text for name in ("merge", "take", "put")] == [native] * 3


def test_every_instruction_set_gives_the_same_bits(monkeypatch):
    expected = train(REQUIRE_NATIVE)
    for narrower in range(library.instruction_set()):
        monkeypatch.setattr(library, "instruction_set", lambda index=narrower: index)
        assert_same_bits(train(REQUIRE_NATIVE), expected)


DIGEST = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np, jaxopt_kernels as jk
params, grads = np.random.default_rng(0).normal(size=(2, 1_000_003)).astype("float32")
grads[::7] = 1e-19  # Its square is subnormal.
tx = jk.lamb(0.1, backend="_native")
state = jax.jit(tx.update)(grads, tx.init(params), params)[1]
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(state))).hexdigest())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux to pin threads")
def test_the_number_of_threads_changes_no_bit():
    one, many = (subprocess.check_output([sys.executable, "-c", DIGEST, n]) for n in ("1", "64"))
    assert len(one) > 64
    assert one == many


def test_from_several_python_threads():
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(train, [REQUIRE_NATIVE] * 3)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize(("backend", "calls"), [("auto", 1), ("xla", 0)])
def test_one_call_serves_all_leaves(backend, calls):
    tx, params = jk.lamb(0.1, backend=backend), [jnp.ones(n) for n in (3, 4, 5)] + [jnp.bfloat16(1)]
    assert kernel_calls(tx.update, params, tx.init(params), params) == calls


def test_transformed_and_exported_steps_run_on_xla():
    tx, x = jk.lamb(0.1), jnp.ones(3)

    def step(params):
        return jk.step(tx, x, tx.init(params), params)[0].sum()

    assert kernel_calls(step, x) == 1
    assert kernel_calls(jax.checkpoint(step), x) == 1
    assert kernel_calls(jax.vmap(step), jnp.ones((2, 3))) == 0
    assert kernel_calls(jax.hessian(step), x) == 0
    assert_close(jax.export.export(jax.jit(step))(x).call(x), step(x))
    with jax.disable_jit():
        assert_close(step(x), 2.7)


def test_requiring_the_kernel_raises_rather_than_fall_back(mesh, monkeypatch):
    tx = jk.lamb(0.1, backend=REQUIRE_NATIVE)
    step = lambda params: tx.update(params, tx.init(params), params)  # noqa: E731
    split = NamedSharding(mesh, P("i"))
    with pytest.raises(RuntimeError, match="no native kernel"):
        jk.momentum(0.1, backend=REQUIRE_NATIVE)
    with pytest.raises(RuntimeError, match="no input is of a kind"):
        step(jnp.ones(2, jnp.complex64))
    with pytest.raises(RuntimeError, match="not for one CPU device"):
        step(jax.device_put(jnp.ones(2), split))
    with pytest.raises(RuntimeError, match="not for one CPU device"):
        jax.jit(step, in_shardings=split)(jnp.ones(2))
    monkeypatch.setattr(library, "why_unavailable", lambda: "there is no compiler")
    with pytest.raises(RuntimeError, match="there is no compiler"):
        step(jnp.ones(2))


@pytest.mark.parametrize(
    ("grad", "in_place", "message"),
    [
        (jnp.ones(3), {5: 1, 6: 2}, "wrong dtype or size"),
        (jnp.ones(4, jnp.float16), {5: 1, 6: 2}, "wrong dtype or size"),
        (jnp.ones(4), {}, "not aliased"),
    ],
)
def test_the_handler_checks_its_operands(grad, in_place, message):
    assert library.why_unavailable() is None
    x = jnp.ones(4)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(1, 2), (4,), (4,)]]
    call = library.ffi_call("jk_lamb_moments", results, in_place)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(
            call(
                jnp.array(False),
                jnp.ones(7),
                jnp.ones(1),
                x,
                grad,
                x,
                x,
                sparse_leaves=np.int64([]),
            )
        )
