import contextlib
import os
import re
from pathlib import Path

import jax
import pytest
from devices import make_mesh
from jax.experimental.compilation_cache import compilation_cache

from jaxopt_kernels._src.backend import library

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

# Most of the suite's time is XLA making machine code for programs that run once. These more than
# halve that. `make test-slow` runs the tests marked `stock_xla` without them, as users do.
QUICK_TO_COMPILE = [
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes",
]
if jax.__version_info__ < (0, 11):
    QUICK_TO_COMPILE += [
        "--xla_cpu_use_fusion_emitters=false",
        "--xla_backend_optimization_level=0",
    ]
if not os.environ.get("STOCK_XLA"):
    os.environ["XLA_FLAGS"] = " ".join([*QUICK_TO_COMPILE, os.environ.get("XLA_FLAGS", "")])

# A collective blocks one of XLA's threads for each device, and the process aborts if it waits too
# long. By default a small machine has no thread to spare.
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("PJRT_NPROC", str(max(8, os.cpu_count() or 1)))
    jax.devices()

# The CPU then has the CUDA kernels and no others. See cuda/emulated_device.cc.
if emulator := os.environ.get("JAXOPT_KERNELS_EMULATOR"):
    library.BUILDS["cpu"] = library.CUDA._replace(
        path=Path(emulator).resolve(), xla_platform="cpu", is_proven=True
    )

with contextlib.suppress(ModuleNotFoundError):
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, max_examples=25
    )
    hypothesis.settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def mesh():
    return make_mesh(i=2)


@pytest.fixture(autouse=True, scope="session")
def compile_equal_programs_once(tmp_path_factory):
    """Most of the suite's time is compilation. Each worker starts with its own empty cache."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.set_cache_dir(str(tmp_path_factory.mktemp("programs")))
    compilation_cache.reset_cache()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps `make test` short. `make test-slow`, which CI runs too, has the other cases."""
    for item in items:
        quick = item.get_closest_marker("quick_only")
        if quick and not re.search(quick.args[0], item.callspec.id):
            item.add_marker(pytest.mark.slow)
