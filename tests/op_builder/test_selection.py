"""Which kernel is chosen, and that it is checked before it is trusted."""

import importlib
import threading
from types import SimpleNamespace

import pytest
import torch

from opdeck.cli.report import _describe
from opdeck.op_builder import KernelError, KernelFallbackWarning, Target
from opdeck.op_builder.build import isa

X = torch.tensor([1.0, 2.0])
COUNTED = """
calls = []
def scale(x):
    calls.append(1)
    return x * {factor}
"""
CALLS_TO_PASS = 2  # on the op's one sample: as it is, and inside a larger storage


def python_target(*technologies, **options):
    return Target("test", "cpu", (*technologies, "reference"), **options)


def calls(shop, technology):
    return len(importlib.import_module(f"{shop.package}.{technology}_kernel").calls)


def test_is_compatible_gives_its_reason_and_builds_nothing(shop, monkeypatch):
    answer = shop.builder().is_compatible()
    assert answer and (answer.kernel, shop.compilations) == ("cpp", 0)
    assert "will be built" in answer.reason
    shop.compiler.unlink()
    answer = shop.builder().is_compatible()
    assert answer and answer.kernel == "reference" and "no C++ compiler" in answer.reason
    monkeypatch.setenv("OPDECK_KERNELS", "native")
    answer = shop.builder().is_compatible()
    assert not answer and "no C++ compiler" in answer.reason


def test_the_kernels_setting(shop, monkeypatch):
    monkeypatch.setenv("OPDECK_KERNELS", ' "Reference"\r')
    assert shop.builder().kernel().name == "reference" and shop.compilations == 0
    monkeypatch.setenv("OPDECK_KERNELS", "fast")
    with pytest.raises(KernelError, match="'fast' is not one of: auto, native, reference"):
        shop.builder().load()


def test_an_old_torch_gets_the_reference(shop, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with pytest.warns(KernelFallbackWarning, match=r"need torch 2\.10"):
        assert shop.builder().kernel().name == "reference"


def test_the_first_call_loads_the_kernel_and_later_ones_skip_python(shop):
    shop.builder()
    assert importlib.import_module(shop.package).scale(X).tolist() == [2, 4]
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"{shop.package}::scale", "CPU")


def test_a_wrong_kernel_is_set_aside_once_and_the_next_one_runs(shop):
    shop.write("wrong_kernel.py", COUNTED.format(factor=2.001))
    shop.write("broken_kernel.py", "raise ImportError('no such driver')")
    shop.write("right_kernel.py", COUNTED.format(factor=2))
    target = python_target("wrong", "broken", "right")
    with pytest.warns(KernelFallbackWarning) as caught:
        for _ in range(2):
            kernel = shop.builder(target).kernel()
    assert len(caught) == 1 and kernel.name == "right"
    assert "wrong: it disagrees with the reference: scale on five values" in kernel.reason
    assert "no such driver" in kernel.reason
    # Both verdicts were remembered.
    assert (calls(shop, "wrong"), calls(shop, "right")) == (1, CALLS_TO_PASS)
    assert "disagrees" in shop.builder(target).is_compatible().reason


def test_a_new_driver_or_new_code_is_checked_again(shop):
    shop.write("helpers.py", "FACTOR = 2")
    shop.write("right_kernel.py", "from . import helpers" + COUNTED.format(factor="helpers.FACTOR"))
    for driver in ("1", "1", "2"):
        shop.builder(python_target("right", fingerprint=lambda d=driver: d)).kernel()
    assert calls(shop, "right") == 2 * CALLS_TO_PASS
    shop.write("helpers.py", "FACTOR = 2.0")
    shop.builder(python_target("right", fingerprint=lambda: "2")).kernel()
    assert calls(shop, "right") == 3 * CALLS_TO_PASS


def test_a_backends_own_wrong_kernel(shop):
    target = python_target("cpp", kernels={"scale": {"scale": lambda x: x.mul_(2).clone()}})
    with pytest.warns(KernelFallbackWarning, match="read-only x"):
        assert shop.builder(target).kernel().name == "cpp"


@pytest.mark.skipif("avx2" not in isa._host_features(), reason="needs AVX2")
def test_a_wrong_instruction_set_gives_way_to_the_next(shop, monkeypatch):
    shop.write("factor.h", "#ifdef __AVX2__\n#define kFactor 3\n#else\n#define kFactor 2\n#endif")
    monkeypatch.setenv("OPDECK_CPU_ISA", "avx2")
    with pytest.warns(KernelFallbackWarning, match=r"cpp \(avx2\): it disagrees"):
        op = shop.builder().load()
    assert op.kernel.variant == "baseline" and op.scale(X).tolist() == [2, 4]


def test_a_broken_sharding_rule_costs_only_a_warning(shop):
    import torch.distributed.tensor  # noqa: F401

    shop.edit("__init__.py", '-> Tensor",', '-> Tensor[]", sharding=list,')
    with pytest.warns(UserWarning, match="cannot take DTensors.*must return tensors"):
        assert shop.builder(python_target()).kernel().name == "reference"


def test_a_python_kernel_is_a_file_or_a_folder(shop):
    shop.write("file_kernel.py", COUNTED.format(factor=2))
    shop.write("folder/__init__.py", "from .launch import calls, scale")
    shop.write("folder/launch.py", COUNTED.format(factor=2))
    shop.write("headers/factor.h", "")
    for technology in ("file", "folder"):
        assert shop.builder(python_target(technology)).kernel().name == technology
    with pytest.raises(KernelError, match="'headers', which is not a known technology"):
        shop.builder(python_target("headers")).kernel()
    shop.write("folder/launch.py", COUNTED.format(factor=2.0))  # it is checked again
    shop.builder(python_target("folder")).kernel()
    assert len(importlib.import_module(f"{shop.package}.folder").calls) == 2 * CALLS_TO_PASS


def test_a_builder_that_lists_schemas_is_told_how_to_upgrade(shop):
    shop.edit("__init__.py", "operators = (scale,)", "schemas = (scale.schema,)")
    with pytest.raises(TypeError, match=r"ScaleBuilder lists `schemas`.*operators = \(Operator"):
        shop.builder()


def test_the_check_is_invisible_to_the_caller(shop):
    shop.write("right_kernel.py", COUNTED.format(factor=2))
    builder, state = shop.builder(python_target("right")), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert builder.kernel().name == "right"
    assert torch.equal(torch.get_rng_state(), state)


def test_no_check_runs_during_a_capture(shop):
    shop.write("right_kernel.py", COUNTED.format(factor=2))
    capturing = [True]
    builder = shop.builder(python_target("right", is_capturing=lambda: capturing[0]))
    with pytest.warns(KernelFallbackWarning, match="before capturing"):
        assert builder.kernel().name == "reference" and calls(shop, "right") == 0
    capturing[0] = False
    assert builder.kernel().name == "right"
    capturing[0] = True
    assert shop.builder(builder.target).kernel().name == "right"


def test_the_check_runs_on_the_callers_device(shop, monkeypatch):
    local, seen = threading.local(), []
    module = SimpleNamespace(
        current_device=lambda: getattr(local, "index", 0),
        set_device=lambda index: setattr(local, "index", index),
    )
    monkeypatch.setattr(torch, "xpu", module)
    monkeypatch.setattr(
        "opdeck.op_builder.selection.verdicts.check_samples",
        lambda *args, **options: seen.append(module.current_device()),
    )
    shop.write("right_kernel.py", COUNTED.format(factor=2))
    module.set_device(3)
    assert shop.builder(Target("test", "xpu", ("right",))).kernel().name == "right"
    assert seen == [3]


@pytest.fixture
def two_operators(shop):
    """The op gains `halve`, which its C++ lacks."""
    halve = 'Operator("halve(Tensor x) -> Tensor", outputs=lambda x: x, reference=lambda x: x / 2)'
    shop.edit("__init__.py", "(scale,)", f"(scale, {halve})")
    samples = (shop.folder / "samples.py").read_text()
    shop.write("samples.py", samples + '    yield Sample("halve", (torch.ones(2),), "ones")')
    return shop


def test_the_report_names_the_kernel_of_each_operator(two_operators, monkeypatch):
    monkeypatch.delenv("OPDECK_CPU_ISA")
    for verify in (False, True, False):  # before, with and after a build
        shown = _describe(two_operators.builder(), verify)
        assert shown["operators"] == {"scale": "cpp", "halve": "reference"}
        assert shown["kernel"] == "cpp + reference" and "halve runs on reference" in shown["reason"]
        assert "scale runs on cpp" in shown["reason"]
    assert two_operators.compilations == 1  # no other instruction set would have it either
    assert str(two_operators.builder().kernel()).endswith(") + reference")


def test_native_refuses_only_the_operator_without_a_kernel(two_operators, monkeypatch):
    monkeypatch.setenv("OPDECK_KERNELS", "native")
    assert not _describe(two_operators.builder(), False)["ok"]
    operators = getattr(torch.ops, two_operators.package)
    assert operators.scale(X).tolist() == [2, 4]
    with pytest.raises(KernelError, match="operator 'halve' has no native kernel"):
        operators.halve(X)


def test_a_wrong_operator_is_set_aside_alone(two_operators):
    two_operators.write(
        "half_kernel.py", "def scale(x):\n    return x * 3\ndef halve(x):\n    return x / 2"
    )
    with pytest.warns(KernelFallbackWarning, match="scale on five values"):
        kernel = two_operators.builder(python_target("half", "cpp")).kernel()
    assert kernel.operators == {"scale": "cpp", "halve": "half"}
    assert kernel.functions["scale"](X).tolist() == [2, 4]


def test_a_mutating_operator_with_a_result_is_functionalized(shop):
    shop.edit("__init__.py", "(Tensor x)", "(Tensor(a!) x, float by)")
    shop.edit("__init__.py", "lambda x: x", "lambda x, by: x.new_empty(())")
    shop.write("reference.py", "def scale(x, by):\n    return x.mul_(by).sum()")
    shop.write("factor.h", "#error no kernel")
    shop.builder()

    def on_a_view(x):
        return getattr(torch.ops, shop.package).scale(x[1:], 3)

    x = torch.tensor([1.0, 2, 3])
    with pytest.warns(KernelFallbackWarning):
        assert torch.func.functionalize(on_a_view)(x) == 15
    assert x.tolist() == [1, 6, 9]
