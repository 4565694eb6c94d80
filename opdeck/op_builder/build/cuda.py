"""The `cuda` technology: an op's CUDA C++ sources, built with nvcc.

`TORCH_CUDA_ARCH_LIST` names the architectures, and defaults to those of the visible GPUs.
`CUDA_HOME` names the toolkit, and nvcc's own `NVCC_CCBIN` its host compiler.
"""

import functools
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import KernelError
from opdeck.op_builder.contract.technology import Build

from .native import STABLE_ABI_FLAG, Native
from .recipe import Recipe
from .systems import HOST
from .toolchain import Compiler, torch_include_dirs

_ARCH_LIST = "TORCH_CUDA_ARCH_LIST"
_ARCHITECTURE = re.compile(r"(\d{1,2})\.(\d[af]?)(\+PTX)?")
_FAMILIES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}
_CODE_FLAGS = ("-std=c++20", "-O3", "--expt-relaxed-constexpr", "-DUSE_CUDA", STABLE_ABI_FLAG)
_LIBRARY_FLAGS = (
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "--forward-unknown-to-host-compiler",
)


class Cuda(Native):
    """A variant joins nvcc's names with "+": sm_90 for machine code, compute_90 for PTX."""

    name = "cuda"
    suffixes = (".cu",)
    dispatch_key = "CUDA"

    def probe(self) -> None:
        if torch.version.cuda is None:
            raise KernelError(f"CUDA C++ needs a CUDA build of torch, not {torch.__version__}")
        if HOST.is_windows:
            raise KernelError("CUDA C++ cannot be built on Windows: nvcc needs MSVC there")
        if not _wanted_architectures():
            raise KernelError(f"no GPU is visible: name its architecture in {_ARCH_LIST}")
        super().probe()

    def variants(self) -> Sequence[str]:
        return ["+".join(wanted_codes())]

    def find_compiler(self) -> Compiler:
        return find_nvcc()

    def compile_flags(self, build: Build) -> Sequence[str]:
        codes = build.variant.split("+")
        generate = (f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes)
        return (*_CODE_FLAGS, *_LIBRARY_FLAGS, *generate, *build.op.nvcc_flags)

    def link_flags(self, build: Build) -> Sequence[str]:
        # A CPU build of torch can compile the library, though not load it.
        libraries = ("-ltorch_cpu", "-ltorch_cuda") if torch.version.cuda else ("-ltorch_cpu",)
        return (*libraries, *build.op.link_flags)


def recipe(builder: Declaration, codes: Sequence[str]) -> Recipe:
    return Recipe(Cuda(), builder, "+".join(codes))


def compile_device_code(
    builder: Declaration, source: Path, code: str, ptx: Path, cubin: Path
) -> None:
    """Compile one source's device code to PTX and to a cubin, for inspection."""
    nvcc = find_nvcc()
    folders = (*recipe(builder, [code]).build.include_dirs, *torch_include_dirs())
    flags = (*_CODE_FLAGS, *builder.nvcc_flags, *(f"-I{folder}" for folder in folders))
    nvcc.run([*flags, f"-arch={code}", "-ptx", source, "-o", ptx], f"compiling {source.name}")
    nvcc.run([*flags, f"-arch={code}", "-cubin", ptx.absolute(), "-o", cubin])


def wanted_codes() -> list[str]:
    """What TORCH_CUDA_ARCH_LIST asks for, each once; without it, the visible GPUs' own."""
    words = _wanted_architectures()
    codes = set()
    for word in " ".join(_FAMILIES.get(word, word) for word in words).split():
        if not (match := _ARCHITECTURE.fullmatch(word)):
            raise KernelError(
                f"{_ARCH_LIST} holds {word!r}, which is not an architecture such as 8.0, 9.0a or "
                f"12.0+PTX, nor one of {', '.join(_FAMILIES)}"
            )
        major, minor, ptx = match.groups()
        codes |= {(int(major), minor, False), (int(major), minor, bool(ptx))}
    return [f"{'compute' if ptx else 'sm'}_{major}{minor}" for major, minor, ptx in sorted(codes)]


def _wanted_architectures() -> list[str]:
    text = os.environ.get(_ARCH_LIST, "").strip().strip("\"'")
    if text in ("", "native"):
        found = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        return [f"{major}.{minor}" for major, minor in found]
    return re.findall(r"[^;,\s]+", text)


def find_nvcc() -> Compiler:
    """The toolkit's compiler, if it is of the same major release as torch's CUDA."""
    wanted = torch.version.cuda
    toolkit = f"the CUDA {wanted} toolkit" if wanted else "the CUDA toolkit"
    if home := os.environ.get("CUDA_HOME", "").strip():
        if not (program := shutil.which("nvcc", path=Path(home, "bin"))):
            raise KernelError(f"CUDA_HOME={home!r} has no bin/nvcc: point it at {toolkit}")
    else:
        folders = (os.environ.get("PATH", ""), Path(sys.executable).parent, "/usr/local/cuda/bin")
        if not (program := shutil.which("nvcc", path=os.pathsep.join(map(str, folders)))):
            raise KernelError(f"nvcc was not found: install {toolkit}, or set CUDA_HOME")
    compiler = Compiler((program,))
    if wanted:
        release = _release(compiler, compiler.identity)
        if release.partition(".")[0] != wanted.partition(".")[0]:
            raise KernelError(
                f"{program} is from CUDA {release}, but torch was built with CUDA {wanted}: "
                f"point CUDA_HOME at {toolkit}, or install a torch built with CUDA {release}"
            )
    return compiler


@functools.cache
def _release(compiler: Compiler, _identity: tuple[str, ...]) -> str:
    banner = compiler.run(["--version"])
    if not (match := re.search(r"release (\d+\.\d+)", banner)):
        raise KernelError(f"{compiler.command[0]} does not say its release: {banner.strip()!r}")
    return match[1]
