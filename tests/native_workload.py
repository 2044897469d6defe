"""Runs every kernel. As a script, it prints a digest of the results on a given number of cores."""

import hashlib
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_kernels as jk

# Around the widths of a vector, a tile and a chunk, and the size at which threads join in.
SIZES = [0, 1, 15, 16, 17, 511, 513, 65535, 65536, 65537, 200_003]


def _on_tables(flat):
    """Ids repeat, and some lie outside their table. The widths take each loop over a row."""
    tables = [flat[: rows * width].reshape(rows, width) for rows, width in [(2000, 83), (3, 513)]]
    tables[1] = tables[1].astype(jnp.bfloat16)
    ids = (jnp.abs(flat[:6000]) * 700).astype(int).reshape(-1, 20) - 2
    inside = jnp.where((ids >= 0) & (ids < 2000), ids, -1)

    def loss(tables):
        bags = jk.embedding_bag(tables[0], inside, weights=flat[:6000].reshape(ids.shape))
        ragged = jk.embedding_bag(
            tables[1], jnp.where(ids % 5 < 3, ids % 5, -1), ids % 11, 9, backend="native"
        )
        return (bags**2).sum() + (ragged**2).sum(dtype=bags.dtype)

    def joined(table):
        return (jnp.concatenate([jnp.take(table, own, axis=0) for own in ids.T], 1) ** 2).sum()

    results = [jk.sparse_value_and_grad(joined, True)(tables[0])[1].values]
    grads = jk.sparse_value_and_grad(loss, True)(tables)[1]
    options = {"max_grad_norm": 1.0, "backend": "native"}
    for optimizer in (
        jk.lamb(0.1, weight_decay=0.1, **options),
        jk.rmsprop(0.1, centered=True, momentum=0.9, **options),
        jk.adagrad(0.1, rowwise_mask=True, **options),
    ):
        tx = jk.lazy_rows(optimizer, catch_up=True)
        params, state = jk.step(tx, grads, tx.init(tables), tables)
        results.append(jk.catch_up(tx, state, params))
    return results


def _everything(flat):
    results = _on_tables(flat)
    leaves = [flat[:n].astype(d) for n in SIZES for d in (jnp.float32, jnp.bfloat16, jnp.float16)]
    grads = [x[::-1] for x in leaves]
    options = {"weight_decay": 0.1, "skip_nonfinite": True, "backend": "native"}
    centered = jk.rmsprop(0.1, centered=True, momentum=0.9, **options)
    six_bytes = {"master_weights": False, "state_dtype": jnp.bfloat16}
    clipped = jk.lamb(0.1, max_grad_norm=1.0, lr_scale=0.5, **options, **six_bytes)
    for tx in (jk.momentum(0.1, **options), centered, jk.lamb(0.1, **options), clipped):
        results.append(jk.step(tx, grads, tx.init(leaves), leaves))
    for tx in (jk.adagrad(0.1, **options), jk.adamw(0.1, **options)):
        results.append(jk.step(tx, grads[-3:], tx.init(leaves[-3:]), leaves[-3:]))
    stacks = [flat[: 3 * n].reshape(3, n) for n in (0, 5, 65537)]
    tx = jk.lamb(0.1, lr_scale=np.array([0.5, 0, 2]), **options)
    results.append(jk.step(tx, stacks, tx.init(stacks), stacks))
    in_blocks = [flat[: 1100 * n].reshape(-1, n).astype(jnp.bfloat16) for n in (96, 75)]
    for make in (jk.lamb, jk.momentum):
        tx = make(0.1, state_dtype=jnp.int8, master_dtype=jnp.int8, **options)
        results.append(jk.step(tx, [x[::-1] for x in in_blocks], tx.init(in_blocks), in_blocks))
    results.append(jk.global_norm([flat * 1e30, *leaves], backend="native"))

    def normalize(x):
        stats = jk.batch_norm_init(x.shape[1])
        return jk.batch_norm(x, None, None, stats, training=True, axis=1, backend="native")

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
