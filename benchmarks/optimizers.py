"""One optimizer step, `update` then `apply_updates`, on ResNet-50's parameter shapes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxopt_kernels as jk
from benchmarks import pytorch
from benchmarks.harness import Contender, Runner, Workload, jax_runner
from jaxopt_kernels._src.native.dispatch import REQUIRE_NATIVE

RATE = 0.01
# What "auto" chooses, but raising if the kernel is missing, so that no row can be mislabelled.
AUTO = REQUIRE_NATIVE if jax.default_backend() == "cpu" else "auto"


def resnet50_shapes() -> list[tuple[int, ...]]:
    kernels: list[tuple[int, ...]] = [(7, 7, 3, 64)]
    inputs = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        kernels.append((1, 1, inputs, 4 * width))
        for _ in range(blocks):
            kernels += [(1, 1, inputs, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            inputs = 4 * width
    with_norms = [shape for kernel in kernels for shape in (kernel, kernel[-1:], kernel[-1:])]
    return [*with_norms, (2048, 1000), (1000,)]


@functools.cache
def _random_tree(seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in resnet50_shapes()]


def _jax(name: str, tx: optax.GradientTransformation, target: float | None = None) -> Contender:
    def step(carry: Any, grads: Any) -> Any:
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def build() -> Runner:
        params, grads = jax.tree.map(jnp.array, (_random_tree(0), _random_tree(1)))
        moved = lambda carry: optax.tree.sub(carry[0], _random_tree(0))  # noqa: E731
        return jax_runner(step, (params, tx.init(params)), grads, outcome=moved)

    return Contender(name, build, target)


def _torch(name: str, make: Callable[..., Any], **options: Any) -> list[Contender]:
    def build() -> Runner:
        params = [pytorch.tensor(x, requires_grad=True) for x in _random_tree(0)]
        for param, grad in zip(params, _random_tree(1), strict=True):
            param.grad = pytorch.tensor(grad)

        def moved(_: Any) -> list[Any]:
            return [p - pytorch.tensor(x) for p, x in zip(params, _random_tree(0), strict=True)]

        return pytorch.runner(make(params, RATE, **options).step, moved)

    return pytorch.contenders(name, build)


def _ours(name: str, targets: tuple[float, float] = (1, 1), **options: Any) -> list[Contender]:
    make = functools.partial(getattr(jk, name), RATE, **options)
    return [
        _jax(f"jk.{name}", make(backend=AUTO if name == "lamb" else "auto"), targets[0]),
        _jax(f'jk.{name}, "xla"', make(backend="xla"), targets[1]),
    ]


def workloads() -> Iterator[Workload]:
    size = sum(x.size for x in _random_tree(0))
    yield Workload(
        "LAMB",
        40 * size,
        [
            _jax("optax.lamb", optax.lamb(RATE, weight_decay=0.01)),
            *_ours("lamb", (3, 1.6), weight_decay=0.01),
        ],
    )
    yield Workload(
        "Momentum",
        20 * size,
        [
            _jax("optax.sgd", optax.sgd(RATE, 0.9)),
            *_torch("PyTorch SGD, fused", torch.optim.SGD, momentum=0.9, fused=True),
            *_ours("momentum"),
        ],
    )
    yield Workload(
        "RMSProp", 20 * size, [_jax("optax.rmsprop", optax.rmsprop(RATE)), *_ours("rmsprop")]
    )
    centered: dict[str, Any] = {"centered": True, "momentum": 0.9}
    yield Workload(
        "RMSProp, centered, with momentum",
        36 * size,
        [_jax("optax.rmsprop", optax.rmsprop(RATE, **centered)), *_ours("rmsprop", **centered)],
    )
