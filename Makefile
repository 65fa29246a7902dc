PYTHON ?= python3
BIN := .venv/bin
HAS_DRIVER := $(BIN)/python -c 'import ctypes; ctypes.CDLL("libcuda.so.1")' 2>/dev/null
HAS_PYCUDA := $(BIN)/python -c 'import pycuda' 2>/dev/null

OLDEST_NVCC := .venv/cuda-12.0/bin/nvcc
OLDEST := .venv/oldest

# The tests start hundreds of Pythons, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test quick lint oldest-nvcc oldest-versions

# If the set-up fails it says why. The demo still runs, with NVRTC if there is one, and otherwise on NumPy.
run: .venv/demo.stamp
	-@if $(HAS_DRIVER) && ! $(HAS_PYCUDA); then $(BIN)/pycudaops setup-gpu; fi
	$(BIN)/python scripts/demo.py

test: .venv/dev.stamp .venv/pycuda.stamp
	$(BIN)/python -m pytest -n auto --dist worksteal

quick: .venv/dev.stamp .venv/pycuda.stamp
	$(BIN)/ruff check .
	$(BIN)/python -m pytest -n auto --dist worksteal -q -m 'not slow'

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# VARIANTS=1 compiles only one variant of each file.
oldest-nvcc: .venv/dev.stamp $(OLDEST_NVCC)
	OLDEST_NVCC=$(abspath $(OLDEST_NVCC)) VARIANTS=$(VARIANTS) \
	$(BIN)/python -m pytest -n auto -q tests/test_kernels_compile.py::test_the_oldest_nvcc_compiles

# The commands and their files, with each dependency at the minimum in setup.cfg. Those have wheels for Python 3.11.
oldest-versions:
	$(PYTHON) -m venv --clear $(OLDEST)
	sed -nE 's/^ +([A-Za-z_-]+)>=([0-9.]+).*/\1==\2/p' setup.cfg > $(OLDEST)/minimums.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/minimums.txt --editable '.[cluster,demo,video]' \
		hypothesis opencv-python-headless pytest
	$(OLDEST)/bin/python -m pytest -q tests/flow tests/matching \
		--ignore tests/flow/test_flow.py --ignore tests/matching/test_matcher.py

$(OLDEST_NVCC): | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $(@D)/..) --override-channels --channel conda-forge cuda-nvcc=12.0

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: setup.cfg setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[demo]'
	@touch $@

# This is all that PyCUDA's build needs, so that can start while the rest installs.
.venv/plain.stamp: setup.cfg setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/dev.stamp: .venv/plain.stamp
	$(BIN)/python -m pip install --quiet --editable '.[cluster,demo,dev,video]'
	@touch $@

# The tests run real PyCUDA even without a GPU, so it is set up over their stub driver.
# Nothing is timed there, so it is built unoptimised, which is quicker.
.venv/pycuda.stamp: .venv/plain.stamp .venv/stub/libcuda.so.1
	@$(HAS_DRIVER) || export CFLAGS=-O0 CXXFLAGS=-O0; \
	$(HAS_PYCUDA) || LD_LIBRARY_PATH=$(abspath .venv/stub) $(BIN)/python -m pycudaops setup-gpu
	@touch $@

.venv/stub/libcuda.so.1: tests/stub/libcuda.c | $(BIN)/python
	@mkdir -p $(@D)
	$(CC) -shared -fPIC $< -o $@
