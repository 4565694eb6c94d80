"""Runs compilers, and finds torch's headers and libraries for them."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from opdeck.op_builder.contract.kernel import KernelError

from .digest import digest
from .failures import MESSAGE_CHARACTERS, as_kernel_error

_COMPILE_SECONDS = 600


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    @property
    def identity(self) -> tuple[str, ...]:
        """Strings that change when the compiler does. Computing them starts no process."""
        programs = (Path(found).resolve() for found in map(shutil.which, self.command) if found)
        stamps = (f"{path}:{path.stat().st_size}:{path.stat().st_mtime_ns}" for path in programs)
        return (*self.command[1:], *stamps)

    def run(self, arguments: Sequence[str | Path], progress: str = "") -> str:
        """Run the compiler and return what it printed. `progress` is shown on a terminal."""
        return self._run(arguments, progress, {})

    def _run(
        self, arguments: Sequence[str | Path], progress: str, settings: Mapping[str, str]
    ) -> str:
        command = [*self.command, *map(str, arguments)]
        with as_kernel_error(f"{command[0]} does not start", OSError):
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, **settings},
                encoding="utf-8",
                errors="replace",
            )
        try:
            output = _wait(process, progress)
        finally:
            process.kill()
            process.wait()
        if process.returncode:
            message = output.strip()[:MESSAGE_CHARACTERS]
            raise KernelError(f"{command[0]} failed with status {process.returncode}: {message}")
        return output


def compiler_key(identity: Iterable[object]) -> str:
    """The prefix of the file names of a compiler's binaries."""
    return digest(*map(str, identity))[:12]


def torch_include_dirs() -> list[Path]:
    bundled = Path(torch.__file__).parent / "include"
    if (bundled / "torch" / "csrc" / "stable").is_dir():
        return [bundled]
    from torch.utils.cpp_extension import include_paths  # slow to import; conda's layout needs it

    return [Path(path) for path in include_paths()]


def torch_library_dirs() -> list[Path]:
    conda_dirs = [Path(sys.prefix, "lib"), Path(sys.prefix, "Library", "lib")]
    return [
        folder for folder in (Path(torch.__file__).parent / "lib", *conda_dirs) if folder.is_dir()
    ]


def _wait(process: "subprocess.Popen[str]", progress: str) -> str:
    show = bool(progress) and sys.stderr is not None and sys.stderr.isatty()
    start = time.monotonic()
    try:
        while (elapsed := time.monotonic() - start) < _COMPILE_SECONDS:
            if show:
                print(f"\ropdeck: {progress}, {elapsed:.0f} s", end="", file=sys.stderr, flush=True)
            try:
                return process.communicate(timeout=0.5)[0]
            except subprocess.TimeoutExpired:
                continue
    finally:
        if show:
            print(file=sys.stderr)
    raise KernelError(f"the compiler did not finish in {_COMPILE_SECONDS} s")
