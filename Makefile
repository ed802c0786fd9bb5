PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# What gpu-dry-run builds kernels with, each in a folder of its own: the pinned torch's Triton, and the oldest torch.
pinned := triton==3.7.1
oldest := torch==2.11.0
build_kernels = CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 PYTHONPATH=$(VENV)/compilers/$(1) $(BIN)/python scripts/build_kernels.py

.PHONY: train test test-slow lint bench gpu-check gpu-dry-run gpu-pretend gpu-build gpu-build-pinned gpu-build-generated gpu-build-inductor gpu-build-oldest

train: $(VENV)/.base
	$(BIN)/noeira train $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.bench
	$(BIN)/python scripts/bench.py $(ARGS)

# Installs nothing: it uses the virtual environment if there is one, and otherwise $(PYTHON).
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) scripts/gpu_check.py $(ARGS)

gpu-dry-run: gpu-pretend gpu-build

gpu-build: $(VENV)/.dev $(VENV)/compilers/pinned/.installed
	$(MAKE) --jobs 2 --no-print-directory gpu-build-pinned gpu-build-oldest

gpu-pretend: $(VENV)/.dev $(VENV)/compilers/pinned/.installed
	CUDA_VISIBLE_DEVICES= JAX_PLATFORMS=cpu $(PYTEST) --pretend-cuda tests/gpu tests/dry_run $(ARGS)

gpu-build-pinned: gpu-build-generated gpu-build-inductor

gpu-build-generated gpu-build-inductor: gpu-build-%: $(VENV)/.dev $(VENV)/compilers/pinned/.installed
	$(call build_kernels,pinned) --only $* $(JOB)

gpu-build-oldest: $(VENV)/.dev $(VENV)/compilers/oldest/.installed
	$(call build_kernels,oldest) --few $(JOB)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python scripts/install.py video,plot,sweep
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python scripts/install.py $*
	@touch $@

$(VENV)/compilers/%/.installed: constraints.txt | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --target $(@D) $($*)
	@touch $@
