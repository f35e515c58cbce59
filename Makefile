PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench test-gpu gpu-check gpu-suite gpu-sanitizer gpu-bench

demo: .venv/installed-demo
	$(BIN)/pacx demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/pacx bench

# For a machine with a GPU. It installs nothing: it runs this checkout on $(PYTHON)'s packages.
# The four steps run in order, and each is a target of its own.
GPU_TARGETS ?= cupy_raw:cupy,cupy_raw:torch,cupy_raw:numba,numba_cuda:cupy,numba_cuda:torch,numba_cuda:numba
GPU_CHECK := $(PYTHON) -m pacx check --backend cupy_raw --backend numba_cuda
SANITIZER ?= $(shell command -v compute-sanitizer || command -v /usr/local/cuda/bin/compute-sanitizer)

test-gpu:
	$(MAKE) gpu-check
	$(MAKE) gpu-suite
	$(MAKE) gpu-sanitizer
	$(MAKE) gpu-bench

gpu-check:
	$(GPU_CHECK)

gpu-suite:
	PACX_TEST_BACKENDS=$(GPU_TARGETS) $(PYTHON) -m pytest tests/gpu tests/backends \
		--hypothesis-profile gpu $(PYTEST_ARGS)

# Numba gives each array an allocation of its own; a memory pool would hide an overrun.
gpu-sanitizer:
ifeq ($(SANITIZER),)
	@echo "NOT RUN: compute-sanitizer was not found"
else
	for tool in memcheck initcheck racecheck synccheck; do \
		"$(SANITIZER)" --tool $$tool --error-exitcode 1 --report-api-errors no \
			$(GPU_CHECK) --arrays numba --dtype float32 --dtype float16 || exit 1; \
	done
endif

gpu-bench:
	$(PYTHON) -m pacx bench --device cuda

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
