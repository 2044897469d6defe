"""Trains a two-tower recommender in flax nnx, on a MovieLens ratings.csv or on generated ratings.

One tower sees a user and the bag of films that they liked last, and the other a film. Half-way
through, new users and films get rows, and the run is saved and resumed.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
from flax import nnx

import jaxopt_kernels as jk
from jaxopt_kernels.interop.nnx import BatchNorm

WIDTH, HISTORY, BATCH_SIZE, TOP = 32, 8, 512, 50
LIKED, FEWEST_LIKES = 3.5, 2000
COLUMNS = {"userId": "int64", "movieId": "int64", "rating": "float64", "timestamp": "int64"}


def read_ratings(path: Path) -> pd.DataFrame:
    ratings = pd.read_csv(path, dtype=COLUMNS)
    if not ratings.index.equals(pd.RangeIndex(len(ratings))) or set(COLUMNS) - set(ratings):
        raise ValueError(f"its first line must name its columns, as in {','.join(COLUMNS)}.")
    if not (valid := ratings["rating"].between(0, 5)).all():
        raise ValueError(f"rating {valid.argmin() + 1:,} is not a number from 0 to 5.")
    return ratings


def generated_ratings(count: int = 400_000) -> pd.DataFrame:
    """Each user likes one of 100 genres. Users and films keep arriving."""
    rng, time = np.random.default_rng(0), np.arange(count)
    users = rng.integers(10_000 + 10_000 * time // count)
    ranks = ((150 + 150 * time / count) ** rng.random(count)).astype(int)
    films = 100 * ranks + users % 100
    return pd.DataFrame({"userId": users, "movieId": films, "rating": 5.0, "timestamp": time})


class Likes(NamedTuple):
    """In the order of time. Users and films are numbered as they first appear."""

    users: np.ndarray
    histories: np.ndarray  # The user's last films. -1 is padding.
    films: np.ndarray

    @classmethod
    def of(cls, ratings: pd.DataFrame) -> "Likes":
        liked = ratings[ratings["rating"] >= LIKED].sort_values("timestamp", kind="stable")
        if len(liked) < FEWEST_LIKES:
            raise ValueError(
                f"it needs {FEWEST_LIKES:,} ratings from {LIKED}, and has {len(liked)}."
            )
        users, films = (pd.factorize(liked[name])[0] for name in ("userId", "movieId"))
        by_user = pd.Series(films).groupby(users)
        earlier = [by_user.shift(k, fill_value=-1) for k in range(1, HISTORY + 1)]
        return cls(users, np.stack(earlier, 1), films)

    def at(self, places: Any) -> "Likes":
        return Likes(*(x[places] for x in self))

    @property
    def sizes(self) -> tuple[int, int]:
        return int(self.users.max()) + 1, int(self.films.max()) + 1


class TwoTowers(nnx.Module):
    def __init__(self, users: int, films: int) -> None:
        rngs, small = nnx.Rngs(0), nnx.initializers.normal(0.02)
        self.users, self.histories, self.films = (
            nnx.Embed(rows, WIDTH, embedding_init=small, rngs=rngs)
            for rows in (users, films, films)
        )
        self.norm = BatchNorm(2 * WIDTH, momentum=0.9, rngs=rngs)
        self.mix = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def tastes(self, likes: Likes, *, training: bool) -> jax.Array:
        history = jk.embedding_bag(self.histories.embedding[...], likes.histories, combiner="mean")
        both = jnp.concatenate([self.users(likes.users), history], 1)
        return self.mix(self.norm(both, use_running_average=not training))


GRAPH = nnx.split(nnx.eval_shape(lambda: TwoTowers(2, 2)), nnx.Param, ...)[0]


def start(likes: Likes) -> tuple[Any, Any]:
    """The params, and batch norm's statistics."""
    _, params, stats = nnx.split(TwoTowers(*likes.sizes), nnx.Param, ...)
    return params, stats


def loss(params: Any, stats: Any, likes: Likes, popularity: jax.Array) -> tuple[jax.Array, Any]:
    """A softmax over the batch's films, which are a sample of all films by their popularity."""
    model = nnx.merge(GRAPH, params, stats, copy=True)
    scores = model.tastes(likes, training=True) @ model.films(likes.films).T
    own = jax.nn.log_softmax(scores - jnp.log(popularity)[None]).diagonal()
    return -own.mean(), nnx.state(model, nnx.Not(nnx.Param))


def hit_rate(params: Any, stats: Any, likes: Likes) -> jax.Array:
    """How often the film is among the top ones of all."""
    model = nnx.merge(GRAPH, params, stats, copy=True)
    scores = model.tastes(likes, training=False) @ model.films.embedding[...].T
    return (
        (jax.lax.top_k(scores, min(TOP, scores.shape[1]))[1] == likes.films[:, None]).any(1).mean()
    )


def batches(likes: Likes, count: int) -> Iterator[tuple[Likes, np.ndarray]]:
    rng, popularity = np.random.default_rng(0), np.bincount(likes.films)
    for _ in range(count):
        batch = likes.at(rng.integers(len(likes.films), size=BATCH_SIZE))
        yield batch, popularity[batch.films]


def train(likes: Likes, steps: int) -> list[float]:
    """The hit rate on the last likes: at the start, half-way, and at the end."""
    count = len(likes.films)
    early, all_seen = likes.at(slice(count // 2)), likes.at(slice(count * 19 // 20))
    later = likes.at(slice(count * 19 // 20, None))
    held_out = later.at(later.films < early.sizes[1]).at(slice(2000))

    def groups(params: Any) -> Any:
        return jax.tree.map_with_path(
            lambda at, _: "tables" if "embedding" in str(at) else "towers", params
        )

    rate = optax.cosine_decay_schedule(0.01, steps)
    tx = jk.partition({"tables": jk.adamw(rate, weight_decay=0.1), "towers": jk.lamb(rate)}, groups)
    trainer = jk.trainer(loss, tx, has_state=True, tables="auto")
    rates = []

    def evaluated(run: jk.TrainerState, when: str, known: Likes) -> jk.TrainerState:
        # A user who has no row yet borrows the first user's, and is known by their history.
        asked = held_out._replace(
            users=np.where(held_out.users < known.sizes[0], held_out.users, 0)
        )
        run, hits = trainer.evaluate(run, hit_rate, run.model_state, asked)
        rates.append(float(hits))
        print(f"  {when:14}{known.sizes[0]:9,}{known.sizes[1]:9,}{rates[-1]:22.1%}", flush=True)
        return run

    print(f"\n{'Recommender':16}{'users':>9}{'films':>9}{f'held out, in top {TOP}':>22}")
    run = evaluated(trainer.init(*start(early)), "at the start", early)
    for batch in batches(early, steps // 2):
        run, _ = trainer.step(run, *batch)
    run = evaluated(run, "half-way", early)

    longer, stats = start(all_seen)
    grown = jax.tree.map(lambda old, new: new.at[: len(old)].set(old), trainer.params(run), longer)
    run = trainer.with_params(run, grown)
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/run", run)
        checkpointer.wait_until_finished()
        run = checkpointer.restore(f"{folder}/run", trainer.init(longer, stats))

    for batch in batches(all_seen, steps - steps // 2):
        run, _ = trainer.step(run, *batch)
    evaluated(run, "grown, resumed", all_seen)
    return rates


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", nargs="?", type=Path, help="MovieLens's ratings.csv")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        likes = Likes.of(read_ratings(options.ratings) if options.ratings else generated_ratings())
    except (OSError, OverflowError, ValueError) as error:
        parser.error(f"cannot train on {options.ratings}: {error}")
    train(likes, options.steps)


if __name__ == "__main__":
    main()
