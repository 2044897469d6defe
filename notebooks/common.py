"""What the notebooks share: the examples' data, a small classifier of digits, and figures."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxopt_kernels as jk

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import digits
import language_model as language_model
import word_vectors as word_vectors

WIDTHS = (64, 64, 64, 10)
STEPS, BATCH_SIZE, RECORD_EVERY = 1000, 64, 20
RECORDED_STEPS = np.arange(RECORD_EVERY, STEPS + 1, RECORD_EVERY)

_images, _held_out_images, _labels, _held_out_labels = digits.load()


def init() -> Any:
    he = jax.nn.initializers.he_normal()
    return [
        {"kernel": he(jax.random.key(i), (m, n)), "bias": jnp.zeros(n)}
        for i, (m, n) in enumerate(itertools.pairwise(WIDTHS))
    ]


def _logits(params: Any, images: Any) -> jax.Array:
    x = jnp.reshape(images, (len(images), -1))
    for layer in params:  # Pixels are not negative, so the first relu does nothing.
        x = jax.nn.relu(x) @ layer["kernel"] + layer["bias"][None]
    return x


def loss(params: Any, images: Any = _images, labels: Any = _labels) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(_logits(params, images), labels).mean()


def accuracy(params: Any) -> jax.Array:
    """The share of held-out digits that are classified correctly."""
    return jnp.mean(_logits(params, _held_out_images).argmax(-1) == _held_out_labels)


def train(
    tx: optax.GradientTransformation,
    record: Callable[[Any, Any], Any] = lambda params, state: loss(params),
) -> tuple[Any, Any]:
    """Returns the last params, and `record(params, state)` stacked for each of `RECORDED_STEPS`."""

    def step(carry: Any, rows: jax.Array) -> tuple[Any, None]:
        params, state = carry
        grads = jax.grad(loss)(params, jnp.asarray(_images)[rows], jnp.asarray(_labels)[rows])
        return jk.step(tx, grads, state, params), None

    def stretch(carry: Any, batches: jax.Array) -> tuple[Any, Any]:
        carry, _ = jax.lax.scan(step, carry, batches)
        return carry, record(*carry)

    @jax.jit
    def run(params: Any, rows: Any) -> tuple[Any, Any]:
        (params, _), history = jax.lax.scan(stretch, (params, tx.init(params)), rows)
        return params, history

    shape = len(RECORDED_STEPS), RECORD_EVERY, BATCH_SIZE
    return run(init(), np.random.default_rng(0).integers(len(_images), size=shape))


def panels(count: int = 1, **options: Any) -> Any:
    """The axes of a figure with `count` plots side by side."""
    size = (6, 3.4) if count == 1 else (4.6 * count, 3.4)
    return plt.subplots(1, count, figsize=size, dpi=80, layout="constrained", **options)[1]
