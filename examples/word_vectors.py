"""Trains word vectors with hashed subwords three ways: dense, catching up, and lazily.

A word's vector is the mean of the rows of its character n-grams. It is trained to tell the words
near it from random ones (skip-gram with negative sampling).
"""

import argparse
import collections
import itertools
import time
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk

ROWS, WIDTH = 200_000, 32
BATCH_SIZE, WINDOW, NEGATIVES = 512, 3, 5
SUBWORDS = 16  # Rows for each word. -1 pads the shorter ones.
MIN_COUNT, MIN_WORDS = 3, 1000
RATE, DECAY = 0.03, 0.1
DENSE, CATCH_UP, LAZY = FORMS = "dense optax", "catch_up", "lazy_rows alone"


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
    ids = [zlib.crc32(gram.encode()) % rows for gram in dict.fromkeys([marked, *grams])]
    return (ids + [-1] * SUBWORDS)[:SUBWORDS]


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
    return jk.embedding_bag(params["subwords"], subwords, combiner="mean")


def loss(params: Any, subwords: Any, candidates: Any) -> jax.Array:
    scores = jnp.einsum("bd,bkd->bk", embed(params, subwords), params["contexts"][candidates])
    is_neighbour = (jnp.arange(1 + NEGATIVES) == 0)[None]
    return optax.sigmoid_binary_cross_entropy(scores, is_neighbour).sum(1).mean()


class Run(NamedTuple):
    params: Any
    held_out_loss: float
    step_seconds: float


def held_out_loss(corpus: Corpus, params: Any) -> float:
    return float(jax.jit(loss)(params, *next(corpus.batches(held_out=True, size=8192))))


def train(corpus: Corpus, form: str, steps: int) -> Run:
    rate = optax.cosine_decay_schedule(RATE, steps)
    tx = (optax.adamw if form == DENSE else jk.adamw)(rate, weight_decay=DECAY)
    tx = jk.lazy_rows(tx) if form == LAZY else tx
    trainer = jk.trainer(loss, tx, tables=None if form == DENSE else True)
    run, seconds = trainer.init(init_params(corpus)), []
    for batch in itertools.islice(corpus.batches(held_out=False), steps):
        start = time.perf_counter()
        run, _ = jax.block_until_ready(trainer.step(run, *batch))
        seconds.append(time.perf_counter() - start)
    params = trainer.params(run)
    # The median leaves out compilation.
    return Run(params, held_out_loss(corpus, params), float(np.median(seconds)))


def distance(corpus: Corpus, run: Run, dense: Run) -> float:
    """From the dense run's weights, as a share of how far those have moved."""
    gap, moved = (optax.tree.sub(x, dense.params) for x in (run.params, init_params(corpus)))
    return float(optax.tree.norm(gap) / optax.tree.norm(moved))


def neighbours(corpus: Corpus, params: Any) -> dict[str, list[str]]:
    """The nearest words to a few long and common ones. A rare word's vector is mostly noise."""
    words = corpus.vocabulary[:500]
    vectors = np.array(embed(params, corpus.subwords[: len(words)]))
    vectors -= vectors.mean(0)  # All words share one direction, which only says "seldom near".
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12
    chosen = [i for i, word in enumerate(words) if len(word) > 5][:18:3] or [0]
    return {
        words[i]: [words[j] for j in np.argsort(-vectors @ vectors[i]) if j != i][:4]
        for i in chosen
    }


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
    print(f"Held-out loss at the start: {held_out_loss(corpus, init_params(corpus)):.4f}\n")
    title = f"AdamW, {options.steps:,} steps"
    print(f"{title:22} held-out loss  one step  distance from dense")
    runs = {}
    for form in FORMS:
        run = runs[form] = train(corpus, form, options.steps)
        figures = f"{run.held_out_loss:13.4f} {1e3 * run.step_seconds:6.1f} ms"
        print(f"  {form:20} {figures} {distance(corpus, run, runs[DENSE]):20.2%}", flush=True)
    print("\nNearest neighbours, after catching up")
    for word, nearest in neighbours(corpus, runs[CATCH_UP].params).items():
        print(f"  {word:14}{', '.join(nearest)}")


if __name__ == "__main__":
    main()
