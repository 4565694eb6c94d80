"""The `cuda` technology: an op's CUDA C++ sources, built with nvcc."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._kernel import Candidate, KernelError

if TYPE_CHECKING:
    from ._builder import OpBuilder


def candidates(builder: OpBuilder) -> list[Candidate]:
    if any(name.endswith(".cu") for name in builder.sources):
        raise KernelError("CUDA C++ sources are not supported")
    return []
