# Slow checks of the packages and of other machines. docs/reference/testing.md describes them.

# Holds other versions and builds of torch, and the kernels built for other machines.
MACHINES ?= build/machines
MICROMAMBA ?= micromamba
OLD_TORCHES := $(MACHINES)/torch-2.8/.ready $(MACHINES)/torch-2.10/.ready
SLOW_PYTEST = OMP_WAIT_POLICY=PASSIVE MACHINES="$(abspath $(MACHINES))" \
	OPDECK_CACHE_DIR="$(abspath $(MACHINES))/cache" $(BIN)/pytest --timeout 3600

.PHONY: test-packages test-machines test-arm test-newest machine-tools

test-packages: $(READY)
	$(SLOW_PYTEST) tests/machines/test_installs.py

test-machines: machine-tools $(READY) $(OLD_TORCHES)
	$(SLOW_PYTEST) tests/machines --ignore tests/machines/test_installs.py \
		--ignore tests/machines/test_arm.py --numprocesses auto --dist loadgroup

test-arm: machine-tools $(READY) $(MACHINES)/arm/.ready
	$(SLOW_PYTEST) tests/machines/test_arm.py --numprocesses 2

# The main targets on the latest torch. FBGEMM's releases trail it, so its tests are skipped.
NEWEST := VENV=$(MACHINES)/newest PINS=$(MACHINES)/newest/pins.txt LINT=
NEWEST_TARGETS ?= test test-parallel test-integrations test-backends
test-newest:
	rm -rf $(MACHINES)/newest
	mkdir -p $(MACHINES)/newest
	grep -vE '^(torch|triton|torchao)==' constraints.txt > $(MACHINES)/newest/pins.txt
	$(MAKE) $(NEWEST) setup
	$(MACHINES)/newest/bin/pip uninstall --quiet --yes fbgemm-gpu-cpu
	$(MAKE) $(NEWEST) --keep-going $(NEWEST_TARGETS)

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

ARM_INSTALL = $(BIN)/pip install --quiet --upgrade --target $(@D)/lib/python3.11/site-packages \
	--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --python-version 3.11 \
	--only-binary :all:
# PyPI's later torch for Arm needs CUDA's libraries.
$(MACHINES)/arm/.ready: constraints.txt | $(READY)
	$(MICROMAMBA) create --quiet --yes --prefix "$(abspath $(@D))" --override-channels \
		--channel conda-forge --platform linux-aarch64 python=3.11
	$(ARM_INSTALL) --no-deps torch==2.10.0
	$(ARM_INSTALL) --constraint constraints.txt filelock fsspec jinja2 networkx sympy \
		platformdirs psutil pytest transformers
	touch $@
