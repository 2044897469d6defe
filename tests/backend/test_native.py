"""What all native kernels share: threads, instruction sets, checks, and when they are chosen."""

import functools
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import native_workload
import numpy as np
import pytest
from devices import make_mesh
from jax.experimental import serialize_executable
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import BUILD, FACTORIES, PLATFORM, assert_close, needs_cpu_kernels, needs_native

import jaxopt_kernels as jk
from jaxopt_kernels._src.backend import cuda, library
from jaxopt_kernels._src.rows.terms import RowTerms

pytestmark = needs_native


@pytest.fixture(scope="module")
def digest():
    return native_workload.compile_digest()


@pytest.mark.slow
@needs_cpu_kernels
def test_every_instruction_set_gives_the_same_bits(digest, monkeypatch):
    for narrower in range(library.instruction_set()):
        monkeypatch.setattr(library, "instruction_set", lambda index=narrower: index)
        assert native_workload.compile_digest()() == digest()


@pytest.mark.slow
@needs_cpu_kernels
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux to pin threads")
def test_one_thread_gives_the_same_bits(digest):
    alone = subprocess.check_output([sys.executable, native_workload.__file__, "1"], text=True)
    assert alone.strip() == digest()


@needs_cpu_kernels
def test_from_several_python_threads(digest):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: digest(), range(16))) == {digest()}


def kernel_calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count("jk_lamb")


@pytest.mark.parametrize(("backend", "calls"), [("auto", 1), ("xla", 0)])
def test_one_call_serves_all_leaves(backend, calls):
    tx, params = jk.lamb(0.1, backend=backend), [jnp.ones(3), jnp.bfloat16(1), jnp.complex64(1)]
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


def first_step(params, **options):
    tx = jk.lamb(0.1, backend="native", **options)
    return jk.step(tx, params, tx.init(params), params)[0]


def on_a_split_table(params):
    tx, table = (
        jk.lamb(0.1, backend="native"),
        jax.device_put(params, NamedSharding(make_mesh(i=2), P("i"))),
    )
    return jax.jit(lambda p: tx.update({"w": jk.RowSparse([0], [1.0], 2)}, tx.init(p), p))(table)


REFUSALS = {
    "it is complex": lambda p: first_step({"a": p["w"], "w": p["w"] * 1j}),
    "is by row": functools.partial(first_step, per_slice_mask=True),
    "under vmap": jax.vmap(first_step),
    "does not name axes": jax.vmap(functools.partial(first_step, axis_name="i"), axis_name="i"),
    "being differentiated": jax.jacobian(jax.jit(first_step)),
    "exported": jax.export.export(jax.jit(first_step)),
    "no kernel for tpu": lambda p: jax.jit(first_step).trace(p).lower(lowering_platforms=("tpu",)),
    "name no mesh": lambda p: jax.jit(
        first_step, in_shardings=NamedSharding(make_mesh(i=2), P("i"))
    )(p),
    "is a RowSparse": on_a_split_table,
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_native_raises_with_the_leaf_and_the_reason_rather_than_fall_back(reason):
    with pytest.raises(RuntimeError, match=rf"lamb on params\['w'\]: .*{reason}.*backend='auto'"):
        REFUSALS[reason]({"w": jnp.ones(2)})


def test_without_the_library_native_raises_and_auto_runs(monkeypatch):
    monkeypatch.setattr(library, "why_unavailable", lambda: "there is no compiler")
    for call in (
        lambda: first_step(jnp.ones(2)),
        lambda: jk.global_norm(1.0, backend="native"),
        jk.load_kernels,
    ):
        with pytest.raises(RuntimeError, match="there is no compiler"):
            call()
    assert jk.global_norm([3.0, 4.0]) == 5


_LOAD = """
import pickle, sys, jax, jaxopt_kernels as jk
from jax.experimental.serialize_executable import deserialize_and_load
jk.load_kernels()
parts = pickle.load(sys.stdin.buffer)
print(round(float(deserialize_and_load(*parts, execution_devices=jax.devices()[:1])(2.0)), 3))
"""


@needs_cpu_kernels
def test_a_serialized_executable_runs_in_a_new_process():
    parts = serialize_executable.serialize(jax.jit(first_step).lower(2.0).compile())
    assert (
        float(subprocess.check_output([sys.executable, "-c", _LOAD], input=pickle.dumps(parts)))
        == 1.8
    )


X, VECTOR, ONE, IDS = (
    np.ones((4, 2), "f"),
    np.ones(2, "f"),
    np.ones(1, "f"),
    np.arange(4, dtype="i"),
)


def optimizer_call(tx):
    rule = tx.update.rule
    written = [X] * (1 + len(rule.slots()))
    return {
        "operands": [*written, X],
        "results": [ONE, *written],
        "numbers": rule.numbers() | {"lr": 0.1, "weight_decay": 0.0, "skip": 0.0},
        "options": {
            **rule.form(),
            "apply": 1,
            "phase": 0,
            "scaled": 0,
            "by_row": 0,
            "terms": [],
            "flags": [0],
        },
        "in_place": {i: 1 + i for i in range(len(written))},
    }


def other_call(operands, results, **others):
    return {"operands": operands, "results": results, **others}


_CHANNELS = {"options": {"sizes": [4, 2, 1]}}


def terms_call(results, *, ranks=False, **others):
    terms = RowTerms(IDS, X, 4)
    work = cuda.Work([terms], sums=2, ranks=ranks)
    return other_call([IDS, X], results, options={"terms": terms.layout()}, work=work, **others)


def catch_up_call(slots=1, **options):
    """One table that fades, with a history of one passage."""
    written, terms = [*[X] * (1 + slots), IDS], RowTerms(IDS, X, 4)
    return {
        "operands": [np.zeros(2, "i"), np.ones((1, 1, 1), "f"), *written, IDS, X],
        "results": [np.ones((1, 4, 4), "f"), *written],
        "numbers": {"skip": 0.0, "eps": 0.0},
        "options": {"form": 2, "flags": [0], "terms": terms.layout(), "slots": slots} | options,
        "in_place": {2 + i: 1 + i for i in range(len(written))},
        "work": cuda.Work([terms]),
    }


WELL_FORMED = {
    **{f"jk_{factory.__name__}": optimizer_call(factory(0.1)) for factory in FACTORIES},
    "jk_catch_up": catch_up_call(),
    "jk_smooth_l1_sum": other_call([X, X], [ONE], numbers={"beta": 1}),
    "jk_smooth_l1_grad": other_call(
        [X, X], [X], numbers={"beta": 1, "cotangent": 1}, options={"sizes": [1, 1, 8]}
    ),
    "jk_channel_moments": other_call([X], [VECTOR] * 3, **_CHANNELS),
    "jk_channel_cotangent_sums": other_call([X, X, VECTOR], [VECTOR] * 2, **_CHANNELS),
    "jk_channel_affine": other_call([X, *[VECTOR] * 3, X, VECTOR], [X], **_CHANNELS),
    "jk_merge_rows": terms_call([IDS, X], ranks=True),
    "jk_pool_rows": terms_call([X]),
    "jk_merged_squares": terms_call([VECTOR], numbers={"shrink": 0.5}),
    "jk_look_up": other_call([X, IDS], [X], options={"fills": 0, "count": 4}),
    "jk_put_rows": other_call([X, IDS, X], [X], in_place={0: 0}),
}


def test_a_library_names_every_kernel_that_it_is_taken_to_have():
    assert {*WELL_FORMED, *library.CPU_ONLY} <= set(library.CPU.kernels)
    lacking = library.CPU_ONLY if BUILD.is_cuda else set()
    assert set(BUILD.kernels) == set(library.CPU.kernels) - lacking


@pytest.mark.parametrize("name", WELL_FORMED)
def test_a_handler_returns_an_error_for_what_does_not_fit(name):
    if BUILD.is_cuda and name in library.CPU_ONLY:
        pytest.skip("it has no CUDA kernel")
    assert library.why_unavailable(PLATFORM) is None
    call = library.calling(BUILD, lambda given: jax.block_until_ready(library.call(name, **given)))
    good = WELL_FORMED[name]
    call(good)
    *others, last = good["operands"]
    faults = [
        {"operands": [*others, np.ones(3, "f")]},
        {"operands": [*others, last.astype("i" if last.dtype == "f" else "f")]},
        {"operands": others},
        {"operands": [*others, last, last]},
        {"results": [*good["results"], ONE]},
    ]
    if name != "jk_put_rows":
        faults.append({"results": [np.ones(3, "f"), *good["results"][1:]]})
    if "numbers" in good:
        faults.append({"numbers": {"unknown": 1.0}})
    if "options" in good:
        wrong = ([], [2**62, 2**62, 1], [1, -1, 1])
        faults += [
            {"options": good["options"] | {key: x}}
            for key in list(good["options"])[-1:]
            for x in wrong
        ]
    if "in_place" in good:
        faults.append({"in_place": None})
    for fault in faults:
        with pytest.raises(jax.errors.JaxRuntimeError, match="INVALID_ARGUMENT"):
            call(good | fault)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"slots": 0}, "does not fit the slots"),
        ({"slots": 4}, "too many slots"),
        ({"form": 0}, "does not fit the slots"),
        ({"form": 4}, "does not fit the slots"),
        ({"form": 1}, "history does not fit"),
    ],
)
def test_catching_up_refuses_a_form_that_its_arrays_cannot_serve(given, problem):
    assert library.why_unavailable(PLATFORM) is None
    with pytest.raises(jax.errors.JaxRuntimeError, match=problem):
        call = library.calling(BUILD, lambda: library.call("jk_catch_up", **catch_up_call(**given)))
        jax.block_until_ready(call())
