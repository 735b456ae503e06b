PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The core against the plain optimizer, old checkpoints, and the project's own rules.
QUICK := $(addprefix tests/core/test_,accumulation.py groups.py handle.py pipeline.py) \
	tests/checkpoint/test_format.py tests/test_layering.py tests/test_released_api.py
# Ranks often wait, so a second worker fills the cores. tests/conftest.py sets the order of files.
WORKERS := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# What `pip install torch` gives users: a CUDA build. With ===, pip cannot take "+cpu" for it.
CUDA_TORCH := torch===2.14.1
CUDA_VENV ?= .venv-null-gpu
CUDA_INSTALL := $(CUDA_VENV)/bin/python -m pip install --quiet --constraint $(CUDA_VENV)/constraints.txt
# The tests start hundreds of interpreters, and each would compile the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-null-gpu quick-cuda-build lint lowest bench

demo: $(VENV)/.demo
	$(BIN)/python examples/demo/run.py $(ARGS)

quick: $(VENV)/.dev
	$(BIN)/python -m pytest $(QUICK) $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(or $(ARGS),$(WORKERS))

test-null-gpu: $(CUDA_VENV)/.null-gpu
	$(CUDA_VENV)/bin/python -m pytest tests/null_gpu $(ARGS)

quick-cuda-build: $(CUDA_VENV)/.quick
	$(CUDA_VENV)/bin/python -m pytest $(QUICK) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src adapters

lowest:
	PYTHON=$(PYTHON) .ci/lowest $(ARGS)

# The first sections run on the null GPU. ARGS names sections; ARGS=--saved only redraws the chart.
bench: $(VENV)/.dev $(CUDA_VENV)/.bench
	$(BIN)/python -m benchmarks --null-gpu-python $(CUDA_VENV)/bin/python \
		--chart docs/performance.svg $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes in first, so that no other package chooses its version.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) "$$(grep '^torch==' constraints.txt)"
	$(INSTALL) --editable ".[$*]"
	touch $@

$(CUDA_VENV)/bin/python:
	$(PYTHON) -m venv $(CUDA_VENV)

$(CUDA_VENV)/.null-gpu: Makefile pyproject.toml constraints.txt | $(CUDA_VENV)/bin/python
	sed 's/^torch==.*/$(CUDA_TORCH)/' constraints.txt > $(CUDA_VENV)/constraints.txt
	$(CUDA_INSTALL) $(CUDA_TORCH)
	$(CUDA_INSTALL) --editable ".[mmf,deepspeed]" psutil pytest pytest-timeout
	touch $@

# The real DeepSpeed, as a peer.
$(CUDA_VENV)/.bench: $(CUDA_VENV)/.null-gpu
	$(CUDA_INSTALL) deepspeed
	touch $@

# The test of released names imports every adapter.
$(CUDA_VENV)/.quick: $(CUDA_VENV)/.null-gpu
	$(CUDA_INSTALL) --editable ".[cli,lightning,transformers]" pytorch_lightning
	touch $@
