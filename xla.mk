# Checks on the real PyTorch/XLA, on its CPU runtime. It needs an older torch, from conda-forge.

XLA_ENV ?= build/xla
XLA_DEVICE ?= CPU
# TPU_SKIP_MDS_QUERY keeps torch_xla from asking a cloud's metadata server about TPUs.
XLA_PYTEST = PJRT_DEVICE=$(XLA_DEVICE) TPU_SKIP_MDS_QUERY=1 DS_ACCELERATOR=xla \
	LD_LIBRARY_PATH="$(abspath $(XLA_ENV))/lib" PYTHONPATH="$(CURDIR):$(CURDIR)/tests" \
	PYTHONDONTWRITEBYTECODE= "$(abspath $(XLA_ENV))/bin/python" -m pytest -q -p no:cacheprovider \
	--numprocesses $(if $(filter CPU,$(XLA_DEVICE)),2,0)

.PHONY: test-xla test-xla-short

# With every sample's program kept, a process would run out of memory mappings.
test-xla: $(XLA_ENV)/.ready
	cd $(XLA_ENV) && XLA_COMPILATION_CACHE_SIZE=32 $(XLA_PYTEST) -p _opdeck_pytest \
		--pyargs opdeck.testing.conformance $(XLA_SELECTION)
	$(XLA_PYTEST) --noconftest -p models -p opdeck.testing.fixtures tests/backends/xla_checks.py

# Leaves out the ops' samples, for each of which XLA compiles a program.
test-xla-short: XLA_SELECTION := -k "not test_op["
test-xla-short: test-xla

$(XLA_ENV)/.ready: constraints.txt
	@command -v $(MICROMAMBA) >/dev/null || \
		{ echo "micromamba is missing: it fetches torch 2.9 from conda-forge"; exit 1; }
	$(MICROMAMBA) create --quiet --yes --prefix "$(abspath $(@D))" --override-channels \
		--channel conda-forge python=3.11 pytorch-cpu=2.9 pip
	$(@D)/bin/python -m pip install --quiet torch-xla==2.9.0 platformdirs psutil \
		$$(grep -E '^(transformers|accelerate|pytest|pytest-timeout|pytest-xdist)==' constraints.txt)
	touch $@
