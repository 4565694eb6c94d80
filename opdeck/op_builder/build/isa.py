"""Named instruction-set levels, and which of them this processor runs."""

import ctypes
import functools
from dataclasses import dataclass

import torch

from opdeck._utils.settings import choice

from .systems import HOST, System

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's headers for Arm


@dataclass(frozen=True)
class Level:
    name: str
    flags: tuple[str, ...] = ()
    features: frozenset[str] = frozenset()

    def extend(self, name: str, feature: str, *flags: str) -> "Level":
        return Level(name, (*self.flags, *flags), self.features | {feature})


_BASELINE = Level("baseline")
_AVX2 = _BASELINE.extend("avx2", "avx2", "-mavx2", "-mfma", "-mf16c")
_AVX2_VNNI = _AVX2.extend("avx2_vnni", "avx_vnni", "-mavxvnni")
_AVX512 = _AVX2.extend("avx512", "avx512", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_AVX512_VNNI = _AVX512.extend("avx512_vnni", "avx512_vnni", "-mavx512vnni")
_AVX512_BF16 = _AVX512_VNNI.extend("avx512_bf16", "avx512_bf16", "-mavx512bf16")
_NEON_DOT = _BASELINE.extend("neon_dot", "dot", "-march=armv8.2-a+dotprod")

# Best first.
LEVELS = {
    "x86_64": (_AVX512_BF16, _AVX512_VNNI, _AVX512, _AVX2_VNNI, _AVX2, _BASELINE),
    "aarch64": (_NEON_DOT, _BASELINE),
}
# The LLVM target features that each level's flags enable.
LLVM_FEATURES = {
    **{flag: (f"+{flag[2:]}",) for level in LEVELS["x86_64"] for flag in level.flags},
    "-march=armv8.2-a+dotprod": ("+v8.2a", "+dotprod"),
}
# Intel's AMX, and Arm's BFMMLA.
_MATRIX_UNITS = {"amx_bf16": torch.bfloat16, "amx_fp16": torch.float16, "bf16": torch.bfloat16}


def architecture() -> str:
    return HOST.architecture


def all_levels(system: System = HOST) -> tuple[Level, ...]:
    return LEVELS.get(system.architecture, (_BASELINE,))


def matrix_unit_dtypes() -> set[torch.dtype]:
    """The dtypes for which this processor has matrix units, which only torch's kernels use."""
    return {dtype for feature, dtype in _MATRIX_UNITS.items() if feature in _host_features()}


def runnable_levels() -> list[Level]:
    """The levels that this processor runs, best first, from `OPDECK_CPU_ISA` down if it is set."""
    levels = [level for level in all_levels() if level.features <= _host_features()]
    names = [level.name for level in levels]
    best = choice("OPDECK_CPU_ISA", names)
    return levels[names.index(best) :] if best else levels


@functools.cache
def _host_features() -> frozenset[str]:
    # torch asks the processor itself; /proc/cpuinfo shows the host's under an emulator.
    base = {"AVX512": {"avx2", "avx512"}, "AVX2": {"avx2"}}
    features = base.get(torch.backends.cpu.get_cpu_capability(), set())
    if hasattr(torch.cpu, "get_capabilities"):
        extensions = {name for name, present in torch.cpu.get_capabilities().items() if present}
    else:
        extensions = _extensions_before_get_capabilities()
    return frozenset(features | (extensions - {"avx2"}))


def _extensions_before_get_capabilities() -> set[str]:
    if architecture() == "x86_64":
        probes = {"avx512_vnni": "_is_vnni_supported", "avx512_bf16": "_is_avx512_bf16_supported"}
        probes |= {"amx_bf16": "_is_amx_tile_supported", "amx_fp16": "_is_amx_fp16_supported"}
        return {name for name, probe in probes.items() if getattr(torch.cpu, probe, bool)()}
    return {"dot"} if architecture() == "aarch64" and _has_arm_dot_products() else set()


def _has_arm_dot_products() -> bool:
    if HOST.platform != "linux":
        return HOST.platform == "darwin"  # all of Apple's processors have them
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return bool(getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)
