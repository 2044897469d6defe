"""Writes checkpoints for each kind of state: `python tests/saved/write.py`.

Each file holds a run, the input of its next step, and the run after that step. They stand for what
users have on disk, so a file that exists is never written again, and its case must not change.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import jaxopt_kernels as jk

FOLDER = Path(__file__).parent / "format_1"
# The states that came later. They leave those of format 1 as they are.
LATER_FOLDERS = FOLDER.with_name("format_2"), FOLDER.with_name("format_3")


class OptimizerCase:
    def __init__(self, optimizer, wrap=lambda tx: tx, **options):
        rate = optax.linear_schedule(0.1, 0.01, 10)  # So that the count matters.
        self.make = lambda **more: wrap(optimizer(rate, skip_nonfinite=True, **options, **more))

    def draw(self, rng):
        leaves = {"bias": (3, np.float32), "gain": ((), np.float16), "w": ((2, 3), jnp.bfloat16)}
        return {name: np.asarray(rng.normal(size=s), dtype) for name, (s, dtype) in leaves.items()}

    def start(self):
        params = self.draw(np.random.default_rng(0))
        return {"params": params, "state": self.make().init(params)}

    def step(self, run, grads, backend):
        params, state = jk.step(self.make(backend=backend), grads, run["state"], run["params"])
        return {"params": params, "state": state}


class BlocksCase(OptimizerCase):
    """Its leaves have whole blocks, a short one, blocks over two axes, and none."""

    def __init__(self, optimizer, master_dtype, **options):
        super().__init__(optimizer, state_dtype=jnp.int8, master_dtype=master_dtype, **options)
        self.wide = optimizer(0.1, **options)

    def in_float32(self, run):
        return jk.convert_storage(self.wide, run["state"], run["params"], jnp.float32)

    def draw(self, rng):
        shapes = {"bias": 3, "conv": (2, 5, 3), "ragged": (2, 40), "w": (2, 64)}
        return {name: np.asarray(rng.normal(size=s), jnp.bfloat16) for name, s in shapes.items()}


class CatchUpCase:
    """Its rows stand at different steps, and its history has wrapped."""

    def __init__(self, optimizer, **options):
        self.dense = OptimizerCase(optimizer, **options)

    def make(self, **more):
        return jk.lazy_rows(self.dense.make(**more), catch_up=True)

    def draw(self, rng):
        return {
            "ids": np.float32(rng.integers(40, size=9)),
            "values": np.float32(rng.random((9, 2))),
        }

    def start(self):
        table = np.float32(np.random.default_rng(0).normal(size=(40, 2)))
        return {"params": table, "state": self.make().init(table)}

    def step(self, run, rows, backend):
        tx, table, state = self.make(backend=backend), run["params"], run["state"]
        for ids, values in zip(
            rows["ids"].reshape(3, 3), rows["values"].reshape(3, 3, 2), strict=True
        ):
            table, state = jk.catch_up(tx, state, table, ids.astype(int))
            table, state = jk.step(tx, jk.RowSparse(ids.astype(int), values, 40), state, table)
        return {"params": table, "state": state}


class TrainerCase:
    """The trainer chooses its wrappers: counters for one leaf, and masters for optax's group."""

    def make(self, backend="auto"):
        def loss(params, stats, x):
            rows = params["table"][jnp.int32(9 * abs(x))] * jnp.float32(params["gain"])
            y, stats = jk.batch_norm(rows, None, params["bias"], stats, training=True)
            return jnp.sin(rows + y).sum() * x.sum(), stats

        rate = optax.linear_schedule(0.1, 0.01, 10)
        ours = jk.momentum(rate, weight_decay=0.1, skip_nonfinite=True, backend=backend)
        labels = {"bias": "ours", "gain": "optax", "table": "ours"}
        tx = jk.partition({"ours": ours, "optax": optax.sgd(rate, 0.5)}, labels)
        return jk.trainer(loss, tx, has_state=True, tables="auto")

    def draw(self, rng):
        return np.float32(rng.random(4))

    def start(self):
        table = np.float32(np.random.default_rng(0).normal(size=(8192, 1)))
        params = {"bias": np.ones(1, np.float32), "gain": jnp.bfloat16(1), "table": table}
        return {"state": self.make().init(params, jk.batch_norm_init(1))}

    def step(self, run, x, backend):
        return {"state": self.make(backend).step(run["state"], x)[0]}


class BatchNormCase:
    def draw(self, rng):
        return rng.normal(2, 3, size=(4, 3)).astype(np.float32)

    def start(self):
        return {"state": jk.batch_norm_init(3)}

    def step(self, run, x, backend):
        _, stats = jk.batch_norm(x, None, None, run["state"], training=True, backend=backend)
        return {"state": stats}


_NARROW = {"master_weights": False, "state_dtype": jnp.bfloat16, "stochastic_rounding": False}
CASES = {
    "momentum_masters": OptimizerCase(jk.momentum),
    "momentum_bfloat16": OptimizerCase(jk.momentum, lr_in_momentum=False, **_NARROW),
    "rmsprop_masters": OptimizerCase(jk.rmsprop, centered=True, momentum=0.9),
    "rmsprop_bfloat16": OptimizerCase(jk.rmsprop, **_NARROW),
    "lamb_masters": OptimizerCase(jk.lamb, weight_decay=0.01),
    "lamb_bfloat16": OptimizerCase(jk.lamb, **_NARROW),
    "batch_norm": BatchNormCase(),
    "adamw_masters": OptimizerCase(jk.adamw, weight_decay=0.01),
    "adagrad_by_row": OptimizerCase(jk.adagrad, rowwise_mask=True),
    "mixed_precision": OptimizerCase(jk.adamw, jk.mixed_precision),
    "skip_together": OptimizerCase(jk.momentum, jk.skip_together),
    "catch_up_lamb": CatchUpCase(jk.lamb, weight_decay=0.01),
    "catch_up_momentum": CatchUpCase(jk.momentum, weight_decay=0.01),
    "catch_up_rmsprop": CatchUpCase(jk.rmsprop, centered=True, momentum=0.9),
    "trainer": TrainerCase(),
    "adamw_five_bytes": BlocksCase(jk.adamw, jnp.int8),
    "rmsprop_int8_state_int16_masters": BlocksCase(
        jk.rmsprop, jnp.int16, centered=True, momentum=0.9
    ),
}
FILES = {
    path.stem: path for folder in (FOLDER, *LATER_FOLDERS) for path in folder.glob("*.msgpack")
}


def record(case):
    step = jax.jit(functools.partial(case.step, backend="xla"))
    run, rng = case.start(), np.random.default_rng(1)
    for factor in (1, np.nan, 1, 1, np.nan):  # The skips leave the three counters different.
        run = step(run, jax.tree.map(lambda x, f=factor: (x * f).astype(x.dtype), case.draw(rng)))
    following = case.draw(rng)
    return {"run": run, "input": following, "next": step(run, following)}


if __name__ == "__main__":
    for name, case in CASES.items():
        if name not in FILES:
            (LATER_FOLDERS[-1] / f"{name}.msgpack").write_bytes(
                serialization.to_bytes(record(case))
            )
