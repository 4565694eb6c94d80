"""Chooses the C++ compiler: the user's, else the system's if it works, else the one from pip."""

import functools
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from opdeck._utils.errors import tolerating
from opdeck.op_builder.contract.kernel import KernelError

from .cache import cache_root
from .failures import as_kernel_error
from .systems import HOST, System
from .toolchain import Compiler, compiler_key
from .zig import Zig, installed_zig

_ADVICE = "install opdeck with its 'compiler' extra (pip install ziglang)"
_ZIG_NAMES = {"zig", "ziglang", "python-zig"}
# The newest library feature that the kernels use. A stricter trial would reject g++ 10.
_TRIAL = "#include <bit>\nunsigned four() { return std::bit_ceil(3u); }\n"


def find_cxx() -> Compiler:
    # torch's headers and ours rule out MSVC, and MinGW's GCC spills AVX registers to a misaligned
    # stack. So on Windows, CXX and PATH are ignored.
    if HOST.is_windows:
        return find_zig(HOST)
    if chosen := os.environ.get("CXX", "").strip():
        return _named(chosen)
    # An environment that is not activated keeps its own compiler beside its Python.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    faults = []
    for name in ("c++", "g++", "clang++"):
        if program := shutil.which(name, path=path):
            compiler = Compiler((program,))
            if not (fault := _fault_of(compiler, compiler.identity)):
                return compiler
            faults.append(fault)
    if zig := installed_zig():
        return Zig((zig,), HOST)
    cause = f" that works ({faults[0]})" if faults else ""
    raise KernelError(f"no C++ compiler was found{cause}: {_ADVICE}, or g++ or clang++")


def find_zig(system: System, *options: str) -> Zig:
    if not (zig := installed_zig()):
        raise KernelError(f"no C++ compiler for {system.zig_target} was found: {_ADVICE}")
    return Zig((zig,), system, options)


def _named(chosen: str) -> Compiler:
    try:  # a path with spaces, or a command with arguments such as "ccache g++"
        words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    except ValueError as error:
        raise KernelError(f"CXX={chosen!r} is not a command: {error}") from None
    if not (program := shutil.which(words[0])):
        raise KernelError(
            f"no C++ compiler: CXX={chosen!r} was not found. Unset it to use the system's "
            f"compiler; if there is none, {_ADVICE}"
        )
    for index, word in enumerate(words[1:], start=1):
        if word == "c++" and Path(words[index - 1]).name in _ZIG_NAMES:
            return Zig((program, *words[1:index]), HOST, tuple(words[index + 1 :]))
    return Compiler((program, *words[1:]))


@functools.cache
def _fault_of(compiler: Compiler, identity: tuple[str, ...]) -> str | None:
    """Why the compiler cannot build a kernel, or None. One with a cached build is not tried."""
    if _is_apples_stub(compiler.command[0]):
        return "Apple's command line tools are not installed"
    with tolerating(OSError):  # such as a cache in another user's home
        if any(cache_root().glob(f"*/{compiler_key(identity)}-*")):
            return None
    try:
        with (
            as_kernel_error("it cannot be tried", OSError),
            tempfile.TemporaryDirectory(prefix="opdeck-") as scratch,
        ):
            source, library = Path(scratch, "trial.cpp"), Path(scratch, "trial")
            source.write_text(_TRIAL, encoding="utf-8")
            compiler.run(["-std=c++20", *HOST.library_flags, source, "-o", library])
            return None if library.is_file() else f"{compiler.command[0]} writes no library"
    except KernelError as error:
        return str(error).partition("\n")[0]


def _is_apples_stub(program: str) -> bool:
    """Running the stub would open a dialog, which `xcode-select` does not."""
    selector = Path(program).with_name("xcode-select")
    if HOST.platform != "darwin" or not selector.exists():
        return False
    try:
        Compiler((str(selector),)).run(["--print-path"])
    except KernelError:
        return True
    return False
