PYTHON ?= python3
BIN := .venv/bin
HAS_DRIVER := $(BIN)/python -c 'import ctypes; ctypes.CDLL("libcuda.so.1")' 2>/dev/null
HAS_PYCUDA := $(BIN)/python -c 'import pycuda' 2>/dev/null

.PHONY: run test quick lint

# If the set-up fails it says why, and the demo still runs, on NumPy.
run: .venv/demo.stamp
	-@if $(HAS_DRIVER) && ! $(HAS_PYCUDA); then $(BIN)/pycudaops setup-gpu; fi
	$(BIN)/python scripts/demo.py

test: .venv/pycuda.stamp
	$(BIN)/python -m pytest -n auto --dist worksteal

quick: .venv/pycuda.stamp
	$(BIN)/ruff check .
	$(BIN)/python -m pytest -n auto --dist worksteal -q -m 'not slow'

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: setup.cfg setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[demo]'
	@touch $@

.venv/dev.stamp: setup.cfg setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[cluster,demo,dev]'
	@touch $@

# The tests run real PyCUDA even without a GPU, so it is set up over their stub driver.
# Nothing is timed there, so it is built unoptimised, which is quicker, and kept out of pip's cache.
.venv/pycuda.stamp: .venv/dev.stamp .venv/stub/libcuda.so.1
	@$(HAS_DRIVER) || export CFLAGS=-O0 CXXFLAGS=-O0 PIP_NO_CACHE_DIR=1; \
	$(HAS_PYCUDA) || LD_LIBRARY_PATH=$(abspath .venv/stub) $(BIN)/pycudaops setup-gpu
	@touch $@

.venv/stub/libcuda.so.1: tests/stub/libcuda.c | $(BIN)/python
	@mkdir -p $(@D)
	$(CC) -shared -fPIC $< -o $@
