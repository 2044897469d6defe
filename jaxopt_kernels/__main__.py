"""Prints versions, devices, and which back end runs and why."""

import argparse
import platform
import sys
from importlib import metadata

import jax

from jaxopt_kernels._src import self_check
from jaxopt_kernels._src.backend import library


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _cuda_kernels() -> str:
    if reason := library.why_unavailable("cuda"):
        return f"not available: {reason}"
    if not library.devices("cuda"):
        return "built, but JAX has no CUDA device"
    return 'loaded, for backend="native". Try them with --check'


def _report() -> str:
    packages = ("jaxopt_kernels", "jax", "jaxlib", "optax", "chex", "numpy")
    devices = jax.devices()
    if reason := library.why_unavailable():
        kernels, auto = f"not available: {reason}", "XLA, since there are no native kernels"
    else:
        kernels = f"loaded, using {library.INSTRUCTION_SETS[library.instruction_set()]}"
        auto = "the native kernels where they apply, and XLA elsewhere"
        if devices[0].platform != "cpu":
            auto = f"XLA, since the default device is a {devices[0].platform.upper()}"
    runtime = " ".join(devices[0].client.platform_version.split())
    return "\n".join(
        [
            *(f"{package} {_version(package)}" for package in packages),
            f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
            f"devices: {len(devices)} x {devices[0].device_kind} ({runtime})",
            f"native kernels: {kernels}",
            f"CUDA kernels: {_cuda_kernels()}",
            f'backend="auto" runs: {auto}',
        ]
    )


def _check(scale: int) -> bool:
    failures = 0
    for line, is_well in self_check.report(self_check.cases(scale)):
        print(line, flush=True)
        failures += not is_well
    print(f"{failures} failed." if failures else "All agree with XLA.")
    return not failures


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxopt_kernels", description=__doc__)
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare the optimizers' kernels with XLA on each device, and time both",
    )
    options = parser.parse_args()
    print(_report(), flush=True)
    if options.check and not _check(scale=1024 if jax.default_backend() == "cpu" else 8192):
        sys.exit(1)


if __name__ == "__main__":
    _main()
