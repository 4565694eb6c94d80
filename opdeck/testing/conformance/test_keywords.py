"""Members with `torch.cuda`'s names take what torch's take, and properties have CUDA's fields."""

import inspect
from collections.abc import Callable

import pytest
import torch

from opdeck.accelerator import Accelerator, DeviceProperties, UnsupportedError

_SHARED = [
    name
    for name, _ in inspect.getmembers(Accelerator, inspect.isfunction)
    if not name.startswith("_") and callable(getattr(torch.cuda, name, None))
]
_ON_A_DEVICE = [
    name for name in _SHARED if "device" in inspect.signature(getattr(torch.cuda, name)).parameters
]


def _assert_takes_the_keywords_of(
    theirs: Callable[..., object], ours: Callable[..., object]
) -> None:
    parameters = inspect.signature(theirs).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
    inspect.signature(ours).bind(**dict.fromkeys(names))
    inspect.signature(ours).bind(*names)


def test_members_have_torchs_keywords(accelerator: Accelerator) -> None:
    for name in _SHARED:
        _assert_takes_the_keywords_of(getattr(torch.cuda, name), getattr(accelerator, name))
    assert accelerator.is_bf16_supported(including_emulation=False) == accelerator.supports("bf16")
    assert accelerator.is_bf16_supported(including_emulation=True) >= accelerator.supports("bf16")


@pytest.mark.parametrize("name", _ON_A_DEVICE)
def test_a_device_is_named_in_any_of_torchs_ways(accelerator: Accelerator, name: str) -> None:
    member, index = getattr(accelerator, name), accelerator.current_device()
    leading = [accelerator.get_rng_state()] if name == "set_rng_state" else []
    try:
        expected = type(member(*leading, device_index=index))
    except UnsupportedError:
        expected = UnsupportedError
    kind = accelerator.device_type
    for device in (index, kind, f"{kind}:{index}", torch.device(kind, index)):
        for args, options in (([device], {}), ([], {"device": device})):
            try:
                found = type(member(*leading, *args, **options))
            except UnsupportedError:
                found = UnsupportedError
            assert found is expected
    assert accelerator.current_device() == index
    if expected is not UnsupportedError:
        with pytest.raises(TypeError, match="not both"):
            member(*leading, index, device=index)
        with pytest.raises(ValueError, match=f"expected a {kind} device"):
            member(*leading, device="meta")


def test_streams_and_events_take_torchs_keywords(accelerator: Accelerator) -> None:
    stream = accelerator.Stream(device=accelerator.current_device_name(), priority=0)
    event = accelerator.Event(
        enable_timing=False, blocking=False, interprocess=False, external=False
    )
    event.record(stream=stream)
    event.wait(stream=accelerator.current_stream())
    event.synchronize()
    assert event.query()
    assert isinstance(event, accelerator.Event)
    assert isinstance(stream.record_event(event=None), accelerator.Event)


def test_properties_have_every_field(accelerator: Accelerator) -> None:
    properties = accelerator.get_device_properties()
    assert isinstance(properties, DeviceProperties)
    assert properties.name and accelerator.get_device_name() == accelerator.device_model()
    available, total = accelerator.mem_get_info()
    assert 0 < available <= total == properties.total_memory
    assert properties.multi_processor_count >= 0
    assert not hasattr(properties, "no_such_field")


def test_it_is_initialized_once_it_has_computed(
    accelerator: Accelerator, device: torch.device
) -> None:
    torch.ones(1, device=device).item()
    assert accelerator.is_initialized() is True


def test_a_range_closes_with_its_block(accelerator: Accelerator) -> None:
    with torch.autograd.profiler.profile() as profile:
        with pytest.raises(ZeroDivisionError), accelerator.profiler_range("failed"):
            raise ZeroDivisionError
        with accelerator.profiler_range("next"):
            pass
    parents = {event.name: event.cpu_parent for event in profile.function_events}
    assert parents["failed"] is None and parents["next"] is None


@pytest.mark.needs("graph_pools")
def test_graphs_share_a_pool(accelerator: Accelerator, device: torch.device) -> None:
    x = torch.ones(2, device=device)
    pool, graphs, results = accelerator.graph_pool_handle(), [], []
    for factor in (2, 3):
        graphs.append(accelerator.create_graph())
        with accelerator.capture_to_graph(graphs[-1], pool=pool):
            results.append(x * factor)
    x.fill_(5)
    for graph in graphs:
        accelerator.replay_graph(graph)
    assert [result.tolist() for result in results] == [[10, 10], [15, 15]]
