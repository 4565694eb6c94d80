"""What a new process pays from `load_model` to the first token of `generate`.

A first process builds the kernels, brings the file into the page cache and lists the Python modules
that the work needs. Each measured process imports all of those, and is timed from there on.
"""

import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

import opdeck
from opdeck.backends.cpu.usage import reset_peak, resident_and_peak
from opdeck.bench.tasks import quiet_transformers, weight_bytes


class Opening(NamedTuple):
    import_seconds: float  # of all but torch. The other figures leave the imports out.
    load_seconds: float
    seconds: float  # to the first token, loading included
    peak_bytes: float  # resident, up to the first token
    held_bytes: float  # resident after it
    weight_bytes: float


def measure_opening(path: Path, prompt_tokens: int = 1, rounds: int = 3) -> Opening:
    """Each figure's median, on the CPU with as many threads as this process has."""

    def run(modules: list[str]) -> tuple[list[float], list[str]]:
        done = subprocess.run(
            [sys.executable, "-m", __name__, path, str(prompt_tokens)],
            input=json.dumps(modules),
            env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if done.returncode:
            raise RuntimeError(f"opening {path} failed: {done.stderr[-500:]}")
        return json.loads(done.stdout.splitlines()[-1])

    _, modules = run([])
    figures = [run(modules)[0] for _ in range(rounds)]
    return Opening(*map(statistics.median, zip(*figures, strict=True)))


def _open(path: str, prompt_tokens: int, modules: list[str]) -> Opening:
    began = time.perf_counter()
    quiet_transformers()
    for name in modules:
        with contextlib.suppress(ImportError):  # some are made at run time, and have no file
            importlib.import_module(name)
    ids = torch.ones(1, prompt_tokens, dtype=torch.int64)
    reset_peak()
    (before, _), imported = resident_and_peak(), time.perf_counter()
    model = opdeck.load_model(path)
    loaded = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False)
    ended = time.perf_counter()
    held, peak = resident_and_peak()
    seconds = imported - began, loaded - imported, ended - imported
    return Opening(*seconds, peak - before, held - before, weight_bytes(model))


if __name__ == "__main__":
    opening = _open(sys.argv[1], int(sys.argv[2]), json.load(sys.stdin))
    print(json.dumps([opening, list(sys.modules)]))
