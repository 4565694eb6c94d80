PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/.runnable
READY := $(VENV)/.ready
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: setup demo test lint bench

setup: $(READY)

# torch goes first, so that no other package picks its version.
$(RUNNABLE): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable ".[transformers]"
	touch $@

$(READY): $(RUNNABLE)
	$(INSTALL) --editable ".[dev]"
	touch $@

demo: $(RUNNABLE)
	$(BIN)/opdeck report
	$(BIN)/opdeck run distilbert/distilgpt2 "The fastest way to run a model is" --quantize int8

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

bench: $(READY)
	$(BIN)/opdeck bench

include gpu.mk machines.mk
