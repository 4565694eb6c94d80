# Windows' own Python and torch, under Wine. docs/reference/testing.md describes these checks.

WINDOWS ?= build/windows
WINDOWS_PYTHON_HOME := $(abspath $(WINDOWS))/Pythön 3
WINE_PYTHON := WINDOWS="$(abspath $(WINDOWS))" tests/windows/wine-python
INSTALL_FOR_WINDOWS := $(INSTALL) --no-compile --platform win_amd64 --python-version 3.11 \
	--only-binary :all: --upgrade --target "$(WINDOWS_PYTHON_HOME)/Lib/site-packages"
# pip resolves for the system that it runs on: it would give torch Linux's CUDA libraries, and leave
# out colorama and win32-setctime. So torch and its dependents come alone, and their needs
# are listed.
WINDOWS_PACKAGES := filelock typing-extensions setuptools sympy networkx jinja2 fsspec colorama \
	pip platformdirs psutil transformers safetensors gguf pytest pytest-timeout hypothesis libcst \
	loguru pydantic win32-setctime

# With a safe path, `import opdeck` finds the installed wheel and not this folder.
WINE_PYTEST := PYTHONPATH= PYTHONSAFEPATH=1 PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=PASSIVE \
	$(WINE_PYTHON) -m pytest -p no:cacheprovider
WINDOWS_FILE_TESTS := tests/io/test_transfers.py tests/_utils/test_files.py \
	tests/embeddings/files/test_storage.py tests/integrations/transformers/saving/test_whole_saves.py
WINDOWS_SHORT_TESTS := tests/windows/system_checks.py tests/graphs/test_replay.py $(WINDOWS_FILE_TESTS)
WINDOWS_SHORT_CHOICE := system_checks or (test_replay and not any_chain) or test_files or \
	descriptor or strided or version_1_still or straight_into or mapped_file or holds_none or \
	second_save or safetensors_has_mapped or another_spelling
WINDOWS_TESTS := $(WINDOWS_SHORT_TESTS) tests/windows/launch_checks.py tests/ops/test_contract.py \
	tests/ops/test_all_reduce.py tests/stored \
	tests/cli/test_quantize.py tests/cli/test_report_and_bench.py::test_build \
	tests/integrations/transformers/saving/test_saving.py \
	tests/integrations/transformers/loading/test_sources.py \
	tests/quantization/formats/gguf/test_models.py tests/quantization/formats/test_foreign.py \
	tests/quantization/formats/gguf/test_reading.py \
	tests/parallel/training/test_checkpoints.py tests/parallel/training/test_resuming.py
HOST_LEVEL = $(shell $(BIN)/python -c \
	"from opdeck.op_builder.build.isa import runnable_levels; print(runnable_levels()[0].name)")

.PHONY: test-windows test-windows-short bench-windows windows-python
.PHONY: windows-conformance windows-model windows-tests windows-types windows-opdeck windows-tools

# These build the kernels for this processor alone.
test-windows-short bench-windows: LEVELS = $(HOST_LEVEL)

# Much of a run under Wine is waiting for its server, so the checks run side by side.
test-windows: windows-opdeck
	$(MAKE) --jobs 3 --output-sync windows-tests windows-conformance windows-model windows-types

test-windows-short: windows-opdeck
	$(MAKE) --jobs 3 --output-sync windows-tests windows-conformance windows-model \
		WINDOWS_TESTS='$(WINDOWS_SHORT_TESTS) -k "$(WINDOWS_SHORT_CHOICE)"'

bench-windows: windows-opdeck
	$(BIN)/python tests/windows/benchmark.py

windows-conformance:
	OPDECK_KERNELS=native $(WINE_PYTEST) --pyargs opdeck.testing.conformance

windows-tests:
	$(WINE_PYTEST) $(WINDOWS_TESTS)

windows-model:
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest tests/windows/model_checks.py

windows-types:
	$(BIN)/mypy --platform win32 --cache-dir "$(WINDOWS)/mypy"

windows-opdeck: $(WINDOWS)/.ready
	rm -rf "$(WINDOWS)/dist"
	$(MAKE) wheel-windows DIST="$(WINDOWS)/dist" LEVELS="$(LEVELS)"
	PYTHONPATH= $(WINE_PYTHON) -m pip --isolated --disable-pip-version-check install --quiet \
		--no-index --no-deps --force-reinstall --no-compile --no-warn-script-location \
		"Z:$$(realpath "$(WINDOWS)"/dist/*.whl)"

windows-python: $(WINDOWS)/.ready

windows-tools:
	@command -v wine >/dev/null || \
		{ echo "Wine is missing. On Debian or Ubuntu: apt-get install wine wine64"; exit 1; }
	@command -v $(MICROMAMBA) >/dev/null || \
		{ echo "micromamba is missing: it fetches Windows' Python from conda-forge"; exit 1; }

$(WINDOWS)/.ready: constraints.txt windows.mk | windows-tools $(READY)
	rm -rf "$(WINDOWS_PYTHON_HOME)"
	$(MICROMAMBA) create --quiet --yes --prefix "$(WINDOWS_PYTHON_HOME)" --platform win-64 \
		--override-channels --channel conda-forge python=3.11
	rm -rf "$(WINDOWS_PYTHON_HOME)/lib"  # pip in Linux's layout, which would hide Lib from Wine
	$(INSTALL_FOR_WINDOWS) --no-deps torch accelerate compressed-tensors peft
	$(INSTALL_FOR_WINDOWS) $(WINDOWS_PACKAGES)
	$(BIN)/python -m ziglang cc -target x86_64-windows-gnu -shared -nostdlib -O2 \
		tests/windows/bcryptprimitives.c -ladvapi32 -o "$(WINDOWS_PYTHON_HOME)/bcryptprimitives.dll"
	$(WINE_PYTHON) -c "import tokenizers, torch"
	touch $@
