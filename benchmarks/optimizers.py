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
from benchmarks.shapes import BERT, HUGE, RESNET, TINY, TREES
from benchmarks.targets import FLOOR, TEMPORARY_BYTES, Target, within

RATE = 0.01
optax_lamb = functools.partial(optax.lamb, RATE, weight_decay=0.01)
our_lamb = functools.partial(jk.lamb, RATE, weight_decay=0.01, backend=AUTO)
_optax_sgd, _our_momentum = (functools.partial(f, RATE, 0.9) for f in (optax.sgd, jk.momentum))
_PARAMS, _GRADS = 0, 1

# The README's optimizer, the same as a chain, and optax's, which is spared the finite check.
_SCHEDULE = optax.cosine_decay_schedule(RATE, 1000)
_skipping = functools.partial(
    jk.lamb, _SCHEDULE, weight_decay=0.01, skip_nonfinite=True, backend=AUTO
)
README_LAMB = _skipping(max_grad_norm=1.0)
OUR_CHAIN = optax.chain(jk.clip_by_global_norm(1.0, backend=AUTO), _skipping())
OPTAX_CHAIN = optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(_SCHEDULE, weight_decay=0.01))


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


def jax_contender(
    tree: str,
    name: str,
    tx: optax.GradientTransformation,
    *targets: Target,
    how: Callable[..., Any] = by_update,
    dtype: Any = jnp.float32,
    place: Callable[[np.ndarray], Any] = jnp.array,
) -> Contender:
    def moved(carry: Any) -> list[np.ndarray]:
        params, state = carry
        exact = params if dtype == jnp.float32 else jk.master_params(state, params)
        return [np.array(p) - x for p, x in zip(exact, _leaves(tree, _PARAMS), strict=True)]

    def build() -> Runner:
        params, grads = (
            [place(x.astype(dtype, copy=False)) for x in _leaves(tree, seed)]
            for seed in (_PARAMS, _GRADS)
        )
        carry = params, tx.init(params)
        return jax_runner(functools.partial(how, tx), carry, grads, outcome=moved)

    return Contender(name, build, targets)


def torch_runner(tree: str, make: Callable[..., Any], dtype: Any = None) -> Runner:
    params = [pytorch.tensor(x).to(dtype).requires_grad_() for x in _leaves(tree, _PARAMS)]
    for param, grad in zip(params, _leaves(tree, _GRADS), strict=True):
        param.grad = pytorch.tensor(grad).to(dtype)

    def moved(_: Any) -> list[Any]:
        return [p - pytorch.tensor(x) for p, x in zip(params, _leaves(tree, _PARAMS), strict=True)]

    return pytorch.runner(make(params, RATE).step, moved)


def fused_runner(tree: str, name: str, **options: float) -> Runner:
    return torch_runner(tree, pytorch.fused(name, **options))


def _ours(
    tree: str,
    make: Callable[..., optax.GradientTransformation],
    *step_targets: Target,
    update: Target,
    xla: Target,
    native_update: bool,
) -> list[Contender]:
    rows = [
        jax_contender(tree, "jk.step", make(backend=AUTO), *step_targets, how=by_step),
        jax_contender(tree, "jk update", make(backend=AUTO if native_update else "auto"), update),
        jax_contender(tree, 'jk update, "xla"', make(backend="xla"), xla),
    ]
    return rows if tree == RESNET else rows[:-1]


def tree_workload(name: str, tree: str, bytes_each: int, *contenders: Contender) -> Workload:
    return Workload(name, bytes_each * sum(map(math.prod, TREES[tree])), list(contenders), tree)


def _lamb(tree: str) -> Workload:
    peer = jax_contender(tree, "optax.lamb", optax_lamb())
    step, update, xla = (Target(speed, peer.name) for speed in (3.3, 3, 1.6))
    ours = _ours(
        tree, our_lamb, step, within(1.15, FLOOR), update=update, xla=xla, native_update=True
    )
    level = within(1.15, "jk.step")
    half = jax_contender(
        tree, "jk.step, bfloat16", our_lamb(), level, how=by_step, dtype=jnp.bfloat16
    )
    return tree_workload("LAMB", tree, 40, peer, *ours, half)


def _clipped_lamb(tree: str) -> Workload:
    peer = jax_contender(tree, "optax clip and LAMB", OPTAX_CHAIN)
    small = Target(0.01 * 4 * sum(map(math.prod, TREES[tree])), TEMPORARY_BYTES)
    ours = [
        jax_contender(
            tree, "jk.step, max_grad_norm", README_LAMB, Target(4, peer.name), small, how=by_step
        ),
        jax_contender(tree, "jk.step, bfloat16", README_LAMB, how=by_step, dtype=jnp.bfloat16),
        jax_contender(tree, "jk update of a chain", OUR_CHAIN, Target(3, peer.name)),
    ]
    return tree_workload("Clipped LAMB with skip_nonfinite", tree, 44, peer, *ours)


def _adamw(tree: str) -> Workload:
    peer, fused = (
        jax_contender(tree, "optax.adamw", optax.adamw(RATE, weight_decay=0.01)),
        "PyTorch fused AdamW",
    )
    with_torch = pytorch.contenders(fused, lambda: fused_runner(tree, "AdamW", weight_decay=0.01))
    tx = jk.adamw(RATE, weight_decay=0.01, backend=AUTO)
    step = jax_contender(tree, "jk.step", tx, Target(1.3, peer.name), Target(1, fused), how=by_step)
    return tree_workload(
        "AdamW", tree, 28, peer, *with_torch, step, jax_contender(tree, "jk update", tx)
    )


def _skipping_lamb(tree: str) -> Workload:
    peer = jax_contender(tree, "optax.apply_if_finite", optax.apply_if_finite(optax_lamb(), 10))
    ours = jax_contender(
        tree, "jk.step", our_lamb(skip_nonfinite=True), Target(3.3, peer.name), how=by_step
    )
    return tree_workload("LAMB with skip_nonfinite", tree, 44, peer, ours)


def _momentum(tree: str) -> Workload:
    peer, fused = jax_contender(tree, "optax.sgd", _optax_sgd()), "PyTorch fused SGD"
    step, level = (Target(1.25, peer.name), Target(1, fused)), Target(0.97, peer.name)
    ours = _ours(tree, _our_momentum, *step, update=level, xla=level, native_update=False)
    with_torch = pytorch.contenders(fused, lambda: fused_runner(tree, "SGD", momentum=0.9))
    return tree_workload("Momentum", tree, 20, peer, *with_torch, *ours)


def _rmsprop(tree: str, centered: bool) -> Workload:
    options: dict[str, Any] = {"centered": True, "momentum": 0.9} if centered else {}
    peer = jax_contender(tree, "optax.rmsprop", optax.rmsprop(RATE, **options))
    step, update, xla = (Target(speed if centered else 1, peer.name) for speed in (1.8, 1.4, 1))
    make = functools.partial(jk.rmsprop, RATE, **options)
    ours = _ours(tree, make, step, update=update, xla=xla, native_update=centered)
    name, bytes_each = ("Centered RMSProp with momentum", 36) if centered else ("RMSProp", 20)
    return tree_workload(name, tree, bytes_each, peer, *ours)


def _tiny(case: str, peer: Any, ours: Any) -> Workload:
    contenders = [
        jax_contender(TINY, "optax", peer),
        jax_contender(TINY, "jk.step", ours, Target(1, "optax"), how=by_step),
    ]
    return Workload(TINY.capitalize(), None, contenders, case, compact=True, calls=100)


def workloads() -> Iterator[Workload]:
    yield from map(_clipped_lamb, (RESNET, BERT))
    yield from map(_adamw, (RESNET, BERT))
    yield from map(_lamb, (RESNET, BERT, HUGE))
    yield from map(_skipping_lamb, (RESNET, BERT))
    yield from map(_momentum, (RESNET, BERT, HUGE))
    yield from (_rmsprop(tree, centered) for centered in (False, True) for tree in (RESNET, BERT))
    # "auto" is free to leave a tree this small to XLA.
    yield _tiny("LAMB", optax_lamb(), our_lamb(backend="auto"))
    yield _tiny("momentum", _optax_sgd(), _our_momentum())
    yield _tiny("RMSProp", optax.rmsprop(RATE), jk.rmsprop(RATE))
