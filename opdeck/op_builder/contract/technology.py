"""A way to turn an op's sources into kernels: all that opdeck must be told of a compiler."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .declaration import Declaration
from .kernel import Functions, Kernel


class Build(NamedTuple):
    """One op's sources, to be built for one of a technology's variants."""

    op: Declaration
    variant: str
    sources: tuple[Path, ...]
    include_dirs: tuple[Path, ...]
    """The technology's, then the op's."""


class Technology(ABC):
    """Says how sources are found, keyed, compiled and loaded. A backend lists an instance.

    opdeck caches the binaries, checks each kernel before its first use, and reports on it. If a
    method raises, the kernel is set aside with that reason, and the op runs its next one.
    """

    name: str
    """What its kernels are called in `Kernel.operators` and in the report."""
    suffixes: tuple[str, ...] = ()
    """It takes those of an op's `sources` that end in one of these."""
    sources: Mapping[str, Sequence[str]] = {}
    """Its own sources for others' ops, by the op's name, as paths from the class's folder."""
    include_dirs: tuple[str | Path, ...] = ()
    """Where `#include` looks after the including file's folder, as paths from the class's."""
    binary_suffix: str = ".bin"
    weight_packing: str | None = "tiles"
    """The quantized weights that its kernels for the `linear` op read."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def sources_for(self, op: Declaration) -> Sequence[Path]:
        """Its own sources for the op, or else the op's. With none, it has no kernel for the op."""
        if own := self.sources.get(op.NAME):
            return paths_from_class(self, "sources", own)
        if isinstance(op.sources, Mapping):
            return [op.folder / name for name in op.sources.get(self.name, ())]
        return [op.folder / name for name in op.sources if name.endswith(self.suffixes)]

    def probe(self) -> None:
        """Raise with the reason if none of its kernels can run here."""
        return

    def variants(self) -> Sequence[str]:
        """The devices or instruction sets to build for, best first.

        It is asked once `probe` has passed, so an error here means a bad setting, and is raised.
        """
        return ("",)

    def flags(self, build: Build) -> Sequence[str]:
        """Whatever decides the binary, besides its sources, its variant and the compiler."""
        return ()

    @abstractmethod
    def compiler(self) -> Iterable[str]:
        """Words that change when the compiler does, such as its version. Raise if it is missing."""

    def dependencies(self, build: Build) -> Iterable[Path]:
        """The files that compiling reads, besides the sources and what they `#include` by name."""
        return ()

    def compile(self, build: Build, output: Path) -> None:
        """Write the binary. A technology that compiles when it is called leaves this out."""
        raise NotImplementedError

    @abstractmethod
    def load(self, build: Build, binary: Path | None) -> Functions | Kernel:
        """A function for each operator that it serves. `binary` is None if there is no `compile`.

        A library that checks its own arguments and registers with torch is returned as a `Kernel`.
        """

    def operators(self, build: Build) -> Iterable[str]:
        """The operators that `load` will give, for a report on what is not compiled yet."""
        words = set(re.findall(rb"\w+", b" ".join(path.read_bytes() for path in build.sources)))
        every = build.op.kernel_operators
        return [name for name in every if name.encode() in words] or every


def paths_from_class(
    technology: Technology, attribute: str, names: Iterable[str | Path]
) -> list[Path]:
    """The names start at the folder of the class that sets `attribute`, which may be a base."""
    classes = type(technology).__mro__
    owner = next((kind for kind in classes if vars(kind).get(attribute)), classes[0])
    return [Path(inspect.getfile(owner)).parent / name for name in names]
