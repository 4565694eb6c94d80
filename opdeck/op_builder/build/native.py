"""Turns a recipe into a loaded library: prebuilt, cached or compiled now."""

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from opdeck._utils.imports import release_of
from opdeck._utils.torch_internals import has_kernel
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Candidate, Kernel, KernelError

from . import cache
from .dependencies import Dependencies, folders_after, included_by, linked_by, rivals_of
from .digest import digest
from .failures import as_kernel_error
from .isa import architecture
from .toolchain import Compiler, torch_include_dirs, torch_library_dirs

INCLUDE_DIR = Path(__file__).parent / "include"
PREBUILT = "_prebuilt"
# libtorch's stable ABI as of 2.10: a library built for it loads under every later torch.
STABLE_ABI_FLAG = "-DTORCH_TARGET_VERSION=0x020a000000000000"

_INCLUDE = re.compile(rb'^\s*#\s*include\s*[<"]([^>"\n]+)[>"]', re.MULTILINE)
_namespaces: dict[str, torch.library.Library] = {}


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a library's bytes, and how its kernels reach the dispatcher."""

    builder: Declaration
    technology: str
    variant: str
    dispatch_key: str
    sources: tuple[Path, ...]
    flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    find_compiler: Callable[[], Compiler]
    _opened: list[Path] = field(default_factory=list, init=False, compare=False)

    @property
    def include_dirs(self) -> list[Path]:
        return [INCLUDE_DIR, *(self.builder.folder / d for d in self.builder.include_dirs)]

    @functools.cached_property
    def _code(self) -> dict[Path, bytes]:
        with as_kernel_error("a source cannot be read", OSError):
            return _read_with_headers(self.sources, self.include_dirs)

    @functools.cached_property
    def folder_name(self) -> str:
        """Holds no path and no torch version, so a cache survives a move and an upgrade."""
        code = self._code.values()
        key = digest(sys.platform, architecture(), *self.flags, *self.link_flags, *code)
        return f"{self.builder.NAME}-{self.variant}-{key}"

    def candidate(self) -> Candidate:
        return Candidate(self.technology, self._load, self._probe, self._fingerprint, self.variant)

    def build_into(self, root: Path) -> Path:
        compiler = self.find_compiler()
        flags = [*self.flags, *(f"-I{path}" for path in self.include_dirs + torch_include_dirs())]
        linking = [*(f"-L{path}" for path in torch_library_dirs()), *self.link_flags]
        progress = f"building {self.builder.NAME} for {self.variant}"

        def compile_to(output: Path) -> bytes | None:
            read = None if self.builder.is_built_in() else self._dependencies(compiler, flags)
            compiler.run([*flags, *self.sources, *linking, "-o", output], progress)
            if read and not read.are_unchanged(self.builder.folder):
                raise KernelError("a header changed while the compiler ran")
            return bytes(read) if read else None

        with as_kernel_error("the build left no library", OSError):
            folder = root / self.folder_name
            return cache.build(folder, compiler.identity, compile_to, self._is_current)

    def _dependencies(self, compiler: Compiler, flags: list[str]) -> Dependencies:
        """What the build reads beyond the recipe's own code, but for torch's stable headers."""
        torchs = set(torch_include_dirs())
        included = included_by(compiler, flags, self.sources)
        headers = {path for path in included if torchs.isdisjoint(path.parents)}
        folders = [source.parent for source in self.sources] + self.include_dirs[1:]
        folders += folders_after("-I", self.flags) + folders_after("-isystem", self.flags)
        paths = headers | rivals_of(headers, folders) | linked_by(self.link_flags)
        unknown = sorted(path for path in paths if path.resolve() not in self._code)
        return Dependencies.of(unknown, self.builder.folder, self.flags + self.link_flags)

    def _is_current(self, records: Iterator[bytes]) -> bool:
        if self.builder.is_built_in():  # the recipe holds all of its code
            return True
        return any(Dependencies.parse(r).are_unchanged(self.builder.folder) for r in records)

    def _is_not_outdated(self, records: Iterator[bytes]) -> bool:
        """The test for a library from elsewhere, which cannot be built again here."""
        edits = [Dependencies.parse(record).are_edited(self.builder.folder) for record in records]
        return not edits or not all(edits)

    def _existing(self, any_compiler: bool = False) -> Path | None:
        shipped = self.builder.folder / PREBUILT / self.folder_name
        if prebuilt := cache.find(shipped, suits=self._is_not_outdated):
            return prebuilt
        folder = cache.cache_root() / self.folder_name
        try:
            identity = self.find_compiler().identity
        except KernelError:
            return cache.find(folder, suits=self._is_not_outdated)
        if not any_compiler:
            return cache.find(folder, identity, self._is_current)
        # If this compiler has built the op before, it is the headers that no longer compile.
        has_built = cache.find(folder, identity)
        return cache.find(folder, suits=self._is_current if has_built else self._is_not_outdated)

    def _probe(self) -> Kernel:
        _require_stable_abi()
        if library := self._existing():
            with contextlib.suppress(KernelError):
                return self._open(library)
        self.find_compiler().run(["--version"])
        # Only the library knows its operators for certain. Until then, the sources' strings say.
        code, every = b"".join(self._code.values()), self.builder.kernel_operators
        named = {name: o for name, o in every.items() if f'"{name}"'.encode() in code}
        reason = f"it will be built for {self.variant} on first use"
        return Kernel(self.technology, named or every, self.variant, reason)

    def _fingerprint(self) -> str:
        library = self._opened[-1] if self._opened else self._existing()
        return f"{self.folder_name}/{library.name if library else ''}"

    def _load(self) -> Kernel:
        _require_stable_abi()
        if library := self._existing():
            cache.mark_used(library)
            with contextlib.suppress(KernelError):  # say, built against a newer C library
                return self._open(library)
        try:
            library = self.build_into(cache.cache_root())
        except KernelError:
            if library := self._existing(any_compiler=True):
                return self._open(library)
            raise
        cache.prune(self.builder.NAME)
        return self._open(library)

    def _open(self, path: Path) -> Kernel:
        with as_kernel_error("the library does not load", OSError, AttributeError):
            library = ctypes.PyDLL(str(path))
            add, remove = library.opdeck_register, library.opdeck_unregister
        add.argtypes, add.restype = [ctypes.c_char_p, ctypes.c_char_p], ctypes.c_void_p
        remove.argtypes, remove.restype = [ctypes.c_void_p], None

        def register(namespace: str) -> Callable[[], None]:
            handle = add(namespace.encode(), self.dispatch_key.encode())
            if not handle:
                raise KernelError("its kernels could not be registered with torch")
            return functools.partial(remove, handle)

        # A namespace of its own lets this library be called, and checked, before it is chosen.
        builder = self.builder
        namespace = f"_opdeck_{digest(builder.package, self.folder_name, path.name)}"
        if namespace not in _namespaces:
            private = torch.library.Library(namespace, "FRAGMENT")
            for schema in builder.schemas:
                private.define(schema)
            register(namespace)
            _namespaces[namespace] = private
        space = getattr(torch.ops, namespace)
        functions = {
            name: operator.guarded(getattr(space, name).default, native=True)
            for name, operator in builder.kernel_operators.items()
            if has_kernel(f"{namespace}::{name}", self.dispatch_key)
        }
        self._opened.append(path)
        origin = f"{'prebuilt' if PREBUILT in path.parts else 'built'} for {self.variant}"
        return Kernel(self.technology, functions, self.variant, origin, (), {}, register, library)


def _require_stable_abi() -> None:
    if release_of(torch.__version__) < (2, 10):
        raise KernelError(f"native kernels need torch 2.10 or newer, not {torch.__version__}")


def _read_with_headers(sources: Iterable[Path], include_dirs: list[Path]) -> dict[Path, bytes]:
    """The sources and the headers that they name outright, which takes no compiler."""
    contents: dict[Path, bytes] = {}
    pending = list(sources)
    while pending:
        path = pending.pop().resolve()
        if path in contents:
            continue
        contents[path] = path.read_bytes()
        for name in _INCLUDE.findall(contents[path]):
            places = (folder / name.decode() for folder in (path.parent, *include_dirs))
            pending += [place for place in places if place.is_file()]
    return contents
