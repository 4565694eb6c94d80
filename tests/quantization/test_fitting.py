"""Fitting floats to the compact schemes."""

import pytest
import torch

from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.schemes import SCHEMES, TABLES, Levels, Scales
from opdeck.quantization.algorithms.fitting import quantize_matrices
from opdeck.quantization.weight import codes_of, fit

WIDTH = 300  # its last group and its last span are short
IN_FP16 = [
    name for name, each in SCHEMES.items() if each.scales in (Scales.FLOAT16, Scales.MULTIPLES)
]


def sizes_of(scheme):
    layouts = (
        Layout(1, WIDTH, bits, size) for bits in compact.BITS for size in (16, 32, 64, WIDTH)
    )
    return [layout[2:] for layout in layouts if not compact.obstacle(layout, scheme)]


def error(weight, values):
    values = values.double()
    return float((weight - values).norm() / values.norm())


def levels_of(scheme, bits):
    if scheme.levels in TABLES:
        return torch.tensor(TABLES[scheme.levels])
    levels = torch.arange(2**bits) - (0 if scheme.has_offset else 2 ** (bits - 1))
    return levels[levels > -128]


def unsearched_error(values, scheme, bits, size):
    """That of fp32 scales which just span each group."""
    levels, rounded = levels_of(scheme, bits), []
    for group in values.split(size, 1):
        least = group.amin(1, keepdim=True) * scheme.has_offset
        scale = (group - least).abs().amax(1, keepdim=True) / levels.max()
        if scheme.scales is Scales.POWERS:
            scale = scale.log2().ceil().exp2()
        if scheme.levels is Levels.ZERO_POINTS:
            least = (least / scale).round() * scale
        nearest = (((group - least) / scale)[..., None] - levels).abs().argmin(-1)
        rounded.append(levels[nearest] * scale + least)
    return float((torch.cat(rounded, 1) - values).norm() / values.norm())


@pytest.mark.parametrize("packing", SCHEMES)
def test_each_code_is_the_nearest_and_the_search_pays(packing):
    values, scheme = torch.randn(37, WIDTH) / 50, SCHEMES[packing]
    for bits, size in sizes_of(scheme):
        weight = fit(values, bits, size, scheme=scheme)
        assert (weight.packing, weight.bits, weight.group_size) == (packing, bits, size)
        _, scale, offset, _ = codes_of(weight)[0]
        group = torch.arange(WIDTH) // size
        choices = scale[:, group, None] * levels_of(scheme, bits)
        choices += 0 if offset is None else offset[:, group, None]
        least = (choices - values[..., None]).abs().amin(-1)
        torch.testing.assert_close((weight.dequantize() - values).abs(), least, rtol=0, atol=1e-7)
        # Eight bits leave little to search for, and a power of two nothing.
        share = 1.06 if bits == 8 or scheme.scales is Scales.POWERS else 1
        assert error(weight, values) < share * unsearched_error(values, scheme, bits, size)


@pytest.mark.parametrize("packing", IN_FP16)
def test_no_size_of_weight_is_lost(packing):
    values, scheme = torch.randn(20, WIDTH), SCHEMES[packing]
    for bits in {4, sizes_of(scheme)[-1][0]}:
        usual = fit(values, bits, 32, scheme=scheme)
        for factor in (1e-30, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e3, 1e5, 1e30):
            weight = fit(values * factor, bits, 32, scheme=scheme)
            assert error(weight, values * factor) < 1.1 * error(usual, values)
            if not 1e-7 < factor < 1e5:
                assert weight.packing == scheme._replace(scales=Scales.FLOAT32).packing
                with pytest.raises(ValueError, match="fp16 scales cannot hold"):
                    quantize_matrices(values * factor, usual.code_layout, packing)


@pytest.mark.parametrize("packing", [name for name in SCHEMES if "powers" not in name])
def test_constant_weights_keep_their_value(packing):
    for value in (0.0, 0.3, -0.3, 1e-12, -7e8):
        values = torch.full((3, WIDTH), value)
        weight = fit(values, 4, 32, scheme=SCHEMES[packing])
        torch.testing.assert_close(weight.dequantize(), values, rtol=5e-3, atol=0)


def test_dead_rows_do_not_widen_the_others():
    values = torch.randn(20, WIDTH)
    values[:5] *= 1e-20
    weight = fit(values, 5, 32, scheme=SCHEMES["signed, multiples"])
    assert weight.packing == "signed, multiples"
    assert weight.dequantize()[:5].abs().max() < 1e-7


@pytest.mark.parametrize(
    ("packing", "multiples"),
    [("offsets, multiples", range(64)), ("iq4, multiples", range(-32, 32))],
)
def test_multiples_keep_to_a_narrower_range(packing, multiples):
    values = torch.randn(20, 256)
    values[3, :32] = values[3, :32].abs() + 2
    weight = fit(values, 4, 32, scheme=SCHEMES[packing], multiples=multiples)
    _, scale, offset, units = codes_of(weight)[0]
    for which, numbers in enumerate([scale] if offset is None else [scale, -offset]):
        assert set((numbers / units[..., which]).flatten().tolist()) <= set(multiples)
    assert max(map(error, weight.dequantize().split(1), values.split(1))) < 0.1


@pytest.mark.parametrize(
    ("packing", "bits"),
    [("signed, multiples", 5), ("zero points, float16", 6), ("iq4, multiples", 4)],
)
def test_compensation_lowers_the_error_of_the_product(packing, bits):
    values = torch.randn(20, WIDTH)
    x = torch.randn(500, 6) @ torch.randn(6, WIDTH) + torch.randn(500, WIDTH) / 10
    weights = [fit(values, bits, 32, moments, SCHEMES[packing]) for moments in (x.T @ x, None)]
    errors = [(x @ (weight.dequantize() - values).T).norm() for weight in weights]
    assert errors[0] < 0.5 * errors[1]


def test_a_stack_is_its_matrices_and_a_meta_one_has_their_size():
    values, scheme = torch.randn(3, 20, WIDTH), SCHEMES["signed, multiples"]
    stack = fit(values, 6, 16, scheme=scheme)
    each = [fit(matrix, 6, 16, scheme=scheme).packed for matrix in values]
    assert torch.equal(stack.packed, torch.stack(each))
    assert fit(values.to("meta"), 6, 16, scheme=scheme).packed.shape == stack.packed.shape


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_values_that_are_not_finite_are_refused(bad):
    values = torch.randn(20, WIDTH)
    values[7, 9] = bad
    with pytest.raises(ValueError, match="NaN or an infinity"):
        fit(values, 4, 32, scheme=SCHEMES["signed, multiples"])
