"""What a new process pays from `load_model` to the first token of `generate`.

A first process builds the kernels, brings the file into the page cache and lists the Python modules
that the work needs. Each measured process imports all of those, and is timed from there on.
"""

import contextlib
import importlib
import json
import mmap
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
from opdeck.integrations.transformers.running.console import quiet_transformers
from opdeck.integrations.transformers.running.size import weight_bytes
from opdeck.quantization.formats.gguf.parts import part_names


class Opening(NamedTuple):
    import_seconds: float  # of all but torch. The other figures leave the imports out.
    load_seconds: float
    seconds: float  # to the first token, loading included
    peak_bytes: float  # resident, up to the first token
    held_bytes: float  # resident after it
    weight_bytes: float


def measure_opening(
    path: Path, prompt_tokens: int = 1, rounds: int = 3, touches_memory: bool = False
) -> Opening:
    """Each figure's median, on the CPU with as many threads as this process has.

    With `touches_memory`, each process calls `touch_memory` just before it is timed.
    """
    size = sum(path.with_name(name).stat().st_size for name in part_names(path.name))
    touched = size + size // 4 if touches_memory else 0

    def run(modules: list[str]) -> tuple[list[float], list[str]]:
        done = subprocess.run(
            [sys.executable, "-m", __name__, path, str(prompt_tokens), str(touched)],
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


def touch_memory(nbytes: int, on_huge_pages: bool) -> None:
    """Takes so much memory and frees it, so that the next program to ask gets it at once.

    A virtual machine may give free memory back to its host. Its first touch then takes some fifty
    times as long, and an engine's time depends on which pages happen to be free.
    """
    if nbytes and sys.platform == "linux":
        with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as memory:
            if on_huge_pages:
                with contextlib.suppress(OSError):
                    memory.madvise(mmap.MADV_HUGEPAGE)
            torch.frombuffer(memory, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()


def _open(path: str, prompt_tokens: int, touched: int, modules: list[str]) -> Opening:
    began = time.perf_counter()
    quiet_transformers()
    for name in modules:
        with contextlib.suppress(ImportError):  # some are made at run time, and have no file
            importlib.import_module(name)
    ids = torch.ones(1, prompt_tokens, dtype=torch.int64)
    import_seconds = time.perf_counter() - began
    touch_memory(touched, on_huge_pages=True)
    reset_peak()
    (before, _), start = resident_and_peak(), time.perf_counter()
    model = opdeck.load_model(path)
    loaded = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False)
    ended = time.perf_counter()
    held, peak = resident_and_peak()
    seconds = import_seconds, loaded - start, ended - start
    return Opening(*seconds, peak - before, held - before, weight_bytes(model))


if __name__ == "__main__":
    opening = _open(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), json.load(sys.stdin))
    print(json.dumps([opening, list(sys.modules)]))
