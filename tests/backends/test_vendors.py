"""The vendors' backends without their hardware.

CUDA, XPU and MPS run against mocks that have the real torch modules' names and signatures. HPU
runs against a fake habana_frameworks.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import inspect
import os
import re
import runpy
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch._dynamo  # the profiler imports it, which fails while torch.cuda is a mock

import opdeck
from opdeck.accelerator import (
    CAPABILITIES,
    Accelerator,
    BackendUnavailableError,
    DeviceProperties,
    UnsupportedError,
    backend_report,
    distributed,
    ranges,
    selection,
)
from opdeck.backends._common import gpu_check, graph_capture
from opdeck.backends.cuda import CUDAAccelerator
from opdeck.backends.hpu import HPUAccelerator
from opdeck.backends.mps import MPSAccelerator
from opdeck.backends.xpu import XPUAccelerator, ipex

STATS = {
    f"{kind}_bytes.all.{moment}": size
    for kind, moment, size in [
        ("allocated", "current", 1),
        ("allocated", "peak", 2),
        ("reserved", "current", 3),
        ("reserved", "peak", 4),
    ]
}
RESULTS = {
    "device_count": 1,
    "current_device": 0,
    "is_current_stream_capturing": False,
    "get_arch_list": ["sm_75", "sm_90a", "compute_90"],
    "memory_stats": STATS,
    "mem_get_info": (60, 100),
    "get_device_capability": (9, 0),
    "current_allocated_memory": 1,
    "driver_allocated_memory": 3,
    "recommended_max_memory": 100,
    "get_device_properties": SimpleNamespace(
        total_memory=100, has_fp16=True, has_fp64=False, driver_version="1.6", gpu_subslice_count=32
    ),
}
RETURNS_NOTHING = ("set_", "reset_", "manual_seed", "range_", "replay_", "record_", "mark_")
RETURNS_NOTHING += ("select_rank_device",)
RETURNS_NOTHING += ("synchronize", "empty_cache", "lazy_call")


def strict_class(real):
    """Autospec does not check the constructor of a class that is written partly in C."""

    constructor = real.__new__ if inspect.isfunction(real.__new__) else real.__init__

    @functools.wraps(constructor)
    def construct(cls, *args, **kwargs):
        inspect.signature(constructor).bind(cls, *args, **kwargs)
        return mock.create_autospec(real, instance=True)

    return type(real.__name__, (), {"__new__": construct})


def mock_vendor(monkeypatch, name):
    real = getattr(torch, name)
    module = mock.create_autospec(real)
    for function, result in RESULTS.items():
        if hasattr(real, function):
            getattr(module, function).return_value = result
    for member in ("Stream", "Event", f"{name.upper()}Graph"):
        if hasattr(real, member):
            setattr(module, member, strict_class(getattr(real, member)))
    if hasattr(real, "default_generators"):
        module.default_generators = (torch.Generator(),)
    monkeypatch.setattr(torch, name, module)
    return module


class HostTorch:
    """For a capture's scratch tensor."""

    __version__ = torch.__version__

    def empty(self, size, device):
        return torch.empty(size)


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(graph_capture, "torch", HostTorch())
    return mock_vendor(monkeypatch, "cuda")


@pytest.fixture
def xpu(monkeypatch):
    return mock_vendor(monkeypatch, "xpu")


@pytest.fixture
def mps(monkeypatch):
    monkeypatch.setattr(torch.backends, "mps", mock.create_autospec(torch.backends.mps))
    return mock_vendor(monkeypatch, "mps")


@pytest.fixture
def habana(monkeypatch):
    def install(lazy):
        build = runpy.run_path(Path(__file__).with_name("fake_habana.py"))["build"]
        modules, calls = build(lazy)
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        return calls

    return install


def refused_members(accelerator):
    """Call every member that reaches the vendor, and return those that are unsupported."""
    arguments = {
        "seed": 1,
        "new_state": torch.get_rng_state(),
        "new_states": [torch.get_rng_state()],
        "stream": accelerator.Stream(),
        "callback": lambda: None,
        "msg": "range",
        "local_rank": 0,
        "tensor": mock.create_autospec(torch.Tensor, instance=True),
        "graph": mock.MagicMock(spec=["replay", "capture_begin", "capture_end"]),
    }
    no_vendor = {"build_extension", "create_op_builder", "get_op_builder", "set_compile_backend"}
    no_vendor |= {"set_visible_devices_envs", "supports", "require", "has_capability", "pin_memory"}
    no_vendor |= {"join_process_group"}
    refused = set()
    for name, member in reversed(inspect.getmembers(Accelerator)):  # range_push before range_pop
        if name.startswith("_") or name in no_vendor or not inspect.isfunction(member):
            continue
        parameters = inspect.signature(member).parameters
        given = {key: value for key, value in arguments.items() if key in parameters}
        indices = [{"device_index": 0}] * ("device_index" in parameters)
        if "device" in parameters:
            indices += [{"device": f"{accelerator.name}:0"}]
        for index in [*indices, {}]:
            try:
                result = getattr(accelerator, name)(**given, **index)
                if isinstance(result, contextlib.AbstractContextManager):
                    with result:
                        pass
                assert result is not None or name.startswith(RETURNS_NOTHING), name
            except UnsupportedError:
                refused.add(name)
    side = accelerator.Stream(device=0, priority=-1)
    event = accelerator.Event(enable_timing=True, blocking=True, interprocess=False, external=False)
    event.record(stream=side), event.wait(stream=side), event.query(), event.synchronize()
    event.elapsed_time(end_event=event), side.wait_stream(stream=side)
    side.wait_event(event=side.record_event(event=None))
    assert type(accelerator.get_device_properties()) is DeviceProperties
    assert accelerator.HalfTensor.device.type == accelerator.name and accelerator.probe()
    return refused


def lacking(accelerator):
    return {capability for capability in CAPABILITIES if not accelerator.supports(capability)}


def figures(accelerator):
    return (
        accelerator.memory_allocated(),
        accelerator.total_memory(),
        accelerator.available_memory(),
    )


def test_cuda(cuda):
    accelerator = CUDAAccelerator()
    assert refused_members(accelerator) == lacking(accelerator) == set()
    assert figures(accelerator) == (1, 100, 60) and accelerator.max_memory_cached() == 4
    assert accelerator.op_target().technologies == ("cuda", "triton", "reference")
    assert accelerator.communication_backend_name() == "nccl"
    assert cuda.nvtx.range_push.call_args_list == [mock.call("range")] * 2  # pushed, and as a block
    cuda.get_device_capability.return_value = (7, 5)
    assert not accelerator.is_triton_supported()
    with pytest.raises(ValueError, match="no cuda:1: 1 visible"):
        accelerator.set_device(1)
    with mock.patch("torch.empty_like") as empty:
        accelerator.pin_memory(torch.ones(2))
    assert empty.call_args.kwargs["pin_memory"]


def test_torchs_keywords_reach_the_device_that_they_name(cuda):
    accelerator, cuda.device_count.return_value = CUDAAccelerator(), 4
    for name in ("synchronize", "set_device", "current_stream", "get_rng_state", "mem_get_info"):
        getattr(accelerator, name)(device=torch.device("cuda", 2))
        getattr(cuda, name).assert_called_with(2)
    assert accelerator.max_memory_allocated(device="cuda:3") == 2
    cuda.memory_stats.assert_called_with(3)
    cuda.is_bf16_supported.side_effect = lambda including_emulation: including_emulation  # a T4
    assert accelerator.is_bf16_supported(including_emulation=True)
    assert not accelerator.is_bf16_supported()
    assert accelerator.Event is cuda.Event


def test_properties_have_cudas_own_names():
    stub = Path(torch.__file__).with_name("_C") / "__init__.pyi"
    declared = re.search(r"class _CudaDeviceProperties:\n(.*?)\n\n", stub.read_text(), re.DOTALL)[1]
    ours = {field.name for field in dataclasses.fields(DeviceProperties)} - {"vendor_properties"}
    undeclared = {name for name in ours if f" {name}:" not in declared}
    assert undeclared <= {"regs_per_multiprocessor"}  # which the stub leaves out


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"is_available.return_value": False}, "a GPU is present, but .* cannot use it"),
        ({"get_device_capability.return_value": (6, 1)}, "cuda:0 is sm_61, .* no code .*sm_75"),
        ({"get_device_capability.side_effect": RuntimeError("driver too old")}, "driver too old"),
    ],
)
def test_a_gpu_that_is_counted_but_unusable_gives_way_to_the_cpu(cuda, monkeypatch, fault, reason):
    cuda.configure_mock(**fault, **{"is_initialized.return_value": False})
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(selection, "_choice", None)
    monkeypatch.setattr(selection, "_failures", {})
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    with pytest.warns(RuntimeWarning, match=reason):
        assert opdeck.get_accelerator().name == "cpu"
    assert re.search(reason, backend_report()["cuda"].reason)


OLD_WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90"]
AMD_WHEEL = ["gfx90a:xnack-", "gfx942", "gfx1030", "gfx1100"]


def install_cards(cuda, monkeypatch, built, *cards):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "6.4" if isinstance(cards[0], str) else None)
    monkeypatch.setattr(gpu_check, "_passed", set())
    cuda.get_arch_list.return_value, cuda.device_count.return_value = built, len(cards)
    cuda.get_device_capability.side_effect = lambda index=0: cards[index]
    cuda.get_device_properties.side_effect = lambda i=0: SimpleNamespace(gcnArchName=cards[i])


@pytest.mark.parametrize(
    ("built", "card", "override", "runs"),
    [
        (OLD_WHEEL, (12, 0), "", False),
        (OLD_WHEEL, (8, 9), "", True),
        (["sm_86", "sm_90"], (8, 0), "", False),
        ([*OLD_WHEEL, "compute_90"], (12, 0), "", True),
        (["sm_90a", "compute_90a"], (12, 0), "", False),
        (["sm_100f", "compute_100f"], (10, 3), "", True),
        (["sm_100f", "compute_100f"], (12, 0), "", False),
        (AMD_WHEEL, "gfx90a:sramecc+:xnack-", "", True),
        (AMD_WHEEL, "gfx1031", "", False),
        (AMD_WHEEL, "gfx1031", "10.3.0", True),
        (AMD_WHEEL, "gfx90c", "9.0.10", True),
        (AMD_WHEEL, "gfx1151", "11.5.1", False),
        (["gfx11-generic"], "gfx1151", "", True),
        (["gfx10-3-generic"], "gfx1031", "", True),
        (["gfx10-3-generic"], "gfx1010", "", False),
        ([], "gfx1031", "", True),
    ],
)
def test_a_card_needs_code_in_torch(cuda, monkeypatch, built, card, override, runs):
    install_cards(cuda, monkeypatch, built, card)
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", override)
    refusal = pytest.raises(BackendUnavailableError, match="has no code")
    with contextlib.nullcontext() if runs else refusal:
        assert CUDAAccelerator.probe().startswith("1 device")


@pytest.mark.parametrize("has_fork", [True, False])
def test_a_mixed_set_of_cards(cuda, monkeypatch, has_fork):
    cuda.is_initialized.return_value = False
    if not has_fork:
        monkeypatch.delattr(os, "fork", raising=False)
    install_cards(cuda, monkeypatch, AMD_WHEEL, "gfx1036", "gfx1100")
    with pytest.raises(BackendUnavailableError, match=r"run on cuda:1: hide .* HIP_VISIBLE"):
        CUDAAccelerator.probe()
    install_cards(cuda, monkeypatch, AMD_WHEEL, "gfx1100", "gfx1036")
    assert CUDAAccelerator.probe().startswith("2 devices")
    with pytest.raises(BackendUnavailableError, match="cuda:1 is gfx1036"):
        CUDAAccelerator().set_device(1)
    assert not cuda.set_device.called


def test_a_capture_ignores_other_threads_and_has_its_own_stream(cuda):
    accelerator, graph = CUDAAccelerator(), cuda.CUDAGraph()
    for _ in range(2):
        with accelerator.capture_to_graph(graph):
            pass
    pool = cuda.graph_pool_handle.return_value
    graph.capture_begin.assert_called_with(pool=pool, capture_error_mode="thread_local")
    (stream,) = {call.args[0] for call in cuda.stream.call_args_list}
    assert stream is not None
    with accelerator.capture_to_graph(graph, "pool", "stream"):
        cuda.stream.assert_called_with("stream")
    assert graph.capture_begin.call_args.kwargs["pool"] == "pool"


def test_no_two_graphs_share_a_workspace_that_dies_with_either(cuda, monkeypatch):
    """As in torch, a stream's first product allocates one, and a graph's `reset` frees it."""
    accelerator, workspaces, used = CUDAAccelerator(), {}, []
    graph = mock.Mock(reset=workspaces.clear)
    monkeypatch.setattr(accelerator, "create_graph", lambda: graph)
    for _ in range(2):
        with accelerator.capture_to_graph(graph):
            used.append(workspaces.setdefault(cuda.stream.call_args.args[0], object()))
    assert used[0] is not used[1]


@pytest.mark.parametrize(("version", "is_copied"), [("2.11.0", True), ("2.13.0+cu130", False)])
def test_the_generator_is_copied_only_where_a_capture_holds_it(
    cuda, monkeypatch, version, is_copied
):
    accelerator, generator = CUDAAccelerator(), mock.Mock()
    cuda.default_generators = (generator,)
    monkeypatch.setattr(HostTorch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(graph_capture.this_thread, "may_draw", False)
    with accelerator.capture_to_graph(accelerator.create_graph()):
        assert generator.graphsafe_set_state.called == is_copied


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_a_capture_that_cannot_end_gives_back_its_stream_pool_and_generator(monkeypatch, name):
    module, calls = mock_vendor(monkeypatch, name), mock.Mock()
    accelerator = {"cuda": CUDAAccelerator, "xpu": XPUAccelerator}[name]()
    graph, second = accelerator.create_graph(), accelerator.create_graph()
    monkeypatch.setattr(accelerator, "create_graph", lambda: second)
    monkeypatch.setattr(accelerator, "device", lambda: "cpu")
    for function in ("endAllocateToPool", "releasePool"):
        stand_in = getattr(calls, function)
        monkeypatch.setattr(torch._C, f"_{name}_{function}", stand_in, raising=False)
    module.stream.return_value = context = mock.MagicMock(**{"__exit__.return_value": False})
    graph.capture_end.side_effect = RuntimeError("a previous error during capture")
    with pytest.raises(RuntimeError, match="the cause"), accelerator.capture_to_graph(graph, "p"):
        second.capture_end.reset_mock()
        raise RuntimeError("the cause")
    assert calls.mock_calls == [mock.call.endAllocateToPool(0, "p"), mock.call.releasePool(0, "p")]
    assert context.__exit__.called and second.capture_end.called and graph.reset.called


def test_trying_a_gpu_leaves_its_driver_unstarted(cuda):
    cuda.is_initialized.return_value = False
    assert CUDAAccelerator.probe().startswith("1 device")
    assert not cuda.is_available.called and not cuda.get_device_capability.called


def test_gloo_stands_beside_nccl_and_an_existing_group_still_gets_its_device(cuda, monkeypatch):
    cuda.device_count.return_value = 4
    monkeypatch.setattr(distributed, "get_accelerator", CUDAAccelerator)
    monkeypatch.setattr(distributed.atexit, "register", lambda *args: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", join := mock.Mock())
    place = {"WORLD_SIZE": 4, "RANK": 2, "LOCAL_RANK": 2, "MASTER_ADDR": "::1", "MASTER_PORT": 1}
    for name, value in place.items():
        monkeypatch.setenv(name, str(value))
    for exists in (False, True):
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda exists=exists: exists)
        opdeck.init_distributed()
    cuda.current_device.return_value = 3  # the program's own choice
    opdeck.init_distributed()
    join.assert_called_once_with("cpu:gloo,cuda:nccl", rank=2, world_size=4, init_method="env://")
    assert cuda.set_device.call_args_list == [mock.call(2)] * 2


def test_a_range_costs_no_record_unless_a_profiler_is_on(cuda, monkeypatch):
    accelerator = CUDAAccelerator()
    with torch.profiler.profile() as profile:
        accelerator.range_push("seen"), accelerator.range_pop()
    assert "seen" in {event.name for event in profile.events()}
    monkeypatch.setattr(ranges, "record_function", None)
    accelerator.range_push("unseen"), accelerator.range_pop()


def test_rocm(cuda, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    cuda.get_arch_list.return_value = AMD_WHEEL
    cuda.get_device_properties.return_value = SimpleNamespace(total_memory=1, gcnArchName="gfx942")
    accelerator, env = CUDAAccelerator(), {"ROCR_VISIBLE_DEVICES": "4,5,6,7"}
    assert refused_members(accelerator) == set()
    assert accelerator.op_target().technologies == ("triton", "reference")
    assert "ROCm 6.4" in accelerator.probe() and "ROCm 6.4" in accelerator.fingerprint()
    accelerator.set_visible_devices_envs(env, [2, 3])
    assert (env["HIP_VISIBLE_DEVICES"], env["ROCR_VISIBLE_DEVICES"]) == ("2,3", "4,5,6,7")


def test_xpu(xpu):
    accelerator = XPUAccelerator()
    assert refused_members(accelerator) == set() and lacking(accelerator) == {"fp64"}
    assert figures(accelerator) == (1, 100, 60)
    assert accelerator.communication_backend_name() == "xccl"
    found = accelerator.get_device_properties()
    assert (found.multi_processor_count, found.major, found.driver_version) == (32, 0, "1.6")
    assert accelerator.visible_devices_envs() == ["ZE_AFFINITY_MASK"]
    here = threading.current_thread()
    xpu.current_stream.side_effect = lambda index: threading.current_thread() is here
    assert accelerator.current_stream(0) != accelerator.default_stream(0)


@pytest.mark.parametrize(
    ("version", "source", "state"),
    [
        (torch.__version__, "", "is in use"),
        (torch.__version__, "raise SystemExit(127)", "failed to import (SystemExit: 127)"),
        ("2.1.40+xpu", "raise AttributeError", "is left unimported: it needs torch 2.1,"),
    ],
)
def test_ipex_is_imported_only_beside_its_own_torch(
    xpu, tmp_path, monkeypatch, version, source, state
):
    info = tmp_path / "intel_extension_for_pytorch-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: intel_extension_for_pytorch\nVersion: {version}\n")
    (tmp_path / "intel_extension_for_pytorch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ipex, "_import_failure", None)
    assert importlib.metadata.version("intel-extension-for-pytorch") == version
    accelerator = XPUAccelerator()
    reason = accelerator.probe()
    assert accelerator.ipex is sys.modules.pop("intel_extension_for_pytorch", None)
    assert state in reason and (accelerator.ipex is not None) == (state == "is in use")


GRAPHS = {"create_graph", "capture_to_graph", "replay_graph", "graph_pool_handle"}


def test_mps(mps):
    accelerator = MPSAccelerator()
    peaks = {"max_memory_allocated", "max_memory_reserved", "max_memory_cached"}
    resets = {"reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"}
    assert refused_members(accelerator) == GRAPHS | peaks | resets
    assert set(CAPABILITIES) - lacking(accelerator) == {
        "bf16",
        "empty_cache",
        "fp16",
        "memory_stats",
    }
    assert figures(accelerator) == (1, 100, 97)
    mps.synchronize.reset_mock()
    accelerator.Stream().synchronize()
    mps.synchronize.assert_called_once_with()
    event = accelerator.Stream().record_event()
    accelerator.current_stream().wait_event(event)
    assert not event._event.synchronize.called  # the queue is in order, so the host goes on


@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
def test_hpu(habana, lazy):
    calls = habana(lazy)
    accelerator = HPUAccelerator()
    assert accelerator.probe() == f"8 devices, {'lazy' if lazy else 'eager'} mode"
    accelerator.set_device(3)
    assert calls == ["set_device 3"]  # before anything takes a card
    accelerator.mark_step()
    assert ("mark_step" in calls) == lazy
    assert refused_members(accelerator) == {"empty_cache", "graph_pool_handle"} | (
        set() if lazy else GRAPHS
    )
    assert figures(accelerator) == (10, 100, 90) and accelerator.max_memory_allocated() == 30
    assert accelerator.communication_backend_name() == "hccl"
    assert accelerator.get_compile_backend() == "hpu_backend"
    assert accelerator.visible_devices_envs() == ["HABANA_VISIBLE_MODULES"]
    if lazy:
        graph = accelerator.create_graph()
        with accelerator.capture_to_graph(graph):
            assert accelerator.is_current_stream_capturing()
        with (
            pytest.raises(UnsupportedError, match="graph_pools"),
            accelerator.capture_to_graph(graph, pool=1),
        ):
            pass


def test_what_zero_calls_everywhere_works_on_hpu_and_mps(habana, mps, monkeypatch):
    from opdeck.integrations.deepspeed import accelerator as adapter

    habana(True)
    for ours, peak in ((HPUAccelerator(), 30), (MPSAccelerator(), 1)):
        monkeypatch.setattr(adapter, "get_accelerator", lambda ours=ours: ours)
        served = adapter.OpdeckAccelerator()
        served.empty_cache(), served.reset_peak_memory_stats()
        assert served.max_memory_allocated() == peak
        assert served.is_synchronized_device() == (ours.name == "mps")  # so no record_stream


def test_hpu_answers_as_deepspeeds_own(habana):
    from deepspeed.accelerator.hpu_accelerator import HPU_Accelerator

    habana(True)
    ours, theirs = HPUAccelerator(), object.__new__(HPU_Accelerator)
    for name in ("resolves_data_dependency", "handles_memory_backpressure", "device_name"):
        assert getattr(ours, name)() == getattr(theirs, name)()
    assert ours.device_name(2) == theirs.device_name(2)


@pytest.mark.parametrize("answer", [True, False])
@pytest.mark.parametrize(
    "backend", [CUDAAccelerator, HPUAccelerator, MPSAccelerator, XPUAccelerator]
)
def test_a_subclass_can_fix_any_capability(backend, answer, cuda, mps, xpu, habana):
    habana(lazy=False)

    class Fixed(backend):
        capabilities = dict.fromkeys(CAPABILITIES, answer)

    assert {Fixed().supports(name) for name in CAPABILITIES} == {answer}
