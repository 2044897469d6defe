"""The tables and ids that the sparse workloads share."""

import functools

import numpy as np


@functools.cache
def _pattern(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((10_000, width), np.float32)


def table(rows: int, width: int) -> np.ndarray:
    return np.resize(_pattern(width), (rows, width))


def ids(rows: int, shape: tuple[int, ...], seed: int = 1) -> np.ndarray:
    """Frequency falls as 1 / rank, and the frequent rows lie anywhere in the table."""
    rng, weights = np.random.default_rng(seed), 1 / np.arange(1, rows + 1)
    return rng.permutation(rows)[rng.choice(rows, shape, p=weights / weights.sum())]


def targets(*shape: int) -> np.ndarray:
    return np.random.default_rng(2).standard_normal(shape, np.float32)
