"""`torch.sim`: what torch and the shared accelerator expect of a device's module."""
# ruff: noqa: F401 (what it imports is part of that)

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from opdeck.backends._figures import memory_figures
from opdeck.backends._recorded_graph import is_capturing as is_current_stream_capturing
from opdeck.backends.sim._kernels import generator
from opdeck.backends.sim._memory import pool
from opdeck.backends.sim._timeline import (
    Event,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    synchronize,
)
from opdeck.backends.sim._transfers import check_device as set_device

_initialized = True  # activation checkpointing saves the RNG state only of a device that says so
default_generators = (generator(),)
set_memory_limit = pool.set_limit


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


@contextmanager
def device(device: object) -> Iterator[None]:
    set_device(device)
    yield


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    outer = current_stream()
    set_stream(stream or outer)
    try:
        yield
    finally:
        set_stream(outer)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed: int) -> None:
    generator().manual_seed(seed)


def get_rng_state(device: object = None) -> torch.Tensor:
    return generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    generator().set_state(new_state)


def get_device_properties(device: object = None) -> SimpleNamespace:
    return SimpleNamespace(name="sim", total_memory=pool.limit)


def memory_stats(device: object = None) -> dict[str, int]:
    return memory_figures(pool.allocated, pool.peak)


def reset_peak_memory_stats(device: object = None) -> None:
    pool.peak = pool.allocated


def empty_cache() -> None:
    synchronize()  # as freeing does on a GPU
    pool.contested.clear()
