PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/.runnable
READY := $(VENV)/.ready
PINS ?= constraints.txt
INSTALL := $(BIN)/pip install --quiet --constraint $(PINS)

# The tests start many interpreters, which should not each compile the same modules.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile
# These run a pytest, a pip, a compiler or a whole program of their own.
BACKEND_TESTS := tests/gpu tests/backends/test_sim.py tests/testing/test_conformance.py \
	tests/backends/test_lazy_plugin.py tests/cli/test_new.py tests/packaging tests/port

.PHONY: setup demo test test-parallel test-integrations test-backends test-mutants test-docs
.PHONY: docs lint sweep bench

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

# Another torch has other type annotations, so `test-newest` leaves the linters out.
LINT ?= lint
test: $(READY) $(LINT)
	$(PYTEST) $(BACKEND_TESTS:%=--ignore %) --ignore tests/integrations --ignore tests/parallel \
		--ignore tests/ops/mutation --ignore tests/docs/test_examples.py
	$(PYTEST) --pyargs opdeck.testing.conformance

test-parallel: $(READY)
	$(PYTEST) tests/parallel

# DeepSpeed's kernel injection needs this transformers, and its LoCo is gone from newer releases.
ASIDE_transformers := transformers==4.35.2 tokenizers==0.15.2 huggingface_hub==0.36.2 \
	requests urllib3 charset_normalizer
ASIDE_deepspeed := deepspeed==0.18.2
# It pins an old torchmetrics, and asks for FBGEMM's build for GPUs.
ASIDE_torchrec := torchrec==1.9.2 tensordict pyre-extensions typing-inspect pyvers orjson \
	cloudpickle importlib_metadata zipp

build/aside/%.ready: | $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/aside/$* $(ASIDE_$*)
	touch $@

test-integrations: $(READY) $(patsubst %,build/aside/%.ready,transformers deepspeed torchrec)
	$(PYTEST) tests/integrations

test-backends: $(READY)
	$(PYTEST) $(BACKEND_TESTS)

# Thousands of wrong kernels, which the ops' samples must catch.
test-mutants: $(READY)
	$(PYTEST) tests/ops/mutation

# A broken link, to a page or to a heading, is a warning, and so fails the build.
docs: $(READY)
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs
	cp build/docs/README.html build/docs/index.html

test-docs: docs
	$(PYTEST) --dist load tests/docs/test_examples.py

# Every causal architecture in transformers, or those in NAMES: decoded, and split over two ranks.
SWEEP = OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 PYTHONPATH=tests $(BIN)/python
sweep: $(READY)
	$(SWEEP) tests/integrations/transformers/generation/sweep.py $(NAMES)
	$(SWEEP) tests/parallel/sweep.py $(NAMES)

bench: $(READY)
	$(BIN)/opdeck bench

include gpu.mk machines.mk opencl.mk vulkan.mk wheels.mk windows.mk xla.mk
