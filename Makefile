PYTHON ?= python3
BIN := .venv/bin
# Most tests spend their time waiting on other processes, so more run at once than there are cores.
PYTEST := $(BIN)/pytest -n 4

.PHONY: demo test test-all lint docs bench chaos soak compiled

demo: .venv/.demo
	$(BIN)/python -m examples.shop.demo

test: compiled
	$(PYTEST) -m "not slow"

test-all: compiled
	CI=true $(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build

# pip compiled the peers as it installed them.
bench: .venv-bench/.ready
	.venv-bench/bin/python -m compileall -q src
	.venv-bench/bin/python -m benchmarks $(PARTS)

chaos: compiled
	$(BIN)/python -m tests.chaos

# All seven back ends at once would need more than two cores.
soak: compiled
	$(BIN)/python -m tests.chaos --soak 30 sqlite redis postgres rabbitmq

# Tests start thousands of processes, which may not be allowed to cache their own bytecode.
compiled: .venv/.dev
	$(BIN)/python -m compileall -q src

.venv/.demo: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[web]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-bench/.ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable ".[all]" httpx2 "moto[server]" pytest trustme --requirement benchmarks/peers.txt
	touch $@
