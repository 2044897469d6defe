"""Tracing and compiling a LAMB step, on ResNet-50's shapes repeated as far as needed."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from benchmarks.harness import Contender, Runner, Workload, jitted
from benchmarks.optimizers import by_step, by_update, optax_lamb, our_lamb
from benchmarks.shapes import RESNET, TREES
from benchmarks.targets import Target, within

FEW, MANY = 161, 1000


def _cold(ours: bool, leaves: int, *targets: Target) -> Contender:
    def build() -> Runner:
        shapes = itertools.islice(itertools.cycle(TREES[RESNET]), leaves)
        params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        tx, how = (our_lamb(), by_step) if ours else (optax_lamb(), by_update)
        carry = params, jax.eval_shape(tx.init, params)

        def step() -> None:
            jitted(functools.partial(how, tx)).lower(carry, params).compile()

        return Runner(step)

    return Contender(f"{'jk.step' if ours else 'optax.lamb'}, {leaves:,} leaves", build, targets)


def workloads() -> Iterator[Workload]:
    few, many = _cold(False, FEW), _cold(False, MANY)
    our_few = _cold(True, FEW, Target(5, few.name))
    our_many = _cold(True, MANY, Target(5, many.name), within(MANY / FEW, our_few.name))
    yield Workload("Trace and compile, LAMB", None, [few, our_few, many, our_many], cold=True)
