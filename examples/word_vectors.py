"""Trains word vectors with hashed subwords, in a table of a million rows, on row-sparse gradients.

A word's vector is the mean of the rows of its character n-grams. It is trained to tell the words
near it from random ones (skip-gram with negative sampling).
"""

import argparse
import collections
import functools
import time
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk

ROWS, WIDTH = 1_000_000, 32
BATCH_SIZE, WINDOW, NEGATIVES = 512, 3, 5
SUBWORDS = 16  # Rows for each word. Row 0 pads the shorter ones.
MIN_COUNT, MIN_WORDS = 3, 1000
RATE = 0.01


def read_words(path: Path | None) -> list[str]:
    text = "\n".join(dict.fromkeys(topics.values())) if path is None else path.read_text("utf-8")
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    text = unicodedata.normalize("NFKC", text).casefold()
    # Words are runs of letters and of the marks that combine with them.
    return "".join(c if unicodedata.category(c)[0] in "LM" else " " for c in text).split()


def subword_rows(word: str, rows: int) -> list[int]:
    marked = f"<{word}>"
    grams = [marked[i : i + n] for n in (4, 5, 3) for i in range(len(marked) - n + 1)]
    ids = [1 + zlib.crc32(gram.encode()) % (rows - 1) for gram in dict.fromkeys([marked, *grams])]
    return (ids + [0] * SUBWORDS)[:SUBWORDS]


class Corpus:
    """The text as indices into its vocabulary, with every tenth stretch of it held out."""

    def __init__(self, words: list[str], rows: int = ROWS) -> None:
        counts = [pair for pair in collections.Counter(words).most_common() if pair[1] >= MIN_COUNT]
        self.rows, self.vocabulary = rows, [word for word, _ in counts]
        index = {word: i for i, word in enumerate(self.vocabulary)}
        self.text = np.array([index[word] for word in words if word in index], int)
        if len(self.text) < MIN_WORDS:
            raise ValueError(
                f"it needs at least {MIN_WORDS} words that occur {MIN_COUNT} times or more, and "
                f"has {len(self.text)}. Give a longer text."
            )
        self.subwords = np.array([subword_rows(word, rows) for word in self.vocabulary])
        self.weights = np.array([count for _, count in counts]) ** 0.75

    def batches(self, held_out: bool, size: int = BATCH_SIZE) -> Iterator[tuple[Any, Any]]:
        """Each word's subword rows, and its candidates: a true neighbour, then random words."""
        rng = np.random.default_rng(0)
        places = np.arange(WINDOW, len(self.text) - WINDOW)
        # Windows stay inside their stretch, so that no pair is on both sides of the split.
        inside = (places % 100 >= WINDOW) & (places % 100 < 100 - WINDOW)
        places = places[inside & ((places // 100 % 10 == 0) == held_out)]
        while True:
            at = rng.choice(places, size)
            near = self.text[at + rng.integers(1, WINDOW + 1, size) * rng.choice([-1, 1], size)]
            noise = rng.choice(
                len(self.weights), (size, NEGATIVES), p=self.weights / self.weights.sum()
            )
            yield self.subwords[self.text[at]], np.column_stack([near, noise])


def init_params(corpus: Corpus) -> Any:
    contexts = jax.random.normal(jax.random.key(0), (len(corpus.vocabulary), WIDTH)) / WIDTH
    return {"subwords": jnp.zeros((corpus.rows, WIDTH)), "contexts": contexts}


def embed(params: Any, subwords: Any) -> jax.Array:
    return params["subwords"][subwords].sum(1) / (subwords > 0).sum(1, keepdims=True)


def loss(params: Any, subwords: Any, candidates: Any) -> jax.Array:
    scores = jnp.einsum("bd,bkd->bk", embed(params, subwords), params["contexts"][candidates])
    is_neighbour = (jnp.arange(1 + NEGATIVES) == 0)[None]
    return optax.sigmoid_binary_cross_entropy(scores, is_neighbour).sum(1).mean()


def trainer(corpus: Corpus, sparse: bool) -> Iterator[Any]:
    """Yields the params, first as they start and then after each step."""
    tx, gradient = optax.adam(RATE), jax.value_and_grad(loss)
    if sparse:  # The two lines that differ.
        tx = jk.lazy_rows(tx)
        gradient = jk.sparse_value_and_grad(
            loss, True, padding_id={"subwords": 0, "contexts": None}
        )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, *batch: Any) -> tuple[Any, Any]:
        return jk.step(tx, gradient(params, *batch)[1], state, params)

    params = init_params(corpus)
    state = tx.init(params)
    for batch in corpus.batches(held_out=False):
        yield jax.block_until_ready(params)
        params, state = step(params, state, *batch)


def train(corpus: Corpus, steps: int) -> tuple[Any, list[float]]:
    """Returns the params, and the held-out loss from start to end."""
    held_out, losses = next(corpus.batches(held_out=True, size=8192)), []
    for step, params in zip(range(steps + 1), trainer(corpus, sparse=True), strict=False):
        if step % max(steps // 5, 1) == 0:
            losses.append(float(jax.jit(loss)(params, *held_out)))
            print(f"  step {step:4}/{steps}  held-out loss {losses[-1]:.3f}", flush=True)
    return params, losses


def print_neighbours(corpus: Corpus, params: Any) -> None:
    vectors = np.asarray(embed(params, corpus.subwords))
    vectors = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)
    common = [i for i, word in enumerate(corpus.vocabulary) if len(word) > 5]
    print("\nNearest neighbours")
    for i in common[:36:6] or [0]:
        nearest = [j for j in np.argsort(-vectors @ vectors[i]) if j != i][:5]
        print(f"  {corpus.vocabulary[i]:14}{', '.join(corpus.vocabulary[j] for j in nearest)}")


def step_milliseconds(steps: Iterator[Any]) -> float:
    times = []
    for _ in range(20):  # The median leaves out compilation.
        start = time.perf_counter()
        next(steps)
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, help="a UTF-8 file (default: Python's manual)"
    )
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        corpus = Corpus(read_words(options.text))
    except UnicodeError as error:
        parser.error(f"{options.text} is not UTF-8 text: {error}. Save it as UTF-8.")
    except (OSError, ValueError) as error:
        parser.error(f"cannot train on {options.text}: {error}")

    size = f"{len(corpus.text):,} words, {len(corpus.vocabulary):,} distinct"
    print(f"\nWord vectors: {size}, in a table of {corpus.rows:,} rows", flush=True)
    params, _ = train(corpus, options.steps)
    print_neighbours(corpus, params)
    sparse, dense = (step_milliseconds(trainer(corpus, sparse)) for sparse in (True, False))
    print(f"\nOne step: {sparse:.1f} ms with lazy_rows(optax.adam), {dense:.1f} ms with optax.adam")


if __name__ == "__main__":
    main()
