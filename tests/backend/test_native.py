"""What all native kernels share: threads, instruction sets, checks, and when they are chosen."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import native_workload
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import REQUIRE_NATIVE, assert_close, needs_native

import jaxopt_kernels as jk
from jaxopt_kernels._src.backend import library

pytestmark = needs_native


@pytest.fixture(scope="module")
def digest():
    return native_workload.compile_digest()


def test_every_instruction_set_gives_the_same_bits(digest, monkeypatch):
    for narrower in range(library.instruction_set()):
        monkeypatch.setattr(library, "instruction_set", lambda index=narrower: index)
        assert native_workload.compile_digest()() == digest()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux to pin threads")
def test_one_thread_gives_the_same_bits(digest):
    alone = subprocess.check_output([sys.executable, native_workload.__file__, "1"], text=True)
    assert alone.strip() == digest()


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


def test_requiring_the_kernel_raises_rather_than_fall_back(mesh, monkeypatch):
    tx = jk.lamb(0.1, backend=REQUIRE_NATIVE)
    step = lambda params: tx.update(params, tx.init(params), params)  # noqa: E731
    split = NamedSharding(mesh, P("i"))
    with pytest.raises(RuntimeError, match="no input is of a kind"):
        step(jnp.ones(2, jnp.complex64))
    with pytest.raises(RuntimeError, match="not for one CPU device"):
        step(jax.device_put(jnp.ones(2), split))
    with pytest.raises(RuntimeError, match="not for one CPU device"):
        jax.jit(step, in_shardings=split)(jnp.ones(2))
    monkeypatch.setattr(library, "why_unavailable", lambda: "there is no compiler")
    with pytest.raises(RuntimeError, match="there is no compiler"):
        step(jnp.ones(2))


def well_formed_calls():
    """For each kernel: operands, results, options and aliases that it accepts."""
    x, vector, flag, one = np.ones((4, 2), "f"), np.ones(2, "f"), np.False_, np.ones(1, "f")

    def optimizer(numbers, slots):
        written = [x] * (1 + slots)
        aliases = {2 + i: 1 + i for i in range(len(written))}
        return [np.zeros(numbers, "f"), flag, *written, x], [one, *written], [1, slots, 0], aliases

    return {
        "jk_momentum": optimizer(7, 1),
        "jk_rmsprop": optimizer(12, 1),
        "jk_lamb": optimizer(11, 2),
        "jk_smooth_l1_sum": ([x, x, one], [one], [], None),
        "jk_smooth_l1_grad": ([x, x, one, one], [x], [1, 1, 8], None),
        "jk_channel_moments": ([x], [vector] * 3, [4, 2, 1], None),
        "jk_channel_cotangent_sums": ([x, x, vector], [vector] * 2, [4, 2, 1], None),
        "jk_channel_affine": ([x, *[vector] * 3, x, vector], [x], [4, 2, 1], None),
    }


@pytest.mark.parametrize("name", well_formed_calls())
def test_a_handler_returns_an_error_for_what_does_not_fit(name):
    assert library.why_unavailable() is None
    operands, results, options, aliases = good = well_formed_calls()[name]
    jax.block_until_ready(library.call(name, *good))
    *others, last = operands
    faults = [
        ([*others, np.ones(3, "f")], results, options, aliases),
        ([*others, np.int32(last)], results, options, aliases),
        (others, results, options, aliases),
        ([*operands, last], results, options, aliases),
        (operands, [np.ones(3, "f"), *results[1:]], options, aliases),
    ]
    if options:
        faults += [(operands, results, x, aliases) for x in ([], [2**62, 2**62, 1], [1, -1, 1])]
    if aliases:
        faults.append((operands, results, options, None))
    for fault in faults:
        with pytest.raises(jax.errors.JaxRuntimeError, match="INVALID_ARGUMENT"):
            jax.block_until_ready(library.call(name, *fault))
