PYTHON ?= python3
BIN := .venv/bin
SEED ?= 1

.PHONY: demo test lint docs bench

demo: .venv/installed-demo
	$(BIN)/pacx demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder --shuffle $(SEED) $(PYTEST_ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/site

bench: .venv/installed-dev
	$(BIN)/pacx bench

# From nothing each time: pip would leave one CUDA version's CuPy on top of another's.
.venv/made: pyproject.toml
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/installed-%: .venv/made
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# For a machine with a GPU. It installs nothing: it runs this checkout on $(PYTHON)'s packages.
# The steps run in order, the most valuable first, and each is a target with a limit in minutes.
GPU_STEPS := gpu-check gpu-tests gpu-bench gpu-sanitizer gpu-suite gpu-huge
GPU_TARGETS ?= cupy_raw:cupy,cupy_raw:torch,cupy_raw:numba,numba_cuda:cupy,numba_cuda:torch,numba_cuda:numba
GPU_SUITE_TARGETS ?= cupy_raw:cupy,numba_cuda:cupy
SANITIZER ?= $(shell command -v compute-sanitizer || command -v /usr/local/cuda/bin/compute-sanitizer)
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
within = timeout --verbose $(or $(MINUTES),$(1))m env XLA_PYTHON_CLIENT_PREALLOCATE=false
# A memory pool would hide an overrun.
UNPOOLED := -c "import cupy, sys, pacx.cli; cupy.cuda.set_allocator(None); sys.exit(pacx.cli.main())"

.PHONY: test-gpu $(GPU_STEPS)

test-gpu:
	$(PYTHON) -c "import pacx.kernels; pacx.kernels.load('cupy_raw')"
	@failed=; for step in $(GPU_STEPS); do $(MAKE) $$step || failed="$$failed $$step"; done; \
	if [ -n "$$failed" ]; then echo "FAILED:$$failed" >&2; exit 1; fi

# Numba compiles on one thread, so its two dtypes get a process each, beside cupy_raw's.
gpu-check:
	printf '%s\n' "cupy_raw" "numba_cuda --dtype float64" \
		"numba_cuda --dtype float32 --dtype tf32 --dtype float16 --dtype bfloat16" \
		| $(call within,6) xargs -P 3 -L 1 $(PYTHON) -m pacx check --backend

gpu-tests:
	$(call within,5) PACX_TEST_BACKENDS=$(GPU_TARGETS) $(PYTHON) -m pytest -n $(JOBS) tests/gpu \
		--exhaustive -k "not huge" $(PYTEST_ARGS)

gpu-bench:
	$(call within,7) $(PYTHON) -m pacx bench --device cuda --dtype bfloat16

gpu-sanitizer:
ifeq ($(SANITIZER),)
	@echo "NOT RUN: compute-sanitizer was not found"
else
	printf '%s\n' memcheck initcheck racecheck synccheck | $(call within,4) xargs -P 4 -I TOOL \
		"$(SANITIZER)" --tool TOOL --error-exitcode 1 --report-api-errors no $(PYTHON) $(UNPOOLED) \
		check --backend cupy_raw --backend numba_cuda --arrays cupy --dtype float32 --dtype bfloat16
endif

gpu-suite:
	$(call within,5) PACX_TEST_BACKENDS=$(GPU_SUITE_TARGETS) $(PYTHON) -m pytest -n $(JOBS) \
		tests/backends --hypothesis-profile gpu $(PYTEST_ARGS)

gpu-huge:
	$(call within,2) PACX_TEST_BACKENDS=cupy_raw:cupy,numba_cuda:cupy $(PYTHON) -m pytest \
		tests/gpu/test_huge.py $(PYTEST_ARGS)
