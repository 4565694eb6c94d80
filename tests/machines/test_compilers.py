"""Each compiler builds every op for every level, and each level that runs here is right."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from machines.hosted import cpu_operators, program
from support import run

from opdeck.op_builder import all_ops, check_kernel
from opdeck.op_builder.build import cache, cpp
from opdeck.op_builder.build.isa import all_levels, runnable_levels
from opdeck.op_builder.build.systems import WHEEL_SYSTEMS

OPS = all_ops()
ZIG = shlex.join([sys.executable, "-m", "ziglang", "c++"])
APPLE = WHEEL_SYSTEMS["macosx_11_0_arm64"]


@pytest.mark.parametrize("builder", OPS.values(), ids=OPS)
@pytest.mark.parametrize("level", all_levels(), ids=lambda level: level.name)
@pytest.mark.parametrize("compiler", ["g++", "clang++", "zig"])
def test_samples(builder, level, compiler, monkeypatch):
    monkeypatch.setenv("CXX", ZIG if compiler == "zig" else program(compiler))
    recipe = cpp.recipe(builder, level)
    library = recipe.build_into(cache.cache_root())
    if level not in runnable_levels():
        pytest.skip(f"it compiles, but this processor does not run {level.name}")
    kernel = recipe.open(library)  # loading by recipe could take another compiler's library
    assert set(kernel.functions) == set(cpu_operators(builder))
    assert check_kernel(builder, kernel) > 0


@pytest.fixture(scope="module")
def apples_torch():
    """Its folder, which `make test-machines` fills, and what its library exports."""
    folder = Path(os.environ["APPLES_TORCH"])
    library = folder / "lib/libtorch_cpu.dylib"
    listed = run(program("llvm-nm"), "--extern-only", "--defined-only", "-j", library).stdout
    return folder, set(listed.split())


@pytest.mark.parametrize("builder", OPS.values(), ids=OPS)
@pytest.mark.parametrize("level", all_levels(APPLE), ids=lambda level: level.name)
def test_a_library_for_apple_silicon_links_against_its_torch(builder, level, apples_torch):
    folder, exported = apples_torch
    recipe = cpp.recipe(builder, level, cpp.Cpp.cross(APPLE, folder))
    listed = run(program("llvm-nm"), "-m", recipe.build_into(cache.cache_root())).stdout
    assert re.search(r"\) external _opdeck_register$", listed, re.MULTILINE)
    imports = re.findall(r"\(undefined\) .*external (\S+) \((.+)\)", listed)
    assert {source for _, source in imports} == {"from libtorch_cpu", "from libSystem"}
    torchs = {name for name, source in imports if source == "from libtorch_cpu"}
    assert torchs <= exported
    assert all(name.startswith(("_aoti_torch_", "_torch_")) for name in torchs)
