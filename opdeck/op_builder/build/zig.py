"""The compiler that pip installs: zig's clang, which brings its own C++ library and linker."""

import atexit
import functools
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opdeck._utils.errors import tolerating

from .cache import cache_root
from .isa import LLVM_FEATURES
from .systems import System
from .toolchain import Compiler


@dataclass(frozen=True)
class Zig(Compiler):
    """`command` starts zig itself, and `options` follow its `c++`."""

    system: System
    options: tuple[str, ...] = ()

    @property
    def identity(self) -> tuple[str, ...]:
        return (*super().identity, self.system.zig_target, *self._options)

    @property
    def _options(self) -> tuple[str, ...]:
        # The library would otherwise call the `new` of a libstdc++ that the process has loaded, and
        # crash on that runtime's `bad_alloc`.
        own_symbols = ("-Wl,-Bsymbolic",) if self.system.platform == "linux" else ()
        return (*own_symbols, *self.options)

    def run(self, arguments: Sequence[str | Path], progress: str = "") -> str:
        # Without a target, zig builds for this very processor. It also adds debugging information.
        defaults = ("-target", self.system.zig_target, "-mcpu=baseline", "-s")
        words = [word for argument in arguments for word in _for_clang(str(argument))]
        # zig's local cache would keep a second copy of each library, which nothing uses again.
        with tempfile.TemporaryDirectory(prefix="opdeck-", ignore_cleanup_errors=True) as scratch:
            caches = {"ZIG_LOCAL_CACHE_DIR": scratch, "ZIG_GLOBAL_CACHE_DIR": _runtime_cache()}
            return self._run(["c++", *defaults, *self._options, *words], progress, caches)


def installed_zig() -> str | None:
    """The program in the `ziglang` package."""
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        return None
    program = Path(spec.origin).with_name("zig.exe" if os.name == "nt" else "zig")
    return str(program) if program.is_file() else None


def _for_clang(argument: str) -> list[str]:
    """If zig saw a level's flags, it would build its C++ library again for each level."""
    if argument not in LLVM_FEATURES:
        return [argument]
    features = LLVM_FEATURES[argument]
    return [word for name in features for word in ("-Xclang", "-target-feature", "-Xclang", name)]


def _runtime_cache() -> str:
    """Where zig keeps the C++ library that it builds on first use. It must be writable.

    In a temporary folder, each process spends about two CPU-minutes on building it again.
    """
    folder = Path(os.environ.get("ZIG_GLOBAL_CACHE_DIR") or cache_root() / "zig")
    with tolerating(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        # `tempfile` would try for hours in a folder that Windows refuses.
        (folder / "writable").write_bytes(b"")
        return str(folder)
    return _private_folder()


@functools.cache
def _private_folder() -> str:
    folder = tempfile.mkdtemp(prefix="opdeck-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
