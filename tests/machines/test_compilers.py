"""Both compilers build every op for every level, and each level that runs here is right."""

import pytest
from machines.hosted import cpu_operators, program

from opdeck.op_builder import all_ops, check_kernel
from opdeck.op_builder.build import cache, cpp
from opdeck.op_builder.build.isa import all_levels, runnable_levels

OPS = all_ops()


@pytest.mark.parametrize("builder", OPS.values(), ids=OPS)
@pytest.mark.parametrize("level", all_levels(), ids=lambda level: level.name)
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_samples(builder, level, compiler, monkeypatch):
    monkeypatch.setenv("CXX", program(compiler))
    recipe = cpp.recipe(builder, level)
    library = recipe.build_into(cache.cache_root())
    if level not in runnable_levels():
        pytest.skip(f"it compiles, but this processor does not run {level.name}")
    kernel = recipe.open(library)  # loading by recipe could take another compiler's library
    assert set(kernel.functions) == set(cpu_operators(builder))
    assert check_kernel(builder, kernel) > 0
