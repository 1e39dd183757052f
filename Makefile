VENV := .venv
# Another version than .venv has gets an environment of its own, such as .venv-3.14.
ifdef PYTHON
version = $(shell $(1) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VERSION := $(or $(call version,$(PYTHON)),$(error PYTHON=$(PYTHON) can't be run. Give its full path))
ifneq ($(if $(wildcard .venv/bin/python),$(call version,.venv/bin/python),$(VERSION)),$(VERSION))
VENV := .venv-$(VERSION)
endif
endif
PYTHON ?= python3
BIN := $(VENV)/bin
# Most tests spend their time waiting on other processes, so more run at once than there are cores.
PYTEST := $(BIN)/pytest -n 4
# The parts of `make test-all`: each folder of tests, and `top` for the files beside them.
TEST_FILES := $(wildcard tests/*/test_*.py tests/*/*/test_*.py)
TEST_PARTS := $(sort top $(foreach file,$(TEST_FILES),$(word 2,$(subst /, ,$(file)))))
UNKNOWN_PARTS = $(filter-out $(TEST_PARTS),$(PART))

.PHONY: demo test test-all test-parts lint docs bench chaos soak compiled

demo: $(VENV)/.demo
	$(BIN)/python -m examples.shop.demo

test: compiled
	$(PYTEST) -m "not slow"

test-all: compiled
	$(if $(UNKNOWN_PARTS),$(error There is no part '$(UNKNOWN_PARTS)'. Choose from: $(TEST_PARTS)))
	CI=true FUZZ_EXAMPLES=300 $(PYTEST) $(foreach part,$(PART),tests/$(patsubst top,test_*.py,$(part)))

test-parts:
	@echo $(TEST_PARTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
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
compiled: $(VENV)/.dev
	$(BIN)/python -m compileall -q src

$(VENV)/.demo: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[web]"
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-bench/.ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable ".[all]" httpx2 "moto[server]" pytest trustme --requirement benchmarks/peers.txt
	touch $@
