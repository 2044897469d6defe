"""A whole training step of ResNet-18, with flax's batch norm and optax's LAMB, or with ours."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks.harness import Contender, Runner, Workload, jax_runner
from benchmarks.machine import AUTO, FOR_LAYERS
from benchmarks.optimizers import by_step, by_update
from benchmarks.targets import Target
from jaxopt_kernels.interop.linen import BatchNorm

BATCH, SIDE, CLASSES, CURVE_STEPS, RATE = 8, 64, 1000, 10, 2e-4


class ResNet18(nn.Module):
    norm: Callable[[], Any]

    @nn.compact
    def __call__(self, x: Any) -> Any:
        def conv_norm(x: Any, width: int, size: int, stride: int = 1) -> Any:
            conv = nn.Conv(width, (size, size), stride, size // 2, use_bias=False)
            return self.norm()(conv(x))

        x = nn.max_pool(nn.relu(conv_norm(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for width in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = 1 if width == x.shape[-1] else 2
            y = conv_norm(nn.relu(conv_norm(x, width, 3, stride)), width, 3)
            x = nn.relu(y + (x if stride == 1 else conv_norm(x, width, 1, stride)))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


def _initial(rng: np.random.Generator, path: Any, like: Any) -> Any:
    """He's initialization, in NumPy: compiling flax's takes longer than the benchmark."""
    if path[-1].key != "kernel":
        return jnp.full(like.shape, path[-1].key in ("scale", "var"), jnp.float32)
    fan_in = like.size // like.shape[-1]
    return jnp.array(rng.standard_normal(like.shape, np.float32) * (2 / fan_in) ** 0.5)


def _training(norm: Callable[[], Any], tx: Any, how: Callable[..., Any]) -> Runner:
    model, rng = ResNet18(norm), np.random.default_rng(0)
    images = jnp.array(rng.standard_normal((BATCH, SIDE, SIDE, 3), np.float32))
    labels = jnp.array(rng.integers(CLASSES, size=BATCH))

    def loss(params: Any, stats: Any, images: Any, labels: Any) -> Any:
        logits, stats = model.apply({"params": params, **stats}, images, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats

    def step(carry: Any, *batch: Any) -> Any:
        learner, stats, curve = carry
        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(learner[0], stats, *batch)
        return how(tx, learner, grads), stats, jnp.append(curve[1:], value)

    shapes = jax.eval_shape(model.init, jax.random.key(0), images)
    stats = jax.tree.map_with_path(functools.partial(_initial, rng), shapes)
    params = stats.pop("params")
    carry = (params, tx.init(params)), stats, jnp.zeros(CURVE_STEPS)
    # As a list, each step's loss is compared by itself.
    return jax_runner(step, carry, images, labels, outcome=lambda carry: carry[2].tolist())


def workloads() -> Iterator[Workload]:
    options = {"use_running_average": False, "momentum": 0.9}
    peer_norm = functools.partial(nn.BatchNorm, **options)
    norm = functools.partial(BatchNorm, **options, backend=FOR_LAYERS)
    peer_tx, tx = (
        optax.lamb(RATE, weight_decay=0.01),
        jk.lamb(RATE, weight_decay=0.01, backend=AUTO),
    )
    peer = Contender("flax and optax", lambda: _training(peer_norm, peer_tx, by_update))
    ours = Contender(
        "interop.linen.BatchNorm and jk.lamb",
        lambda: _training(norm, tx, by_step),
        [Target(1, peer.name)],
    )
    case = f"{BATCH} images of {SIDE}x{SIDE}, {CURVE_STEPS} losses compared"
    name = "ResNet-18 training step"
    yield Workload(name, None, [peer, ours], case, tolerance=2e-3, checked_steps=CURVE_STEPS)
