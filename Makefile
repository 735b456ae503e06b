PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The core against the plain optimizer, old checkpoints, and the project's own rules.
QUICK := $(addprefix tests/core/test_,accumulation.py groups.py handle.py pipeline.py) \
	tests/checkpoint/test_format.py tests/test_layering.py tests/test_released_api.py
# Ranks often wait, so a second worker fills the cores. tests/conftest.py sets the order of files.
WORKERS := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# The tests start hundreds of interpreters, and each would compile the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint lowest bench

demo: $(VENV)/.demo
	$(BIN)/python examples/demo/run.py $(ARGS)

quick: $(VENV)/.dev
	$(BIN)/python -m pytest $(QUICK) $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(or $(ARGS),$(WORKERS))

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src adapters

lowest:
	PYTHON=$(PYTHON) .ci/lowest $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks --chart docs/performance.svg $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes in first, so that no other package chooses its version.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) "$$(grep '^torch==' constraints.txt)"
	$(INSTALL) --editable ".[$*]"
	touch $@
