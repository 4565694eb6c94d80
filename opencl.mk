# examples/opencl_backend, on PoCL: an OpenCL driver for the CPU, from conda-forge.

POCL ?= build/pocl

.PHONY: test-opencl

test-opencl: $(READY) $(POCL)/.ready
	POCL="$(abspath $(POCL))" OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest tests/examples/opencl_checks.py

$(POCL)/.ready:
	@command -v $(MICROMAMBA) >/dev/null || \
		{ echo "micromamba is missing: it fetches PoCL from conda-forge"; exit 1; }
	$(MICROMAMBA) create --quiet --yes --prefix "$(abspath $(@D))" --override-channels \
		--channel conda-forge pocl-cpu
	touch $@
