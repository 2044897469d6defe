"""Runs the benchmarks. A whole page is rewritten in benchmarks/results, with its headlines."""

import argparse
import itertools

from benchmarks import machine, publish, pytorch, report, suites
from benchmarks.harness import Study, Workload
from benchmarks.results import Run


def _run(items: list[Workload | Study], rounds: int | None) -> Run:
    run = Run(
        device=machine.DEVICE,
        hardware=machine.hardware(),
        versions=machine.versions(),
        notes=pytorch.NOTES,
        results=[],
    )
    print(report.heading(run), flush=True)
    workloads = [x for x in items if isinstance(x, Workload)]
    for _, cases in itertools.groupby(workloads, lambda workload: workload.name):
        results = [suites.measured(workload, rounds) for workload in cases]
        print(*report.tables(results, with_targets=True), flush=True)
        run["results"] += results
    for study in (x for x in items if isinstance(x, Study)):
        findings = run.setdefault("studies", {})[study.title] = study.run()
        print(report.study(study.title, findings, with_targets=True), flush=True)
    return run


def main() -> None:
    pages = suites.by_page()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--page", choices=pages, help="measure and publish only this page")
    parser.add_argument("--only", default="", help="print the workloads whose name contains this")
    parser.add_argument("--rounds", type=int, help="samples of each row; by default, what fits")
    parser.add_argument("--render", choices=publish.PAGES, help="publish saved results again")
    options = parser.parse_args()
    if options.render:
        return publish.render(options.render)
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.page:
        pages = {options.page: pages[options.page]}
    if options.only:
        workloads = [w for own in pages.values() for w in own]
        if not (chosen := [w for w in workloads if options.only.lower() in w.title.lower()]):
            titles = (w.title for w in workloads)
            parser.error("\n  ".join(["--only must be part of one of:", *titles]))
        _run(chosen, options.rounds)
        return
    for name, workloads in pages.items():
        publish.save(name, _run(workloads, options.rounds))
        publish.render(name)


if __name__ == "__main__":
    main()
