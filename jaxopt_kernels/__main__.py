"""`python -m jaxopt_kernels` prints versions, devices, and which back end runs and why."""

import platform
from importlib import metadata

import jax

from jaxopt_kernels._src.backend import library


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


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
    return "\n".join(
        [
            *(f"{package} {_version(package)}" for package in packages),
            f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
            f"devices: {len(devices)} x {devices[0].device_kind}",
            f"native kernels: {kernels}",
            f'backend="auto" runs: {auto}',
        ]
    )


if __name__ == "__main__":
    print(_report())
