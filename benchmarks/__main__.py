"""Runs the benchmarks. A run of all of them rewrites the tables in docs/performance.md."""

import argparse

from benchmarks import layers, optimizers, report, sparse
from benchmarks.harness import measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", help="run the workloads whose name contains this")
    parser.add_argument("--rounds", type=int, default=41, help="timed steps for each contender")
    options = parser.parse_args()
    workloads = [w for module in (optimizers, sparse, layers) for w in module.workloads()]
    chosen = [w for w in workloads if options.only.lower() in w.name.lower()]
    if not chosen:
        parser.error(f"--only must be part of one of: {'; '.join(w.name for w in workloads)}")

    sections = [report.heading(options.rounds)]
    print(sections[0], flush=True)
    for workload in chosen:
        sections.append(report.table(measure(workload, options.rounds)))
        print(sections[-1], flush=True)
    if not options.only:
        report.publish("\n".join(sections))


if __name__ == "__main__":
    main()
