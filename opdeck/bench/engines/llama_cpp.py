"""Converts a model for llama.cpp, and runs that project's own benchmarks on it."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from opdeck.integrations.transformers.saving.by_name import save_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
Writer = Callable[["PreTrainedModel", Path], object]  # of a GGUF file of floats
_PROGRAMS = ("llama-quantize", "llama-bench", "llama-batched-bench")


class Programs:
    """llama.cpp's own, on torch's number of threads."""

    def __init__(self, folder: Path | None) -> None:
        self._paths = {name: find_program(name, folder) for name in _PROGRAMS}
        self._flash: dict[tuple[Path, int, int, int], int] = {}

    def seconds(self, file: Path, batch: int, prompt: int, tokens: int) -> float:
        """For each step after the prompt; or with no `tokens`, for the prompt.

        The first call tries with and without flash attention, and later ones take the better.
        """
        work = (file, batch, prompt, tokens)
        choices = [self._flash[work]] if work in self._flash else [0, 1]
        seconds, self._flash[work] = min((self._time(*work, flash), flash) for flash in choices)
        return seconds

    def prompt_and_step_seconds(self, file: Path, prompt: int, tokens: int) -> tuple[float, float]:
        """Each with or without flash attention, whichever is faster for it."""
        prompts, steps = zip(
            *(self._batched(file, 1, prompt, tokens, f) for f in (0, 1)), strict=True
        )
        return min(prompts), min(steps)

    def opening_seconds(self, file: Path) -> float:
        """A whole process that opens the file and computes one token."""
        start = time.perf_counter()
        self._bench(file, "-p", 0, "-n", 1, "--no-warmup")
        return time.perf_counter() - start

    def run(self, program: str, *arguments: object) -> str:
        return _output_of(program, self._paths[program], *arguments)

    def _time(self, file: Path, batch: int, prompt: int, tokens: int, flash: int) -> float:
        if batch > 1:
            return self._batched(file, batch, prompt, tokens, flash)[1]
        sizes = ("-p", 0, "-d", prompt, "-n", tokens) if tokens else ("-p", prompt, "-n", 0)
        return self._bench(file, *sizes, "-fa", flash) / max(tokens, 1)

    def _bench(self, file: Path, *options: object) -> float:
        shared = ("-m", file, "-t", torch.get_num_threads(), "-r", 1, "-o", "json")
        return json.loads(self.run("llama-bench", *shared, *options))[0]["avg_ns"] / 1e9

    def _batched(
        self, file: Path, batch: int, prompt: int, tokens: int, flash: int
    ) -> tuple[float, float]:
        shared = ("-m", file, "-t", torch.get_num_threads(), "--output-format", "jsonl")
        sizes = ("-npp", prompt, "-ntg", tokens, "-npl", batch, "-c", batch * (prompt + tokens))
        output = self.run("llama-batched-bench", *shared, *sizes, "-fa", ("off", "on")[flash])
        figures = json.loads(next(line for line in output.splitlines() if '"t_tg"' in line))
        return figures["t_pp"], figures["t_tg"] / tokens


class LlamaCpp:
    """A model in each of `TYPES`. llama-quantize makes them of the file that `write` gives."""

    def __init__(
        self,
        programs: Path | None,
        model: PreTrainedModel,
        folder: Path,
        write: Writer = save_model,
    ) -> None:
        self._programs, self._folder = Programs(programs), folder
        write(model, floats := folder / "floats.gguf")
        for kind in TYPES.values():
            self._programs.run("llama-quantize", floats, folder / f"{kind}.gguf", kind)

    def seconds(self, mode: str, batch: int, prompt: int, tokens: int) -> float:
        return self._programs.seconds(self._folder / f"{TYPES[mode]}.gguf", batch, prompt, tokens)


def convert_with(
    converter: Path | None, saved: Callable[[PreTrainedModel], Path], *flags: str
) -> Writer:
    """By llama.cpp's own script, from the model's folder that `saved` gives."""
    if converter is None or not converter.is_file():
        raise FileNotFoundError("--converter must name its convert_hf_to_gguf.py")

    def write(model: PreTrainedModel, path: Path) -> None:
        options = ("--outtype", "f16", "--outfile", path, *flags)
        _output_of(converter.name, sys.executable, converter, saved(model), *options)

    return write


def requantize(programs: Path | None, file: Path, kind: str) -> Path:
    """By llama-quantize, into a file beside that one."""
    program, path = find_program("llama-quantize", programs), file.with_stem(kind)
    _output_of("llama-quantize", program, file, path, kind, torch.get_num_threads())
    return path


def find_program(name: str, folder: Path | None) -> str:
    if (program := shutil.which(name, path=folder)) is None:
        raise FileNotFoundError(f"{name} is not in {folder or 'PATH'} (--llama-cpp)")
    return program


def _output_of(name: str, *command: object) -> str:
    done = subprocess.run(
        [*map(str, command)], capture_output=True, encoding="utf-8", errors="replace", check=False
    )
    if done.returncode:
        raise RuntimeError(f"{name} failed: {done.stderr[-500:]}")
    return done.stdout
