# Slow checks of the packages and of other machines. docs/portability.md describes them.

# Holds two old versions of torch, and the kernels built for other machines.
MACHINES ?= build/machines
MICROMAMBA ?= micromamba
OLD_TORCHES := $(MACHINES)/torch-2.8/.ready $(MACHINES)/torch-2.10/.ready
SLOW_PYTEST = OMP_WAIT_POLICY=PASSIVE MACHINES="$(abspath $(MACHINES))" \
	OPDECK_CACHE_DIR="$(abspath $(MACHINES))/cache" $(BIN)/pytest --timeout 3600

.PHONY: test-packages test-machines machine-tools

test-packages: $(READY)
	$(SLOW_PYTEST) tests/machines/test_installs.py

test-machines: machine-tools $(READY) $(OLD_TORCHES)
	$(SLOW_PYTEST) tests/machines --ignore tests/machines/test_installs.py \
		--numprocesses auto --dist loadgroup

machine-tools:
	@for tool in g++ clang++ aarch64-linux-gnu-g++ qemu-aarch64 qemu-x86_64 ip; do \
		command -v $$tool >/dev/null || { \
			echo "$$tool is missing. On Debian or Ubuntu:"; \
			echo "  apt-get install g++ clang libclang-rt-dev llvm g++-aarch64-linux-gnu qemu-user iproute2"; \
			exit 1; }; \
	done

# The oldest torch also gets the oldest Python.
$(MACHINES)/torch-2.8/.ready: OLD_PYTHON := 3.10
$(MACHINES)/torch-2.10/.ready: OLD_PYTHON := 3.12
$(MACHINES)/torch-%/.ready:
	@command -v $(MICROMAMBA) >/dev/null || \
		{ echo "micromamba is missing: it fetches torch $* from conda-forge"; exit 1; }
	$(MICROMAMBA) create --quiet --yes --prefix "$(abspath $(@D))" --override-channels \
		--channel conda-forge python=$(OLD_PYTHON) pytorch-cpu=$* pip platformdirs psutil pytest
	$(@D)/bin/python -m pip install --quiet "transformers>=5"
	touch $@
