# `make demo` and `make test` set up .venv first. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# With an NVIDIA driver, also install the CuPy that matches it.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA[A-Za-z ]*Version: *(12|13).*/cuda\1/p' | head -n 1)

COMMA := ,

PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal
FAST_TESTS := $(addprefix tests/,compatibility formulas metrics tree)
MINIMUM_VENV := build/minimum-venv

.PHONY: demo test test-fast test-minimum lint docs

demo: $(VENV)/.run
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST)

test-fast: $(VENV)/.dev
	$(BIN)/python $(PYTEST) --no-cuda $(FAST_TESTS)

test-minimum: $(MINIMUM_VENV)/.dev
	$(MINIMUM_VENV)/bin/python $(PYTEST)

docs: $(VENV)/.dev
	$(BIN)/python docs/generate_api.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml Makefile | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$(if $(CUDA),$(CUDA)$(COMMA))cli]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e ".[$(if $(CUDA),$(CUDA)$(COMMA))dev]"
	touch $@

$(MINIMUM_VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv --clear $(MINIMUM_VENV)
	$(PYTHON) .ci/list_minimum_versions.py > $(MINIMUM_VENV)/constraints.txt
	$(MINIMUM_VENV)/bin/python -m pip install -q -c $(MINIMUM_VENV)/constraints.txt -e ".[dev]"
	touch $@
