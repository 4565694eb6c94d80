"""Floats from their bytes by arithmetic, against the processor's own reading."""

import pytest
import torch

from opdeck._utils.bits import floats_in


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_every_half_and_a_million_singles_are_exact(dtype):
    every = torch.arange(2**16).short()
    words = torch.randint(2**16, (2**21,)).short() if dtype is torch.float32 else every
    # Then come each exponent's powers of two, the infinities among them.
    words = torch.cat([words, torch.stack([every * 0, every], 1).flatten()])
    actual = floats_in(words.view(torch.uint8).view(-1, dtype.itemsize), dtype)
    torch.testing.assert_close(actual, words.view(dtype).float(), rtol=0, atol=0, equal_nan=True)
