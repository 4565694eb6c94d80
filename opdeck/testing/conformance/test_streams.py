"""Streams, events and graphs."""

import time

import pytest
import torch

from opdeck.accelerator import Accelerator, UnsupportedError


class _NoGraph:
    def replay(self) -> None:
        pytest.fail("a device without graphs replayed one")


def test_a_stream_is_current_inside_its_block_only(accelerator: Accelerator) -> None:
    side, default = accelerator.Stream(), accelerator.default_stream()
    assert accelerator.current_stream() == default != side
    with pytest.raises(ZeroDivisionError), accelerator.stream(side):
        with accelerator.stream(None):
            assert accelerator.current_stream(accelerator.current_device()) == side
        assert accelerator.default_stream() == default
        raise ZeroDivisionError
    assert accelerator.current_stream() == default


def test_a_stream_can_be_set(accelerator: Accelerator) -> None:
    side, default = accelerator.Stream(), accelerator.default_stream()
    try:
        accelerator.set_stream(side)
    except UnsupportedError:
        pytest.skip(f"{accelerator.name} has no set_stream")
    accelerator.set_stream(None)
    current = accelerator.current_stream()
    accelerator.set_stream(default)
    assert (current, accelerator.current_stream()) == (side, default)


@pytest.mark.parametrize("wait", ["wait_stream", "wait_event", "event.wait", "synchronize"])
def test_a_wait_orders_two_streams(
    accelerator: Accelerator, device: torch.device, wait: str
) -> None:
    main, side = accelerator.current_stream(), accelerator.Stream()
    x = torch.zeros(1 << 20, device=device)
    side.wait_stream(main)
    with accelerator.stream(side):
        for _ in range(10):
            x += 1
        accelerator.record_stream(x, side)
    if wait == "wait_stream":
        main.wait_stream(side)
    elif wait == "wait_event":
        main.wait_event(side.record_event())
    elif wait == "event.wait":
        event = accelerator.Event()
        event.record(side)
        event.wait(main)
    else:
        accelerator.synchronize(accelerator.current_device())
    assert x.min().item() == 10


def test_work_is_done_after_a_synchronize(accelerator: Accelerator, device: torch.device) -> None:
    stream, event = accelerator.current_stream(), accelerator.Event()
    for synchronize in (accelerator.synchronize, stream.synchronize, event.synchronize):
        torch.ones(1 << 20, device=device).cumsum(0)
        event.record()
        synchronize()
        assert event.query() is True
        assert stream.query() is True


def test_events_measure_milliseconds(accelerator: Accelerator, device: torch.device) -> None:
    start, end = (accelerator.Event(enable_timing=True) for _ in range(2))
    began = time.perf_counter()
    start.record()
    torch.ones(1, device=device).item()
    time.sleep(0.02)
    torch.ones(1, device=device).item()
    end.record()
    end.synchronize()
    assert 10 <= start.elapsed_time(end) <= (time.perf_counter() - began) * 1000 + 10


@pytest.mark.needs("graphs")
def test_a_replay_does_the_captured_work(accelerator: Accelerator, device: torch.device) -> None:
    step, total = torch.ones(4, device=device), torch.zeros(4, device=device)
    graph = accelerator.create_graph()
    assert not accelerator.is_current_stream_capturing()
    with accelerator.capture_to_graph(graph):
        assert accelerator.is_current_stream_capturing()
        total += step
        doubled = total * 2
    assert not accelerator.is_current_stream_capturing()
    total.zero_()
    for _ in range(3):
        accelerator.replay_graph(graph)
    assert total.tolist() == [3] * 4
    step.fill_(7)
    accelerator.replay_graph(graph)
    assert doubled.tolist() == [20] * 4


def test_graphs_work_or_are_refused(accelerator: Accelerator) -> None:
    assert accelerator.is_graph_capture_supported() == accelerator.supports("graphs")
    if accelerator.supports("graphs"):
        assert accelerator.create_graph() is not None
        return
    with pytest.raises(UnsupportedError):
        accelerator.create_graph()
    with pytest.raises(UnsupportedError), accelerator.capture_to_graph(_NoGraph()):
        pass
    with pytest.raises(UnsupportedError):
        accelerator.replay_graph(_NoGraph())
