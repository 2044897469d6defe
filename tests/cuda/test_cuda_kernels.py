"""What is particular to the CUDA kernels. These run on a GPU, or on the emulator."""

import contextlib
import ctypes
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    BUILD,
    FIVE_BYTES,
    HAS_NATIVE,
    IS_EMULATED,
    NATIVE,
    OPTIMIZERS,
    PLATFORM,
    assert_close,
    assert_same_bits,
    each_road,
    run,
)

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
def emulating(name, value):
    before, setting(name).value = setting(name).value, value
    try:
        yield
    finally:
        setting(name).value = before


def launches_of(function):
    """Its number of launches, and how many of those were of a general loop."""
    counters = setting("launches"), setting("general_launches")
    before = [x.value for x in counters]
    jax.block_until_ready(function())
    return [x.value - old for x, old in zip(counters, before, strict=True)]


def runs_of_ids(width):
    """Runs that start and end on each side of a cut, at each level, with sums that are exact."""
    lengths = [1, 15, 16, 17, 14, 2, 191, 256, 257, 3326, 4096 + 70, 2, 1100]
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


@pytest.mark.parametrize("in_bags", [False, True])
def test_runs_of_random_lengths_are_summed_whole(in_bags):
    rng = np.random.default_rng(0)
    sources = np.arange(17_000, dtype=np.int32) // (100 if in_bags else 1)

    @jax.jit
    def merge(ids, values):
        terms = RowTerms(ids, values, 40, sources=jnp.asarray(sources) if in_bags else None)
        return operations.merge(terms, "native")[1]

    for _ in range(12):
        ids = np.int32(rng.choice(40, len(sources), p=rng.dirichlet([0.1] * 40)))
        values, sums = rng.integers(-8, 9, (len(ids), 4)).astype("f"), np.zeros((40, 4), "f")
        np.add.at(sums, np.unique(ids, return_inverse=True)[1], values[sources])
        np.testing.assert_array_equal(merge(ids, values), sums)


def test_a_table_with_more_rows_than_teams():
    """Its two blocks have eight teams each."""
    table, grad = np.zeros((2, 99, 17), "f")
    grad[[0, -10, -9, -1]] = 1
    tx = jk.adagrad(
        1.0, initial_accumulator_value=3.0, eps=0.0, rowwise_mask=True, backend="native"
    )
    np.testing.assert_array_equal(run(tx, table, [grad], jk.step)[0], -grad / 2)


def test_tables_with_more_rows_than_one_sort_can_tell_apart():
    rows = 2**31 - 2
    grad = jk.RowSparse([rows - 1, 0, -1, rows - 1, 0], [1.0, 1.0, 9.0, 2.0, 3.0], rows)
    assert jk.global_norm([grad, 2 * grad, 2 * grad] * 25, backend="native") == 75


def test_a_leaf_with_more_shares_than_blocks():
    size = 8192 * 8192 + 4099
    x = jnp.zeros(size, jnp.bfloat16).at[np.array([0, 9215, 9216, -1])].set(1)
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
@pytest.mark.parametrize(
    "options", [{}, SIX_BYTES, {"state_dtype": jnp.int8}], ids=["masters", "six_bytes", "int8"]
)
def test_buffers_too_misaligned_for_packs_give_the_same_bits(options):
    step = mixed_step(jk.adamw, skip_nonfinite=True, **options)
    expected = step()
    for count in (1, 2):
        with emulating("shift_elements", count):
            assert_same_bits(step(), expected)


@needs_emulator
def test_a_buffer_that_splits_an_element_is_refused():
    step = mixed_step(jk.adamw)
    with (
        emulating("shift_bytes", 1),
        pytest.raises(jax.errors.JaxRuntimeError, match="not aligned"),
    ):
        step()


@needs_emulator
@pytest.mark.parametrize(
    ("make", "launches"),
    [(jk.adamw, 1), (functools.partial(jk.adagrad, rowwise_mask=True), 1), (jk.lamb, 3)],
)
def test_launches_do_not_grow_with_the_leaves(make, launches):
    tx, params = make(0.1, max_grad_norm=1.0, backend="native"), [np.ones((2, 4), "f")] * 64
    assert launches_of(lambda: run(tx, params, [params], jk.step))[0] == 2 + launches


# The dtypes of the params and of the gradients, and the options.
COMMON_STORAGES = {
    "float32": ("float32", "float32", {}),
    "narrow_gradients": ("float32", "bfloat16", {}),
    "masters": ("bfloat16", "bfloat16", {}),
    "six_bytes": ("bfloat16", "bfloat16", SIX_BYTES),
    "five_bytes": ("bfloat16", "bfloat16", FIVE_BYTES),
    "five_bytes_summed": ("bfloat16", "float32", FIVE_BYTES),
}
RULES = {name: make for name, make in OPTIMIZERS.items() if name.endswith(NATIVE)} | {
    "velocity": functools.partial(jk.rmsprop, momentum=0.9, backend="native"),
    "mean": functools.partial(jk.rmsprop, centered=True, backend="native"),
    # Each loop adds up a ratio in its own order.
    "lamb_native": functools.partial(jk.lamb, max_trust_ratio=2.0**-8, backend="native"),
}


@pytest.mark.parametrize("storage", COMMON_STORAGES.values(), ids=COMMON_STORAGES)
@pytest.mark.parametrize("make", RULES.values(), ids=RULES)
def test_each_common_storage_has_a_loop_with_the_general_one_s_bits(make, storage):
    dtype, grad_dtype, options = storage
    params, *grads = np.random.default_rng(0).normal(size=(3, 90, 96))
    params, grads = jnp.asarray(params, dtype), jnp.asarray(np.array(grads), grad_dtype)

    def two_steps(lr_scale):
        return run(make(0.1, lr_scale=lr_scale, **options), params, grads, jk.step)

    # A vector of rates takes the general loop.
    own, general = (functools.partial(two_steps, x) for x in (0.5, np.full(90, 0.5)))
    assert_same_bits(own(), general())
    if IS_EMULATED:
        assert launches_of(own)[1] == 0 < launches_of(general)[1]


@needs_emulator
@pytest.mark.parametrize(
    ("make", "catch_up"),
    [(jk.adamw, True), (jk.lamb, None), (functools.partial(jk.adagrad, rowwise_mask=True), None)],
)
def test_float32_rows_have_loops_of_their_own(make, catch_up):
    table, grad = jnp.ones((50, 128)), jk.RowSparse([3, 9, 3], jnp.ones((3, 128)), 50)
    tx = jk.lazy_rows(make(0.1, max_grad_norm=1.0, backend="native"), catch_up=catch_up)
    launches, general = launches_of(lambda: run(tx, table, [grad, grad], jk.step))
    assert launches and not general


@each_road
@pytest.mark.parametrize("row", [(64,), (40,), (9,), (3, 35), (1100,)], ids=str)
def test_listed_rows_get_the_codes_that_dense_ones_do(row, step):
    rng = np.random.default_rng(0)
    table, *grads = jnp.asarray(rng.normal(size=(3, 37, *row)), jnp.bfloat16)
    order = rng.permutation(37)
    listed = [jk.RowSparse(order, x[order], 37) for x in grads]
    tx = jk.adamw(0.1, backend="native", **FIVE_BYTES)
    dense = run(tx, table, grads, step)
    assert_same_bits(run(tx, table, listed, step), dense)
    assert_same_bits(*map(jax.tree.leaves, (run(jk.lazy_rows(tx), table, listed, step), dense)))


UNFIT_MACHINES = [
    ("driver", 0, "no NVIDIA driver"),
    ("driver", 11080, r"driver for CUDA 13\.0, and this one is for 11\.8\. Update it\."),
    ("driver", 12040, r"this one is for 12\.4\. Update it, or reinstall with CUDACXX"),
    ("capability", 75, r"compute capability 8\.0, and GPU 0 has 7\.5"),
    ("lacks_code", 1, "no kernel image.*CUDAARCHS"),
]


@needs_emulator
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(("name", "value", "cause"), UNFIT_MACHINES)
def test_an_unfit_machine_runs_xla_or_raises_before_anything_is_donated(
    monkeypatch, platform, name, value, cause
):
    """The CPU runs the step. For CUDA it is lowered, which takes the path that a GPU's does."""
    assert library.why_unavailable() is None  # The answer is kept, so ask on a fit machine.
    not_yet_loaded = BUILD._replace(remedy=f"{name}={value}")
    monkeypatch.setitem(library.BUILDS, platform, not_yet_loaded)
    monkeypatch.setattr(library, "devices", lambda _: jax.devices())
    params, grads = jnp.ones(8), jnp.ones(8)

    def lowered(backend):
        tx = jk.momentum(0.5, backend=backend)
        step = jax.jit(lambda params: jk.step(tx, grads, tx.init(params), params), donate_argnums=0)
        return step.trace(params).lower(lowering_platforms=(platform,))

    with emulating(name, value):
        with pytest.raises(RuntimeError, match=cause):
            lowered("native").compile()(params)
        assert not params.is_deleted()
        assert "@jk_" not in lowered("auto").as_text()
        if platform == "cpu":
            np.testing.assert_array_equal(lowered("auto").compile()(params)[0], 0.5)


@needs_emulator
def test_each_device_has_the_kernels_before_any_is_launched():
    """The emulator refuses to launch one that was not loaded."""
    assert library.why_unavailable() is None
    assert setting("loaded_devices").value == 2 ** jax.local_device_count() - 1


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
