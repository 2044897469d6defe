"""Batch norm and smooth L1."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks import pytorch
from benchmarks.harness import Contender, Runner, Workload, jax_runner
from benchmarks.machine import FOR_LAYERS
from benchmarks.pytorch import torch
from benchmarks.targets import PEERS, Target

# Shapes, with their channel axis.
_BATCHES = [
    ((32, 56, 56, 64), -1),
    ((32, 64, 56, 56), 1),
    ((32, 14, 14, 1024), -1),
    ((32, 1024, 14, 14), 1),
    ((4096, 1024), -1),
]


def _jax(
    name: str,
    function: Callable[..., Any],
    inputs: Callable[[], Any],
    *targets: Target,
    donated: bool = True,
) -> Contender:
    """`function` returns the arrays to compare, and any others that a user would need."""

    def build() -> Runner:
        args = jax.tree.map(jnp.array, inputs())
        if not donated:
            return _into_fresh_buffers(function, args)
        # The last results are donated, so that the new ones need no fresh pages.
        results = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))
        return jax_runner(lambda _, *a: function(*a), results, *args, outcome=lambda out: out[0])

    return Contender(name, build, targets)


def _into_fresh_buffers(function: Callable[..., Any], args: Any) -> Runner:
    compiled = jax.jit(function).lower(*args).compile()

    def step() -> None:
        jax.block_until_ready(compiled(*args))

    return Runner(step, lambda: [np.array(x, np.float32) for x in compiled(*args)[0]])


@functools.lru_cache(maxsize=1)
def _normal_pair(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    return tuple(np.random.default_rng(0).standard_normal((2, *shape), np.float32))


def _batch_norm(
    mode: str,
    shape: tuple[int, ...],
    axis: int,
    *,
    training: bool = True,
    donated: bool = True,
    dtype: str = "float32",
    mean_targets: Sequence[Target] = (),
) -> Workload:
    def inputs(dtype: str = dtype) -> Any:
        x, dy = (a.astype(jnp.dtype(dtype)) for a in _normal_pair(shape))
        per_channel = np.random.default_rng(1).uniform(0.5, 1.5, (4, shape[axis]))
        scale, bias, mean, var = per_channel.astype(np.float32)
        return dy, jk.BatchNormStats(mean, var), x, scale, bias

    def with_flax(stats: Any, x: Any, scale: Any, bias: Any) -> Any:
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": stats._asdict()}
        layer = flax.linen.BatchNorm(not training, axis, momentum=0.9, dtype=x.dtype)
        return layer.apply(variables, x, mutable="batch_stats")

    def with_ours(backend: str, stats: Any, x: Any, scale: Any, bias: Any) -> Any:
        return jk.batch_norm(x, scale, bias, stats, training=training, axis=axis, backend=backend)

    def in_jax(name: str, forward: Callable[..., Any], *targets: Target) -> Contender:
        def function(dy: Any, stats: Any, *args: Any) -> Any:
            if not training:
                return forward(stats, *args)[0], ()
            y, pull_back, stats = jax.vjp(functools.partial(forward, stats), *args, has_aux=True)
            return (y, *pull_back(dy)), stats

        return _jax(name, function, inputs, *targets, donated=donated)

    def with_torch() -> Runner:
        dy, stats, x, *affine = jax.tree.map(pytorch.tensor, inputs("float32"))
        # Moving the axis of an NHWC array gives a view in PyTorch's channels_last format.
        dy, x = (a.to(getattr(torch, dtype)).movedim(axis, 1) for a in (dy, x))
        leaves = [a.requires_grad_(training) for a in (x, *affine)]

        def step() -> list[Any]:
            y = torch.nn.functional.batch_norm(x, *stats, *affine, training=training)
            return [y, *torch.autograd.grad(y, leaves, dy)] if training else [y]

        return (pytorch.runner if donated else pytorch.plain_runner)(
            step if training else torch.inference_mode()(step),
            lambda out: [a.movedim(1, axis) if a.ndim > 1 else a for a in out],
        )

    ours = functools.partial(with_ours, FOR_LAYERS)
    contenders = [
        in_jax("flax", with_flax),
        *pytorch.contenders("PyTorch", with_torch),
        in_jax('jk.batch_norm, "xla"', functools.partial(with_ours, "xla")),
        in_jax("jk.batch_norm", ours, Target(1, PEERS)),
    ]
    # Training reads x twice and writes y, then reads x and dy twice and writes dx.
    floor_bytes = (8 if training else 2) * jnp.dtype(dtype).itemsize * math.prod(shape)
    layout = "" if len(shape) == 2 else " NCHW" if axis == 1 else " NHWC"
    return Workload(
        f"Batch norm, {mode}",
        floor_bytes,
        contenders,
        "x".join(map(str, shape)) + layout,
        compact=True,
        mean_targets=mean_targets,
        tolerance=1e-3 if dtype == "float32" else 2e-2,
    )


def _smooth_l1(size: int) -> Workload:
    inputs = functools.partial(_normal_pair, (size,))

    def in_jax(name: str, loss: Callable[..., Any], *targets: Target) -> Contender:
        return _jax(name, lambda *pair: (jax.value_and_grad(loss)(*pair), ()), inputs, *targets)

    def with_torch() -> Runner:
        x, goal = map(pytorch.tensor, inputs())
        x.requires_grad_()

        def step() -> list[Any]:
            loss = torch.nn.functional.smooth_l1_loss(x, goal)
            return [loss, *torch.autograd.grad(loss, x)]

        return pytorch.runner(step, list)

    ours = functools.partial(jk.smooth_l1_loss, reduction="mean")
    contenders = [
        in_jax("optax.huber_loss", lambda *pair: optax.huber_loss(*pair).mean()),
        *pytorch.contenders("PyTorch smooth_l1_loss", with_torch),
        in_jax("jk.smooth_l1_loss", ours, Target(1.5, PEERS)),
    ]
    return Workload("Smooth L1, mean and gradient", 12 * size, contenders, f"{size:,} elements")


def as_users_call_it() -> Iterator[Workload]:
    """These must run before any `pytorch.runner`, which changes the allocator's settings."""
    means, mode = (Target(1.5, "flax"), Target(1.25, "PyTorch")), "float32 training, not donated"
    yield from (_batch_norm(mode, *b, donated=False, mean_targets=means) for b in _BATCHES)


def workloads() -> Iterator[Workload]:
    means = Target(1.8, "flax"), Target(1.25, "PyTorch")
    yield from (_batch_norm("float32 training", *b, mean_targets=means) for b in _BATCHES)
    yield from (_batch_norm("bfloat16 training", *b, dtype="bfloat16") for b in _BATCHES)
    yield from (_batch_norm("inference", *b, training=False) for b in _BATCHES)
    yield _smooth_l1(8_000_000)
