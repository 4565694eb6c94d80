"""Timing where every rank takes part."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from opdeck.accelerator import get_accelerator

_MIN_ROUNDS = 5


def race_in_step(
    contenders: Mapping[str, Callable[[], object]], seconds: float, repeats: int = 1
) -> dict[str, float]:
    """Like `race`, but every rank makes the same calls, and the slowest one's time counts."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while largest(rounds < _MIN_ROUNDS or time.perf_counter() < deadline):
        rounds += 1
        for name, call in contenders.items():
            call()  # brings the ranks together, and warms the caches
            get_accelerator().synchronize()
            began = time.perf_counter()
            for _ in range(repeats):
                call()
            get_accelerator().synchronize()
            times[name].append(largest(time.perf_counter() - began) / repeats)
    return {name: statistics.median(samples) for name, samples in times.items()}


def largest(value: float) -> float:
    values = torch.tensor([float(value)], device=device())
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return float(values)


def device() -> str:
    return get_accelerator().current_device_name()
