"""zig gives each library a C++ runtime of its own, which neither torch nor another library has."""

import sys

from support import ROOT, run

from opdeck.op_builder.build.cache import cache_root


def test_errors_and_graphs():
    tests = ("tests/op_builder/test_native_errors.py", "tests/graphs/test_replay.py")
    run(
        *(sys.executable, "-m", "pytest", *tests),
        cwd=ROOT,
        CXX=f'"{sys.executable}" -m ziglang c++',
        # A cache of their own, so that no library of another compiler stands in.
        OPDECK_CACHE_DIR=cache_root() / "only-zig",
        ZIG_GLOBAL_CACHE_DIR=cache_root() / "zig",
    )
