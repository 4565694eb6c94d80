"""The declarative part of `OpBuilder`, which lower layers can import without a cycle."""

import importlib
import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import ClassVar

import torch

from .operator import Operator
from .sample import Sample, Sampler
from .target import Target, target_for

DEFINED: dict[str, type["Declaration"]] = {}  # every op so far, by its qualified name


class Declaration:
    NAME: ClassVar[str]
    namespace: ClassVar[str] = "opdeck"
    operators: ClassVar[tuple[Operator, ...]] = ()
    # `OpBuilder` documents these attributes.
    sources: ClassVar[Sequence[str] | Mapping[str, Sequence[str]]] = ()
    include_dirs: ClassVar[tuple[str, ...]] = ()
    cxx_flags: ClassVar[tuple[str, ...]] = ()
    nvcc_flags: ClassVar[tuple[str, ...]] = ()
    link_flags: ClassVar[tuple[str, ...]] = ()

    # These are filled in when a builder is defined. The last two leave out composite operators,
    # which no kernel serves.
    qualified_name: ClassVar[str]
    package: ClassVar[str]
    folder: ClassVar[Path]
    kernel_operators: ClassVar[dict[str, Operator]]
    schemas: ClassVar[tuple[str, ...]] = ()

    def __init__(self, target: Target | None = None) -> None:
        self._target = target

    @property
    def target(self) -> Target:
        """The device that this builder builds for: the one given, or the current accelerator's."""
        return self._target or target_for(None)

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.package.startswith("opdeck.ops.")

    @classmethod
    def kernel_module(cls, technology: str) -> str | None:
        """The import name of the op's `<technology>_kernel.py` or `<technology>/`, or `None`."""
        for name in (f"{cls.package}.{technology}_kernel", f"{cls.package}.{technology}"):
            spec = importlib.util.find_spec(name)
            if spec and spec.has_location:  # a folder of C++ sources would be a namespace package
                return name
        return None

    @classmethod
    def samplers(cls) -> list[Sampler]:
        """The functions that yield the op's samples: its operators' own, and that of samples.py."""
        found = [op.samples for op in cls.kernel_operators.values() if op.samples]
        if module := cls._samples_module():
            found.append(module.samples)
        found = list(dict.fromkeys(found))
        if others := cls.neighbouring_operators():
            return [partial(_without, others, sampler) for sampler in found]
        return found

    @classmethod
    @cache  # or a check's thread could deadlock with a caller that is importing the package
    def _samples_module(cls) -> ModuleType | None:
        name = f"{cls.package}.samples"
        return importlib.import_module(name) if importlib.util.find_spec(name) else None

    @classmethod
    def neighbouring_operators(cls) -> set[str]:
        """The operators of the other ops in this package, which may share its samples.py."""
        ops = [op for op in list(DEFINED.values()) if op.package == cls.package]
        return {name for op in ops for name in op.kernel_operators} - set(cls.kernel_operators)


def _without(
    operators: set[str], sampler: Sampler, generator: torch.Generator, quick: bool
) -> Iterable[Sample]:
    return (sample for sample in sampler(generator, quick) if sample.operator not in operators)
