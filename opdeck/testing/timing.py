"""Times several functions in interleaved rounds, so that machine noise affects them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

from opdeck.accelerator import get_accelerator

_BURST_SECONDS, _LONG_BURST_SECONDS, _PAUSE_SECONDS = 0.01, 0.3, 0.25
_MIN_ROUNDS = 5


def race(
    contenders: Mapping[str, Callable[[], object]], seconds: float, *, own_threads: bool = False
) -> dict[str, float]:
    """Each contender's median seconds for one call, measured for about `seconds` in all.

    Pass `own_threads` if they have separate thread pools. Idle threads spin for a while, so each
    contender then gets a pause and a long burst of calls.
    """
    burst = _LONG_BURST_SECONDS if own_threads else min(_BURST_SECONDS, seconds / 10)
    repeats = {name: _calls_in_a_burst(call, burst) for name, call in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    deadline = time.perf_counter() + seconds
    while len(times[order[0]]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for name in order:
            if own_threads:
                time.sleep(_PAUSE_SECONDS)
                contenders[name]()
            times[name].append(_time(contenders[name], repeats[name]) / repeats[name])
        order.append(order.pop(0))
    return {name: statistics.median(samples) for name, samples in times.items()}


def _calls_in_a_burst(call: Callable[[], object], burst: float) -> int:
    call()  # builds, compiles and warms
    return max(1, min(1000, int(burst / max(_time(call, 1), 1e-7))))


def _time(call: Callable[[], object], repeats: int) -> float:
    accelerator = get_accelerator()
    if accelerator.use_host_timers():
        accelerator.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        accelerator.synchronize()
        return time.perf_counter() - began
    start, end = (accelerator.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000
