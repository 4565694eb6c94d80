"""The files that a build read, as its compiler names them, and whether they have changed since."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opdeck._utils.errors import tolerating
from opdeck.op_builder.contract.kernel import KernelError

from .digest import digest
from .toolchain import Compiler

# These change which headers a compiler finds.
_SETTINGS = ("CPATH", "CPLUS_INCLUDE_PATH", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_DISTRIBUTION = ("/usr/include/", "/usr/lib")
_PACKAGE = "$PACKAGE/"  # stands for the op's folder, which may move
_INCLUDE = re.compile(rb'^\s*#\s*include\s*[<"]([^>"\n]+)[>"]', re.MULTILINE)
_WORD = re.compile(r"(?:\\[ #]|\S)+", re.ASCII)


class _File(NamedTuple):
    name: str
    stamp: str  # size and times: while these are unchanged, the file need not be read
    checksum: str  # empty if there is no such file


@dataclass(frozen=True)
class Dependencies:
    settings: list[str]
    files: list[_File]

    @classmethod
    def of(cls, paths: Iterable[Path], package: Path, flags: Sequence[str]) -> "Dependencies":
        settings = _settings()
        # If a flag has the package's absolute path, a copy of the package still reads the original.
        is_movable = not any(str(package) in text for text in (*flags, *settings))
        files = []
        for path in paths:
            name = str(path)
            if is_movable and path.is_relative_to(package):
                name = f"{_PACKAGE}{path.relative_to(package)}"
            files.append(_File(name, _stamp(str(path)), _checksum(str(path))))
        return cls(settings, files)

    @classmethod
    def parse(cls, text: bytes) -> "Dependencies":
        settings, files = json.loads(text)
        return cls(settings, [_File(*file) for file in files])

    def __bytes__(self) -> bytes:
        return json.dumps([self.settings, self.files]).encode()

    def are_unchanged(self, package: Path) -> bool:
        return self.settings == _settings() and not any(self._changes(package))

    def are_edited(self, package: Path) -> bool:
        """Whether a file exists and differs, for a binary that was built on another machine.

        This machine may lack that build's headers, and has its own versions of the system's.
        """
        present = filter(os.path.exists, self._changes(package))
        return any(not os.path.realpath(path).startswith(_DISTRIBUTION) for path in present)

    def _changes(self, package: Path) -> Iterator[str]:
        for name, stamp, checksum in self.files:
            path = f"{package}/{name.removeprefix(_PACKAGE)}" if name.startswith(_PACKAGE) else name
            if _stamp(path) != stamp and _checksum(path) != checksum:
                yield path


def read_with_headers(sources: Iterable[Path], include_dirs: Sequence[Path]) -> dict[Path, bytes]:
    """Read the sources, and the headers that they `#include` by name, without a compiler."""
    contents: dict[Path, bytes] = {}
    pending = list(sources)
    while pending:
        path = pending.pop().resolve()
        if path in contents:
            continue
        contents[path] = path.read_bytes()
        for name in _INCLUDE.findall(contents[path]):
            header = name.decode(errors="surrogateescape")
            places = (folder / header for folder in (path.parent, *include_dirs))
            pending += [place for place in places if place.is_file()]
    return contents


def included_by(compiler: Compiler, flags: Sequence[str], sources: Sequence[Path]) -> set[Path]:
    """Every file that the preprocessor reads."""
    # nvcc answers for only one of its architectures, and clang warns of a flag for the linker.
    targets = [[flag] for flag in flags if flag.startswith("-gencode=")] or [[]]
    common = [flag for flag in flags if flag != "-shared" and [flag] not in targets]
    found = set()
    with tempfile.TemporaryDirectory(prefix="opdeck-") as scratch:
        rule = Path(scratch, "rule")
        for source in sources:
            for target in targets:
                compiler.run([*common, *target, "-M", source, "-MF", rule])
                found |= _prerequisites(os.fsdecode(rule.read_bytes()))
    for path in found:
        if not path.exists():  # a rule cannot spell every name, such as one with a tab
            raise KernelError(
                f"an edit to {path} would go unnoticed: the compiler garbles its path"
            )
    return found


def shadowing_paths(headers: Iterable[Path], folders: Sequence[Path]) -> set[Path]:
    """The paths at which a new file would be included instead of one of the headers."""
    names = {h.relative_to(folder) for h in headers for folder in folders if folder in h.parents}
    return {folder / name for name in names for folder in folders}


def folders_after(option: str, flags: Sequence[str]) -> list[Path]:
    """The folders that `flags` give to an option such as `-I`, in one word or two."""
    pairs = zip(flags, [*flags[1:], ""], strict=False)
    return [Path(flag[len(option) :] or after) for flag, after in pairs if flag.startswith(option)]


def linked_by(flags: Sequence[str]) -> set[Path]:
    """The objects and static libraries that `flags` put into a library."""
    found = {Path(flag) for flag in flags if flag.endswith((".a", ".o")) and flag[0] != "-"}
    for folder in folders_after("-L", flags):
        found |= {folder / f"lib{flag[2:]}.a" for flag in flags if flag.startswith("-l")}
    return found


def _prerequisites(rule: str) -> set[Path]:
    """The files that a Makefile rule depends on, as the compiler's `-M` option writes it."""
    line = rule.replace("\r\n", "\n").replace("\\\n", " ").partition("\n")[0]
    words = _WORD.findall(line.partition(": ")[2])
    return {Path(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")) for word in words}


def _settings() -> list[str]:
    return [os.environ.get(name, "") for name in _SETTINGS]


def _stamp(path: str) -> str:
    with tolerating(OSError):
        about = os.stat(path)
        return f"{about.st_size}:{about.st_mtime_ns}:{about.st_ctime_ns}"
    return ""


def _checksum(path: str) -> str:
    with tolerating(OSError):
        return digest(Path(path).read_bytes())
    return ""
