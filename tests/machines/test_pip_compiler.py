"""The `compiler` extra where there is no other compiler.

Only Linux runs this: Wine lacks the file locks that Windows' zig takes.
"""

import sys

import pytest
import torch
from op_builder.conftest import Workshop
from support import run, run_python

from opdeck.op_builder import KernelFallbackWarning
from opdeck.op_builder.build.cxx import find_zig
from opdeck.op_builder.build.systems import HOST
from opdeck.op_builder.selection import dispatch


def test_every_op_with_no_writable_home(tmp_path, pytestconfig):
    script = pytestconfig.rootpath / "tests/machines/native_outcomes.py"
    expected = run(sys.executable, script, CXX="g++").stdout
    assert "ArgumentError" in expected
    (home := tmp_path / "a file, since permissions do not bind root").touch()
    unset = dict.fromkeys(("CXX", "OPDECK_CACHE_DIR", "XDG_CACHE_HOME", "ZIG_GLOBAL_CACHE_DIR"))
    assert run(sys.executable, script, PATH=tmp_path, HOME=home, **unset).stdout == expected


def test_running_out_of_memory_beside_the_systems_cpp_runtime(tmp_path):
    (source := tmp_path / "allocate.cpp").write_text("""
        #include <new>
        char* volatile kept;
        extern "C" int is_refused() {
          try { kept = new char[1ull << 60]; } catch (const std::bad_alloc&) { return 1; }
          return 0;
        }
    """)
    find_zig(HOST).run(["-O2", "-shared", "-fPIC", source, "-o", tmp_path / "allocate.so"])
    code = """
        import ctypes, sys
        ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
        assert ctypes.CDLL(sys.argv[1]).is_refused()
    """
    run_python(code, tmp_path / "allocate.so")


def test_an_outside_op_is_built_and_follows_its_headers(tmp_path, monkeypatch):
    shop = Workshop(tmp_path / "Zoë's ops", store=None)
    monkeypatch.syspath_prepend(shop.root)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    # Only the compiler can tell that this header is read.
    shop.write("factor.h", '#define HEADER "the factor.h"\n#include HEADER')
    shop.write("the factor.h", "constexpr float kFactor = 2;")
    op = shop.builder().load()
    assert op.kernel.name == "cpp" and op.scale(torch.ones(2)).tolist() == [2, 2]
    shop.write("the factor.h", "constexpr float kFactor = 3;")
    with pytest.warns(KernelFallbackWarning, match="disagrees with the reference"):
        assert shop.builder().kernel().name == "reference"
    dispatch.reset_kernels()
