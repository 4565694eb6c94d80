"""Run by test_fallbacks.py: the simulated device, behind modules that lack each piece in turn.

It is asynchronous, so a copy to the host holds NaN until something has really waited for it.
"""

from types import SimpleNamespace

import pytest
import torch

from opdeck import get_accelerator
from opdeck.accelerator import TorchAccelerator, UnsupportedError, generic
from opdeck.testing.conformance import test_devices, test_keywords, test_memory, test_streams

STREAMS = ("Stream", "stream", "current_stream", "default_stream", "set_stream")
MEMORY = ("memory_stats", "reset_peak_memory_stats", "empty_cache")
MiB = 1 << 20


@pytest.fixture(autouse=True)
def only_its_module_serves(monkeypatch):
    assert get_accelerator().name == "sim"
    monkeypatch.setattr(generic, "_is_served", lambda device_type: False)


def young(*lacking, **added):
    members = {name: value for name, value in vars(torch.sim).items() if name not in lacking}

    class Young(TorchAccelerator):
        name, device_type, module = "young", "sim", SimpleNamespace(**members | added)

    return Young()


def start_copy(device="sim:0"):
    copy = torch.ones(3, device=device).to("cpu", non_blocking=True)
    assert copy.isnan().all()
    return copy


def recorded(accelerator, **options):
    event = accelerator.Event(**options)
    event.record()
    return event


LACKS = {"streams": STREAMS, "events": ("Event",), "all": (*STREAMS, "Event", "synchronize")}
each_lack = pytest.mark.parametrize("lacking", LACKS.values(), ids=LACKS)
HOST_WAITS = {
    "synchronize": lambda acc: acc.synchronize(),
    "stream.synchronize": lambda acc: acc.Stream().synchronize(),
    "stream.query": lambda acc: acc.current_stream().query(),
    "event.synchronize": lambda acc: recorded(acc).synchronize(),
    "event.query": lambda acc: acc.current_stream().record_event().query(),
    "a timing event": lambda acc: recorded(acc, enable_timing=True),
}


@each_lack
def test_fallback_streams_conform(lacking):
    accelerator, device = young(*lacking), torch.device("sim:0")
    assert not accelerator.supports("concurrent_streams")
    test_streams.test_a_stream_is_current_inside_its_block_only(accelerator)
    test_streams.test_a_stream_can_be_set(accelerator)
    test_streams.test_events_measure_milliseconds(accelerator, device)
    test_keywords.test_streams_and_events_take_torchs_keywords(accelerator)
    for wait in ("wait_stream", "wait_event", "event.wait", "synchronize"):
        test_streams.test_a_wait_orders_two_streams(accelerator, device, wait)


@each_lack
@pytest.mark.parametrize("wait", HOST_WAITS.values(), ids=HOST_WAITS)
def test_the_host_really_waits(lacking, wait):
    copy = start_copy()
    wait(young(*lacking))
    assert copy.tolist() == [1, 1, 1]


@each_lack
def test_a_wait_within_a_device_does_not_stop_the_host(lacking):
    accelerator, copy = young(*lacking), start_copy()
    main, side = accelerator.current_stream(), accelerator.Stream()
    side.wait_stream(main), side.wait_event(main.record_event()), recorded(accelerator).wait(side)
    assert copy.isnan().all()


@each_lack
@pytest.mark.parametrize(
    "wait",
    [
        lambda here, there: here.wait_stream(there),
        lambda here, there: here.wait_event(there.record_event()),
        lambda here, there: there.record_event().wait(),
    ],
)
def test_a_wait_for_another_device_holds(lacking, wait):
    accelerator = young(*lacking)
    there = accelerator.Stream(device=1)
    with there:
        assert accelerator.current_device() == 1 and accelerator.current_stream() is there
        assert accelerator.current_stream(0) is accelerator.default_stream(0)
        copy = start_copy("sim")
    assert accelerator.current_device() == 0
    assert accelerator.current_stream(1) is accelerator.default_stream(1)
    accelerator.current_stream().synchronize()
    assert copy.isnan().all()
    wait(accelerator.current_stream(), there)
    assert copy.tolist() == [1, 1, 1]


def test_a_backend_keeps_a_full_set_of_its_own():
    serial = young()
    serial.capabilities = {"concurrent_streams": False}
    assert serial.Stream is torch.sim.Stream and issubclass(serial.Event, torch.sim.Event)

    class OwnEvents(type(young("Event"))):
        Event = torch.sim.Event

    assert OwnEvents().supports("concurrent_streams") and OwnEvents().Stream is torch.sim.Stream

    class OwnStreams(type(young(*STREAMS))):
        Stream = torch.sim.Stream
        stream, current_stream = map(staticmethod, (torch.sim.stream, torch.sim.current_stream))

    assert issubclass(OwnStreams().Event, torch.sim.Event)


def test_a_question_about_types_does_not_spoil_a_capture():
    sim = get_accelerator()
    accelerator = young("is_bf16_supported", SIMGraph=sim.create_graph, graph=sim.capture_to_graph)
    generic.computes_in.cache_clear()
    count, graph = torch.zeros(1, device="sim"), accelerator.create_graph()
    with accelerator.capture_to_graph(graph):
        count += sum(map(accelerator.supports, ("fp16", "bf16", "fp64")))
    accelerator.replay_graph(graph)
    assert count.item() == 3


def test_a_question_about_memory_does_not_start_the_driver():
    accelerator = young(is_initialized=lambda: False, memory_stats=lambda: pytest.fail("started"))
    assert accelerator.supports("memory_stats") and accelerator.supports("peak_memory")
    accelerator.empty_cache()


def test_the_suite_fails_an_empty_cache_that_does_nothing():
    peak = figure("peak")  # a cache that never shrinks, and has a block from an earlier test
    figures = {"memory_allocated": figure("current"), "memory_reserved": peak}
    accelerator = young("memory_stats", empty_cache=lambda: None, **figures)
    torch.sim.reset_peak_memory_stats()
    torch.empty(128 * MiB, dtype=torch.uint8, device="sim")
    with pytest.raises(AssertionError):
        test_memory.test_emptying_the_cache_gives_memory_back(accelerator)


def test_a_function_that_takes_no_device_is_called_with_that_one_current():
    accelerator, copy = young(synchronize=lambda: torch.sim.synchronize()), start_copy("sim:1")
    accelerator.synchronize(1)
    assert copy.tolist() == [1, 1, 1] and accelerator.current_device() == 0


def test_one_streams_wait_does_not_pass_for_the_devices():
    with pytest.raises(UnsupportedError, match="has no synchronize"):
        young("synchronize").synchronize()


def test_a_generator_is_made_of_the_modules_functions():
    def generator():
        return torch.sim.default_generators[torch.sim.current_device()]

    accelerator = young(
        "default_generators",
        manual_seed=lambda seed: generator().manual_seed(seed),
        initial_seed=lambda: generator().initial_seed(),
    )
    test_devices.test_a_seed_decides_the_numbers(accelerator, torch.device("sim"), "manual_seed")
    second = accelerator.default_generator(1).manual_seed(5)
    assert (accelerator.initial_seed(), second.initial_seed()) == (11, 5)
    state, drawn = second.get_state(), torch.rand(4, device="sim:1").tolist()
    second.set_state(state)
    assert torch.rand(4, device="sim:1").tolist() == drawn


def test_a_hidden_random_state_is_not_taken_for_the_hosts():
    accelerator = young("default_generators", "get_rng_state", "set_rng_state")
    before = torch.get_rng_state()
    with pytest.raises(UnsupportedError, match="cannot reach its random state"):
        accelerator.get_rng_state()
    assert torch.equal(torch.get_rng_state(), before)


def figure(key):
    return lambda device=None: torch.sim.memory_stats(device)[f"allocated_bytes.all.{key}"]


def test_memory_stats_come_from_single_functions():
    accelerator = young("memory_stats", memory_allocated=figure("current"))
    assert accelerator.supports("memory_stats") and not accelerator.supports("peak_memory")
    before, x = accelerator.memory_allocated(), torch.ones(MiB, device="sim")
    assert accelerator.memory_reserved() == accelerator.memory_allocated() == before + x.nbytes
    test_memory.test_a_figure_that_it_lacks_is_an_error(accelerator)


def test_a_reserved_peak_outlasts_the_cache():
    cache = [64 * MiB]
    accelerator = young(
        "memory_stats",
        memory_allocated=figure("current"),
        max_memory_allocated=figure("peak"),
        memory_reserved=lambda device=None: figure("current")(device) + sum(cache),
        empty_cache=cache.clear,
    )
    accelerator.reset_peak_memory_stats()
    held = accelerator.memory_allocated()
    cache.append(64 * MiB)
    accelerator.empty_cache()
    assert accelerator.memory_reserved() == held
    assert accelerator.max_memory_reserved() == held + 128 * MiB
    accelerator.reset_peak_memory_stats()
    assert accelerator.max_memory_reserved() == held


@pytest.mark.parametrize(
    "accelerator",
    [
        lambda: young(*MEMORY),
        lambda: young(*MEMORY, "mem_get_info"),
        lambda: young(*MEMORY, "mem_get_info", "get_device_properties"),
        lambda: young("empty_cache", memory_stats=lambda device=None: {"used": 1}),
    ],
)
def test_a_device_that_counts_no_memory_says_so(accelerator):
    accelerator = accelerator()
    assert not any(map(accelerator.supports, ("memory_stats", "peak_memory", "empty_cache")))
    test_memory.test_totals_are_consistent(accelerator)
    test_memory.test_a_figure_that_it_lacks_is_an_error(accelerator)
