# Checks on a real GPU. They use the Python that is already there, and download nothing.

GPU_PYTHON ?= $(firstword $(wildcard .venv/bin/python) python3)
GPU_ENV := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1
GPU_PYTEST := $(GPU_ENV) $(GPU_PYTHON) -m pytest -q -p no:cacheprovider
GPU_CHECKS := $(GPU_PYTEST) --noconftest -p gpu.rig
GPU_OPS := $(patsubst opdeck/ops/%/triton_kernel.py,%,$(wildcard opdeck/ops/*/triton_kernel.py))
GPU_SUITES := $(basename $(notdir $(wildcard $(GPU_OPS:%=opdeck/bench/suites/%.py))))
GPU_TARGETS ?= cuda:80 cuda:90 hip:gfx942

.PHONY: test-gpu gpu-found gpu-conformance gpu-hardware gpu-bench compile-gpu

# Compiling takes most of the time, so the ops' kernels are checked side by side. A stage that
# fails does not stop the later ones.
test-gpu: gpu-found
	@status=0; \
	$(MAKE) --no-print-directory -f gpu.mk -k -j $(GPU_OPS:%=gpu-kernels-%) || status=1; \
	$(MAKE) --no-print-directory -f gpu.mk -k -j1 gpu-conformance gpu-hardware gpu-bench || status=1; \
	exit $$status

gpu-found:
	@$(GPU_ENV) $(GPU_PYTHON) -m opdeck report
	@$(GPU_ENV) $(GPU_PYTHON) -c 'import opdeck; \
	exit("test-gpu needs a GPU" if opdeck.get_accelerator().device_name() == "cpu" else 0)'

gpu-kernels-%:
	$(GPU_CHECKS) tests/gpu/sample_checks.py tests/gpu/path_checks.py -k $*

gpu-conformance:
	$(GPU_PYTEST) --pyargs opdeck.testing.conformance

gpu-hardware:
	$(GPU_CHECKS) tests/gpu/hardware_checks.py tests/gpu/size_checks.py

# The embedding suite's peer would need FBGEMM's GPU build.
gpu-bench:
	@status=0; for suite in $(GPU_SUITES); do \
	options=$$([ $$suite != embedding ] || echo --no-peer); \
	$(GPU_ENV) $(GPU_PYTHON) -m opdeck bench $$suite --seconds 0.3 $$options || status=1; \
	done; exit $$status

# Needs no GPU.
compile-gpu:
	for target in $(GPU_TARGETS); do \
	$(GPU_ENV) $(GPU_PYTHON) tests/gpu/compile_every_sample.py $$target || exit 1; \
	done
