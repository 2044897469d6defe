"""`make gpu-report`, with made-up parts."""

import os
import select
import sys
from pathlib import Path

import pytest


@pytest.fixture
def gpu_report(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import gpu_report

    return gpu_report


def python(code):
    return [sys.executable, "-c", code]


def test_a_part_that_fails_or_hangs_stops_no_other(gpu_report, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    parts = [
        gpu_report.Part("Crash", python("import os; print('before'); os.abort()"), 100),
        gpu_report.Part("Absent", ["no-such-program"], 1),
        gpu_report.Part("Hang", ["sh", "-c", f"exec 3>{pipe}; sleep 300 & echo so far; wait"], 1),
        gpu_report.Part("Last", python("import os; print(os.environ['CUDAARCHS'])"), 99),
    ]
    assert not gpu_report.write(tmp_path / "report.md", parts, 300, generations="90")
    report = (tmp_path / "report.md").read_text()
    for text in ["Crash: FAILED", "before", "Absent: FAILED", "Hang: RAN OUT OF TIME", "so far"]:
        assert text in report
    assert "Last: ok" in report and "```\n90\n```" in report
    assert report.endswith("1 of 4 parts went well.\n") and "no CUDA GPU" not in report
    # The pipe ends once no child of the part that hung is left to write to it.
    assert select.select([reader], [], [], 60)[0] and not os.read(reader, 1)
    os.close(reader)


def test_it_says_that_it_had_no_gpu(gpu_report, tmp_path):
    parts = [gpu_report.Part("Only", python("pass"), 1)]
    assert gpu_report.write(tmp_path / "report.md", parts, 100, generations="")
    assert "no CUDA GPU" in (tmp_path / "report.md").read_text()
