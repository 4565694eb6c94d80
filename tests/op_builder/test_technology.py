"""A plugin's technology, on a compiler that is always here: Python's own, to bytecode."""

import importlib
import os
import subprocess
import sys
import warnings

import pytest
import torch

from opdeck.cli.report import _describe
from opdeck.op_builder import KernelError, KernelFallbackWarning, Target
from opdeck.op_builder.build import isa
from opdeck.op_builder.selection.dispatch import reset_kernels
from opdeck.op_builder.selection.packing import weight_packing
from opdeck.ops import ActivationBuilder, LinearBuilder
from opdeck.ops.activation.reference import gelu

X = torch.tensor([1.0, 2.0])
PLUGIN = """
import marshal
from opdeck.op_builder import Technology

class Bytecode(Technology):
    name, suffixes = "bytecode", (".script",)
    sources = {"activation": ("gate.script",)}

    def __init__(self):
        self.compiled = 0

    def compiler(self):
        return ["1.0"]

    def compile(self, build, output):
        self.compiled += 1
        text = "".join(source.read_text() for source in build.sources)
        output.write_bytes(marshal.dumps(compile(text, "kernel", "exec")))

    def load(self, build, binary):
        exec(marshal.loads(binary.read_bytes()), functions := {})
        return {name: f for name, f in functions.items() if callable(f)}
"""
GATE = """
def gated_silu(x):
    gate, up = x.double().tensor_split(2, -1)
    return (gate * gate.sigmoid() * up).to(x.dtype).contiguous()
"""


@pytest.fixture
def bytecode(shop):
    shop.write("../vendor/__init__.py", PLUGIN)
    shop.write("../vendor/gate.script", GATE)
    shop.write("kernel.script", "def scale(x):\n    return x * 2")
    shop.edit("__init__.py", '"kernel.cpp",', '"kernel.cpp", "kernel.script"')
    yield importlib.import_module("vendor").Bytecode()
    del sys.modules["vendor"]


def on(*technologies, **options):
    return Target("test", "cpu", (*technologies, "reference"), **options)


def runs_on(shop, technology):
    kernel = shop.builder(on(technology)).kernel()
    return kernel.name == technology.name and kernel.functions["scale"](X).tolist() == [2, 4]


def test_it_is_compiled_once_and_only_when_it_is_used(shop, bytecode):
    answer = shop.builder(on(bytecode)).is_compatible()
    assert (answer.kernel, answer.reason) == ("bytecode", "it will be built on first use")
    assert bytecode.compiled == 0
    assert runs_on(shop, bytecode) and runs_on(shop, bytecode) and bytecode.compiled == 1
    assert shop.builder(on(bytecode)).is_compatible().reason == "built"


def test_each_technology_gets_only_its_own_sources(shop, bytecode):
    assert shop.builder().kernel().name == "cpp"


def test_an_op_may_name_each_sources_technology(shop, bytecode):
    shop.write("other.cpp", "def scale(x):\n    return x + x")
    named = '{"cpp": ("kernel.cpp",), "bytecode": ("other.cpp",), "sycl": ("absent.cpp",)}'
    shop.edit("__init__.py", '("kernel.cpp", "kernel.script")', named)
    assert runs_on(shop, bytecode) and shop.builder().kernel().name == "cpp"


def test_it_brings_kernels_for_a_built_in_op(shop, bytecode):
    class Elsewhere(type(bytecode)):  # its inherited sources stay in their own folder
        pass

    reset_kernels()
    kernel = ActivationBuilder(on(Elsewhere())).kernel()
    assert kernel.operators["gated_silu"] == "bytecode" and not kernel.set_aside
    assert kernel.operators["gelu"] == "reference"


@pytest.mark.parametrize("change", ["source", "header", "dependency", "flags", "compiler", "class"])
def test_what_rebuilds(shop, bytecode, change):
    shop.write("kernel.script", '#include "factor.h"\ndef scale(x):\n    return x * 2')
    shop.write("table.txt", "1")
    bytecode.dependencies = lambda build: [shop.folder / "table.txt"]
    assert runs_on(shop, bytecode) and runs_on(shop, bytecode)
    files = {
        "source": "kernel.script",
        "header": "factor.h",
        "dependency": "table.txt",
        "class": "../vendor/__init__.py",
    }
    if change in files:
        shop.write(files[change], (shop.folder / files[change]).read_text() + "# edited")
    else:
        setattr(bytecode, change, lambda *build: ["another"])
    assert runs_on(shop, bytecode) and bytecode.compiled == 2


def test_variants_are_built_apart_whatever_their_names(shop, bytecode):
    for device in ("Nova 1/2", "Nova 1:2", "Nova 1/2"):
        bytecode.variants = lambda device=device: [device]
        assert str(shop.builder(on(bytecode)).kernel()) == f"bytecode ({device})"
    assert bytecode.compiled == 2


def test_its_cache_is_pruned_and_may_be_unwritable(shop, bytecode, monkeypatch):
    (old := shop.cache / f"scale-bytecode-{'0' * 24}").mkdir(parents=True)
    os.utime(old, (0, 0))
    assert runs_on(shop, bytecode) and not old.exists()
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(shop.log))  # a file
    assert runs_on(shop, bytecode) and bytecode.compiled == 2


def fail(*args):
    raise LookupError("no licence")


def test_a_warm_cache_needs_no_compiler(shop, bytecode):
    assert runs_on(shop, bytecode)
    bytecode.compiler = fail
    assert runs_on(shop, bytecode) and bytecode.compiled == 1


@pytest.mark.parametrize(
    ("method", "outcome"),
    [
        *((method, "unavailable") for method in ("sources_for", "probe", "flags", "compiler")),
        *((method, "broken") for method in ("dependencies", "compile", "load")),
    ],
)
def test_whatever_it_raises_sets_it_aside(shop, bytecode, method, outcome):
    setattr(bytecode, method, fail)
    with pytest.warns(KernelFallbackWarning, match="bytecode: .*LookupError: no licence"):
        kernel = shop.builder(on(bytecode)).kernel()
    assert kernel.name == "reference" and [v.outcome for v in kernel.verdicts] == [outcome]
    bytecode.operators = lambda build: ["scale"]
    shown = _describe(shop.builder(on(bytecode)), verify=False)
    assert "no licence" in shown["reason"] and shown["ok"] == (outcome == "unavailable")


def test_a_source_that_was_not_shipped_is_a_fault(shop, bytecode):
    (shop.folder / "kernel.script").unlink()
    shown = _describe(shop.builder(on(bytecode)), verify=False)
    assert not shown["ok"] and "a source cannot be read" in shown["reason"]


def test_a_function_under_a_misspelt_name_is_a_fault(shop, bytecode):
    shop.edit("kernel.script", "scale", "scael")
    with pytest.warns(KernelFallbackWarning, match="'scael'.*Did you mean 'scale'"):
        assert [v.outcome for v in shop.builder(on(bytecode)).kernel().verdicts] == ["broken"]


def test_its_headers_are_found_from_its_own_folder(shop, bytecode):
    shop.write("../vendor/headers/own.h", "")
    shop.write("kernel.script", '#include "own.h"\ndef scale(x):\n    return x * 2')
    bytecode.include_dirs = ("headers",)
    assert runs_on(shop, bytecode)
    shop.write("../vendor/headers/own.h", "# edited")
    assert runs_on(shop, bytecode) and bytecode.compiled == 2


def test_it_may_have_the_name_of_a_backend_with_kernels(shop, bytecode):
    kernels = {"activation": {"gelu": gelu}}
    reset_kernels()
    kernel = ActivationBuilder(Target("bytecode", "cpu", (bytecode,), kernels)).kernel()
    assert kernel.operators["gelu"] == kernel.operators["gated_silu"] == "bytecode"


def test_a_bad_setting_is_raised(shop, bytecode):
    bytecode.variants = fail
    with pytest.raises(KernelError, match=r"bytecode has a bad setting: .*no licence"):
        shop.builder(on(bytecode)).kernel()


def test_a_failed_command_shows_its_output_until_a_build_succeeds(shop, bytecode):
    command = [sys.executable, "-c", "exit('line ' + '3 is wrong')"]
    bytecode.compile = lambda *args: subprocess.run(command, check=True, capture_output=True)
    with pytest.warns(KernelFallbackWarning, match="line 3 is wrong"):
        shop.builder(on(bytecode)).kernel()
    assert "line 3 is wrong" in shop.builder(on(bytecode)).is_compatible().reason
    del bytecode.compile
    assert runs_on(shop, bytecode) and not list(shop.cache.glob("*/*.failure"))


@pytest.mark.parametrize(
    ("errors", "tried", "in_use"),
    [
        (dict.fromkeys("abcd", "k.c:3:1: error"), "ad", None),
        (dict.fromkeys("abcd", "no such option"), "abcd", None),
        ({"a": "no such option"}, "ab", "b"),
        ({"a": "k.c:3:1: error", "b": "k.c:3:1: error"}, "adbc", "c"),
        ({"a": "k.c:3:1: error", "d": "k.c:8:1: error"}, "adb", "b"),
    ],
)
def test_only_an_error_in_every_variant_is_a_fault_and_spares_those_between(
    shop, bytecode, errors, tried, in_use
):
    compile_script, variants = bytecode.compile, []

    def compile_or_fail(build, output):
        variants.append(build.variant)
        if error := errors.get(build.variant):
            raise KernelError(error)
        compile_script(build, output)

    bytecode.variants, bytecode.compile = lambda: list("abcd"), compile_or_fail
    with pytest.warns(KernelFallbackWarning):
        kernel = shop.builder(on(bytecode)).kernel()
    assert ("".join(variants), kernel.variant or None) == (tried, in_use)
    assert _describe(shop.builder(on(bytecode)), verify=False)["ok"] == bool(in_use)


@pytest.mark.skipif(len(isa.runnable_levels()) < 2, reason="needs two instruction sets")
def test_a_compile_error_is_shown_once_though_each_level_words_it_otherwise(shop, monkeypatch):
    monkeypatch.delenv("OPDECK_CPU_ISA")
    shop.write("kernel.cpp", "")
    shop.set_compiler('echo "kernel.cpp:1: error in process $$" >&2; exit 1')
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel = shop.builder().kernel()
    assert shop.compilations == 2  # the best level and the plainest
    (warning,) = caught
    for text in (str(warning.message), kernel.reason, shop.builder().is_compatible().reason):
        assert text.count("error in process") == 1


def test_the_packing_is_what_the_kernels_for_linear_read(shop, bytecode):
    def packing(*technologies, **options):
        return weight_packing(LinearBuilder(on(*technologies, **options)))

    assert [packing(), packing("cuda"), packing(bytecode)] == ["rows"] * 3
    assert packing("cuda", "triton") == "planes"
    assert packing("triton", "cpp") == packing(kernels={"linear": {}}) == "tiles"
    bytecode.sources = {"linear": ("gate.script",)}
    assert packing(bytecode) == "tiles"
    bytecode.weight_packing = "planes"
    assert (packing(bytecode), packing(bytecode, weight_packing="rows")) == ("planes", "rows")
