# Every target installs what it needs into $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist loadfile $(ARGS)
QUICK_OR_SLOW := not parity and not full and not compiled and not example
EQUIVALENCES := tests/model tests/training/test_step.py tests/parallel/test_equivalence.py

.PHONY: demo test test-slow test-example test-parity test-full test-core test-compiled lint docs

demo: $(VENV)/.core
	$(BIN)/lmc train demo

test: $(VENV)/.dev
	$(PYTEST)

# The slow equivalences, and the jobs of several processes.
test-slow: $(VENV)/.dev
	$(PYTEST) -m 'slow and $(QUICK_OR_SLOW)'

# The package goes in a folder of its own, so that other tests do not see its plug-ins.
test-example: $(VENV)/.dev
	$(BIN)/python -m pip install -q --upgrade --target $(VENV)/example ./examples/plugin
	PYTHONPATH=$(VENV)/example $(PYTEST) --dist load -m example tests/plugins

# Against transformers, PEFT and published models. Downloads PyTorch and those models.
test-parity: $(VENV)/.parity
	$(PYTEST) -m parity

test-full: $(VENV)/.parity
	$(PYTEST) -m 'not compiled and not example'

# The core equivalences alone. For the newest JAX: make test-core PYTHON=python3.13 VENV=.venv-newest
test-core: $(VENV)/.core
	$(BIN)/python -m pip install -q pytest pytest-xdist
	$(BIN)/python -c 'import jax; print("JAX", jax.__version__)'
	$(PYTEST) -m '$(QUICK_OR_SLOW)' $(EQUIVALENCES)

# Compiles for GPUs with none here, on the JAX that GPU images ship: make test-compiled PYTHON=python3.12 VENV=.venv-gpu
test-compiled: | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[plan-gpu,hf,media]' jax==0.11.2 pytest pytest-xdist
	$(PYTEST) --dist load -m compiled tests/parallel/test_gpus.py
	$(PYTEST) --dist load -m '$(QUICK_OR_SLOW)' tests/parallel/test_equivalence.py tests/ops/test_accelerator_kernels.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: $(VENV)/.core
	$(BIN)/python tools/document_options.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lmc needs Python 3.11 or later: set PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/.dev: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	@touch $@ $(VENV)/.core

$(VENV)/.parity: setup.py | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev,parity]'
	@touch $@ $(VENV)/.dev $(VENV)/.core
