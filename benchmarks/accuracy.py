"""How near five bytes come to float32: on real gradients, hard ones, and in training."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks import pytorch
from benchmarks.examples import FIVE_BYTES, language_model, word_vectors
from benchmarks.harness import Study
from benchmarks.results import Findings
from benchmarks.targets import outcome

SEEDS = 0, 1, 2
_BYTES = np.frombuffer(language_model.TEXT.encode(), np.uint8).astype(np.int32)
_adamw = functools.partial(jk.adamw, backend="native")


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])


def _following(tx: Any, params: Any) -> Callable[[Any], Any]:
    """A function that steps on a gradient, and returns a way to get the exact weights."""
    state, step = tx.init(params), jax.jit(functools.partial(jk.step, tx))

    def follow(grads: Any) -> Any:
        nonlocal params, state
        params, state = step(grads, state, params)
        return lambda: jk.master_params(state, params)

    return follow


def _following_in_torch(make: Callable[..., Any], start: Any, rate: float) -> Callable[[Any], Any]:
    params = [pytorch.tensor(np.array(x), requires_grad=True) for x in jax.tree.leaves(start)]
    optimizer = make(params, rate)

    def follow(grads: Any) -> Any:
        for param, grad in zip(params, jax.tree.leaves(grads), strict=True):
            param.grad = pytorch.tensor(np.array(grad, np.float32))
        optimizer.step()
        return lambda: [x.detach().numpy() for x in params]

    return follow


def _real_gradients() -> Findings:
    """All are given the gradients of the float32 run, so that only their storage differs."""
    rate, (batches, _) = 1e-3, language_model.batches(_BYTES, 8, seed=0)
    start, narrow = (language_model.untrained(x, seed=0) for x in (jnp.float32, jnp.bfloat16))
    make, ours = functools.partial(_adamw, rate, weight_decay=0.01), "five bytes"
    leader = _following(make(), start)
    others = {
        ours: _following(make(**FIVE_BYTES), narrow),
        "8-bit state, float32 weights": _following(make(state_dtype=jnp.int8), start),
        "four bytes": _following(make(state_dtype=jnp.int8, master_weights=False), narrow),
        "six bytes": _following(make(state_dtype=jnp.bfloat16, master_weights=False), narrow),
    }
    peers = {
        f"{name}, float32 weights": _following_in_torch(peer, start, rate)
        for name, peer in pytorch.eight_bit_optimizers().items()
        if name == "bitsandbytes"
    }
    gradient = jax.jit(lambda *x: optax.tree.cast(jax.grad(language_model.loss)(*x), jnp.bfloat16))
    params, ends = start, {}
    for batch in itertools.islice(batches, 1500):
        grads = gradient(params, batch)
        params = leader(grads)()
        ends = {name: follow(grads) for name, follow in (others | peers).items()}
    moved = _flat(params) - _flat(start)
    errors = {name: _flat(end()) - _flat(params) for name, end in ends.items()}
    distance = {
        name: float(np.linalg.norm(x) / np.linalg.norm(moved)) for name, x in errors.items()
    }
    lines = [["AdamW", "Distance over movement", "Worst weight, over the furthest movement"]]
    for name, error in errors.items():
        lines.append([name, f"{distance[name]:.4f}", f"{abs(error).max() / abs(moved).max():.4f}"])
    limits = {"0.03": 0.03} | {name: distance[name] for name in peers}
    verdicts = [
        outcome(f"nearer than {name}", distance[ours] < limit, f"{distance[ours]:.4f}")
        for name, limit in limits.items()
    ]
    return Findings(lines=lines, verdicts=verdicts)


_IS_FIRST = np.arange(32)[None] == 0
# Each has a number of steps, and makes a gradient from the step's number and from noise.
_HARD: dict[str, tuple[int, Callable[..., Any]]] = {
    "Noise of 1e-7": (1000, lambda t, noise: 1e-7 * noise),
    "Noise of 1e6": (1000, lambda t, noise: 1e6 * noise),
    "One in 32 is 100 times larger": (1000, lambda t, x: x * np.where(_IS_FIRST, 100, 1)),
    "One in 32 is 10,000 times larger": (1000, lambda t, x: x * np.where(_IS_FIRST, 1e4, 1)),
    "All but one in 32 fall tenfold": (
        8000,
        lambda t, noise: jnp.where(_IS_FIRST | (t < 500), 1 + 0 * noise, 0.1),
    ),
    "Noise with a mean": (100_000, lambda t, noise: noise + 0.3),
}


def _steps(tx: Any, count: int, gradient: Callable[..., Any]) -> np.ndarray:
    """In units of the rate, and without the element that sets itself apart."""
    zeros = jnp.zeros((8, 32))

    def step(state: Any, t: jax.Array) -> Any:
        noise = jax.random.normal(jax.random.key(t), zeros.shape)
        return jk.step(tx, gradient(t, noise), state, zeros)[::-1]

    return np.asarray(jax.lax.scan(step, tx.init(zeros), jnp.arange(count))[1][..., 1:], np.float64)


def _hard_gradients() -> Findings:
    lines = [["AdamW", "Steps", "Largest step", "Float32's", "Last tenth's speed", "Distance"]]
    longest, speeds = [], []
    for name, (count, gradient) in _HARD.items():
        ours, exact = (
            _steps(_adamw(1.0, state_dtype=x), count, gradient) for x in (jnp.int8, None)
        )
        late, exact_late = (x[-count // 10 :].sum(0) for x in (ours, exact))
        longest.append(abs(ours).max() / abs(exact).max())
        speeds.append((late * exact_late).sum() / np.square(exact_late).sum())
        distance = np.linalg.norm((ours - exact).sum(0)) / np.linalg.norm(exact.sum(0))
        figures = abs(ours).max(), abs(exact).max(), speeds[-1], distance
        lines.append([name, f"{count:,}", *(f"{x:.3f}" for x in figures)])
    drift = max(abs(x - 1) for x in speeds)
    verdicts = [
        outcome("no step over twice float32's largest", max(longest) <= 2, f"{max(longest):.2f}x"),
        outcome("no stall or drift of 5%", drift < 0.05, f"{drift:.1%}"),
    ]
    return Findings(lines=lines, verdicts=verdicts)


def _trained(trainer: jk.Trainer, params: Any, batches: Iterator[Any], steps: int) -> Any:
    run = trainer.init(params)
    for batch in itertools.islice(batches, steps):
        run, _ = trainer.step(run, *batch)
    return trainer.params(run)


def _from_scratch(storage: dict[str, Any] | None, seed: int) -> float:
    rate = optax.warmup_cosine_decay_schedule(0, 1e-3, 50, 700)
    tx = _adamw(rate, max_grad_norm=1.0, seed=seed, **storage or {})
    batches, held_out = language_model.batches(_BYTES, 8, seed)
    start = language_model.untrained(jnp.bfloat16 if storage else jnp.float32, seed)
    params = _trained(jk.trainer(language_model.loss, tx), start, zip(batches), 700)
    return float(jax.jit(language_model.loss)(params, held_out))


def _fine_tuned(storage: dict[str, Any] | None, seed: int) -> float:
    return language_model.fine_tune(storage, 40, seed).held_out_loss


def _table(storage: dict[str, Any] | None, seed: int) -> float:
    corpus, steps = word_vectors.Corpus(word_vectors.read_words(None)), 1000
    rate = optax.cosine_decay_schedule(word_vectors.RATE, steps)
    tx = _adamw(rate, weight_decay=word_vectors.DECAY, seed=seed, **storage or {})
    start = optax.tree.cast(word_vectors.init_params(corpus), jnp.bfloat16 if storage else None)
    batches = itertools.islice(corpus.batches(held_out=False), seed * steps, None)
    params = _trained(jk.trainer(word_vectors.loss, tx, tables=True), start, batches, steps)
    return word_vectors.held_out_loss(corpus, optax.tree.cast(params, jnp.float32))


def _held_out_losses() -> Findings:
    tasks = {
        "A transformer of 0.4M from scratch, 700 steps": _from_scratch,
        "Fine-tuning DistilGPT2, 40 steps": _fine_tuned,
        "Word vectors that catch up, 1,000 steps": _table,
    }
    lines, verdicts = [["AdamW", "Float32", "Five bytes"]], []
    for name, task in tasks.items():
        exact, ours = ([task(storage, seed) for seed in SEEDS] for storage in (None, FIVE_BYTES))
        lines.append([name, *(", ".join(f"{x:.4f}" for x in own) for own in (exact, ours))])
        goal, mean = f"{name}: the mean lies among float32's seeds", float(np.mean(ours))
        verdicts.append(outcome(goal, min(exact) <= mean <= max(exact), f"{mean:.4f}"))
    return Findings(lines=lines, verdicts=verdicts)


def workloads() -> Iterator[Study]:
    yield Study("1,500 real gradients", _real_gradients)
    yield Study("Hard gradients", _hard_gradients)
    yield Study("Held-out loss in three seeds", _held_out_losses)
