# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint bench peers

demo: .venv/.base
	@$(BIN)/python examples/digits.py

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: peers
	$(BIN)/python benchmarks/compare.py

# PyTorch, JAX and Optax. With them, `make test` also runs the comparisons that it otherwise skips.
peers: .venv/.peers

.venv/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "minigrad needs Python 3.11 or later: try make PYTHON=python3.12")'
	@echo "Setting up .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(INSTALL) -e .
	@touch $@

.venv/.dev .venv/.peers: .venv/.%: .venv/.base
	$(INSTALL) -e '.[$*]'
	@touch $@
