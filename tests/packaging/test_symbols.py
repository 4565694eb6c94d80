"""A library outlives a torch upgrade only if it reaches torch through the stable C functions."""

import re

import pytest
from support import run

from opdeck.op_builder import all_ops
from opdeck.op_builder.build import cache, cpp
from opdeck.op_builder.build.isa import runnable_levels

OPS = all_ops()


@pytest.mark.parametrize("builder", OPS.values(), ids=OPS)
def test_a_library_imports_no_cpp_symbol_of_torch_and_none_of_python(builder):
    library = cpp.recipe(builder, runnable_levels()[0]).build_into(cache.cache_root())
    listed = run("nm", "--dynamic", "--undefined-only", library).stdout
    # The C and C++ runtimes' symbols carry a version, as in memcpy@GLIBC_2.14.
    imported = re.findall(r" U ([^@\s]+)$", listed, re.MULTILINE)
    assert "torch_library_impl" in imported
    assert [name for name in imported if not name.startswith(("aoti_torch_", "torch_"))] == []
