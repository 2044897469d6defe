"""What is particular to the CUDA kernels. These run on a GPU, or on the emulator."""

import contextlib
import ctypes
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BUILD, HAS_NATIVE, IS_EMULATED, PLATFORM, assert_close, assert_same_bits, run

import jaxopt_kernels as jk
from jaxopt_kernels._src.backend import cuda, library
from jaxopt_kernels._src.rows import kernels, operations
from jaxopt_kernels._src.rows.terms import RowTerms

pytestmark = pytest.mark.skipif(
    not (HAS_NATIVE and BUILD.is_cuda), reason="needs a GPU, or `make test-cuda`"
)
needs_emulator = pytest.mark.skipif(not IS_EMULATED, reason="needs the emulator")
SIX_BYTES = {"master_weights": False, "state_dtype": jnp.bfloat16}


def setting(name):
    return ctypes.c_int64.in_dll(ctypes.CDLL(str(BUILD.path)), f"jk_emulator_{name}")


@contextlib.contextmanager
def shifted(unit, count):
    setting(f"shift_{unit}").value = count
    try:
        yield
    finally:
        setting(f"shift_{unit}").value = 0


def runs_of_ids(width):
    """Runs that start and end on each side of a tile's edge, with sums that are exact."""
    lengths = [1, 31, 32, 33, 64, 5, 858, 1024, 1023, 1025, 3 * 1024 + 70, 2, 1100]
    ids = np.repeat([*range(1, 2 * len(lengths) - 1, 2), -1], lengths)
    rng = np.random.default_rng(0)
    ids, values = rng.permutation(ids), rng.integers(-8, 9, (len(ids), width)).astype("f")
    sums = np.zeros((27, width), "f")
    np.add.at(sums, ids, values)
    return jk.RowSparse(ids, values, 26), sums[:-1]


@pytest.mark.parametrize("width", [1, 6, 8, 1028])
def test_runs_of_any_length_are_summed_whole(width):
    grad, sums = runs_of_ids(width)
    table = np.zeros(grad.shape, "f")
    tx = jk.lazy_rows(jk.momentum(1.0, backend="native"))
    np.testing.assert_array_equal(-run(tx, [table] * 2, [[grad] * 2], jk.step)[0][1], sums)
    terms = RowTerms(grad.ids, grad.values, grad.num_rows)
    ids, merged = operations.merge(terms, "native")
    np.testing.assert_array_equal(ids, [*range(1, 25, 2), *[26] * 14])
    np.testing.assert_array_equal(merged, np.pad(sums[1:25:2], [(0, 14), (0, 0)]))
    assert_close(jk.global_norm(grad, backend="native"), np.linalg.norm(np.float64(sums)))
    by_row, defined = (
        run(
            jk.lazy_rows(jk.adagrad(0.1, rowwise_mask=True, weight_decay=0.1, backend=backend)),
            table + 1,
            [grad],
            jk.step,
        )
        for backend in ("native", "xla")
    )
    assert_close(by_row, defined)


def test_tables_with_more_rows_than_one_sort_can_tell_apart():
    rows = 2**31 - 2
    grad = jk.RowSparse([rows - 1, 0, -1, rows - 1, 0], [1.0, 1.0, 9.0, 2.0, 3.0], rows)
    assert jk.global_norm([grad, 2 * grad, 2 * grad] * 25, backend="native") == 75


def test_a_leaf_with_more_shares_than_blocks():
    size = 16384 * 4096 + 4099
    x = jnp.zeros(size, jnp.bfloat16).at[np.array([0, 5119, 5120, -1])].set(1)
    assert jk.global_norm(x, backend="native") == 2


def mixed_step(make, **options):
    rng = np.random.default_rng(0)
    params = [jnp.asarray(rng.normal(size=(40, 8)), d) for d in ("f4", "bfloat16", "f2", "f4")]
    sparse = jk.RowSparse(rng.integers(-1, 3, 200), rng.integers(-8, 9, (200, 8)) / 4, 40)
    tx = jk.lazy_rows(make(0.1, backend="native", **options), catch_up=[False] * 3 + [True])
    step = jax.jit(functools.partial(jk.step, tx))
    args = [*params[:2], sparse, sparse], tx.init(params), params
    return lambda: jax.block_until_ready(step(*args))


@needs_emulator
@pytest.mark.parametrize("options", [{}, SIX_BYTES], ids=["masters", "six_bytes"])
def test_buffers_too_misaligned_for_packs_give_the_same_bits(options):
    step = mixed_step(jk.adamw, skip_nonfinite=True, **options)
    expected = step()
    for count in (1, 2):
        with shifted("elements", count):
            assert_same_bits(step(), expected)


@needs_emulator
def test_a_buffer_that_splits_an_element_is_refused():
    step = mixed_step(jk.adamw)
    with shifted("bytes", 1), pytest.raises(jax.errors.JaxRuntimeError, match="not aligned"):
        step()


@needs_emulator
@pytest.mark.parametrize(("make", "launches"), [(jk.momentum, 2), (jk.lamb, 3)])
def test_launches_do_not_grow_with_the_leaves(make, launches):
    tx, params = make(0.1, max_grad_norm=1.0, backend="native"), [np.ones(5, "f")] * 64
    before = setting("launches").value
    jax.block_until_ready(run(tx, params, [params], jk.step))
    assert setting("launches").value - before == 2 + launches


def test_too_little_scratch_is_refused(monkeypatch):
    monkeypatch.setattr(cuda, "scratch", lambda *_: jax.ShapeDtypeStruct((8,), np.uint8))
    for step in (mixed_step(jk.lamb), lambda: jk.global_norm(np.ones(9), backend="native").item()):
        with pytest.raises(jax.errors.JaxRuntimeError, match="scratch is too small"):
            step()


def test_too_many_leaves_for_a_call_are_refused(monkeypatch):
    monkeypatch.setattr("jaxopt_kernels._src.engine.natively.MAX_LEAVES", 65)
    params = [np.ones(1, "f")] * 65
    with pytest.raises(jax.errors.JaxRuntimeError, match="too many leaves"):
        jax.block_until_ready(run(jk.momentum(0.1, backend="native"), params, [params], jk.step))


@needs_emulator
def test_wrong_places_and_ranks_reach_nothing_outside_a_buffer(monkeypatch):
    sort = cuda.sorted_ids

    def spoiled(work):
        (keys, order, *ranks), first_keys = sort(work)
        return [keys, order + np.uint32(2**31), *(~x for x in ranks)], first_keys

    monkeypatch.setattr(cuda, "sorted_ids", spoiled)
    grad = runs_of_ids(4)[0]
    terms = RowTerms(grad.ids, grad.values, grad.num_rows)
    library.why_unavailable(PLATFORM)
    assert not library.calling(BUILD, kernels.merge)(terms)[1].any()
    assert not library.calling(BUILD, kernels.pool)(terms).any()
