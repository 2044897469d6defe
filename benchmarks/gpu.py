"""The targets that take the place of the CPU's for dense workloads on a GPU."""

from benchmarks.harness import Workload
from benchmarks.targets import FLOOR, PEERS, Target, within


def retarget(workload: Workload) -> Workload:
    targets = [Target(1, PEERS)]
    if workload.floor_bytes:
        targets.append(within(1.25, FLOOR))
    if workload.name.startswith("LAMB"):
        targets.append(Target(1.3, workload.contenders[0].name))
    contenders = [
        contender._replace(targets=targets) if contender.targets else contender
        for contender in workload.contenders
        if '"xla"' not in contender.name  # The same program as "auto" here.
    ]
    return workload._replace(contenders=contenders, mean_targets=())
