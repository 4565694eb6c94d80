# Checks on a real GPU. They use the Python that is already there, and download nothing.

GPU_PYTHON ?= $(firstword $(wildcard .venv/bin/python) python3)
GPU_RESULTS ?= build/gpu
GPU_WORKERS ?= $(shell n=$$(nproc); echo $$((n < 12 ? n : 12)))
GPU_SECONDS ?= 470
GPU_TARGETS ?= cuda:80 cuda:90 hip:gfx942

# With its own cache folder, opdeck needs no platformdirs.
GPU_RUN := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 \
	OPDECK_CACHE_DIR="$${OPDECK_CACHE_DIR:-$(CURDIR)/build/gpu-cache}" $(GPU_PYTHON)
GPU_PYTEST = $(GPU_RUN) -m pytest -v --tb=short -p no:cacheprovider --numprocesses $(GPU_WORKERS)
GPU_CHECKS = $(GPU_PYTEST) --noconftest -p gpu.harness -p models
GPU_BENCH = $(GPU_RUN) -m opdeck bench --seconds 0.3 --out "$(CURDIR)/build/gpu-bench" \
	$(if $(filter 1,$(TRITON_INTERPRET)),--quick)

# The most informative come first.
GPU_STEPS := models tuning llama-int4 llama-int8 llama-bf16 speed \
	kernels paths hardware conformance rows-speed

.PHONY: test-gpu compile-gpu $(GPU_STEPS:%=gpu-%)

# A step that fails does not stop the later ones.
test-gpu:
	@$(GPU_RUN) -m opdeck report
	@$(GPU_RUN) -c 'import os, opdeck; is_cpu = opdeck.get_accelerator().name == "cpu"; \
	exit("test-gpu needs a GPU" if is_cpu and os.getenv("TRITON_INTERPRET") != "1" else 0)'
	@$(MAKE) --no-print-directory -f gpu.mk -k -j1 $(GPU_STEPS:%=gpu-%)

# Each ends within GPU_SECONDS, and its file has whatever it found until then.
$(GPU_STEPS:%=gpu-%): gpu-%:
	@mkdir -p "$(GPU_RESULTS)"
	@bash -o pipefail -c 'timeout --verbose --kill-after 5 $(GPU_SECONDS) \
	$(MAKE) --no-print-directory -f gpu.mk _gpu-$* 2>&1 | tee "$(GPU_RESULTS)/$*.log"'

# Small quantized models' logits, decoding in a graph, and training.
_gpu-models:
	$(GPU_CHECKS) tests/gpu/model_checks.py

# Every configuration on the samples, and real tuning runs at an 8B model's shapes.
_gpu-tuning:
	$(GPU_CHECKS) tests/gpu/tuning_checks.py

# Decoding, prefill and a LoRA step at Llama 3.2 1B's shape, against stock bf16, and then what tuning
# chose. One precision at a time, since the first run also compiles and tunes.
_gpu-llama-%:
	$(GPU_BENCH) llama --only $*
	$(GPU_RUN) -m opdeck report

# The quantized products, timed with device events.
_gpu-speed:
	$(GPU_BENCH) linear
	$(GPU_BENCH) experts

# All samples of every op.
_gpu-kernels:
	$(GPU_CHECKS) tests/gpu/sample_checks.py

# The code paths that the samples miss.
_gpu-paths:
	$(GPU_CHECKS) tests/gpu/path_checks.py

# Graphs, streams, host synchronization and a second device. Then tensors of over 2**31 elements, if
# 32 GiB are free. Those fill the device, so they go one at a time.
_gpu-hardware:
	$(GPU_CHECKS) tests/gpu/hardware_checks.py
	$(GPU_CHECKS) tests/gpu/size_checks.py --numprocesses 0

# The backend's conformance suite.
_gpu-conformance:
	$(GPU_PYTEST) -p _opdeck_pytest --pyargs opdeck.testing.conformance

# The benchmarks of the other ops. The embedding suite's peer would need FBGEMM's GPU build.
_gpu-rows-speed:
	$(GPU_BENCH) adam
	$(GPU_BENCH) embedding --no-peer
	$(GPU_BENCH) quantizer
	$(GPU_BENCH) norm

# Compiles every variant that a sample reaches, and all that tuning can choose. It needs no GPU.
compile-gpu:
	for target in $(GPU_TARGETS); do \
	$(GPU_RUN) tests/gpu/compile_every_sample.py $$target || exit 1; \
	$(GPU_RUN) tests/gpu/compile_every_configuration.py $$target || exit 1; \
	done
