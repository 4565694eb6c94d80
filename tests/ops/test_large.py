"""More than 2**31 elements. An expanded input takes no memory; each output takes 4 GiB or less."""

import psutil
import pytest
import torch

from opdeck.ops import dequantize, fake_quantize, layer_norm, quantize

pytestmark = pytest.mark.skipif(
    psutil.virtual_memory().available < 8 << 30, reason="needs 8 GiB of free memory"
)
WIDTH = 4096
ROWS = 2**31 // WIDTH + 3


@pytest.mark.parametrize(
    "function",
    [layer_norm, lambda x: fake_quantize(x, 8, 128), lambda x: dequantize(quantize(x, 2))],
    ids=["norm", "fake_quantize", "quantize"],
)
def test_every_row_is_reached(function):
    row = torch.randn(WIDTH, dtype=torch.bfloat16)
    y = function(row.expand(ROWS, WIDTH))
    assert y.numel() > 2**31
    assert torch.equal(y.view(torch.int64), function(row).view(torch.int64).expand(ROWS, -1))
