"""A device with no kernel of ours uses torch's packed products.

int8 is torch's real CPU kernel. Its int4 of this layout exists only on MPS, XPU and HPU, so here
it is written out from its definition.
"""

import pytest
import torch
from models import error
from support import operators

from opdeck.nn import QuantizedWeight
from opdeck.op_builder import KernelFallbackWarning
from opdeck.ops.linear import packed_products
from opdeck.quantization.weight import repacked


@pytest.fixture
def int4_product(monkeypatch):
    monkeypatch.setattr(packed_products, "_verdicts", {})
    monkeypatch.setattr(packed_products, "_exists", lambda *_: True)
    shifts = [0, 4]

    def product(x, words, group_size, numbers):
        octets = words.view(torch.uint8).view(numbers.shape[1], -1)
        codes = torch.stack([octets >> shift & 15 for shift in shifts], -1).flatten(1) - 8.0
        scale, zero = numbers.float().repeat_interleave(group_size, 0).permute(2, 1, 0)
        return (x.float() @ (codes * scale + zero).T).to(x.dtype)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_weight_int4pack_mm", product, "CPU")
        yield shifts


def both_packings(rows, bits, group_size):
    tiles = QuantizedWeight.from_float(torch.randn(rows, 128), bits, group_size)
    return tiles, repacked(tiles, tiles.device, "rows")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("bits", "group_size", "used"), [(8, None, 8), (8, 32, 4), (4, 32, 4), (4, 128, 4)]
)
def test_no_weight_is_unpacked(int4_product, dtype, bits, group_size, used):
    (tiles, rows), x = both_packings(64, bits, group_size), torch.randn(2, 3, 128, dtype=dtype)
    bias = torch.randn(64, dtype=dtype)
    assert error(rows.linear(x, bias), tiles.linear(x, bias)) < (
        1e-5 if dtype is torch.float32 else 2 / 127
    )
    ran = operators(lambda: rows.linear(x))
    assert f"aten::_weight_int{used}pack_mm" in ran and "dequantize" not in ran


def test_only_the_rows_past_a_multiple_of_32_are_unpacked(int4_product):
    (tiles, rows), x = both_packings(70, 4, 32), torch.randn(3, 128)
    assert error(rows.linear(x), tiles.linear(x)) < 1e-5
    assert {"aten::_weight_int4pack_mm", "dequantize"} <= operators(lambda: rows.linear(x))


def test_a_product_that_reads_its_codes_otherwise_is_set_aside(int4_product):
    int4_product.reverse()
    (tiles, rows), x = both_packings(64, 4, 32), torch.randn(3, 128)
    with pytest.warns(KernelFallbackWarning, match="disagrees with the reference"):
        assert error(rows.linear(x), tiles.linear(x)) < 1e-5
