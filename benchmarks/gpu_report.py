"""Builds, checks, times and tests the CUDA kernels in under ten minutes, and writes one report.

It needs no network. Each part has a process of its own, so one that fails or hangs costs no other.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SECONDS, _SHOWN_LINES, _TIMED_OUT = 570, 70, "RAN OUT OF TIME"
_PRINT_GENERATIONS = """
import jax
found = {str(round(10 * float(x.compute_capability))) for x in jax.devices("cuda")}
print(f"generations={';'.join(found)}")
"""
# setup.py succeeds without the kernels, so this also loads them.
_BUILD = """
import subprocess, sys
subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], check=True)
from jaxopt_kernels._src.backend import library
sys.exit(library.why_unavailable("cuda" if library.devices("cuda") else "cpu"))
"""
_NO_GPU = (
    "**JAX found no CUDA GPU.** All of this ran on the CPU, some of it cut down. It says nothing "
    "about the CUDA kernels."
)
_CORE_TESTS = (
    "tests/cuda/test_cuda_kernels.py",
    "tests/engine/test_native_optimizers.py",
    "tests/storage/test_codes.py",
    "tests/integration/test_reference.py",
)


class Part(NamedTuple):
    title: str
    command: list[str]
    weight: float  # Its share of the time that the parts before it have left.


def _parts() -> list[Part]:
    python = sys.executable
    tests = "ARGS=-m 'kernels and not slow' --tb=line " + " ".join(_CORE_TESTS)

    def timing(title: str, name: str, weight: float) -> Part:
        return Part(title, [python, "-m", "benchmarks.gpu_rows", name], weight)

    return [
        Part("Machine", [python, "-c", "import jax; jax.print_environment_info()"], 15),
        Part("Build", [python, "-c", _BUILD], 170),
        Part("Every kernel beside XLA", [python, "-m", "jaxopt_kernels", "--check"], 100),
        timing("Clipped LAMB", "lamb", 55),
        timing("AdamW", "adamw", 40),
        timing("A table", "table", 35),
        timing("A whole step", "step", 70),
        Part("Core tests", ["make", "test", "INSTALLED=1", f"PYTHON={python}", tests], 90),
    ]


def _run(command: list[str], seconds: float, variables: dict[str, str]) -> tuple[str, str]:
    """How it ended, and what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return "FAILED", str(error)
        try:
            outcome = f"FAILED with status {process.returncode}" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            outcome = _TIMED_OUT
            os.killpg(process.pid, signal.SIGINT)  # pytest then names what has failed so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its children would hold the GPU.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return outcome, output.read()


def write(path: Path, parts: list[Part], seconds: float, *, generations: str) -> bool:
    """Runs the parts for GPUs of these generations, or for none. Returns whether all went well."""
    variables = {"JAXOPT_KERNELS_REQUIRE_NATIVE": "1"}  # Without the kernels, no test may skip.
    if generations:
        variables["CUDAARCHS"] = generations
    deadline, outcomes = time.monotonic() + seconds, []
    with path.open("w", encoding="utf-8") as report:

        def say(text: str) -> None:
            for file in (report, sys.stdout):
                print(text, file=file, flush=True)

        say("# GPU report for jaxopt_kernels\n")
        say(f"The GPUs are of generation {generations}." if generations else _NO_GPU)
        for i, part in enumerate(parts):
            start, share = time.monotonic(), part.weight / sum(x.weight for x in parts[i:])
            outcome, printed = _run(part.command, share * (deadline - start), variables)
            outcomes.append(outcome)
            say(f"\n## {part.title}: {outcome}, {time.monotonic() - start:.0f} s\n")
            say("\n".join(["```", *printed.splitlines()[-_SHOWN_LINES:], "```"]))
        say(f"\n{outcomes.count('ok')} of {len(parts)} parts went well.")
    return set(outcomes) == {"ok"}


def main() -> None:
    start, path = time.monotonic(), ROOT / "gpu-report.md"
    outcome, printed = _run([sys.executable, "-c", _PRINT_GENERATIONS], 120, {})
    if outcome == _TIMED_OUT:
        sys.exit(f"JAX did not list its devices within two minutes. It printed:\n{printed}")
    generations = "".join(re.findall(r"^generations=(.*)", printed, re.MULTILINE))
    seconds = SECONDS - (time.monotonic() - start)
    is_well = write(path, _parts(), seconds, generations=generations)
    print(f"Please paste {path} into a bug report, whether or not anything failed.")
    sys.exit(not is_well)


if __name__ == "__main__":
    main()
