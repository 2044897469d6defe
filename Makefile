PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard jaxopt_kernels/_src/native/*.cc jaxopt_kernels/_src/native/*.h)

.PHONY: demo test lint bench

demo: $(VENV)/demo.installed
	$(BIN)/python -m jaxopt_kernels
	$(BIN)/python examples/digits.py
	$(BIN)/python examples/outliers.py
	$(BIN)/python examples/word_vectors.py

test: $(VENV)/test.installed
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with one extra, and builds the kernels again when their source changes.
$(VENV)/%.installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing into $(VENV) ..."
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
