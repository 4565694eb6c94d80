"""The interface through which opdeck uses a compiler. `build/recipe.py` drives it."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .declaration import Declaration
from .kernel import Functions, Kernel


class Build(NamedTuple):
    """One op's sources, to be built for one variant. A `Technology` gets it in its methods.

    Attributes:
        op: The op's builder.
        variant: One of the technology's `variants()`.
        sources: The absolute paths of the sources.
        include_dirs: The technology's include folders, followed by the op's.
    """

    op: Declaration
    variant: str
    sources: tuple[Path, ...]
    include_dirs: tuple[Path, ...]


class Technology(ABC):
    """How one kind of source is found, compiled and loaded. A backend lists an instance.

    A subclass needs only `name`, `compiler` and `load`. opdeck caches the binaries, checks each
    kernel before its first use, and reports on it.

    If a method raises, the op warns once and falls back to its next kernel. A `KernelError` is
    shown as it is, and a failed subprocess with its captured output. An error from `compile` or
    `load` counts as a fault of the kernel, which `opdeck report` marks `FAILED`, so raise from
    `probe` or `compiler` when the machine lacks something.

    A kernel is rebuilt after a change to a source, to a header that it names in an `#include`, to
    one of its `dependencies`, to the variant, `flags` or `compiler`, or to the file that defines
    the class. It is also checked again after a change to a Python module that it uses, to the op's
    samples or reference, or to the backend's `fingerprint()`.
    """

    name: str
    """An identifier, which names its kernels in `Kernel.operators` and in `opdeck report`."""
    suffixes: tuple[str, ...] = ()
    """It takes those of an op's `sources` that end in one of these.

    If your sources have a suffix of C, C++ or CUDA, leave this empty and have ops name the
    technology, or it would be given the sources of every op.
    """
    sources: Mapping[str, Sequence[str]] = {}
    """Its own sources for existing ops, by op name, relative to the folder of the class's file."""
    include_dirs: tuple[str | Path, ...] = ()
    """Its folders of headers, relative to the same folder."""
    binary_suffix: str = ".bin"
    """The suffix of the file that `compile` writes."""
    weight_packing: str | None = "tiles"
    """The layout of quantized weights that its kernels for the `linear` op read."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def sources_for(self, op: Declaration) -> Sequence[Path]:
        """Its own sources for the op, or else those of the op's that it takes.

        Override this to find sources in another way. With none, it has no kernel for the op.
        """
        if own := self.sources.get(op.NAME):
            return paths_from_class(self, "sources", own)
        if isinstance(op.sources, Mapping):
            return [op.folder / name for name in op.sources.get(self.name, ())]
        return [op.folder / name for name in op.sources if name.endswith(self.suffixes)]

    def probe(self) -> None:
        """Raise, with the reason, if none of its kernels can run here, as without a driver."""
        return

    def variants(self) -> Sequence[str]:
        """The devices or instruction sets to build for, best first.

        The first that builds and passes its check is used. If the first and the last both fail at
        the same `file:line: error`, those between are not tried. This is called after `probe` has
        passed, so an error here means an invalid setting, and reaches the caller.
        """
        return ("",)

    def flags(self, build: Build) -> Sequence[str]:
        """Strings for the cache key: whatever else decides the binary, such as compiler options."""
        return ()

    @abstractmethod
    def compiler(self) -> Iterable[str]:
        """Strings that change when the compiler does, such as its version. Raise if it is missing.

        If the compiler is missing, or fails on sources that it has never built, another compiler's
        cached binary is loaded. A warm cache can therefore be copied to a machine with no
        toolchain. So whatever decides where a binary can run belongs in the variant or the flags,
        and not here.
        """

    def dependencies(self, build: Build) -> Iterable[Path]:
        """Files that compiling reads, besides the sources and the headers that they name.

        This is called only before compiling.
        """
        return ()

    def compile(self, build: Build, output: Path) -> None:
        """Write the binary to `output`. Omit this if kernels compile at launch, like Triton's."""
        raise NotImplementedError

    @abstractmethod
    def load(self, build: Build, binary: Path | None) -> Functions | Kernel:
        """Return a dict with a function for each operator that it implements, by name.

        Each function takes the operator's arguments, which have been checked by then. `binary` is
        `None` if the class has no `compile`. A library that checks its own arguments and registers
        with torch is returned as a `Kernel` instead.
        """

    def operators(self, build: Build) -> Iterable[str]:
        """The operators that `load` will return, for a report before the first build.

        By default they are those whose names occur in the sources.
        """
        words = set(re.findall(rb"\w+", b" ".join(path.read_bytes() for path in build.sources)))
        every = build.op.kernel_operators
        return [name for name in every if name.encode() in words] or every


def paths_from_class(
    technology: Technology, attribute: str, names: Iterable[str | Path]
) -> list[Path]:
    """Resolve paths against the folder of the class that sets `attribute`, which may be a base."""
    classes = type(technology).__mro__
    owner = next((kind for kind in classes if vars(kind).get(attribute)), classes[0])
    return [Path(inspect.getfile(owner)).parent / name for name in names]
