"""What C++ and CUDA share: a library that a compiler builds on libtorch's stable ABI."""

import ctypes
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from opdeck._utils.imports import release_of
from opdeck._utils.torch_internals import has_kernel, operators_with_kernel
from opdeck.op_builder.contract.kernel import Kernel, KernelError
from opdeck.op_builder.contract.technology import Build, Technology

from .dependencies import folders_after, included_by, linked_by, read_with_headers, shadowing_paths
from .digest import digest
from .failures import as_kernel_error
from .signatures import check_signatures
from .toolchain import Compiler, torch_include_dirs, torch_library_dirs

INCLUDE_DIR = Path(__file__).parent / "include"
# libtorch's stable ABI as of 2.10: a library built for it loads under every later torch.
STABLE_ABI_FLAG = "-DTORCH_TARGET_VERSION=0x020a000000000000"

_namespaces: dict[str, torch.library.Library] = {}


class Native(Technology):
    """Its libraries name their kernels with `OPDECK_KERNELS`, and the dispatcher calls them."""

    dispatch_key: str
    include_dirs = (INCLUDE_DIR,)
    binary_suffix = ".so"

    @abstractmethod
    def find_compiler(self) -> Compiler: ...

    @abstractmethod
    def compile_flags(self, build: Build) -> Sequence[str]: ...

    @abstractmethod
    def link_flags(self, build: Build) -> Sequence[str]: ...

    def probe(self) -> None:
        if release_of(torch.__version__) < (2, 10):
            raise KernelError(f"native kernels need torch 2.10 or newer, not {torch.__version__}")

    def flags(self, build: Build) -> Sequence[str]:
        return (*self.compile_flags(build), *self.link_flags(build))

    def compiler(self) -> Iterable[str]:
        return self.find_compiler().identity

    def dependencies(self, build: Build) -> Iterable[Path]:
        """All that the compiler and the linker read, but for torch's stable headers."""
        torch_dirs, flags = set(torch_include_dirs()), self.compile_flags(build)
        included = included_by(self.find_compiler(), self._with_includes(build), build.sources)
        headers = {path for path in included if torch_dirs.isdisjoint(path.parents)}
        folders = [source.parent for source in build.sources]
        folders += [folder for folder in build.include_dirs if folder != INCLUDE_DIR]
        folders += folders_after("-I", flags) + folders_after("-isystem", flags)
        return headers | shadowing_paths(headers, folders) | linked_by(self.link_flags(build))

    def compile(self, build: Build, output: Path) -> None:
        linking = [*(f"-L{path}" for path in torch_library_dirs()), *self.link_flags(build)]
        self.find_compiler().run(
            [*self._with_includes(build), *build.sources, *linking, "-o", output],
            progress=f"building {build.op.NAME} for {build.variant}",
        )

    def operators(self, build: Build) -> Iterable[str]:
        self.find_compiler().run(["--version"])  # report a compiler that does not start
        # Only the built library knows its operators for certain, so look for their names in the
        # sources.
        code = b"".join(read_with_headers(build.sources, build.include_dirs).values())
        every = build.op.kernel_operators
        return [name for name in every if f'"{name}"'.encode() in code] or every

    def load(self, build: Build, binary: Path | None) -> Kernel:
        with as_kernel_error("the library does not load", OSError, AttributeError):
            library = ctypes.PyDLL(str(binary))
            add, remove = library.opdeck_register, library.opdeck_unregister
            check_signatures(library, build.op.kernel_operators)
        add.argtypes, add.restype = [ctypes.c_char_p, ctypes.c_char_p], ctypes.c_void_p
        remove.argtypes, remove.restype = [ctypes.c_void_p], None

        def register(namespace: str) -> Callable[[], None]:
            handle = add(namespace.encode(), self.dispatch_key.encode())
            if not handle:
                raise KernelError("its kernels could not be registered with torch")
            return functools.partial(remove, handle)

        # A private namespace lets this library be called and checked before it is chosen.
        op = build.op
        namespace = f"_opdeck_{digest(op.qualified_name, str(binary))}"
        if namespace not in _namespaces:
            private = torch.library.Library(namespace, "FRAGMENT")
            for schema in op.schemas:
                private.define(schema)
            register(namespace)
            _namespaces[namespace] = private
        space = getattr(torch.ops, namespace)
        functions = {
            name: operator.guarded(getattr(space, name).default, native=True)
            for name, operator in op.kernel_operators.items()
            if has_kernel(f"{namespace}::{name}", self.dispatch_key)
        }
        # Registering a library that two ops share would also install the other's kernels,
        # unchecked.
        is_shared = not op.is_built_in() and self._count_kernels(namespace) > len(functions)
        return Kernel(
            self.name, functions, register=None if is_shared else register, library=library
        )

    def _count_kernels(self, namespace: str) -> int:
        names = operators_with_kernel(self.dispatch_key)
        return sum(name.startswith(f"{namespace}::") for name in names)

    def _with_includes(self, build: Build) -> list[str]:
        folders = (*build.include_dirs, *torch_include_dirs())
        return [*self.compile_flags(build), *(f"-I{folder}" for folder in folders)]
