# Wheels with prebuilt kernels for other systems, built here with zig. See docs/installing.md.

# Holds each system's torch, which the kernels link against.
WHEELS ?= build/wheels
DIST ?= dist
# Such as "avx2 baseline". Left empty, the wheel holds every instruction-set level.
LEVELS ?=

.PHONY: wheel-windows

wheel-windows: $(READY) $(WHEELS)/win_amd64/.ready
	OPDECK_BUILD_OPS=1 OPDECK_BUILD_FOR=win_amd64 OPDECK_BUILD_LEVELS="$(LEVELS)" \
		OPDECK_BUILD_TORCH="$(abspath $(WHEELS))/win_amd64/torch" \
		$(BIN)/python -m build --no-isolation --outdir "$(DIST)"

# Its tests link every kernel for Apple silicon.
test-machines: export APPLES_TORCH := $(abspath $(WHEELS))/macosx_14_0_arm64/torch
test-machines: $(WHEELS)/macosx_14_0_arm64/.ready

$(WHEELS)/%/.ready: constraints.txt | $(READY)
	$(INSTALL) --no-deps --no-compile --upgrade --only-binary :all: --platform $* --target "$(@D)" torch
	touch $@
