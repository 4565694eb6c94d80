"""`torch.sim`: what torch and the shared accelerator expect of a device's module."""
# ruff: noqa: F401 (what it imports is part of that)

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from opdeck.backends._common.memory_stats import stats_without_cache
from opdeck.graphs.capture_state import is_capturing as is_current_stream_capturing

from .current import set_device
from .kernels import generator
from .memory import Pool, pool_of
from .timeline import (
    DEVICES,
    Device,
    Event,
    Stream,
    current_stream,
    default_stream,
    index_of,
    set_stream,
    synchronize,
)

_initialized = True  # activation checkpointing saves the RNG state only of a device that says so
default_generators = tuple(map(generator, range(DEVICES)))
set_memory_limit = Pool.set_limit


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return DEVICES


def current_device() -> int:
    return index_of()


@contextmanager
def device(device: Device) -> Iterator[None]:
    outer = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(outer)


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    stream = stream or current_stream()
    with device(stream.device_index), stream:
        yield


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed: int) -> None:
    for each in default_generators:
        each.manual_seed(seed)


def get_rng_state(device: Device = None) -> torch.Tensor:
    return generator(index_of(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    generator(index_of(device)).set_state(new_state)


def get_device_properties(device: Device = None) -> SimpleNamespace:
    return SimpleNamespace(name="sim", total_memory=Pool.limit, multi_processor_count=1)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    return max(0, Pool.limit - pool_of(device).allocated), Pool.limit


def memory_stats(device: Device = None) -> dict[str, int]:
    return stats_without_cache(pool_of(device).allocated, pool_of(device).peak)


def reset_peak_memory_stats(device: Device = None) -> None:
    pool_of(device).peak = pool_of(device).allocated


def empty_cache() -> None:
    for index in range(DEVICES):
        synchronize(index)  # as freeing does on a GPU
        pool_of(index).contested.clear()
