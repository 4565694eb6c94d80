"""What a new process pays: importing opdeck, and building and loading each op."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from opdeck.bench.results import Case, Goal
from opdeck.op_builder import all_ops

# Prints the seconds that each step takes, and the kernel that was loaded.
_PROBE = """
import sys, time
times = [time.perf_counter()]
import torch
times.append(time.perf_counter())
import opdeck
accelerator = opdeck.get_accelerator()
times.append(time.perf_counter())
builder = accelerator.create_op_builder(sys.argv[1])
times.append(time.perf_counter())
kernel = builder.load().kernel
times.append(time.perf_counter())
print(*(after - before for before, after in zip(times, times[1:])), kernel)
"""


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    colds, warms = [], []
    with tempfile.TemporaryDirectory() as cache:
        for op in list(all_ops())[: 1 if options.quick else None]:
            (cold, _), (warm, kernel) = _probe(op, cache), _probe(op, cache)
            colds.append(cold[3])
            warms.append(warm)
            seconds = {"cold build and check": cold[3], "warm load": warm[3]}
            yield Case(op, seconds, figures={"kernel": kernel})
    torch, opdeck, registry, _ = (statistics.median(step) for step in zip(*warms, strict=True))
    steps = {"import torch": torch, "get_accelerator()": opdeck, "finding the ops": registry}
    yield Case("a new process", steps)
    yield Goal("importing opdeck, share of importing torch", opdeck / torch, 0.02, at_most=True)
    yield Goal("slowest cold op, s", max(colds), 15, at_most=True)
    yield Goal("slowest warm load, ms", 1e3 * max(warm[3] for warm in warms), 50, at_most=True)


def _probe(op: str, cache: str) -> tuple[list[float], str]:
    done = subprocess.run(
        [sys.executable, "-c", _PROBE, op],
        env={**os.environ, "OPDECK_CACHE_DIR": cache, "PYTHONIOENCODING": "utf-8"},
        capture_output=True,
        encoding="utf-8",
    )
    if done.returncode:
        raise RuntimeError(f"loading {op} failed: {done.stderr.strip()}")
    *seconds, kernel = done.stdout.strip().split(maxsplit=4)
    return [float(value) for value in seconds], kernel
