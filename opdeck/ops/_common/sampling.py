"""Building blocks for the ops' samples.

Sizes such as 3, 19 and 83 are chosen to leave a tail after a whole vector or block of 2, 16 or 64.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from opdeck._utils.torch_internals import tree_map_only
from opdeck.op_builder import Sample

# A tiny row's variance is about a norm's eps, and a large row's squares overflow fp16.
ROW_SCALES = (1.0, 1e-3, 300.0)


def normal(generator: torch.Generator, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)


def scaled_rows(
    generator: torch.Generator,
    *shape: int,
    dtype: torch.dtype,
    scales: Sequence[float] = ROW_SCALES,
) -> torch.Tensor:
    """Normally distributed values, in rows that cycle through the scales."""
    rows = torch.Size(shape[:-1])
    factors = torch.tensor(scales, dtype=torch.float32)[torch.arange(rows.numel()) % len(scales)]
    return (normal(generator, *shape, dtype=torch.float32) * factors.view(*rows, 1)).to(dtype)


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, in every other element of a larger tensor."""
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def strided(sample: Sample) -> Sample:
    """The same call, with no tensor contiguous."""
    args = tree_map_only(torch.Tensor, with_gaps, sample.args)
    return replace(sample, args=args, label=f"{sample.label}, strided")


def layouts(
    generator: torch.Generator, width: int, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors of shape [2, 3, width] that are not contiguous, each in its own way."""
    yield "sliced rows", normal(generator, 2, 3, width + 3, dtype=dtype)[..., 1:-2]
    yield "sliced columns", normal(generator, 2, 3, 2 * width, dtype=dtype)[..., ::2]
    yield "swapped batch", normal(generator, 3, 2, width, dtype=dtype).transpose(0, 1)
    yield "transposed", normal(generator, 2, width, 3, dtype=dtype).transpose(1, 2)
    yield "expanded", normal(generator, width, dtype=dtype).expand(2, 3, width)
