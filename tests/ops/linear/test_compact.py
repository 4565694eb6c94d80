"""The compact packings, and the kernel's products on each of them."""

import pytest
import torch
import torch.nn.functional as F
from compact_weights import compact_layer
from hypothesis import assume, given
from hypothesis import strategies as st
from support import native_only
from torch.testing import assert_close

import opdeck
from opdeck.nn import QuantizedWeight
from opdeck.op_builder.selection.choice import choose_unchecked
from opdeck.ops import LinearBuilder, fake_quantize
from opdeck.ops.linear import reference
from opdeck.ops.linear.compact_samples import random_codes
from opdeck.ops.linear.packings.compact import BITS, obstacle, to_compact
from opdeck.ops.linear.packings.layout import Codes, Layout
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.ops.quantizer.reference import to_values
from opdeck.quantization.products import multiply_precisely
from opdeck.quantization.weight import codes_of, in_scheme

uses_native_kernel = native_only("linear")

# GGUF's types: their packing, bits and group size, and the bytes that a file has for 256 values.
GGUF_TYPES = {
    "Q4_0": ("signed, float16", 4, 32, 144),
    "Q4_K": ("offsets, multiples", 4, 32, 144),
    "Q5_K": ("offsets, multiples", 5, 32, 176),
    "Q6_K": ("signed, multiples", 6, 16, 210),
    "Q8_0": ("signed, float16", 8, 32, 272),
    "IQ4_NL": ("iq4, float16", 4, 32, 144),
    "IQ4_XS": ("iq4, multiples", 4, 32, 136),
    "MXFP4": ("fp4, powers", 4, 32, 136),
}


def random_weight(layout, packing):
    codes = random_codes(torch.Generator().manual_seed(0), layout, SCHEMES[packing])
    return in_scheme(codes, layout, SCHEMES[packing], torch.float32), codes


@given(
    rows=st.integers(0, 30),
    out_features=st.integers(1, 70),
    in_features=st.integers(1, 700),
    packing=st.sampled_from(list(SCHEMES)),
    bits=st.sampled_from(BITS),
    group_size=st.sampled_from([16, 32, 64, 96, 256, 1000]),
)
def test_any_scheme_against_float64(rows, out_features, in_features, packing, bits, group_size):
    layout = Layout(out_features, in_features, bits, min(group_size, in_features))
    assume(not obstacle(layout, SCHEMES[packing]))
    weight, codes = random_weight(layout, packing)
    values = to_values(codes.values.float(), *codes[1:3], layout.group_size, torch.float32)
    for kept, given_part in zip(codes_of(weight)[0], codes, strict=True):
        assert kept is given_part is None or torch.equal(kept, given_part)
    assert torch.equal(weight.dequantize(), values)

    torch.manual_seed(in_features)
    x = torch.randn(rows, in_features)
    expected = F.linear(fake_quantize(x, 8, 32).double(), values.double())
    assert_close(F.linear(x, weight).double(), expected, rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_a_gguf_type_takes_at_most_3_percent_more_than_in_its_file(kind):
    packing, bits, group_size, file_bytes = GGUF_TYPES[kind]
    weight, _ = random_weight(Layout(32, 512, bits, group_size), packing)
    assert weight.nbytes <= 1.03 * 32 * 2 * file_bytes


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_a_row_has_the_same_bits_among_any_number_of_rows(kind):
    packing, *sizes, _ = GGUF_TYPES[kind]
    weight, _ = random_weight(Layout(50, 1280, *sizes), packing)
    x = torch.randn(200, 1280)
    expected = weight.linear(x)
    for rows in range(1, 15):
        assert torch.equal(weight.linear(x[-rows:]), expected[-rows:])


def test_every_power_of_two_is_exact():
    scale = torch.arange(-128, 128).double().exp2().float()[:, None]
    codes = Codes(torch.ones(256, 32, dtype=torch.int8), scale, None)
    weight = in_scheme(codes, Layout(256, 32, 4, 32), SCHEMES["fp4, powers"], torch.float32)
    assert torch.equal(weight.dequantize(), scale.expand(-1, 32))
    assert torch.equal(codes_of(weight)[0].scale, scale)


def test_the_bytes_are_as_the_format_says():
    """Row 1 of a 6-bit block: the units, both halves' scales, four low lines and two high ones."""
    levels = torch.zeros(2, 32, dtype=torch.int8) - 32
    levels[1, 22] = 0b101101 - 32  # in quad 5, at its third column
    units = torch.tensor([0.0, 0.5]).half().view(2, 1, 1)
    codes = Codes(levels, torch.tensor([[0.0, 0.0], [1.5, -1.0]]), None, units)
    (tile,) = to_compact(codes, Layout(2, 32, 6, 16), SCHEMES["signed, multiples"]).tolist()
    lines = 64 + 4 * 1 + 2
    expected = {3: 0x38, 32 + 1: 3, 48 + 1: 256 - 2, lines + 64: 0xD0, lines + 5 * 64: 0b10 << 2}
    assert len(tile) == 64 + 6 * 64
    assert {at: byte for at, byte in enumerate(tile) if byte} == expected


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ((16, 256, 4, 32, 5, 0), "no scheme has levels 5"),
        ((16, 256, 4, 32, 1, 2), "no scheme has levels 1 and scales 2"),
        ((16, 256, 7, 32, 0, 1), "bits must be 4, 5, 6 or 8"),
        ((16, 256, 5, 32, 3, 1), "bits must be 4 for a table"),
        ((16, 256, 4, 48, 0, 1), "group_size must be 16, a multiple of 32"),
        ((16, 256, 4, 96, 0, 3), "group_size must divide 256"),
        ((17, 256, 4, 32, 0, 1), "weight must have shape"),
        ((16, 256, 4, 16, 0, 1), "weight must have shape"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_bad_formats_name_the_cause(format, message, device):
    packed = random_weight(Layout(16, 256, 4, 32), "signed, float16")[0].packed.to(device)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.opdeck.compact_linear(torch.ones(256, device=device), packed, None, *format)


@pytest.mark.parametrize("kind", ["Q5_K", "IQ4_XS"])
def test_a_backend_with_the_older_operators_alone_compiles_and_exports_it(monkeypatch, kind):
    layer, x = compact_layer(kind), torch.randn(3, 320)
    expected, accelerator = layer(x), opdeck.get_accelerator()
    own = {"quantized_linear": reference.quantized_linear}
    with monkeypatch.context() as patch:
        patch.setattr(accelerator, "name", "older")
        patch.setattr(accelerator, "kernels", {"linear": own})
        choose_unchecked(LinearBuilder(accelerator.op_target()))
        layer.weight = torch.nn.Parameter(layer.weight.clone())
    assert layer.weight.packing.endswith(" as tiles")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for each in (layer, compiled, torch.export.export(layer, (x,)).module()):
        assert_close(each(x), expected)


@pytest.mark.parametrize("group_size", [16, 48])
def test_a_head_on_tiles_keeps_its_precision_in_groups_of_any_size(group_size):
    weight, x = QuantizedWeight.from_float(torch.randn(20, 96), 8, group_size), torch.randn(3, 96)
    exact = x @ weight.dequantize().T
    assert (multiply_precisely(x, weight, None) - exact).norm() < exact.norm() / 127**2
