import importlib
import sys
import textwrap
import threading
import time
import types
import warnings

import pytest
import torch
from support import run_python

import opdeck
from opdeck._utils.patching import Need
from opdeck.accelerator import (
    BackendUnavailableError,
    TorchAccelerator,
    backend_report,
    get_accelerator,
    selection,
    set_accelerator,
)
from opdeck.backends.cpu import CPUAccelerator
from opdeck.op_builder.selection import dispatch

PLUGIN = """
from opdeck.backends.cpu import CPUAccelerator

class Backend(CPUAccelerator):
    name = "vendor"
    priority = 99
"""


@pytest.fixture(autouse=True)
def nothing_chosen(monkeypatch):
    monkeypatch.setattr(selection, "_choice", None)
    monkeypatch.setattr(selection, "_failures", {})
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    for vendor in (torch.cuda, torch.xpu, torch.mps):
        monkeypatch.setattr(vendor, "device_count", lambda: 0)
    # A GPU that a test counts is usable. test_vendors.py has those that are not.
    monkeypatch.setattr("opdeck.backends.cuda.check_gpu", lambda module, check: None)
    yield
    dispatch.reset_kernels()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a distribution with one `opdeck.backends` entry point on the path."""

    def install(source, entry="vendor = vendor_plugin:Backend"):
        info = tmp_path / "vendor_plugin-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: vendor-plugin\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[opdeck.backends]\n{entry}\n")
        (tmp_path / "vendor_plugin.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("vendor_plugin", None)


@pytest.mark.parametrize("value", ["cpu", "CPU", " cpu ", '"cpu"', "'cpu'", "cpu\r", '"cpu"\r'])
def test_the_variable_is_read_generously(monkeypatch, value):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("DS_ACCELERATOR", value)
    assert get_accelerator().name == "cpu"
    assert backend_report()["cuda"][:2] == (True, False)
    assert "cpu was chosen by DS_ACCELERATOR" in backend_report()["cuda"].reason


@pytest.mark.parametrize("value", ["", " ", '""', "\r"])
def test_an_empty_variable_means_detect(monkeypatch, value):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("DS_ACCELERATOR", value)
    assert get_accelerator().name == "cuda"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("gpu", "no such backend"),
        ("cuda:0", "no device index"),
        ("cdua", "did you mean cuda"),
        ("cuda", "without CUDA|sees no device"),
        ("hpu", "habana_frameworks is not installed"),
    ],
)
def test_a_bad_choice_fails_with_its_cause_and_the_choices(monkeypatch, value, cause):
    monkeypatch.setenv("DS_ACCELERATOR", value)
    for _ in range(2):
        with pytest.raises(BackendUnavailableError, match=cause) as raised:
            get_accelerator()
    assert repr(value) in str(raised.value)
    assert "cpu, cuda, hpu, mps, sim, xla, xpu" in str(raised.value)
    assert not any(status.chosen for status in backend_report().values())


def test_an_empty_xpu_stack_beside_a_working_cuda(monkeypatch):
    def no_xpu():
        warnings.warn("XPU device count is zero!", stacklevel=1)
        return 0

    monkeypatch.setattr(torch.version, "xpu", "20250301")
    monkeypatch.setattr(torch.xpu, "device_count", no_xpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("this breaks fork"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert get_accelerator().name == "cuda"
        assert backend_report()["xpu"].reason.endswith("no device; XPU device count is zero!")


def test_the_report_explains_every_backend():
    report = backend_report()
    assert set(report) >= {"cpu", "cuda", "hpu", "mps", "sim", "xpu"}
    assert [name for name, status in report.items() if status.chosen] == ["cpu"]
    assert all(status.reason for status in report.values())
    assert not report["cuda"].available
    assert "only when asked for" in report["sim"].reason


def test_set_accelerator_comes_before_the_variable(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "nonsense")
    mine = CPUAccelerator()
    set_accelerator(mine)
    for bad, error in [(object(), TypeError), (CPUAccelerator, TypeError), ("tpu", RuntimeError)]:
        with pytest.raises(error):
            set_accelerator(bad)
    assert get_accelerator() is mine
    set_accelerator("cpu")
    assert get_accelerator() is not mine


def test_only_backends_are_listed():
    assert set(backend_report()) >= {"cpu", "sim"} and "_common" not in backend_report()


@pytest.mark.parametrize(("device_type", "needs"), [("cpu", []), ("acme", [Need.ADDED_DEVICE])])
def test_only_an_added_device_type_asks_for_patches(monkeypatch, device_type, needs):
    monkeypatch.setattr(selection, "install_patches", (asked := []).append)
    set_accelerator(type("Backend", (CPUAccelerator,), {"device_type": device_type})())
    assert asked == needs


def test_a_backend_without_a_name_is_refused():
    with pytest.raises(BackendUnavailableError, match="must set name and device_type"):
        set_accelerator(TorchAccelerator())


def test_a_change_of_accelerator_changes_the_kernels(monkeypatch):
    x = torch.randn(2, 8)
    expected = torch.nn.functional.layer_norm(x, (8,))
    monkeypatch.setenv("OPDECK_KERNELS", "auto")
    calls = []

    def norm(*args):
        calls.append(args)
        return importlib.import_module("opdeck.ops.norm.reference").norm(*args)

    class Counting(CPUAccelerator):
        name, technologies, kernels = "counting", ("reference",), {"norm": {"norm": norm}}

    opdeck.ops.layer_norm(x)
    set_accelerator(Counting())
    torch.testing.assert_close(opdeck.ops.layer_norm(x), expected)
    assert calls[-1][0] is x
    calls.clear()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    set_accelerator("cuda")  # a CPU tensor works whatever was chosen
    torch.testing.assert_close(opdeck.ops.layer_norm(x), expected)
    assert not calls
    assert dispatch.target_for("cpu").technologies == ("cpp", "reference")
    assert dispatch.target_for("meta").technologies == ("reference",)


def test_a_plugin_takes_part_in_detection(install):
    install(PLUGIN)
    assert get_accelerator().name == "vendor"


def test_a_plugin_is_not_imported_when_another_backend_is_named(install, monkeypatch):
    install(PLUGIN)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    assert get_accelerator().name == "cpu" and "vendor_plugin" not in sys.modules


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("raise BaseException('odd')", "BaseException: odd"),
        ("import missing_sdk", "No module named 'missing_sdk'"),
        ("def (", "SyntaxError"),
        ("Backend = 3", "not an Accelerator subclass"),
        ("import opdeck; opdeck.get_accelerator()", "while a backend loaded"),
        (PLUGIN + "    interface_version = 2", "interface version 2"),
        (PLUGIN + "    name = 'other'", "has the name 'other'"),
        (PLUGIN + "    priority = 'high'", "priority"),
        (PLUGIN + "    probe = classmethod(lambda cls: 1 / 0)", "ZeroDivisionError"),
        (PLUGIN + "    def __init__(self): raise OSError('no driver')", "no driver"),
        (PLUGIN + "    def is_available(self): return False", "is_available"),
    ],
)
def test_a_broken_plugin_is_passed_over_but_cannot_be_chosen(install, monkeypatch, source, cause):
    install(source)
    monkeypatch.setenv("DS_ACCELERATOR", "vendor")
    with pytest.raises(BackendUnavailableError, match=cause):
        get_accelerator()
    monkeypatch.delenv("DS_ACCELERATOR")
    assert get_accelerator().name == "cpu"
    status = backend_report()["vendor"]
    assert not status.available and cause in status.reason


def test_a_vendors_import_that_exits_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "habana_frameworks.py").write_text("raise SystemExit('wrong torch')")
    monkeypatch.syspath_prepend(tmp_path)
    assert get_accelerator().name == "cpu"
    assert backend_report()["hpu"].reason == "SystemExit: wrong torch"


def test_a_plugin_cannot_take_a_built_in_name(install):
    install(PLUGIN.replace('"vendor"', '"cpu"'), "cpu = vendor_plugin:Backend")
    assert type(get_accelerator()) is CPUAccelerator
    assert backend_report()["cpu (vendor_plugin:Backend)"].reason == "its name is taken"


def test_damaged_entry_points_do_not_stop_detection(install):
    install(PLUGIN, "no equals sign")
    assert get_accelerator().name == "cpu"


def test_threads_all_get_one_accelerator(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: time.sleep(0.05) or 0)
    found = []
    threads = [threading.Thread(target=lambda: found.append(get_accelerator())) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(found) == 8 and len(set(map(id, found))) == 1


def test_a_device_that_only_torch_knows_is_detected(monkeypatch):
    npu = types.SimpleNamespace(device_count=lambda: 4, current_device=lambda: 2)
    monkeypatch.setattr("opdeck._utils.torch_internals.added_device_name", lambda: "npu")
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    found = get_accelerator()
    assert (found.name, found.device_count(), found.current_device()) == ("npu", 4, 2)
    assert not found.supports("graphs") and not found.supports("concurrent_streams")
    with pytest.raises(NotImplementedError, match=r"torch\.npu has no empty_cache"):
        found.empty_cache()


def test_selection_is_silent_light_and_survives_fork():
    done = run_python(
        """
        import os, signal, sys, threading
        import torch
        before, environment = set(sys.modules), dict(os.environ)
        import opdeck
        from opdeck.accelerator import selection
        chosen = opdeck.get_accelerator()
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        assert added <= {"opdeck", *sys.stdlib_module_names}, added
        assert not torch.cuda.is_initialized() and not torch.xpu.is_initialized()
        assert threading.active_count() == 1 and dict(os.environ) == environment
        assert opdeck.accelerator.backend_report()["sim"].available and not hasattr(torch, "sim")

        holder = threading.Thread(target=selection._lock.acquire)  # as if caught mid-selection
        holder.start(), holder.join()
        if os.fork() == 0:
            signal.alarm(120)
            assert opdeck.get_accelerator() is chosen
            opdeck.set_accelerator("cpu")
            os._exit(0)
        assert os.wait()[1] == 0
        """,
        DS_ACCELERATOR=None,
    )
    assert done.stdout == done.stderr == ""
