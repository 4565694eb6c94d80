"""Only a kernel that has passed its check runs, and the report says what became of the others."""

import importlib

import pytest
import torch

from opdeck.cli.build import _build
from opdeck.cli.report import _describe
from opdeck.op_builder import KernelFallbackWarning, Target
from opdeck.op_builder.selection import verdicts

PYTHON = Target("test", "cpu", ("python", "reference"))
KERNEL = """
calls, problem = [], None
def scale(x):
    calls.append(1)
    if problem:
        raise problem
    return x * 2
"""


@pytest.fixture
def module(shop):
    shop.write("python_kernel.py", KERNEL)
    return importlib.import_module(f"{shop.package}.python_kernel")


def outcomes(kernel):
    return [(verdict.operator, verdict.kernel, verdict.outcome) for verdict in kernel.verdicts]


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit])
def test_a_check_that_raised_is_reported_and_tried_again(shop, module, kind):
    module.problem = kind("Failed to find C compiler")
    with pytest.warns(KernelFallbackWarning, match="Failed to find C compiler"):
        assert outcomes(shop.builder(PYTHON).kernel()) == [("scale", "python", "raised")]
    shown = _describe(shop.builder(PYTHON), verify=False)
    assert (shown["ok"], shown["kernel"]) == (False, "reference")
    assert "Failed to find C compiler" in shown["reason"]
    assert f"in scale, at {module.__file__}:" in shown["reason"]

    module.problem = None
    assert outcomes(shop.builder(PYTHON).kernel()) == [("scale", "python", "passed")]
    shown = _describe(shop.builder(PYTHON), verify=False)
    assert (shown["ok"], shown["kernel"]) == (True, "python")


def test_verifying_fails_for_a_wrong_kernel_though_the_next_is_right(shop, module):
    target = Target("test", "cpu", ("python",), kernels={"scale": {"scale": torch.clone}})
    with pytest.warns(KernelFallbackWarning):
        assert not _describe(shop.builder(target), verify=True)["ok"]
        kernel = shop.builder(target).kernel()
    assert outcomes(kernel) == [("scale", "test", "wrong"), ("scale", "python", "passed")]
    assert _build(shop.builder(PYTHON)) and not _build(shop.builder(target))


@pytest.mark.parametrize(("code", "outcome"), [("def (", "broken"), ("import sdk", "unavailable")])
def test_a_module_that_does_not_import_is_a_fault_unless_it_lacks_a_package(shop, code, outcome):
    shop.write("python_kernel.py", code)
    assert outcomes(shop.builder(PYTHON).is_compatible()) == [("scale", "python", outcome)]


def test_another_harness_checks_again(shop, module, monkeypatch):
    shop.builder(PYTHON).kernel()
    once = len(module.calls)
    monkeypatch.setattr(verdicts, "_fingerprint_of_harness", lambda: "stricter")
    shop.builder(PYTHON).kernel()
    assert len(module.calls) == 2 * once > 0


@pytest.mark.parametrize("damage", ["", "[1]", '{"scale": 3}', '{"scale": ["fine", ""]}'])
def test_a_damaged_verdict_is_made_again(shop, module, damage):
    shop.builder(PYTHON).kernel()
    once, (stored,) = len(module.calls), shop.cache.glob("verdicts/*")
    stored.write_text(damage)
    assert shop.builder(PYTHON).kernel().name == "python" and len(module.calls) == 2 * once


@pytest.mark.parametrize("brought", ["sources", "triton_kernel.py", "triton", "a backward"])
def test_an_op_with_something_to_check_and_no_samples_is_refused(shop, brought):
    (shop.folder / "samples.py").unlink()
    if brought != "sources":
        shop.edit("__init__.py", '("kernel.cpp",)', "()")
    if brought == "a backward":
        shop.edit("__init__.py", "outputs=", "backward=print, outputs=")
    if brought.startswith("triton"):
        shop.write(brought if brought.endswith(".py") else "triton/__init__.py", KERNEL)
    with pytest.raises(TypeError, match=f"ScaleBuilder brings {brought}.*, but no samples"):
        shop.builder()
    assert not hasattr(getattr(torch.ops, shop.package), "scale")


def test_a_backends_kernel_for_an_op_with_no_samples_never_runs(shop):
    (shop.folder / "samples.py").unlink()
    shop.edit("__init__.py", '("kernel.cpp",)', "()")
    target = Target("test", "cpu", ("reference",), kernels={"scale": {"scale": torch.clone}})
    assert "no samples" in shop.builder(target).is_compatible().reason
    with pytest.warns(KernelFallbackWarning, match="test: the op has no samples"):
        kernel = shop.builder(target).kernel()
    assert kernel.functions["scale"](torch.ones(1)) == 2
    assert outcomes(kernel) == [("scale", "test", "unchecked")]


def test_nor_does_a_kernel_for_an_operator_that_the_samples_miss(shop):
    halve = 'Operator("halve(Tensor x) -> Tensor", outputs=lambda x: x, reference=lambda x: x / 2)'
    shop.edit("__init__.py", "(scale,)", f"(scale, {halve})")
    shop.write("python_kernel.py", KERNEL + "def halve(x):\n    return x * 7")
    with pytest.warns(KernelFallbackWarning, match="halve has no quick sample"):
        kernel = shop.builder(PYTHON).kernel()
    assert kernel.operators == {"scale": "python", "halve": "reference"}
    assert "halve has no quick sample" in shop.builder(PYTHON).is_compatible().reason
