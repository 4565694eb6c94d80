"""A device whose module has next to nothing is served through torch.accelerator."""

from pathlib import Path

import pytest
import torch
from support import run, run_python

from opdeck.op_builder.build.toolchain import torch_include_dirs, torch_library_dirs

LOAD = """
import ctypes, sys, torch

library = ctypes.CDLL(sys.argv[1])
"""

REGISTER = """
import types
import pytest, torch, opdeck
from opdeck.accelerator import UnsupportedError

torch.utils.rename_privateuse1_backend("bare")
module = types.ModuleType("bare")
module.device_count = lambda: 2
torch._register_device_module("bare", module)
acc = opdeck.get_accelerator()
assert acc.name == "bare"
"""

WITHOUT_AN_ALLOCATOR = """
with acc.use_device(device="bare:1"):
    assert acc.current_device() == torch.accelerator.current_device_index() == 1
assert acc.current_device() == 0
acc.synchronize(device=torch.device("bare", 1))
assert library.synchronized_device() == 1

assert acc.supports("concurrent_streams")
side = acc.Stream(device="bare:0", priority=0)
with acc.stream(side), acc.stream(None):
    assert acc.current_stream(device=0) == side != acc.default_stream()
assert acc.current_stream() == acc.default_stream()
event = acc.Event(enable_timing=False, external=False)
event.record(stream=side)
assert event.query() and type(event) is torch.Event and isinstance(event, acc.Event)

assert not any(map(acc.supports, ("memory_stats", "peak_memory", "empty_cache", "pinned_memory")))
with pytest.raises(UnsupportedError):
    acc.memory_allocated()
"""

WITH_AN_ALLOCATOR = """
library.add_allocator()
assert all(map(acc.supports, ("memory_stats", "peak_memory", "empty_cache")))
assert (acc.memory_allocated(), acc.memory_allocated(device="bare:1")) == (10, 11)
assert acc.mem_get_info(device=1) == (51, 101)
properties = acc.get_device_properties()
assert (properties.name, properties.total_memory, properties.major) == ("bare", 100, 0)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not hasattr(torch.accelerator, "get_memory_info"):
        pytest.skip("the device is written to a later torch's interfaces")
    built = tmp_path_factory.mktemp("device") / "bare.so"
    folders = [f"-I{path}" for path in torch_include_dirs()]
    folders += [f"-L{path}" for path in torch_library_dirs()]
    source = Path(__file__).with_name("bare_device.cpp")
    run("c++", "-std=c++20", "-shared", "-fPIC", *folders, source, "-lc10", "-o", built)
    return built


@pytest.mark.parametrize("checks", [WITHOUT_AN_ALLOCATOR, WITH_AN_ALLOCATOR], ids=["no", "yes"])
def test_it_has_what_its_native_side_implements(library, checks):
    run_python(LOAD + REGISTER + checks, library, DS_ACCELERATOR="")


def test_a_lone_device_with_no_native_side_can_be_selected():
    script = REGISTER.replace("lambda: 2", "lambda: 1") + "acc.set_device(0)\n"
    script += "assert not any(map(acc.supports, ('concurrent_streams', 'pinned_memory')))"
    run_python(script, DS_ACCELERATOR="")
