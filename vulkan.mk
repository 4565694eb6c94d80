# A PyTorch device that has no backend of ours: torchvulkan, on Mesa's Vulkan driver for the CPU.

VULKAN ?= build/vulkan
VULKAN_HOME := $(abspath $(VULKAN))
# One process at a time: as a device's reserved memory, this driver gives the whole machine's.
VULKAN_PYTEST = DS_ACCELERATOR=vulkan PYTHONPATH="$(CURDIR):$(CURDIR)/tests:$(VULKAN_HOME)/packages" \
	VK_DRIVER_FILES="$$(echo "$(VULKAN_HOME)"/driver/share/vulkan/icd.d/lvp*.json)" \
	LD_LIBRARY_PATH="$(VULKAN_HOME)/driver/lib" XDG_RUNTIME_DIR="$(VULKAN_HOME)" \
	TORCHVULKAN_CACHE_DIR="$(VULKAN_HOME)/pipelines" MESA_SHADER_CACHE_DIR="$(VULKAN_HOME)/shaders" \
	OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -rsf -p no:cacheprovider \
	-W "ignore:torchvulkan [WARNING]" -W "ignore:torchvulkan [NOT IMPLEMENTED]"

.PHONY: test-vulkan test-vulkan-conformance test-vulkan-models

test-vulkan: test-vulkan-conformance test-vulkan-models

# torchvulkan fails the test that is left out: its empty_cache() keeps a block of 256 MiB.
# vulkan_checks.py checks that it gives back the rest.
test-vulkan-conformance: $(READY) $(VULKAN)/.ready
	$(VULKAN_PYTEST) --pyargs opdeck.testing.conformance -k "not test_emptying_the_cache"

test-vulkan-models: $(READY) $(VULKAN)/.ready
	$(VULKAN_PYTEST) -p opdeck.testing.fixtures tests/backends/vulkan_checks.py

# Outside the virtual environment, where the other tests would find it.
$(VULKAN)/.ready: constraints.txt | $(READY)
	@command -v $(MICROMAMBA) >/dev/null || \
		{ echo "micromamba is missing: it fetches the Vulkan driver from conda-forge"; exit 1; }
	$(MICROMAMBA) create --quiet --yes --prefix "$(VULKAN_HOME)/driver" --override-channels \
		--channel conda-forge mesa-lavapipe libvulkan-loader
	$(INSTALL) --no-deps --upgrade --target "$(VULKAN_HOME)/packages" torchvulkan
	touch $@
