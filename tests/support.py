"""The table of optimizers and back ends, and what the tests share."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_kernels as jk
from jaxopt_kernels._src.backend import library

PLATFORM = "cuda" if library.devices("cuda") else jax.default_backend()
BUILD = library.BUILDS.get(PLATFORM)
# With this set, missing kernels fail the native tests instead of skipping them.
HAS_NATIVE = bool(os.environ.get("JAXOPT_KERNELS_REQUIRE_NATIVE")) or (
    BUILD is not None and library.why_unavailable(PLATFORM) is None
)
HAS_CPU_KERNELS = HAS_NATIVE and BUILD is library.CPU
needs_native = pytest.mark.skipif(not HAS_NATIVE, reason="the native kernels do not run here")
IS_EMULATED = PLATFORM == "cpu" and BUILD.is_cuda
needs_cpu_kernels = pytest.mark.skipif(not HAS_CPU_KERNELS, reason="it is about the CPU's kernels")
# "native" raises unless a kernel runs, so a test that passes with it has run one.
NATIVE = "native" if HAS_NATIVE else "auto"
BACKENDS = ["xla", NATIVE]
each_backend = pytest.mark.parametrize("backend", BACKENDS)
LAYER_BACKENDS = ["xla", "native" if HAS_CPU_KERNELS else "auto"]
FACTORIES = [jk.momentum, jk.rmsprop, jk.adagrad, jk.adamw, jk.lamb]
FIVE_BYTES = {"state_dtype": jnp.int8, "master_dtype": jnp.int8}
each_factory = pytest.mark.parametrize("factory", FACTORIES)

_RULES = {
    "momentum": (jk.momentum, {}),
    "nesterov": (jk.momentum, {"nesterov": True, "lr_in_momentum": False}),
    "rmsprop": (jk.rmsprop, {}),
    "centered": (jk.rmsprop, {"centered": True, "momentum": 0.9, "eps_in_sqrt": False}),
    "adagrad": (jk.adagrad, {}),
    "adamw": (jk.adamw, {}),
    "lamb": (jk.lamb, {}),
}


def _optimizers(backends):
    return {
        f"{name}_{backend}": functools.partial(make, **options, weight_decay=0.01, backend=backend)
        for name, (make, options) in _RULES.items()
        for backend in backends
    }


OPTIMIZERS = _optimizers(BACKENDS)
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
# For what no kernel runs: vmap, derivatives and complex leaves. There "auto" reaches the XLA form.
_AUTO = _optimizers(["auto"]) | {"lamb_xla": OPTIMIZERS["lamb_xla"]}
each_optimizer_on_auto = pytest.mark.parametrize("make", _AUTO.values(), ids=_AUTO)


def random_tree(seed, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.normal(size=s), dtype) for name, s in [("b", 3), ("w", (7, 3))]}


def densified(tree):
    def is_sparse(node):
        return isinstance(node, jk.RowSparse)

    return jax.tree.map(lambda x: x.to_dense() if is_sparse(x) else x, tree, is_leaf=is_sparse)


def update_and_apply(tx, grads, state, params, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


each_road = pytest.mark.parametrize("step", [jk.step, update_and_apply])


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text()


def run(tx, params, gradients, step=update_and_apply):
    """The params and state after one jitted step for each gradient."""
    state, jitted = tx.init(params), jax.jit(functools.partial(step, tx))
    for grads in gradients:
        params, state = jitted(grads, state, params)
    return params, state


def assert_close(actual, expected, tolerance=5e-6):
    """Each array must match to within `tolerance` of its largest magnitude."""

    def check(path, a, b):
        a, b = (np.asarray(x).astype(np.complex128) for x in (a, b))
        assert a.shape == b.shape, path
        assert np.isfinite(b).all(), path
        bound = tolerance * np.abs(b).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, err_msg=jax.tree_util.keystr(path))

    if isinstance(actual, jax.Array | np.ndarray):
        check((), actual, expected)
    else:
        jax.tree.map_with_path(check, actual, expected)


def assert_same_bits(actual, expected):
    def check(a, b):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), (a, b)

    jax.tree.map(check, actual, expected)


def minus(a, b):
    return jax.tree.map(
        lambda x, y: np.asarray(x, np.complex128) - np.asarray(y, np.complex128), a, b
    )
