"""Takes a technology's sources to a loaded kernel: prebuilt, cached or compiled now.

The cache key always includes the sources, the headers that they name and the file of a plugin's
technology class, so a plugin cannot forget them.

With no compiler, or with one that fails on an op that it has never built, any compiler's intact
library for the same key is loaded, unless one of its recorded headers is here and differs. If an
edited header no longer compiles, the op falls back to its next kernel and not to the old library.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from opdeck._utils.text import unknown
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import (
    BrokenKernelError,
    Candidate,
    Functions,
    Kernel,
    KernelError,
)
from opdeck.op_builder.contract.technology import Build, Technology, paths_from_class

from . import cache
from .dependencies import Dependencies, read_with_headers
from .digest import digest
from .failures import as_kernel_error, place_of_first_error
from .imports import file_defining, fingerprint_of_code, fingerprint_with_imports
from .systems import HOST, System
from .toolchain import compiler_key

PREBUILT = "_prebuilt"


def candidates(technology: Technology, builder: Declaration) -> list[Candidate]:
    """One for each variant, best first; none if the technology has no sources for the op."""
    try:
        with as_kernel_error("it cannot run here", Exception):
            if not technology.sources_for(builder):
                return []
            technology.probe()
    except KernelError as error:
        unavailable = functools.partial(_raise_unavailable, str(error))
        return [Candidate(technology.name, unavailable, unavailable, unavailable)]
    with as_kernel_error(f"{technology.name} has a bad setting", Exception):
        variants = technology.variants()
    recipes = [Recipe(technology, builder, variant) for variant in variants]
    for recipe in recipes[1:-1]:
        recipe.extremes = (recipes[0], recipes[-1])
    return [recipe.candidate() for recipe in recipes]


def guarded(builder: Declaration, functions: Functions) -> Functions:
    """Wrap the functions of the op's operators with `Operator.guarded`, and drop any others."""
    operators = builder.kernel_operators
    return {
        name: op.guarded(functions[name]) for name, op in operators.items() if name in functions
    }


class Recipe:
    """One variant of a technology's kernel for an op."""

    def __init__(
        self, technology: Technology, builder: Declaration, variant: str, system: System = HOST
    ) -> None:
        self.technology, self.builder, self.variant = technology, builder, variant
        self.system = system
        folders = paths_from_class(technology, "include_dirs", technology.include_dirs)
        folders += [builder.folder / name for name in builder.include_dirs]
        sources = map(Path, technology.sources_for(builder))
        self.build = Build(builder, variant, tuple(sources), tuple(folders))
        # For a variant in the middle of the list: the best variant and the most basic.
        self.extremes: tuple[Recipe, Recipe] | None = None
        self._is_compiled = type(technology).compile is not Technology.compile
        # A plugin's Technology class affects its binaries as much as the sources do.
        self._plugin_classes = [
            kind
            for kind in type(technology).__mro__
            if issubclass(kind, Technology) and not kind.__module__.startswith("opdeck.op_builder.")
        ]
        self._binary: Path | None = None  # the one that was loaded, and its Python functions
        self._functions: Functions = {}
        self._failure: BrokenKernelError | None = None

    def candidate(self) -> Candidate:
        name = self.technology.name
        return Candidate(name, self._load, self._probe, self._fingerprint, self.variant)

    @functools.cached_property
    def folder_name(self) -> str:
        """The name of the build's folder in the cache, which hashes all that decides the binary.

        The hash covers no path and no torch version, so a cache survives a move and an upgrade. It
        covers nothing of the building machine either, so a cross-built library is found on its
        target.
        """
        files = map(file_defining, self._plugin_classes)
        plugin = [path.read_bytes() if path else self.technology.name for path in files]
        label = re.sub(r"[^\w+]", "_", self.variant or self.technology.name, flags=re.ASCII)[:120]
        whole_variant = [self.variant] if label != self.variant else []
        code = (*self._code.values(), *plugin, *whole_variant)
        key = digest(self.system.platform, self.system.architecture, *self._flags, *code)
        return f"{self.builder.NAME}-{label}-{key}"

    def build_into(self, root: Path) -> Path:
        def compile_to(output: Path) -> bytes | None:
            read = None if self._is_built_in else self._dependencies()
            self.technology.compile(self.build, output)
            if not output.is_file():
                raise KernelError("the compiler wrote no binary")
            if read and not read.are_unchanged(self.builder.folder):
                raise KernelError("a header changed while the compiler ran")
            return bytes(read) if read else None

        folder, compiler = root / self.folder_name, self._compiler()
        try:
            with as_kernel_error("it does not build", Exception):
                suffix = self.technology.binary_suffix
                binary = cache.build(folder, compiler, compile_to, self._is_current, suffix)
        except KernelError as error:
            raise self._note_failure(error, root) from error
        cache.note_failure(folder, compiler, None)
        return binary

    def open(self, binary: Path | None) -> Kernel:
        with as_kernel_error("it does not load", Exception):
            loaded = self.technology.load(self.build, binary)
            if not isinstance(loaded, Kernel):
                self._functions = dict(loaded)
                self._check_operator_names()
                loaded = Kernel(self.technology.name, guarded(self.builder, self._functions))
        self._binary = binary
        if binary is None:
            name, target = self.technology.name, self.builder.target.name
            reason = f"{name} is the best technology that {target} takes"
        else:
            reason = f"{'prebuilt' if PREBUILT in binary.parts else 'built'}{self._for_variant}"
        return replace(loaded, name=self.technology.name, variant=self.variant, reason=reason)

    def _check_operator_names(self) -> None:
        """A binary may also serve the other ops of its package."""
        op = self.builder
        for name in self._functions.keys() - op.neighbouring_operators():
            if name not in op.kernel_operators:
                problem = unknown(name, f"operator of {op.NAME}", op.kernel_operators)
                raise KernelError(f"its load() gives {problem}")

    def _note_failure(self, error: KernelError, root: Path) -> BrokenKernelError:
        cache.note_failure(root / self.folder_name, self._compiler(), str(error))
        self._failure = BrokenKernelError(str(error))
        return self._failure

    @property
    def _for_variant(self) -> str:
        return f" for {self.variant}" if self.variant else ""

    @property
    def _is_built_in(self) -> bool:
        """Whether op and technology are both opdeck's, so that the key covers all their code."""
        return self.builder.is_built_in() and not self._plugin_classes

    @functools.cached_property
    def _code(self) -> dict[Path, bytes]:
        try:
            with as_kernel_error("a source cannot be read", OSError):
                return read_with_headers(self.build.sources, self.build.include_dirs)
        except KernelError as error:
            raise BrokenKernelError(str(error)) from error

    @functools.cached_property
    def _flags(self) -> Sequence[str]:
        with as_kernel_error("its flags() failed", Exception):
            return [str(flag) for flag in self.technology.flags(self.build)]

    def _compiler(self) -> str:
        with as_kernel_error("its compiler is missing", Exception):
            return compiler_key(self.technology.compiler())

    def _dependencies(self) -> Dependencies:
        paths = map(Path, self.technology.dependencies(self.build))
        further = sorted(path for path in paths if path.resolve() not in self._code)
        return Dependencies.of(further, self.builder.folder, self._flags)

    def _is_current(self, records: Iterator[bytes]) -> bool:
        folder = self.builder.folder
        return self._is_built_in or any(
            Dependencies.parse(r).are_unchanged(folder) for r in records
        )

    def _is_not_outdated(self, records: Iterator[bytes]) -> bool:
        """A looser test than `_is_current`, for a binary that cannot be rebuilt on this machine."""
        edits = [Dependencies.parse(record).are_edited(self.builder.folder) for record in records]
        return not edits or not all(edits)

    def _existing(self, any_compiler: bool = False) -> Path | None:
        """An up-to-date prebuilt or cached binary, by this compiler unless `any_compiler`."""
        find = functools.partial(cache.find, suffix=self.technology.binary_suffix)
        shipped = self.builder.folder / PREBUILT / self.folder_name
        if prebuilt := find(shipped, accepts=self._is_not_outdated):
            return prebuilt
        folder = cache.cache_root() / self.folder_name
        try:
            compiler = self._compiler()
        except KernelError:
            return find(folder, accepts=self._is_not_outdated)
        if not any_compiler:
            return find(folder, compiler, self._is_current)
        # If this compiler has built the op before, it is the headers that no longer compile.
        has_built = find(folder, compiler)
        return find(folder, accepts=self._is_current if has_built else self._is_not_outdated)

    def _probe(self) -> Kernel:
        if not self._is_compiled:
            return self._open_uncompiled()
        if binary := self._existing():
            with contextlib.suppress(KernelError):
                return self.open(binary)
        if failure := cache.failure_in(cache.cache_root() / self.folder_name, self._compiler()):
            return self._open_other_compilers(BrokenKernelError(f"when last tried, {failure}"))
        with as_kernel_error("it cannot be built", Exception):
            names = set(self.technology.operators(self.build))
        served = {name: op for name, op in self.builder.kernel_operators.items() if name in names}
        reason = f"it will be built{self._for_variant} on first use"
        return Kernel(self.technology.name, served, self.variant, reason)

    def _load(self) -> Kernel:
        if not self._is_compiled:
            return self._open_uncompiled()
        if binary := self._existing():
            cache.mark_used(binary)
            with contextlib.suppress(KernelError):  # it may need a newer C library
                return self.open(binary)
        try:
            binary = self._build()
        except KernelError as error:
            return self._open_other_compilers(error)
        cache.prune(self.builder.NAME)
        try:
            return self.open(binary)
        except KernelError as error:
            raise self._note_failure(error, cache.cache_root()) from error

    def _build(self) -> Path:
        if failure := self._failure or self._error_of_every_variant():
            raise self._note_failure(failure, cache.cache_root())
        return self.build_into(cache.cache_root())

    def _error_of_every_variant(self) -> KernelError | None:
        """If the best and the most basic variant fail at the same line, so would those between."""
        if not self.extremes:
            return None
        best, most_basic = self.extremes
        if not (place := place_of_first_error(best._failure)):
            return None
        with contextlib.suppress(KernelError):
            most_basic._build()
        return most_basic._failure if place_of_first_error(most_basic._failure) == place else None

    def _open_uncompiled(self) -> Kernel:
        try:
            return self.open(None)
        except KernelError as error:
            if isinstance(error.__cause__, ModuleNotFoundError):
                raise
            raise BrokenKernelError(str(error)) from error

    def _open_other_compilers(self, failure: KernelError) -> Kernel:
        if not (binary := self._existing(any_compiler=True)):
            raise failure
        try:
            return self.open(binary)
        except KernelError as error:
            # This is a fault only if the kernel could have been built here.
            raise type(failure)(str(error)) from error

    def _fingerprint(self) -> str:
        """A hash of the loaded binary, or else its compiler, and of any Python code that runs."""
        parts = [self.folder_name, self._binary.name if self._binary else self._compiler()]
        for source in self.build.sources:
            if source.suffix == ".py":
                parts.append(fingerprint_with_imports([source], self._package_of(source)))
        if self._plugin_classes:
            launchers = filter(file_defining, self._functions.values())
            parts.append(fingerprint_of_code(*self._plugin_classes, *launchers))
        return digest(*parts)

    def _package_of(self, module: Path) -> str:
        if not module.is_relative_to(self.builder.folder):
            return ""
        folders = module.parent.relative_to(self.builder.folder).parts
        return ".".join([self.builder.package, *folders])


def _raise_unavailable(reason: str) -> NoReturn:
    raise KernelError(reason)
