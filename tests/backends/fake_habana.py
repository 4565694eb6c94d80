"""The names and signatures that habana_frameworks.torch publishes, with no device behind them."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch


class Event:
    def __init__(self, enable_timing=False): ...
    def record(self, stream=None): ...
    def wait(self, stream=None): ...
    def query(self): ...
    def synchronize(self): ...
    def elapsed_time(self, end_event): ...


class Stream:
    def __init__(self, device=None, priority=0): ...
    def wait_event(self, event): ...
    def wait_stream(self, stream): ...
    def record_event(self, event=None): ...


class HPUGraph:
    def replay(self): ...


def build(lazy):
    """The modules by name, and a list of the calls that change the device's state."""
    calls, generator = [], torch.Generator()

    def only_generator(device):
        if device != 0:  # "hpu", the default, means the current card
            raise RuntimeError("only device 0 has a generator")
        return generator

    def current_device():
        calls.append("init")
        return 3

    random = {
        "get_rng_state": lambda device="hpu": only_generator(device).get_state(),
        "set_rng_state": lambda new_state, device="hpu": only_generator(device).set_state(
            new_state
        ),
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "initial_seed": generator.initial_seed,
    }
    graphs = {"HPUGraph": HPUGraph, "graph": lambda hpu_graph, stream=None: nullcontext()}
    hpu = SimpleNamespace(
        **random,
        **(graphs if lazy else {}),
        random=SimpleNamespace(default_generators=[generator], **random),
        init=lambda: calls.append("init"),
        is_available=lambda: True,
        device_count=lambda: 8,
        current_device=current_device,
        set_device=lambda device: calls.append(f"set_device {device}"),
        get_device_name=lambda device=None: "GAUDI2",
        get_device_properties=lambda device=None: "a string, not a structure",
        synchronize=lambda: calls.append("synchronize"),
        is_bf16_supported=lambda: True,
        Stream=Stream,
        Event=Event,
        stream=lambda stream: nullcontext(),
        set_stream=lambda stream: None,
        current_stream=lambda device=None: Stream(),
        default_stream=lambda device=None: Stream(),
        memory_stats=lambda device=None: {"Limit": 100, "InUse": 10, "MaxInUse": 30},
        mem_get_info=lambda device=None: (90, 100),
        reset_peak_memory_stats=lambda device=None: calls.append("reset"),
    )
    modules = {
        "hpu": hpu,
        "core": SimpleNamespace(mark_step=lambda: calls.append("mark_step")),
        "distributed.hccl": SimpleNamespace(),
        "utils.internal": SimpleNamespace(is_lazy=lambda: lazy),
        "utils.experimental": SimpleNamespace(_is_fp16_supported=lambda: True),
    }
    return {f"habana_frameworks.torch.{name}": module for name, module in modules.items()}, calls
