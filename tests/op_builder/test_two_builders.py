"""Two ops in one package, which share its samples and its kernels' files."""

import importlib

import pytest
import torch

from opdeck.op_builder import KernelFallbackWarning, Target, check_kernel

X = torch.tensor([1.0, 2.0])
SECOND = """
twice = Operator("twice(Tensor x) -> Tensor", outputs=lambda x: x, reference=lambda x: x * {factor})

class TwiceBuilder(OpBuilder):
    NAME, namespace = "twice", __name__
    operators = (twice,)
    sources = ("{source}",)

__all__ = ["scale", "twice"]
"""


def add_an_op(shop, source, factor=2):
    def append(name, text):
        shop.write(name, (shop.folder / name).read_text() + text)

    append("__init__.py", SECOND.format(source=source, factor=factor))
    append("samples.py", '    yield Sample("twice", (torch.ones(2),), "ones")')
    shop.builder()
    return importlib.import_module(shop.package)


def test_each_runs_its_own_library(shop, monkeypatch):
    monkeypatch.setenv("CXX", shop.real)  # the workshop's gives one library for a whole package
    shop.write("twice.cpp", (shop.folder / "kernel.cpp").read_text().replace('"scale"', '"twice"'))
    package = add_an_op(shop, "twice.cpp")
    assert package.scale(X).tolist() == package.twice(X).tolist() == [2, 4]
    for builder in (package.ScaleBuilder(), package.TwiceBuilder()):
        op = builder.load()
        assert op.kernel.operators == {builder.NAME: "cpp"} and check_kernel(builder) == 1
        assert getattr(op, builder.NAME)(X).tolist() == [2, 4]


def test_a_shared_library_does_not_bring_in_the_others_wrong_kernel(shop):
    shop.edit("kernel.cpp", "(m) {", '(m) { m.impl("twice", TORCH_BOX(&scale));')
    package = add_an_op(shop, "kernel.cpp", factor=3)
    assert package.scale(X).tolist() == [2, 4] and package.ScaleBuilder().kernel().name == "cpp"
    with pytest.warns(KernelFallbackWarning, match="twice on ones"):
        assert package.twice(X).tolist() == [3, 6]


def test_a_shared_triton_module_gets_a_verdict_for_each(shop):
    shop.write(
        "triton_kernel.py", "def scale(x):\n    return x * 3\ndef twice(x):\n    return x * 2"
    )
    package, target = add_an_op(shop, "kernel.cpp"), Target("test", "cpu", ("triton", "reference"))
    with pytest.warns(KernelFallbackWarning, match="scale on five values"):
        assert package.ScaleBuilder(target).kernel().operators == {"scale": "reference"}
    kernel = package.TwiceBuilder(target).kernel()
    assert (kernel.operators, kernel.set_aside) == ({"twice": "triton"}, ())
