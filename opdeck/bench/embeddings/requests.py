"""The shapes and the random lookups of the embedding benchmarks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opdeck.accelerator import get_accelerator

# A rotation holds about this many lookups, so their rows far outnumber a cache's lines.
_ROTATED_LOOKUPS = 2**22
_FEWEST_REQUESTS, _MOST_REQUESTS = 8, 1024

Request = tuple[Tensor, Tensor, Tensor | None]  # indices, offsets and per-sample weights


@dataclass(frozen=True)
class Shape:
    tables: int = 8
    rows: int = 100_000
    width: int = 128
    batch: int = 512
    bag_size: int = 20
    pooling: str = "sum"
    weighted: bool = False
    zipf: float = 0.0

    @property
    def lookups(self) -> int:
        return self.tables * self.batch * self.bag_size

    def __str__(self) -> str:
        sizes = f"{self.tables} × {self.rows}×{self.width}"
        notes = [sizes, f"batch {self.batch}", f"bags of {self.bag_size}"]
        if self.pooling != "sum":
            notes.append(f"pooling {self.pooling}")
        if self.weighted:
            notes.append("weighted")
        if self.zipf:
            notes.append(f"Zipf {self.zipf:g}")
        return ", ".join(notes)


def requests_for(shape: Shape) -> list[Request]:
    if shape.lookups >= 2**31:
        raise RuntimeError(f"{shape.lookups} lookups in a request are too many for int32 offsets")
    count = min(max(_ROTATED_LOOKUPS // shape.lookups, _FEWEST_REQUESTS), _MOST_REQUESTS)
    size, device = (count, shape.lookups), get_accelerator().current_device_name()
    if shape.zipf:
        shares = (torch.arange(1, shape.rows + 1, dtype=torch.float64) ** -shape.zipf).cumsum(0)
        ranks = torch.searchsorted(shares, torch.rand(size, dtype=torch.float64) * shares[-1])
        indices = torch.randperm(shape.rows, dtype=torch.int32)[ranks]  # common rows lie anywhere
    else:
        indices = torch.randint(shape.rows, size, dtype=torch.int32)
    offsets = torch.arange(0, shape.lookups + 1, shape.bag_size, dtype=torch.int32, device=device)
    return [
        (row.to(device), offsets, torch.rand(len(row), device=device) if shape.weighted else None)
        for row in indices
    ]
