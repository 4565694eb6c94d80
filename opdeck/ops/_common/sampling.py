"""Building blocks for the ops' samples."""

from collections.abc import Iterator

import torch


def normal(generator: torch.Generator, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)


def layouts(
    generator: torch.Generator, width: int, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors of shape [2, 3, width] that are not contiguous, each in its own way."""
    yield "sliced rows", normal(generator, 2, 3, width + 3, dtype=dtype)[..., 1:-2]
    yield "sliced columns", normal(generator, 2, 3, 2 * width, dtype=dtype)[..., ::2]
    yield "swapped batch", normal(generator, 3, 2, width, dtype=dtype).transpose(0, 1)
    yield "transposed", normal(generator, 2, width, 3, dtype=dtype).transpose(1, 2)
    yield "expanded", normal(generator, width, dtype=dtype).expand(2, 3, width)
