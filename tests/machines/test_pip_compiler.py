"""The `compiler` extra where there is no other compiler. It runs on Linux and on Windows."""

import sys

import pytest
import torch
from op_builder.conftest import Workshop
from support import run

from opdeck.op_builder import KernelFallbackWarning
from opdeck.op_builder.selection import dispatch

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it compares with g++")


@linux_only
def test_every_op_with_no_writable_home(tmp_path, pytestconfig):
    script = pytestconfig.rootpath / "tests/machines/native_outcomes.py"
    expected = run(sys.executable, script, CXX="g++").stdout
    assert "ArgumentError" in expected
    (home := tmp_path / "a file, since permissions do not bind root").touch()
    unset = dict.fromkeys(("CXX", "OPDECK_CACHE_DIR", "XDG_CACHE_HOME", "ZIG_GLOBAL_CACHE_DIR"))
    assert run(sys.executable, script, PATH=tmp_path, HOME=home, **unset).stdout == expected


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
