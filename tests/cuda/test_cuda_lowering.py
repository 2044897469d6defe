"""The programs that a GPU is given. Lowering needs neither one nor the CUDA kernels."""

import collections
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from support import FACTORIES, IS_EMULATED, needs_native

import jaxopt_kernels as jk
from jaxopt_kernels._src.backend import library

pytestmark = [
    needs_native,
    pytest.mark.usefixtures("cuda_as_installed"),
    pytest.mark.skipif(IS_EMULATED, reason="`make test` has these"),
]
GUARDED = {"weight_decay": 0.01, "max_grad_norm": 1.0, "skip_nonfinite": True}
SIX_BYTES = {"master_weights": False, "state_dtype": jnp.bfloat16}
TABLES = [jax.ShapeDtypeStruct((100_000 + i, 64), "float32") for i in range(26)]


@pytest.fixture
def resnet(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.shapes import RESNET, TREES

    return TREES[RESNET]


def operations(function, *args, platform="cuda"):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return collections.Counter(re.findall(r"= \"?(?:stablehlo\.(\w+)|call)", text))


def dense_step(tx, shapes, dtype):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return operations(
        functools.partial(jk.step, tx), params, jax.eval_shape(tx.init, params), params
    )


@pytest.mark.quick_only("lamb")
@pytest.mark.parametrize("make", FACTORIES)
@pytest.mark.parametrize(
    ("dtype", "options"), [("float32", {}), ("bfloat16", SIX_BYTES)], ids=["float32", "six_bytes"]
)
def test_a_dense_step_is_a_few_calls_and_no_arithmetic_for_each_leaf(resnet, make, dtype, options):
    tx = make(0.1, backend="native", **GUARDED, **options)
    whole, fewer = (dense_step(tx, shapes, dtype) for shapes in (resnet, resnet[:129]))
    assert len(resnet) == 161 and whole["custom_call"] == 4
    assert whole == fewer


def table_step(tx, catches_up, platform="cuda"):
    def loss(tables, ids):
        rows = [table[own] for table, own in zip(tables[1:], ids[1:], strict=True)]
        bags = jk.embedding_bag(tables[0], jnp.stack([ids[0], ids[1]], 1))
        return (jnp.concatenate([bags, *rows], 1) ** 2).sum()

    def step(tables, state, ids):
        if catches_up:
            tables, state = jk.catch_up(tx, state, tables, jk.touched_rows(loss, True)(tables, ids))
        return jk.step(tx, jk.sparse_value_and_grad(loss, True)(tables, ids)[1], state, tables)

    ids = [jax.ShapeDtypeStruct((2048,), "int32")] * len(TABLES)
    return operations(step, TABLES, jax.eval_shape(tx.init, TABLES), ids, platform=platform)


@pytest.mark.parametrize(
    ("make", "catch_up", "calls"),
    [
        (jk.adamw, None, 2),
        (jk.lamb, None, 2),
        (functools.partial(jk.adagrad, rowwise_mask=True), None, 2),
        (jk.adamw, True, 4),
        (jk.lamb, True, 7),
    ],
)
def test_a_step_on_26_tables_is_a_few_calls_with_no_loop_and_no_scatter(make, catch_up, calls):
    tx = jk.lazy_rows(make(0.1, backend="native", **GUARDED), catch_up=catch_up)
    found = table_step(tx, catch_up)
    assert (found["custom_call"], found["while"], found["scatter"]) == (calls, 0, 0)


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_without_kernels_the_merge_has_no_loop(platform):
    grad = jax.eval_shape(lambda: jk.RowSparse(jnp.arange(999), jnp.ones((999, 4)), 5000))
    found = operations(jk.RowSparse.merge, grad, platform=platform)
    assert found["sort"] and not found["while"]


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_only_a_cpu_gets_what_is_written_for_its_compiler(platform):
    def marks(tx, platform):
        params = TABLES[0]
        found = operations(
            tx.update, params, jax.eval_shape(tx.init, params), params, platform=platform
        )
        return found["maximum"], found["minimum"], found["compare"]

    for tx in (
        jk.adamw(0.1, backend="xla"),
        jk.momentum(0.1),
        jk.rmsprop(0.1, centered=True, backend="xla"),
    ):
        assert marks(tx, platform) < marks(tx, "cpu")
        assert marks(tx, platform)[:2] == (0, 0)


@pytest.mark.parametrize(("platform", "barriers"), [("cuda", 1), ("cpu", 0)])
def test_on_a_gpu_xla_finishes_every_gradient_before_it_writes_a_table(platform, barriers):
    tx = jk.lazy_rows(jk.momentum(0.1, backend="xla"))
    assert table_step(tx, False, platform)["optimization_barrier"] == barriers


def test_auto_leaves_a_gpu_to_xla():
    assert not dense_step(jk.lamb(0.1, **GUARDED), [(3,)], "float32")["custom_call"]


def test_native_raises_for_an_operation_without_a_cuda_kernel():
    def normalize(x):
        return jk.batch_norm(x, None, None, jk.batch_norm_init(64), training=True, backend="native")

    with pytest.raises(RuntimeError, match="no kernel for cuda"):
        operations(normalize, TABLES[0])


def test_on_a_gpu_without_its_kernels_native_says_how_to_get_them(monkeypatch, tmp_path):
    (tmp_path / "absent.error").write_text("no CUDA toolkit was found")
    monkeypatch.setitem(library.BUILDS, "cuda", library.CUDA._replace(path=tmp_path / "absent.so"))
    monkeypatch.setattr(library, "devices", lambda _: jax.devices())
    with pytest.raises(RuntimeError, match=r"no CUDA toolkit was found.*JAXOPT_KERNELS_CUDA=1 pip"):
        dense_step(jk.lamb(0.1, backend="native"), [(3,)], "float32")
