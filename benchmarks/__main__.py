"""Runs the benchmarks. A run of all of them rewrites benchmarks/results and the headline tables."""

import argparse
import itertools

from benchmarks import (
    catching_up,
    compilation,
    gpu,
    layers,
    machine,
    mesh,
    optimizers,
    publish,
    pytorch,
    recommenders,
    report,
    resnet,
    sparse,
)
from benchmarks.harness import Workload, measure
from benchmarks.results import Run


def _workloads() -> list[Workload]:
    dense = list(layers.as_users_call_it())
    dense += [w for module in (optimizers, layers, resnet) for w in module.workloads()]
    if machine.ON_CPU:
        others = [mesh, sparse, catching_up, recommenders, compilation]
    else:
        dense, others = list(map(gpu.retarget, dense)), [mesh, gpu, recommenders, compilation]
    return dense + [w for module in others for w in module.workloads()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", help="print the workloads whose name contains this")
    parser.add_argument("--rounds", type=int, help="samples of each row; by default, what fits")
    parser.add_argument("--render", choices=["cpu", "gpu"], help="publish saved results again")
    options = parser.parse_args()
    if options.render:
        return publish.render(options.render)
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    workloads = _workloads()
    chosen = [w for w in workloads if options.only.lower() in w.title.lower()]
    if not chosen:
        parser.error("\n  ".join(["--only must be part of one of:", *(w.title for w in workloads)]))

    run = Run(
        device=machine.DEVICE,
        hardware=machine.hardware(),
        versions=machine.versions(),
        notes=pytorch.NOTES,
        results=[],
    )
    print(report.heading(run), flush=True)
    for _, cases in itertools.groupby(chosen, lambda workload: workload.name):
        results = [measure(workload, options.rounds) for workload in cases]
        print(*report.tables(results, with_targets=True), flush=True)
        run["results"] += results
    if not options.only:
        publish.save(run)
        publish.render(machine.DEVICE)


if __name__ == "__main__":
    main()
