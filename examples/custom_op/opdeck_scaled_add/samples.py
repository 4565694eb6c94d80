"""The inputs on which every kernel is checked. The quick ones run before a kernel's first use."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for size in (83,) if quick else (0, 1, 83, 100_003):
            x, y = torch.randn(2, size, generator=generator).to(dtype)
            yield Sample("scaled_add", (x.clone(), y.clone(), 0.3), f"{size} {dtype}")
            yield Sample("scaled_add", (x[1:], y[1:], -2.0), f"{size} {dtype}, not aligned")
    x, y = torch.randn(2, 5, 7, generator=generator)
    yield Sample("scaled_add", (x.T, y.T, 1.5), "transposed")
