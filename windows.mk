# Windows' own Python and torch, under Wine. docs/windows.md describes these checks.

WINDOWS ?= build/windows
WINDOWS_PYTHON_HOME := $(abspath $(WINDOWS))/Pythön 3
WINE_PYTHON := WINDOWS="$(abspath $(WINDOWS))" tests/windows/wine-python
INSTALL_FOR_WINDOWS := $(INSTALL) --no-compile --platform win_amd64 --python-version 3.11 \
	--only-binary :all: --upgrade --target "$(WINDOWS_PYTHON_HOME)/Lib/site-packages"
# pip resolves for the system that it runs on: it would give torch Linux's CUDA libraries, and leave
# out colorama. So torch comes alone, and its needs are listed.
WINDOWS_PACKAGES := filelock typing-extensions setuptools sympy networkx jinja2 fsspec colorama \
	pip platformdirs psutil transformers safetensors gguf pytest pytest-timeout hypothesis libcst

.PHONY: windows-python windows-tools

windows-python: $(WINDOWS)/.ready

windows-tools:
	@command -v wine >/dev/null || \
		{ echo "Wine is missing. On Debian or Ubuntu: apt-get install wine wine64"; exit 1; }
	@command -v $(MICROMAMBA) >/dev/null || \
		{ echo "micromamba is missing: it fetches Windows' Python from conda-forge"; exit 1; }

$(WINDOWS)/.ready: | windows-tools $(READY)
	rm -rf "$(WINDOWS_PYTHON_HOME)"
	$(MICROMAMBA) create --quiet --yes --prefix "$(WINDOWS_PYTHON_HOME)" --platform win-64 \
		--override-channels --channel conda-forge python=3.11
	rm -rf "$(WINDOWS_PYTHON_HOME)/lib"  # pip in Linux's layout, which would hide Lib from Wine
	$(INSTALL_FOR_WINDOWS) --no-deps torch
	$(INSTALL_FOR_WINDOWS) $(WINDOWS_PACKAGES)
	$(BIN)/python -m ziglang cc -target x86_64-windows-gnu -shared -nostdlib -O2 \
		tests/windows/bcryptprimitives.c -ladvapi32 -o "$(WINDOWS_PYTHON_HOME)/bcryptprimitives.dll"
	$(WINE_PYTHON) -c "import tokenizers, torch"
	touch $@
