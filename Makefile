# docs/contributing.md describes each target and variable.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
OLD_NVCC ?= build/cuda/bin/nvcc
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard $(addprefix jaxopt_kernels/_src/native/*/,*.cc *.cu *.h))
NATIVE := jaxopt_kernels/_src/native
EMULATORS := build/sanitized/libemulated.so build/plain/libemulated.so
FROM_SOURCE := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}"
# Neighbouring cases share compiled programs, and worksteal keeps them on one worker.
PARALLEL := -n auto --maxprocesses 8 --dist worksteal

ifdef INSTALLED
  needs =
  RUN := $(FROM_SOURCE) $(PYTHON)
  PYTEST := $(RUN) -m pytest -q -rfEs -p tests.skip_missing_packages
  PARALLEL := $(if $(shell $(PYTHON) -c "import xdist; print(1)" 2>/dev/null),$(PARALLEL))
else
  needs = $(1:%=$(VENV)/%.installed) $(VENV)/built
  RUN := $(BIN)/python
  PYTEST := $(BIN)/pytest -q
endif

# Test workers share a GPU, and so do JAX and PyTorch in the benchmarks.
export XLA_PYTHON_CLIENT_PREALLOCATE ?= false

.PHONY: demo test test-slow test-stock test-cuda test-versions test-oldest test-newest
.PHONY: install-oldest install-newest emulators lint docs notebooks bench gpu-report test-old-nvcc
.NOTPARALLEL:

demo: $(call needs,demo)
	$(RUN) -m jaxopt_kernels
	$(RUN) examples/recommender.py
	$(RUN) examples/digits.py
	$(RUN) examples/outliers.py
	$(RUN) examples/word_vectors.py

test: $(call needs,test)
	$(PYTEST) $(PARALLEL) $(ARGS)

SLOW_NEEDS = $(call needs,test $(if $(NO_TORCH),,slow))
ON_STOCK_XLA = STOCK_XLA=1 $(PYTEST) $(PARALLEL) -m stock_xla \
  $(if $(NO_TORCH),--ignore tests/torch_import/test_resnet_import.py) $(ARGS)

# ARGS may select tests in only one of the two runs, and pytest exits with 5 in the other.
UNLESS_NONE_SELECTED = $(if $(ARGS),|| [ $$? = 5 ])
test-slow: $(SLOW_NEEDS)
	$(PYTEST) $(PARALLEL) -m "slow and not stock_xla" $(ARGS) $(UNLESS_NONE_SELECTED)
	$(ON_STOCK_XLA) $(UNLESS_NONE_SELECTED)

test-stock: $(SLOW_NEEDS)
	$(ON_STOCK_XLA)

emulated = JAX_PLATFORMS=cpu JAXOPT_KERNELS_REQUIRE_NATIVE=1 JAXOPT_KERNELS_EMULATOR=build/$(1)/libemulated.so
SANITIZERS = ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16 \
  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"

# Compiles the CUDA kernels, and runs their source on the CPU under the tests that back ends share.
test-cuda: $(VENV)/test.installed $(VENV)/cuda.built emulators
	$(call emulated,sanitized) $(SANITIZERS) $(PYTEST) $(PARALLEL) $(or $(ARGS),-m "kernels and not slow")
	$(call emulated,plain) $(PYTEST) $(PARALLEL) -m "kernels and slow" tests/backend

test-versions: test-oldest test-newest

install-oldest: INTERPRETER = $(OLDEST_PYTHON)
install-oldest: PINS = jax==0.10.2 jaxlib==0.10.2
install-newest: INTERPRETER = $(NEWEST_PYTHON)
# On a Python that is too old for later releases, pip would settle for the oldest.
install-newest: PINS = "jax>0.10.2"
install-oldest install-newest: install-%:
	$(INTERPRETER) -m venv $(VENV)-$*
	@$(call install,$(VENV)-$*,test) --upgrade $(PINS)

test-oldest test-newest: test-%: $(VENV)/built install-%
	$(VENV)-$*/bin/python -m jaxopt_kernels
	$(FROM_SOURCE) JAXOPT_KERNELS_REQUIRE_NATIVE=1 $(VENV)-$*/bin/python -m pytest -q \
	  -rfEs -p tests.skip_missing_packages $(PARALLEL) $(ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter %.cc %.cu %.h,$(BUILD_INPUTS)) tests/cuda/emulated_*

docs: $(VENV)/docs.installed
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

notebooks: $(call needs,notebooks)
	CUT_DOWN=1 $(RUN) -c "from nbclient.cli import main; main()" --timeout=600 notebooks/*.ipynb

bench: $(call needs,bench)
	$(RUN) -m benchmarks $(ARGS)

# With the packages that PYTHON has, as it must need no network.
gpu-report:
	$(FROM_SOURCE) $(PYTHON) -m benchmarks.gpu_report

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# $(call install,ENVIRONMENT,EXTRA) installs what ".[EXTRA]" depends on, without building again.
install = $(1)/bin/python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
  print(*p['dependencies'], *p['optional-dependencies']['$(2)'], sep='\n')" > $(1)/$(2).txt \
  && $(1)/bin/python -m pip install --quiet --requirement $(1)/$(2).txt

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	@echo "Installing the $* dependencies into $(VENV) ..."
	@$(call install,$(VENV),$*)
	@touch $@

$(VENV)/built: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Building the kernels ..."
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	@touch $@

STRICT_NVCC := JAXOPT_KERNELS_CUDA=1 \
  NVCC_APPEND_FLAGS="--Werror=all-warnings -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills,--warn-on-local-memory-usage"

$(VENV)/cuda.built: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Building the kernels, with nvcc too ..."
	$(STRICT_NVCC) $(BIN)/python -m pip install --quiet --no-deps --editable .
	@test -f $(NATIVE)/libcuda_kernels.so || ! cat $(NATIVE)/libcuda_kernels.error
	@touch $(VENV)/built $@

# The oldest toolkit that the manual promises. PyPI's wheels of it have no nvcc.
$(OLD_NVCC):
	micromamba create --yes --quiet --prefix $(CURDIR)/build/cuda --channel conda-forge \
	  cuda-nvcc-impl=12.1 cuda-cudart-static=12.1

# Builds into a folder of its own. CXX=false spares the CPU's kernels, and nvcc does not heed it.
test-old-nvcc: $(VENV)/test.installed $(OLD_NVCC)
	$(STRICT_NVCC) CUDACXX=$(abspath $(OLD_NVCC)) CXX=false \
	  $(BIN)/python -m pip install --quiet --no-deps --upgrade --target build/old-nvcc .
	@test -f build/old-nvcc/$(NATIVE)/libcuda_kernels.so || ! cat build/old-nvcc/$(NATIVE)/libcuda_kernels.error

EMULATOR_FLAGS := -std=c++17 -Wall -Wextra -Werror -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing
build/sanitized/%: EMULATOR_FLAGS += -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
# For a leaf of 2³¹ elements, which would take a quarter of an hour under the sanitizers.
build/plain/%: EMULATOR_FLAGS += -O2

emulators: $(EMULATORS)

$(EMULATORS): $(BUILD_INPUTS) $(wildcard tests/cuda/emulated_*) | $(VENV)/test.installed
	@echo "Building the CUDA kernels for the CPU ..."
	@rm -rf $(@D) && mkdir -p $(@D)
	cd $(@D) && ls -r $(CURDIR)/tests/cuda/*.cc $(CURDIR)/$(NATIVE)/cuda/*.cu | xargs -P 4 -n 1 \
	  $(CXX) $(EMULATOR_FLAGS) -I $(CURDIR)/tests/cuda -I $(CURDIR)/$(NATIVE) \
	  -isystem "$$($(abspath $(BIN))/python -c 'import jax.ffi; print(jax.ffi.include_dir())')" -x c++ -c
	$(CXX) $(EMULATOR_FLAGS) -shared $(@D)/*.o -o $@
