"""One optimizer step on a tree of parameters, from given gradients."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk
from benchmarks import pytorch
from benchmarks.harness import Contender, Runner, Workload, jax_runner
from benchmarks.machine import AUTO
from benchmarks.pytorch import torch
from benchmarks.shapes import BERT, HUGE, RESNET, TINY, TREES
from benchmarks.targets import FLOOR, Target, within

RATE = 0.01
optax_lamb = functools.partial(optax.lamb, RATE, weight_decay=0.01)
our_lamb = functools.partial(jk.lamb, RATE, weight_decay=0.01, backend=AUTO)
_optax_sgd, _our_momentum = (functools.partial(f, RATE, 0.9) for f in (optax.sgd, jk.momentum))
_PARAMS, _GRADS = 0, 1


def _leaves(tree: str, seed: int) -> Iterator[np.ndarray]:
    """Repeats a short random pattern, which is quick. Its values are exact in bfloat16."""
    pattern = np.random.default_rng(seed).standard_normal(65_521).astype(jnp.bfloat16)
    values = pattern.astype(np.float32)
    return (np.resize(values[i:], shape) for i, shape in enumerate(TREES[tree]))


def by_update(tx: optax.GradientTransformation, carry: Any, grads: Any) -> Any:
    params, state = carry
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def by_step(tx: optax.GradientTransformation, carry: Any, grads: Any) -> Any:
    params, state = carry
    return jk.step(tx, grads, state, params)


def _jax(
    tree: str,
    name: str,
    tx: optax.GradientTransformation,
    *targets: Target,
    how: Callable[..., Any] = by_update,
    dtype: Any = jnp.float32,
) -> Contender:
    def moved(carry: Any) -> list[np.ndarray]:
        params, state = carry
        exact = params if dtype == jnp.float32 else jk.master_params(state, params)
        return [np.array(p) - x for p, x in zip(exact, _leaves(tree, _PARAMS), strict=True)]

    def build() -> Runner:
        params, grads = (
            [jnp.array(x.astype(dtype, copy=False)) for x in _leaves(tree, seed)]
            for seed in (_PARAMS, _GRADS)
        )
        carry = params, tx.init(params)
        return jax_runner(functools.partial(how, tx), carry, grads, outcome=moved)

    return Contender(name, build, targets)


def _fused_sgd(tree: str) -> Runner:
    params = [pytorch.tensor(x, requires_grad=True) for x in _leaves(tree, _PARAMS)]
    for param, grad in zip(params, _leaves(tree, _GRADS), strict=True):
        param.grad = pytorch.tensor(grad)

    def moved(_: Any) -> list[Any]:
        return [p - pytorch.tensor(x) for p, x in zip(params, _leaves(tree, _PARAMS), strict=True)]

    return pytorch.runner(torch.optim.SGD(params, RATE, momentum=0.9, fused=True).step, moved)


def _ours(
    tree: str,
    make: Callable[..., optax.GradientTransformation],
    *step_targets: Target,
    update: Target,
    xla: Target,
    native_update: bool,
) -> list[Contender]:
    rows = [
        _jax(tree, "jk.step", make(backend=AUTO), *step_targets, how=by_step),
        _jax(tree, "jk update", make(backend=AUTO if native_update else "auto"), update),
        _jax(tree, 'jk update, "xla"', make(backend="xla"), xla),
    ]
    return rows if tree == RESNET else rows[:-1]


def _workload(name: str, tree: str, bytes_each: int, *contenders: Contender) -> Workload:
    return Workload(name, bytes_each * sum(map(math.prod, TREES[tree])), list(contenders), tree)


def _lamb(tree: str) -> Workload:
    peer = _jax(tree, "optax.lamb", optax_lamb())
    step, update, xla = (Target(speed, peer.name) for speed in (3.3, 3, 1.6))
    ours = _ours(
        tree, our_lamb, step, within(1.15, FLOOR), update=update, xla=xla, native_update=True
    )
    level = within(1.15, "jk.step")
    half = _jax(tree, "jk.step, bfloat16", our_lamb(), level, how=by_step, dtype=jnp.bfloat16)
    return _workload("LAMB", tree, 40, peer, *ours, half)


def _skipping_lamb(tree: str) -> Workload:
    peer = _jax(tree, "optax.apply_if_finite", optax.apply_if_finite(optax_lamb(), 10))
    ours = _jax(tree, "jk.step", our_lamb(skip_nonfinite=True), Target(3.3, peer.name), how=by_step)
    return _workload("LAMB with skip_nonfinite", tree, 44, peer, ours)


def _momentum(tree: str) -> Workload:
    peer, fused = _jax(tree, "optax.sgd", _optax_sgd()), "PyTorch fused SGD"
    step, level = (Target(1.25, peer.name), Target(1, fused)), Target(1, peer.name)
    ours = _ours(tree, _our_momentum, *step, update=level, xla=level, native_update=False)
    with_torch = pytorch.contenders(fused, lambda: _fused_sgd(tree))
    return _workload("Momentum", tree, 20, peer, *with_torch, *ours)


def _rmsprop(tree: str, centered: bool) -> Workload:
    options: dict[str, Any] = {"centered": True, "momentum": 0.9} if centered else {}
    peer = _jax(tree, "optax.rmsprop", optax.rmsprop(RATE, **options))
    step, update, xla = (Target(speed if centered else 1, peer.name) for speed in (1.8, 1.4, 1))
    make = functools.partial(jk.rmsprop, RATE, **options)
    ours = _ours(tree, make, step, update=update, xla=xla, native_update=centered)
    name, bytes_each = ("Centered RMSProp with momentum", 36) if centered else ("RMSProp", 20)
    return _workload(name, tree, bytes_each, peer, *ours)


def _tiny(case: str, peer: Any, ours: Any) -> Workload:
    contenders = [
        _jax(TINY, "optax", peer),
        _jax(TINY, "jk.step", ours, Target(1, "optax"), how=by_step),
    ]
    return Workload(TINY.capitalize(), None, contenders, case, compact=True, calls=100)


def workloads() -> Iterator[Workload]:
    yield from map(_lamb, (RESNET, BERT, HUGE))
    yield from map(_skipping_lamb, (RESNET, BERT))
    yield from map(_momentum, (RESNET, BERT, HUGE))
    yield from (_rmsprop(tree, centered) for centered in (False, True) for tree in (RESNET, BERT))
    # "auto" is free to leave a tree this small to XLA.
    yield _tiny("LAMB", optax_lamb(), our_lamb(backend="auto"))
    yield _tiny("momentum", _optax_sgd(), _our_momentum())
    yield _tiny("RMSProp", optax.rmsprop(RATE), jk.rmsprop(RATE))
