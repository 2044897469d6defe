"""The workloads of each page of results, and measuring one on the devices that it needs."""

import multiprocessing
import os
from unittest import mock

import jax

from benchmarks import (
    accuracy,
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
    storage,
    whole_steps,
)
from benchmarks.harness import Study, Workload, measure
from benchmarks.results import Result
from jaxopt_kernels._src.backend import library


def _parts() -> list[Workload]:
    dense = list(layers.as_users_call_it())
    dense += [w for module in (optimizers, layers, resnet) for w in module.workloads()]
    if machine.ON_CPU:
        others = [mesh, sparse, catching_up, recommenders, compilation]
    else:
        dense, others = list(map(gpu.retarget, dense)), [mesh, gpu, recommenders, compilation]
    return dense + [w for module in others for w in module.workloads()]


def by_page() -> dict[str, list[Workload | Study]]:
    pages: dict[str, list[Workload | Study]] = {
        machine.DEVICE: [*_parts()],
        f"{machine.DEVICE}_steps": [*whole_steps.workloads()],
    }
    if machine.ON_CPU:
        pages["cpu_storage"] = [*storage.workloads(), *accuracy.workloads()]
    return pages


def measured(workload: Workload, rounds: int | None) -> Result:
    """Simulated devices and instruction sets hold for all of a process, so they get their own."""
    names: dict[str, object] = {}
    if workload.devices > jax.device_count():
        # A collective blocks one of XLA's threads for each device.
        names |= {"JAX_NUM_CPU_DEVICES": workload.devices, "PJRT_NPROC": 2 * workload.devices}
    if workload.avx2:
        names |= {"ATEN_CPU_CAPABILITY": "avx2", "XLA_FLAGS": "--xla_cpu_max_isa=AVX2"}
    if not names:
        return measure(workload, rounds)
    with (
        mock.patch.dict(os.environ, {name: str(x) for name, x in names.items()}),
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        return pool.apply(_measure_titled, (workload.title, rounds))


def _measure_titled(title: str, rounds: int | None) -> Result:
    items = (x for own in by_page().values() for x in own)
    workload = next(x for x in items if isinstance(x, Workload) and x.title == title)
    widest = library.INSTRUCTION_SETS.index("AVX2" if workload.avx2 else "AVX-512")
    chosen = min(widest, library.instruction_set()) if machine.ON_CPU else widest
    with mock.patch.object(library, "instruction_set", lambda: chosen):
        return measure(workload, rounds)
