PYTHON ?= python3
VENV ?= .venv
COMMA := ,
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# With an NVIDIA driver, add the CUDA build of JAX that matches torch's CUDA, so their wheels agree.
define install
	$(PIP) --editable '$(1)'
	@if nvidia-smi -L >/dev/null 2>&1; then \
		cuda=$$($(BIN)/python -c "import torch; print((torch.version.cuda or '12').split('.')[0])"); \
		echo "NVIDIA driver found: installing jax[cuda$$cuda]"; $(PIP) "jax[cuda$$cuda]"; \
	fi
	@touch $@
endef

.PHONY: train test test-slow lint bench gpu-check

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

bench: $(VENV)/.bench
	$(BIN)/python scripts/bench.py $(ARGS)

# Installs nothing: it uses the virtual environment if there is one, and otherwise $(PYTHON).
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) scripts/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,.[video$(COMMA)plot$(COMMA)sweep])

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,.[$*])
