import collections
import contextlib
import gc
import os
import re
from pathlib import Path

import jax
import pytest
from devices import make_mesh
from jax.experimental.compilation_cache import compilation_cache

from jaxopt_kernels._src.backend import library
from jaxopt_kernels._src.trainer import early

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

# On a GPU, the tests are what would prove the kernels. So "auto" picks them, as it then would.
if library.devices("cuda"):
    library.BUILDS["cuda"] = library.CUDA._replace(is_proven=True)

with contextlib.suppress(ModuleNotFoundError):
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, max_examples=25
    )
    hypothesis.settings.load_profile("seeded")

# The id of a case on the "native" back end, from pytest or from chex. See BACKENDS in support.py.
NATIVE_CASE = r"\[.*native|_native__"
ABOUT_KERNELS = ("test_native.py", "test_cuda_kernels.py")
# What `--one-case` looks for in an id, in this order.
FAR_REACHING = ("native", "auto", "catch", "lamb", "bfloat16", "Explicit", "jit", "step")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def cuda_as_installed(monkeypatch):
    monkeypatch.setitem(library.BUILDS, "cuda", library.CUDA)


@pytest.fixture
def mesh():
    return make_mesh(i=2)


@pytest.fixture
def taken(monkeypatch):
    """The leaves that a trainer steps early, each with whether that went by layer."""
    found, keep = {}, early.EarlyStep.keep

    def recorded(self, held, summary, *, by_layer):
        found.update(dict.fromkeys(held, by_layer))
        keep(self, held, summary, by_layer=by_layer)

    monkeypatch.setattr(early.EarlyStep, "keep", recorded)
    return found


@pytest.fixture(autouse=True, scope="session")
def compile_equal_programs_once(tmp_path_factory):
    """Most of the suite's time is compilation. Workers share a cache, which starts empty.

    Several runs share one if COMPILED_PROGRAMS names it. XLA's flags are part of each key.
    """
    own = tmp_path_factory.getbasetemp()
    of_this_run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    folder = os.environ.get("COMPILED_PROGRAMS") or of_this_run / "programs"
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True, scope="module")
def forget_lowered_programs():
    """Each program that JAX keeps makes lowering the next one slower, and holds memory."""
    yield
    jax.clear_caches()
    gc.collect()


def pytest_addoption(parser):
    parser.addoption(
        "--one-case", action="store_true", help="run one of the selected cases of each function"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # Keeps `make test` short. `make test-slow` has the other cases.
        quick = item.get_closest_marker("quick_only")
        if quick and not re.search(quick.args[0], item.callspec.id):
            item.add_marker(pytest.mark.slow)
        if re.search(NATIVE_CASE, item.name) or item.path.name in ABOUT_KERNELS:
            item.add_marker(pytest.mark.kernels)
    yield  # -m and -k select.
    if config.getoption("--one-case"):
        cases = collections.defaultdict(list)
        for item in items:
            cases[item.location[:2]].append(item)
        chosen = {max(reversed(of_function), key=reach) for of_function in cases.values()}
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]


def reach(item):
    """Ranks the cases of a function by how much of the package and of JAX they go through."""
    return [word in item.name for word in FAR_REACHING]


def pytest_collection_finish():
    """JAX keeps millions of objects, and by default the collector goes over them too often."""
    gc.freeze()
    gc.set_threshold(50_000)
