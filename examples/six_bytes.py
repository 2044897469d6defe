"""Trains the other examples' models with LAMB in 6 bytes a parameter, beside float32."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import digits
import jax
import jax.numpy as jnp
import numpy as np
import optax
import outliers
import word_vectors

import jaxopt_kernels as jk

_NARROW = {"master_weights": False, "state_dtype": jnp.bfloat16}
SETTINGS: dict[str, tuple[Any, dict[str, Any]]] = {
    "float32": (jnp.float32, {}),
    "stochastic": (jnp.bfloat16, _NARROW),
    "to nearest": (jnp.bfloat16, _NARROW | {"stochastic_rounding": False}),
}


def fit(
    setting: str, rate: float, loss: Callable[..., Any], start: Any, data: Iterable[Any]
) -> Any:
    """The final weights. The loss is computed in float32, so that only the storage differs."""
    (dtype, options), batches = SETTINGS[setting], list(data)
    tx = jk.lamb(optax.cosine_decay_schedule(rate, len(batches)), weight_decay=0.01, **options)

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> Any:
        return jk.step(
            tx, jax.grad(loss)(optax.tree.cast(params, jnp.float32), *batch), state, params
        )

    params = optax.tree.cast(start, dtype)
    state = tx.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return optax.tree.cast(params, jnp.float32)


def on_digits(setting: str) -> float:
    images, held_out_images, labels, held_out_labels = digits.load()
    start, stats = digits.init_model(jnp.float32)

    def loss(params: Any, *batch: Any) -> jax.Array:
        return digits.loss_and_stats(params, stats, *batch)[0]

    rows = np.random.default_rng(0).integers(len(images), size=(420, digits.BATCH_SIZE))
    params = fit(setting, 0.005, loss, start, zip(images[rows], labels[rows], strict=True))
    return float(jax.jit(loss)(params, held_out_images, held_out_labels))


def on_outliers(setting: str) -> float:
    x, y, held_out_x, held_out_y = outliers.make_data()

    def loss(weights: Any, x: Any, y: Any) -> jax.Array:
        return outliers.LOSSES["smooth L1"](jnp.dot(x, weights), y)

    weights = fit(setting, 0.05, loss, jnp.zeros(x.shape[1]), [(x, y)] * outliers.STEPS)
    return float(loss(weights, held_out_x, held_out_y))


def on_word_vectors(setting: str) -> float:
    corpus = word_vectors.Corpus(word_vectors.read_words(None), rows=10_000)
    batches = itertools.islice(corpus.batches(held_out=False), 500)
    params = fit(setting, 0.03, word_vectors.loss, word_vectors.init_params(corpus), batches)
    return word_vectors.held_out_loss(corpus, params)


MODELS = {"digits": on_digits, "outliers": on_outliers, "word vectors": on_word_vectors}


def main() -> None:
    print(f"\n{'Held-out loss':16}", *(f"{setting:>18}" for setting in SETTINGS))
    for name, final_loss in MODELS.items():
        losses = list(map(final_loss, SETTINGS))
        print(f"{name:16}", *(f"{x:10.4f} ({x / losses[0] - 1:+.1%})".rjust(18) for x in losses))


if __name__ == "__main__":
    main()
