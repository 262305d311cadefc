PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu test-install lint benchmark

demo: $(VENV)/.ready
	$(BIN)/python examples/demo.py

test: $(VENV)/.ready
	$(BIN)/python -m pytest $(ARGS)

test-gpu: $(VENV)/.ready
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')"
	$(BIN)/python -c "import cupy" 2>/dev/null || \
		$(PIP) "cupy-cuda$$($(BIN)/python -c 'import torch; print(torch.version.cuda.split(".")[0])')x"
	$(BIN)/python -m pytest -m gpu $(ARGS)

test-install: $(VENV)/.ready
	$(BIN)/python -m pytest -m install $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.ready
	$(BIN)/commlayer run -n 2 --backend gloo benchmarks/overhead.py
	$(BIN)/commlayer run -n 2 --backend mpi benchmarks/overhead.py

$(VENV)/.ready: pyproject.toml constraints.txt
	@echo "Setting up $(VENV). The first time takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable ".[mpi,examples,testing]" mpich pytest-timeout build ruff mypy types-PyYAML import-linter
	touch $@
