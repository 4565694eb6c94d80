"""A device with no kernel of ours uses torch's packed products, on weights prepared for them.

The CPU plays that device. int8 is its real kernel, and int4 is written out in int4_products.py.
"""

import copy
import io

import int4_products
import pytest
import torch
import torch.nn.functional as F
from compact_weights import KINDS, compact_weight
from models import error
from support import operators

import opdeck
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.op_builder import KernelFallbackWarning
from opdeck.op_builder.checks import ArgumentError
from opdeck.ops.linear.packings import packed_products
from opdeck.quantization.weight import codes_of, from_codes, repacked

CPU, BF16 = torch.device("cpu"), torch.bfloat16
SCHEMES = [(8, None), (8, 64), (8, 16), (4, 32), (4, 96), (4, 576)]


@pytest.fixture
def move(monkeypatch):
    """Gives a weight as a device with that int4 product would hold it."""
    library = torch.library.Library("aten", "IMPL")
    monkeypatch.setattr(packed_products, "_verdicts", {})

    def moved(weight, product=int4_products.apple):
        library.impl("_weight_int4pack_mm", product, "CPU")
        monkeypatch.setattr(opdeck.get_accelerator(), "weight_packing", "rows")
        return repacked(weight, CPU)

    yield moved
    library._destroy()


def weight_of(bits, group_size, dtype=torch.float32, rows=(70,)):
    return QuantizedWeight.from_float(torch.randn(*rows, 576, dtype=dtype), bits, group_size)


def assert_product(y, x, tiles, bias=0):
    """No input is rounded, which would be off by 1/250 in fp32."""
    exact = x.double() @ tiles.dequantize(torch.float64).T + bias
    assert y.dtype is x.dtype and y.is_contiguous()
    assert error(y, exact) < max(torch.finfo(x.dtype).eps, 1e-6)


@pytest.mark.parametrize(("bits", "group_size"), SCHEMES)
@pytest.mark.parametrize(
    ("product", "dtype"),
    [
        (int4_products.apple, torch.float32),
        (int4_products.apple, torch.float16),
        (int4_products.nvidia, BF16),
    ],
)
def test_few_rows_take_the_product_and_many_are_unpacked(move, product, dtype, bits, group_size):
    tiles, bias = weight_of(bits, group_size, dtype), torch.randn(70, dtype=dtype)
    weight, name = move(tiles, product), f"aten::_weight_int{4 if group_size else 8}pack_mm"
    assert weight.packing == "prepared"
    for shape, is_packed in (((), True), ((2, 3), True), ((33,), False)):
        x = torch.randn(*shape, 576, dtype=dtype)
        assert_product(weight.linear(x, bias), x, tiles, bias)
        assert (name in operators(lambda x=x: weight.linear(x))) == is_packed
    assert weight.linear(x[:0]).shape == (0, 70)


@pytest.mark.parametrize(("bits", "group_size"), SCHEMES)
@pytest.mark.parametrize("product", [int4_products.apple, int4_products.nvidia])
def test_preparing_loses_nothing(move, product, bits, group_size):
    tiles, other = (weight_of(bits, group_size, BF16) for _ in range(2))
    layer = QuantizedLinear(576, 70, bits=bits, group_size=group_size, dtype=BF16)
    layer.weight = torch.nn.Parameter(weight := move(tiles, product))
    assert torch.equal(layer.state_dict()["packed"], tiles.packed)
    for change in (
        lambda w: w,
        lambda w: w[8:40, 192:],
        lambda w: torch.cat([w, w]),
        lambda w: torch.stack([w, w])[1],
        lambda w: F.embedding(torch.tensor([69, 0, 9]), w),
        copy.deepcopy,
    ):
        assert torch.equal(change(weight), change(tiles))
    assert weight.__reduce_ex__(2)[1][0]["packing"] == "rows"  # which earlier releases read
    torch.save(weight, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.packing == "prepared" and torch.equal(loaded, tiles)
    x = torch.randn(2, 576, dtype=BF16)
    shallow = copy.copy(weight)
    layer.weight.copy_(other)
    assert_product(layer(x), x, other)
    assert_product(shallow.linear(x), x, shallow)


def test_a_cast_prepares_it_anew_from_the_exact_scales(move):
    tiles, x = weight_of(8, 64, BF16), torch.randn(2, 576)
    weight = move(tiles)
    assert_product(weight.linear(x), x, tiles)
    assert_product(weight.float().linear(x), x, tiles)
    assert "aten::_weight_int4pack_mm" in operators(lambda: weight.float().linear(x))


def test_autocast_gradients_and_compiling(move):
    tiles, x = weight_of(4, 32), torch.randn(2, 576, requires_grad=True)
    weight = move(tiles)
    with torch.autocast("cpu", BF16):
        assert_product(weight.linear(x), x.to(BF16), tiles)
        assert "aten::_weight_int4pack_mm" in operators(lambda: weight.linear(x))
    for linear in (F.linear, torch.compile(F.linear, fullgraph=True, backend="aot_eager")):
        assert_product(y := linear(x, weight), x, tiles)
        (grad,) = torch.autograd.grad(y.sum(), x)
        torch.testing.assert_close(grad, tiles.dequantize().sum(0).expand_as(x))


def test_act_order_takes_the_product_too(move):
    plain, x = weight_of(4, 32), torch.randn(2, 576)
    tiles = from_codes(codes_of(plain)[0], plain.code_layout, plain.dtype, torch.randperm(576))
    weight = move(tiles)
    assert_product(weight.linear(x), x, tiles)
    assert "aten::_weight_int4pack_mm" in operators(lambda: weight.linear(x))
    assert torch.equal(weight, tiles)
    assert torch.equal(weight.__reduce_ex__(2)[1][0]["parts"][0], tiles.packed)


def test_a_bad_call_is_refused_before_the_product(move):
    weight = move(weight_of(4, 32))
    with pytest.raises(ArgumentError, match="x must end in 576"):
        weight.linear(torch.ones(2, 288))
    with pytest.raises(ArgumentError, match="bias"):
        weight.linear(torch.ones(576), torch.ones(1))


def test_a_product_that_reads_its_codes_otherwise_is_set_aside(move):
    def swapped(x, words, *rest):
        return int4_products.apple(x, words.flip(0), *rest)

    tiles, x = weight_of(4, 32), torch.randn(3, 576)
    expected = tiles.linear(x)
    with pytest.warns(KernelFallbackWarning, match="disagrees with the reference"):
        weight = move(tiles, swapped)
    assert weight.packing == "rows" and error(weight.linear(x), expected) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("product", "dtype"), [(int4_products.apple, torch.float32), (int4_products.nvidia, BF16)]
)
def test_a_compact_weight_takes_the_product_and_keeps_its_bytes(move, product, dtype, kind):
    compact, bias = compact_weight(kind, dtype=dtype), torch.randn(37, dtype=dtype)
    weight = move(compact, product)
    assert weight.packing == f"{compact.packing} as prepared"
    assert weight.symmetric == compact.symmetric
    assert torch.equal(weight.matrix.unprepared().parts[0], compact.packed)
    assert torch.equal(weight.dequantize(torch.float32), compact.dequantize(torch.float32))
    for rows, is_packed in ((2, True), (33, False)):
        x = torch.randn(rows, 320, dtype=dtype)
        assert_product(weight.linear(x, bias), x, compact, bias)
        used = operators(lambda x=x: weight.linear(x))
        assert any(name.endswith("pack_mm") for name in used) == is_packed
    assert_product(weight.linear(x.float()), x.float(), compact)


def test_a_compact_weight_under_autocast_gradients_compiling_and_export(move):
    compact, x = compact_weight("Q5_K"), torch.randn(2, 320, requires_grad=True)
    layer = torch.nn.Linear(320, 37, bias=False)
    layer.weight = torch.nn.Parameter(move(compact))
    with torch.autocast("cpu", BF16):
        assert_product(layer(x), x.to(BF16), compact)
        assert "aten::_weight_int4pack_mm" in operators(lambda: layer(x))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for linear in (layer, compiled, torch.export.export(layer, (x,)).module()):
        assert_product(y := linear(x), x, compact)
        (grad,) = torch.autograd.grad(y.sum(), x)
        torch.testing.assert_close(grad, compact.dequantize().sum(0).expand_as(x))
