# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(INSTALL_FLAGS)
# Two workers fill two cores, and the idle threads of NumPy and PyTorch would only spin against them.
PYTEST := OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2
FASTEST := --contenders minigrad-jit jax-jit torch-fused

.PHONY: demo test test-all test-gpu test-windows test-arm test-browser test-newest lint bench bench-gpu docs notebook package extras peers cuda-check

demo: .venv/.base
	@$(BIN)/python examples/digits.py

# About a minute, and it touches every part.
test: .venv/.dev
	$(PYTEST) --quick

# Also the comparisons with peers, every case of each grid, the sanitizers, other compilers, the examples and the docs.
test-all: .venv/.dev peers cuda-check
	MINIGRAD_REQUIRE_PEERS=1 $(PYTEST)

# The GPU targets need CuPy in .venv: `.venv/bin/pip install -e '.[cuda13]'`, or cuda12.
test-gpu: .venv/.dev
	$(BIN)/python -m pytest -q --device cuda

# Windows's Python under wine, and Arm's under qemu. .ci/emulate.py says what they need.
test-windows: .venv/.compiler
	$(BIN)/python .ci/emulate.py windows

test-arm: .venv/.base
	$(BIN)/python .ci/emulate.py arm

# Pyodide, the Python of JupyterLite, under Node. It needs node and npm.
test-browser: .venv/.dev
	$(BIN)/python .ci/check_browser.py

# `make demo` and `make test` in a copy of the checkout, on the newest Python that can be had.
test-newest: .venv/.base
	$(BIN)/python .ci/check_newest_python.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases benchmarks/sweep/*.py

bench: peers
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python benchmarks/compare.py --suite odd --rounds 3
	$(BIN)/python benchmarks/compare.py --suite batch-x10 --rounds 3 $(FASTEST)
	$(BIN)/python benchmarks/compare.py --suite width-x10 --rounds 3 $(FASTEST)
	$(BIN)/python benchmarks/compare.py --suite resnet-18 --rounds 3 --contenders minigrad-jit torch torch-fused
	$(BIN)/python benchmarks/eager_programs.py
	$(BIN)/python benchmarks/eager_costs.py
	$(BIN)/python benchmarks/small_costs.py
	$(BIN)/python benchmarks/rules.py
	$(BIN)/python benchmarks/custom_derivatives.py
	$(BIN)/python benchmarks/spectra.py
	$(BIN)/python benchmarks/exported.py
	$(BIN)/python benchmarks/changing_steps.py
	$(BIN)/python benchmarks/compare.py --loops --suite odd --rounds 3
	$(BIN)/python benchmarks/compare.py --loops
	$(BIN)/python benchmarks/compare.py

# The peers must be built for CUDA: `.venv/bin/pip install 'jax[cuda13]'`, and PyTorch's default wheel.
bench-gpu: peers
	$(BIN)/python benchmarks/compare.py --device cuda
	$(BIN)/python benchmarks/compare.py --device cuda --loops

# The manual, as a site in site/.
docs: .venv/.docs
	$(BIN)/mkdocs build --strict

# Edit docs/tutorial.md, not its notebook. A test keeps the two in step.
notebook: .venv/.dev
	$(BIN)/python docs/make_notebook.py

package: .venv/.dev
	$(BIN)/python .ci/check_package.py

# Each of the users' extras, alone in an empty environment.
extras: .venv/.dev
	$(BIN)/python .ci/check_extras.py

# CuPy and NVRTC, to compile the generated CUDA. That needs no GPU.
cuda-check: .venv/.cuda-check

# PyTorch, JAX, Optax and transformers.
peers: .venv/.peers

.venv/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "minigrad needs Python 3.11 or later: try make PYTHON=python3.12")'
	@echo "Setting up .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(INSTALL) -e .
	@touch $@

.venv/.dev .venv/.docs .venv/.peers .venv/.cuda-check .venv/.compiler: .venv/.%: .venv/.base
	$(INSTALL) -e '.[$*]'
	@touch $@
