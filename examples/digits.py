"""Trains a small conv net with batch norm on scikit-learn's digits, once with each optimizer."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxopt_kernels as jk

EPOCHS = 20
BATCH_SIZE = 64
CHANNELS = (1, 16, 32, 32)
STRIDES = (1, 1, 2)


class Recipe(NamedTuple):
    name: str
    optimizer: Callable[..., optax.GradientTransformation]
    peak_rate: float
    dtype: Any = jnp.float32


def is_matrix(params: Any) -> Any:
    return jax.tree.map(lambda p: p.ndim > 1, params)


_lamb = functools.partial(jk.lamb, weight_decay=0.01, weight_decay_mask=is_matrix)
RECIPES = [
    Recipe("momentum", functools.partial(jk.momentum, nesterov=True), 0.1),
    Recipe("RMSProp", functools.partial(jk.rmsprop, centered=True), 0.005),
    Recipe("AdamW", functools.partial(jk.adamw, weight_decay_mask=is_matrix), 0.01),
    Recipe("LAMB", _lamb, 0.02),
    Recipe("LAMB, bfloat16", _lamb, 0.02, jnp.bfloat16),
]


def load() -> list[np.ndarray]:
    """Training images, held-out images, training labels, held-out labels."""
    digits = load_digits()
    images = digits.images[..., None] / 16
    return train_test_split(
        images, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )


def init_model(dtype: Any) -> tuple[Any, list[jk.BatchNormStats]]:
    keys = iter(jax.random.split(jax.random.key(0), len(CHANNELS)))
    he = jax.nn.initializers.he_normal()
    convs = [
        {"kernel": he(next(keys), (3, 3, m, n)), "scale": jnp.ones(n), "bias": jnp.zeros(n)}
        for m, n in itertools.pairwise(CHANNELS)
    ]
    head = {"kernel": he(next(keys), (16 * CHANNELS[-1], 10)), "bias": jnp.zeros(10)}
    params = optax.tree.cast({"convs": convs, "head": head}, dtype)
    return params, [jk.batch_norm_init(n) for n in CHANNELS[1:]]


def predict(params: Any, stats: Any, images: Any, training: bool) -> tuple[jax.Array, Any]:
    x, new_stats = images.astype(params["head"]["kernel"].dtype), []
    for conv, running, stride in zip(params["convs"], stats, STRIDES, strict=True):
        x = jax.lax.conv_general_dilated(
            x, conv["kernel"], (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x, running = jk.batch_norm(x, conv["scale"], conv["bias"], running, training=training)
        x = jax.nn.relu(x)
        new_stats.append(running)
    logits = x.reshape(len(x), -1) @ params["head"]["kernel"] + params["head"]["bias"][None]
    return logits.astype(jnp.float32), new_stats


def loss_and_stats(params: Any, stats: Any, images: Any, labels: Any) -> tuple[jax.Array, Any]:
    logits, stats = predict(params, stats, images, training=True)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats


def train(recipe: Recipe, epochs: int = EPOCHS) -> float:
    """Returns the held-out accuracy after the last epoch."""
    images, held_out_images, labels, held_out_labels = load()
    batches = len(images) // BATCH_SIZE
    schedule = optax.warmup_cosine_decay_schedule(0, recipe.peak_rate, batches, epochs * batches)
    tx = recipe.optimizer(schedule, max_grad_norm=1.0, skip_nonfinite=True)
    trainer = jk.trainer(loss_and_stats, tx, has_state=True)
    run, rng = trainer.init(*init_model(recipe.dtype)), np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        losses = []
        for rows in rng.permutation(len(images))[: batches * BATCH_SIZE].reshape(batches, -1):
            run, report = trainer.step(run, images[rows], labels[rows])
            losses.append(report.loss)
        if epoch == 1 or epoch % 5 == 0:
            print(f"  epoch {epoch:2}/{epochs}  training loss {np.mean(losses):.4f}", flush=True)
    infer = functools.partial(predict, training=False)
    run, (logits, _) = trainer.evaluate(run, infer, run.model_state, held_out_images)
    return float(np.mean(logits.argmax(-1) == held_out_labels))


def main() -> None:
    rows = []
    for recipe in RECIPES:
        print(f"\nDigits with {recipe.name}", flush=True)
        start = time.perf_counter()
        accuracy = train(recipe)
        rows.append(f"{recipe.name:16}{accuracy:18.1%}{time.perf_counter() - start:10.1f}")
    print(f"\n{'Digits':16}{'held-out accuracy':>18}{'seconds':>10}", *rows, sep="\n")


if __name__ == "__main__":
    main()
