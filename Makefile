PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: install quickstart test test-all test-slow test-cluster test-engines lint

install: .venv/installed

# torch goes first and alone, so that pip takes the pinned build before another package asks for any torch.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/python -m train.distill +experiment=quickstart

test: install
	$(PYTEST) -m 'not slow'

# The benchmarks, the wheel, a real model, Clang, Chromium and the earlier releases.
test-slow: install
	$(PYTEST) -m slow

test-all: test test-slow

test-cluster: install
	$(BIN)/python -m pytest -q -m cluster tests/cluster

test-engines: install
	$(BIN)/python -m pytest -q -rs -m engines tests/engines

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
