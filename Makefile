PYTHON ?= python3
BIN := .venv/bin
# Most tests spend their time waiting on other processes, so more run at once than there are cores.
PYTEST := $(BIN)/pytest -n 4

.PHONY: demo test test-all lint bench

demo: .venv/.demo
	$(BIN)/python -m examples.shop.demo

test: .venv/.dev
	$(PYTEST) -m "not slow"

test-all: .venv/.dev
	CI=true $(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/.ready
	.venv-bench/bin/python -m benchmarks

.venv/.demo: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-bench/.ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable ".[all]" pytest --requirement benchmarks/peers.txt
	touch $@
