"""Fits a linear model to data with outliers, by squared error and by smooth L1."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk

STEPS = 500
NOISE = 0.1
LOSSES: dict[str, Callable[..., jax.Array]] = {
    "squared error": lambda predictions, targets: optax.l2_loss(predictions, targets).mean(),
    "smooth L1": functools.partial(jk.smooth_l1_loss, beta=NOISE, reduction="mean"),
}


def make_data() -> tuple[np.ndarray, ...]:
    """Training inputs and targets, a tenth of them far off; then clean held-out ones."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(1500, 8)), np.ones(1500)])
    y = x @ rng.normal(size=9) + NOISE * rng.normal(size=1500)
    y[:100] += rng.uniform(10, 50, 100)
    return x[:1000], y[:1000], x[1000:], y[1000:]


def held_out_error(loss: Callable[..., jax.Array]) -> float:
    """The RMS error on the held-out data, after training with this loss."""
    x, y, held_out_x, held_out_y = make_data()
    tx = jk.momentum(optax.cosine_decay_schedule(0.05, STEPS))
    trainer = jk.trainer(lambda weights, x, y: loss(x @ weights, y), tx)
    run = trainer.init(jnp.zeros(9))
    for _ in range(STEPS):
        run, _ = trainer.step(run, x, y)
    weights = trainer.params(run)
    return float(np.sqrt(np.mean((held_out_x @ weights - held_out_y) ** 2)))


def main() -> None:
    print(f"\n{'10% outliers':16}{'held-out RMS error':>18}   (noise alone: {NOISE})")
    for name, loss in LOSSES.items():
        print(f"{name:16}{held_out_error(loss):18.3f}")


if __name__ == "__main__":
    main()
