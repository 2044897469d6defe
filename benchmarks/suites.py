"""The workloads of each page of results, and measuring one on the devices that it needs."""

import multiprocessing
import os
from unittest import mock

import jax

from benchmarks import (
    catching_up,
    compilation,
    gpu,
    layers,
    machine,
    mesh,
    optimizers,
    recommenders,
    resnet,
    sparse,
    whole_steps,
)
from benchmarks.harness import Workload, measure
from benchmarks.results import Result


def _parts() -> list[Workload]:
    dense = list(layers.as_users_call_it())
    dense += [w for module in (optimizers, layers, resnet) for w in module.workloads()]
    if machine.ON_CPU:
        others = [mesh, sparse, catching_up, recommenders, compilation]
    else:
        dense, others = list(map(gpu.retarget, dense)), [mesh, gpu, recommenders, compilation]
    return dense + [w for module in others for w in module.workloads()]


def by_page() -> dict[str, list[Workload]]:
    return {machine.DEVICE: _parts(), f"{machine.DEVICE}_steps": list(whole_steps.workloads())}


def measured(workload: Workload, rounds: int | None) -> Result:
    """Simulated devices add threads to all of a process, so more of them get one of their own."""
    if workload.devices <= jax.device_count():
        return measure(workload, rounds)
    # A collective blocks one of XLA's threads for each device.
    names = {"JAX_NUM_CPU_DEVICES": workload.devices, "PJRT_NPROC": 2 * workload.devices}
    with (
        mock.patch.dict(os.environ, {name: str(x) for name, x in names.items()}),
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        return pool.apply(_measure_titled, (workload.title, rounds))


def _measure_titled(title: str, rounds: int | None) -> Result:
    return measure(next(x for own in by_page().values() for x in own if x.title == title), rounds)
