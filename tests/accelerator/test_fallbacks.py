"""What a device lacks is detected at run time, and replaced by a fallback."""

import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, run, run_python

from opdeck._utils import torch_internals as internals
from opdeck.accelerator import BackendUnavailableError, TorchAccelerator, generic
from opdeck.backends.cpu import CPUAccelerator

CPU = torch.device("cpu")


@pytest.mark.skipif(internals.python_devices is None, reason="this torch cannot simulate a device")
def test_on_an_asynchronous_device():
    checks = Path(__file__).with_name("fallback_checks.py")
    options = ("--noconftest", "-p", "opdeck.testing.fixtures", "-p", "no:cacheprovider")
    run(sys.executable, "-m", "pytest", *options, checks, cwd=ROOT, DS_ACCELERATOR="sim")


@pytest.fixture
def allocate(monkeypatch):
    """Replaces the functions with which checks make a tensor, and counts their calls."""
    monkeypatch.setattr(generic, "_is_served", lambda device_type: True)
    calls, ones = [], torch.ones

    def replace(make):
        def counted(size, **options):
            calls.append(options)
            return make(ones(size, dtype=options.get("dtype")))

        monkeypatch.setattr(torch, "ones", counted)
        monkeypatch.setattr(torch, "empty", counted)
        return calls

    for check in (generic.pins_memory, generic.computes_in):
        check.cache_clear()
    yield replace
    for check in (generic.pins_memory, generic.computes_in):
        check.cache_clear()


def failing(error, dtypes=(torch.float32, torch.float64)):
    def make(tensor):
        if tensor.dtype in dtypes:
            raise error
        return tensor

    return make


@pytest.mark.parametrize(
    "make",
    [
        lambda tensor: tensor,  # it takes the option, and pins nothing
        failing(NotImplementedError()),
        failing(RuntimeError("Backend doesn't support getPinnedMemoryAllocator()")),
    ],
)
def test_a_lack_of_pinning_is_found_once(allocate, make):
    calls = allocate(make)
    assert not generic.pins_memory("young") and not generic.pins_memory("young")
    assert len(calls) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda tensor: tensor.float(),  # it takes the type, and keeps fewer bits
        failing(RuntimeError("error 161002"), [torch.float64]),
        failing(TypeError("Cannot convert to float64"), [torch.float64]),
    ],
)
def test_a_type_that_it_refuses_or_narrows_is_not_claimed(allocate, make):
    allocate(make)
    assert not generic.computes_in(CPU, torch.float64) and generic.computes_in(CPU, torch.float32)


@pytest.mark.parametrize(
    "fault",
    [
        RuntimeError("the device is lost"),
        RuntimeError("CachingHostAllocator.cpp:87: hostRegister gave error 507011"),
        torch.OutOfMemoryError("the allocator is full"),
    ],
)
def test_a_fault_is_raised_and_not_remembered(allocate, fault):
    allocate(failing(fault))
    with pytest.raises(type(fault), match=str(fault)):
        generic.pins_memory("young")
    with pytest.raises(type(fault), match=str(fault)):
        generic.computes_in(CPU, torch.float64)
    allocate(lambda tensor: tensor)
    assert generic.computes_in(CPU, torch.float64)


def test_a_cpu_stream_waits_for_those_of_torch_cpu():
    ours, torchs = CPUAccelerator().Stream(), torch.cpu.current_stream()
    assert ours.wait_stream(torchs) is ours.wait_event(torchs.record_event()) is None


def test_a_device_that_torch_lacks_is_unavailable():
    class Absent(TorchAccelerator):
        name = device_type = "absent"

    with pytest.raises(BackendUnavailableError, match="counts no absent device"):
        Absent.probe()


def test_naming_a_device_imports_its_package(tmp_path):
    (tmp_path / "torch_broken.py").write_text("raise OSError('no driver')")
    (tmp_path / "torchnova.py").write_text(
        "import sys, torch\n"
        "torch.utils.rename_privateuse1_backend('nova')\n"
        "torch._register_device_module('nova', sys.modules[__name__])\n"
    )
    code = """
        import sys, pytest, opdeck
        from opdeck.accelerator import BackendUnavailableError

        with pytest.raises(BackendUnavailableError, match="OSError: no driver"):
            opdeck.set_accelerator("broken")
        assert "torchnova" not in sys.modules
        with pytest.raises(BackendUnavailableError, match="'nova': torch counts no nova device"):
            opdeck.get_accelerator()
        sys.modules["torchnova"].device_count = lambda: 1
        assert opdeck.get_accelerator().device_type == "nova"
    """
    run_python(code, cwd=tmp_path, DS_ACCELERATOR="nova")
