"""Checks that the installed opdeck is a whole prebuilt wheel. It runs on the wheel's own system."""

import sys
import tempfile

from machines.distributions import assert_all, verified_ops

from opdeck.op_builder import all_ops
from opdeck.op_builder.build import cache, cpp
from opdeck.op_builder.build.isa import all_levels, runnable_levels
from opdeck.op_builder.build.recipe import PREBUILT
from opdeck.op_builder.build.systems import HOST


def assert_every_library_is_intact():
    """The levels that this processor does not run count too."""
    for op in all_ops().values():
        for level in all_levels():
            folder = op.folder / PREBUILT / cpp.recipe(op, level).folder_name
            assert cache.find(folder, suffix=HOST.library_suffix), f"{folder} has no library"


def assert_every_level_is_right():
    for level in runnable_levels():
        with tempfile.TemporaryDirectory() as empty:
            settings = {"OPDECK_CACHE_DIR": empty, "OPDECK_CPU_ISA": level.name}
            ops = verified_ops(sys.executable, cwd=empty, **settings)
        assert_all(ops, all_ops(), "cpp", f"prebuilt for {level.name}")
        print(f"{len(ops)} ops are right at {level.name}", flush=True)


if __name__ == "__main__":
    assert_every_library_is_intact()
    assert_every_level_is_right()
