"""Reads registers, spills and the widths of memory accesses out of compiled GPU code."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from opdeck._utils.imports import require
from opdeck.op_builder.build.toolchain import Compiler

_PTX_ACCESS = re.compile(r"\b(ld|st)\.global[\w.:]*?(?:\.v(\d))?\.[busf](\d+)\s")
_PTX_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global\S* \[[^]]*\], \[[^]]*\], (\w+)")
_AMD_ACCESS = re.compile(r"\b(?:global|buffer|flat)_(load|store)_[us]?(byte|short|dword)(?:x(\d))?")
_AMD_BITS = {"byte": 8, "short": 16, "dword": 32}


@dataclass(frozen=True)
class Resources:
    """What a thread uses. `loads` and `stores` count global-memory instructions by their bits."""

    registers: int
    spilled_bytes: int
    loads: Counter[int]
    stores: Counter[int]


def nvidia_resources(ptx: str, cubin: Path) -> Resources:
    """For a file with several kernels, this gives the most that any one of them uses."""
    accesses: dict[str, Counter[int]] = {"ld": Counter(), "st": Counter()}
    for kind, lanes, bits in _PTX_ACCESS.findall(ptx):
        accesses[kind][int(lanes or 1) * int(bits)] += 1
    accesses["ld"].update(8 * int(size, 0) for size in _PTX_COPY.findall(ptx))
    cuobjdump = Compiler((require("triton", "cross-compile").knobs.nvidia.cuobjdump.path,))
    usage = cuobjdump.run(["-res-usage", cubin.absolute()])
    spilled = _largest("STACK:", usage) + _largest("LOCAL:", usage)
    return Resources(_largest("REG:", usage), spilled, accesses["ld"], accesses["st"])


def amd_resources(assembly: str) -> Resources:
    accesses: dict[str, Counter[int]] = {"load": Counter(), "store": Counter()}
    for kind, unit, lanes in _AMD_ACCESS.findall(assembly):
        accesses[kind][int(lanes or 1) * _AMD_BITS[unit]] += 1
    registers = _largest(".vgpr_count:", assembly)
    spilled = _largest(".private_segment_fixed_size:", assembly)
    return Resources(registers, spilled, accesses["load"], accesses["store"])


def _largest(field: str, text: str) -> int:
    return max(map(int, re.findall(re.escape(field) + r"\s*(\d+)", text)))
