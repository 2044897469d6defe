"""Runs every kernel. As a script, it prints a digest of the results on a given number of cores."""

import hashlib
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_kernels as jk
from jaxopt_kernels._src.backend.dispatch import REQUIRE_NATIVE

# Around the widths of a vector, a tile and a chunk, and the size at which threads join in.
SIZES = [0, 1, 15, 16, 17, 255, 257, 65535, 65536, 65537, 200_003]


def _everything(flat):
    results = []
    leaves = [flat[:n].astype(d) for n in SIZES for d in (jnp.float32, jnp.bfloat16, jnp.float16)]
    grads = [x[::-1] for x in leaves]
    options = {"weight_decay": 0.1, "skip_nonfinite": True, "backend": REQUIRE_NATIVE}
    centered = jk.rmsprop(0.1, centered=True, momentum=0.9, **options)
    for tx in (jk.momentum(0.1, **options), centered, jk.lamb(0.1, **options)):
        results.append(jk.step(tx, grads, tx.init(leaves), leaves))

    def normalize(x):
        stats = jk.batch_norm_init(x.shape[1])
        return jk.batch_norm(x, None, None, stats, training=True, axis=1, backend=REQUIRE_NATIVE)

    for x in leaves[-3:]:
        results.append(jax.value_and_grad(jk.smooth_l1_loss)(x, x[::-1], reduction="mean"))
        for shape in [(-1, 67), (3, -1, 67)]:
            batch = x[: 3 * 67 * 995].reshape(shape)
            y, pull_back, stats = jax.vjp(normalize, batch, has_aux=True)
            results.append((y, stats, pull_back(batch[::-1])))
    return results


def compile_digest():
    """A function without arguments that runs the kernels and digests their results."""
    flat = np.float32(np.random.default_rng(0).normal(size=max(SIZES)))
    flat[::7] = 1e-19  # Its square is subnormal.
    compiled = jax.jit(lambda x: _everything(x)).lower(flat).compile()

    def digest():
        arrays = jax.tree.leaves(compiled(flat))
        return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()

    return digest


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
    print(compile_digest()())
