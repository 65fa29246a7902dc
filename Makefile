PYTHON ?= python3
BIN := .venv/bin
HAS_DRIVER := $(BIN)/python -c 'import ctypes; ctypes.CDLL("libcuda.so.1")' 2>/dev/null
HAS_PYCUDA := $(BIN)/python -c 'import pycuda' 2>/dev/null

.PHONY: run test lint

# If the set-up fails it says why, and the demo still runs, on NumPy.
run: .venv/demo.stamp
	-@if $(HAS_DRIVER) && ! $(HAS_PYCUDA); then $(BIN)/pycudaops setup-gpu; fi
	$(BIN)/python scripts/demo.py

# The tests run real PyCUDA even without a GPU, so it is set up over their stub driver.
test: .venv/dev.stamp .venv/stub/libcuda.so.1
	@$(HAS_PYCUDA) || LD_LIBRARY_PATH=$(abspath .venv/stub) $(BIN)/pycudaops setup-gpu
	$(BIN)/python -m pytest -n auto

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[demo]'
	@touch $@

.venv/dev.stamp: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[cluster,demo,dev]'
	@touch $@

.venv/stub/libcuda.so.1: tests/stub/libcuda.c | $(BIN)/python
	@mkdir -p $(@D)
	$(CC) -shared -fPIC $< -o $@
