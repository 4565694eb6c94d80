"""A misspelt name is refused with the nearest one, since it would leave a kernel unused."""

import pytest
from support import run_python

import opdeck
from opdeck.accelerator import BackendUnavailableError
from opdeck.backends.cpu import CPUAccelerator
from opdeck.op_builder import KernelError
from opdeck.op_builder.build.cpp import Cpp
from opdeck.op_builder.selection.dispatch import reset_kernels


def backend(**settings):
    return type("Nova", (CPUAccelerator,), {"name": "nova", **settings})()


def technology(**settings):
    return type("NovaC", (Cpp,), {"name": "novac", **settings})()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"capabilities": {"bfloat16": False}}, "known capability. Did you mean 'bf16'"),
        ({"weight_packing": "tile"}, "known packing. Did you mean 'tiles'"),
        ({"technologies": "cpp"}, r"must be a tuple, such as \('cpp',\)"),
    ],
)
def test_when_the_backend_is_chosen(settings, message):
    before = opdeck.get_accelerator()
    with pytest.raises(BackendUnavailableError, match=message):
        opdeck.set_accelerator(backend(**settings))
    assert opdeck.get_accelerator() is before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"kernels": {"norms": {"norm": abs}}},
            "'norms', which is not a known op. Did you mean 'norm'",
        ),
        (
            {"kernels": {"norm": {"addnorm": abs}}},
            "known operator of norm. Did you mean 'add_norm'",
        ),
        ({"kernels": {"NormBuilder": {"norm": abs}}}, "Use its op's name, 'norm'"),
        ({"kernels": {"norm": abs}}, "must map 'norm' to a dict"),
        ({"technologies": ("c++",)}, "known technology. Did you mean 'cpp'"),
        ({"technologies": ("trition", "reference")}, "Did you mean 'triton'"),
        ({"technologies": ("cpp", "refrence")}, "Did you mean 'reference'"),
        ({"technologies": (Cpp,)}, "neither a name nor a Technology instance"),
        ({"technologies": (technology(name="nova c"),)}, "NovaC needs a name"),
        ({"technologies": (technology(weight_packing="plane"),)}, "Did you mean 'planes'"),
        ({"technologies": (technology(sources={"nrom": ("a",)}),)}, "Did you mean 'norm'"),
        ({"technologies": (technology(sources={"norm": "a.c"}),)}, r"such as \('a.c',\)"),
        ({"technologies": (technology(sources=("a.c",)),)}, "must be a dict"),
        ({"technologies": (technology(include_dirs="include"),)}, "must be a tuple"),
    ],
)
def test_when_any_op_first_needs_a_kernel(settings, message):
    reset_kernels()
    builder = backend(**settings).create_op_builder("rotary")
    assert not builder.is_compatible()
    with pytest.raises(KernelError, match=message):
        builder.load()


@pytest.mark.parametrize(
    ("sources", "module", "message"),
    [
        ('("kernel.cpp")', "helpers.py", "must be a tuple"),
        ('{"cpp": "kernel.cpp"}', "helpers.py", "must be a tuple"),
        ('("kernel.ccp",)', "helpers.py", "Did you mean 'kernel.cpp'"),
        ('{"c++": ("kernel.cpp",)}', "helpers.py", "Did you mean 'cpp'"),
        ('{"cude": ("kernel.cu",)}', "helpers.py", "Did you mean 'cuda'"),
        ("()", "trition_kernel.py", "Did you mean 'triton_kernel.py'"),
        ("()", "triton_kernels.py", "Did you mean 'triton_kernel.py'"),
    ],
)
def test_in_an_op(shop, sources, module, message):
    shop.edit("__init__.py", '("kernel.cpp",)', sources)
    shop.write(module, "")
    with pytest.raises(KernelError, match=message):
        shop.builder().load()


def test_an_op_may_have_sources_for_a_plugin_that_is_not_here(shop):
    shop.edit("__init__.py", '("kernel.cpp",)', '("kernel.cl",)')
    shop.write("opencl_kernel.py", "")
    assert shop.builder().kernel().name == "reference" and shop.compilations == 0


def test_a_backend_may_have_kernels_for_an_op_that_is_not_here():
    reset_kernels()
    kernels = {"sparse_conv": {"convolve": abs}, "lion": {}, "lion2": {"step": abs}}
    settings = {"kernels": kernels, "technologies": (technology(sources={"sort": ("a.c",)}),)}
    assert backend(**settings).create_op_builder("rotary").is_compatible()


def test_choosing_a_backend_with_kernels_imports_no_op_and_no_toolchain():
    run_python("""
    import sys, opdeck
    from opdeck.backends.cpu import CPUAccelerator

    class Nova(CPUAccelerator):
        name, kernels = "nova", {"norm": {"norm": abs}}

    opdeck.set_accelerator(Nova())
    assert not {"opdeck.ops", "opdeck.op_builder.build"} & set(sys.modules)
    """)
