"""Tracing and compiling a LAMB step, on ResNet-50's shapes repeated as far as needed."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from benchmarks.harness import Contender, Runner, Workload, jitted
from benchmarks.optimizers import (
    OPTAX_CHAIN,
    OUR_CHAIN,
    README_LAMB,
    by_step,
    by_update,
    optax_lamb,
    our_lamb,
)
from benchmarks.shapes import RESNET, TREES
from benchmarks.targets import SECONDS, Target, within

FEW, MANY, MOST = 161, 1000, 2000


def _cold(name: str, tx: optax.GradientTransformation, leaves: int, *targets: Target) -> Contender:
    def build() -> Runner:
        shapes = itertools.islice(itertools.cycle(TREES[RESNET]), leaves)
        params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        how = by_step if name.startswith("jk.step") else by_update
        carry = params, jax.eval_shape(tx.init, params)

        def step() -> None:
            jitted(functools.partial(how, tx)).lower(carry, params).compile()

        return Runner(step)

    return Contender(f"{name}, {leaves:,} leaves", build, targets)


def _clipped() -> Workload:
    peer = _cold("optax clip and LAMB", OPTAX_CHAIN, FEW)
    chain = _cold("jk update of a chain", OUR_CHAIN, FEW, Target(1.5, peer.name))
    step = functools.partial(_cold, "jk.step, max_grad_norm", README_LAMB)
    few = step(FEW)
    most = step(MOST, Target(8, SECONDS), within(MOST / FEW, few.name))
    return Workload("Trace and compile, clipped LAMB", None, [peer, chain, few, most], cold=True)


def _plain() -> Workload:
    few, many = (_cold("optax.lamb", optax_lamb(), leaves) for leaves in (FEW, MANY))
    step = functools.partial(_cold, "jk.step", our_lamb())
    our_few = step(FEW, Target(5, few.name))
    our_many = step(MANY, Target(5, many.name), within(MANY / FEW, our_few.name))
    return Workload("Trace and compile, LAMB", None, [few, our_few, many, our_many], cold=True)


def workloads() -> Iterator[Workload]:
    yield from (_clipped(), _plain())
