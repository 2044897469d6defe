"""Batch norm and smooth L1, each with its gradient."""

from collections.abc import Callable, Iterator
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxopt_kernels as jk
from benchmarks import pytorch
from benchmarks.harness import Contender, Runner, Workload, jax_runner


def _jax(name: str, function: Callable[..., Any], *inputs: np.ndarray) -> Contender:
    def build() -> Runner:
        args = jax.tree.map(jnp.array, inputs)
        # The last results are donated, so that the new ones need no fresh pages.
        results = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))
        return jax_runner(lambda _, *a: function(*a), results, *args, outcome=lambda out: out)

    return Contender(name, build)


def _batch_norm(shape: tuple[int, ...]) -> Workload:
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, *shape), np.float32)
    scale, bias = rng.standard_normal((2, shape[-1]), np.float32)
    running = jk.batch_norm_init(shape[-1])

    def with_flax(x: Any, scale: Any, bias: Any) -> Any:
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": running._asdict()}
        layer = flax.linen.BatchNorm(use_running_average=False, momentum=0.9)
        y, new = layer.apply(variables, x, mutable="batch_stats")
        return y, new["batch_stats"]["var"]

    def with_ours(*args: Any) -> Any:
        y, stats = jk.batch_norm(args[0], args[1], args[2], running, training=True)
        return y, stats.var

    def both_ways(name: str, forward: Callable[..., Any]) -> Contender:
        def function(dy: Any, *args: Any) -> Any:
            y, pull_back, var = jax.vjp(forward, *args, has_aux=True)
            return y, *pull_back(dy), var

        return _jax(name, function, dy, x, scale, bias)

    def with_torch() -> Runner:
        leaves = [pytorch.tensor(a, requires_grad=True) for a in (x, scale, bias)]
        upstream = pytorch.tensor(dy)

        def step() -> list[Any]:
            mean, var = (pytorch.tensor(np.asarray(a)) for a in running)
            channels_last = leaves[0].movedim(-1, 1)
            y = torch.nn.functional.batch_norm(channels_last, mean, var, *leaves[1:], training=True)
            y = y.movedim(1, -1)
            return [y, *torch.autograd.grad(y, leaves, upstream), var]

        return pytorch.runner(step, list)

    contenders = [
        both_ways("flax BatchNorm", with_flax),
        *pytorch.contenders("PyTorch batch_norm", with_torch),
        both_ways("jk.batch_norm", with_ours),
    ]
    name = f"Batch norm, forward and backward, {'x'.join(map(str, shape))}"
    return Workload(name, 32 * x.size, contenders)


def _smooth_l1(size: int) -> Workload:
    x, target = np.random.default_rng(0).standard_normal((2, size), np.float32)

    def with_torch() -> Runner:
        leaf, goal = pytorch.tensor(x, requires_grad=True), pytorch.tensor(target)

        def step() -> list[Any]:
            loss = torch.nn.functional.smooth_l1_loss(leaf, goal)
            return [loss, *torch.autograd.grad(loss, leaf)]

        return pytorch.runner(step, list)

    huber = jax.value_and_grad(lambda *pair: optax.huber_loss(*pair).mean())
    ours = jax.value_and_grad(lambda *pair: jk.smooth_l1_loss(*pair, reduction="mean"))
    contenders = [
        _jax("optax.huber_loss", huber, x, target),
        *pytorch.contenders("PyTorch smooth_l1_loss", with_torch),
        _jax("jk.smooth_l1_loss", ours, x, target),
    ]
    return Workload(f"Smooth L1, mean and gradient, {size:,} elements", 12 * size, contenders)


def workloads() -> Iterator[Workload]:
    yield _batch_norm((32, 56, 56, 64))
    yield _smooth_l1(8_000_000)
