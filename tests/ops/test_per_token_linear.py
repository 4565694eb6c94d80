"""What the samples cannot show: the rounding's error, and bits that do not depend on the call."""

import pytest
import torch
from support import native_only

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.ops import fake_quantize
from opdeck.ops.activation.operators import bias_activation
from opdeck.ops.activation.reference import KINDS
from opdeck.ops.linear.packings.layout import Codes, Layout, to_tiles
from opdeck.ops.linear.samples import random_weight
from opdeck.ops.per_token_linear.operators import per_token_feed_forward, per_token_linear
from opdeck.ops.per_token_linear.samples import sizes_of, unusual_rows

uses_native_kernels = native_only("activation", "per_token_linear")


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def rounded(x):
    """The kernel's own codes times their step, through an identity matrix."""
    layout = Layout(x.shape[-1], x.shape[-1], 8, 32)
    ones = Codes(torch.eye(layout[0], dtype=torch.int8), torch.ones(layout[0], layout.groups), None)
    return per_token_linear(x, to_tiles(ones, layout), None, *sizes_of(layout))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [256, 768])
@pytest.mark.parametrize("huge", [0, 1, 4, 10])
def test_huge_values_leave_the_others_their_precision(generator, width, huge):
    x = torch.randn(50, width, generator=generator)
    x[:, torch.randperm(width, generator=generator)[:huge]] *= 1000
    is_usual = x.abs() < 10
    assert (rounded(x) - x)[is_usual].std() < 0.015
    if huge:  # the control
        assert (fake_quantize(x, 8, 32) - x)[is_usual].std() > 0.1


def test_unusual_rows(generator):
    x = unusual_rows(generator, 256)
    y = rounded(x)
    assert not y[0].any()
    assert y[-2:].isnan().all()
    errors, sizes = ((t[1:-2].double()).norm(dim=1) for t in (y - x, x))
    assert (errors < 0.015 * sizes).all()


@pytest.mark.parametrize("rows", [7, 300, 601])  # one of each way to share the work
def test_a_row_has_the_same_bits_among_any_others(generator, threads, rows):
    layout = Layout(70, 256, 8, 64)
    weight, bias = random_weight(generator, layout, -128, 127), torch.randn(70)
    x = torch.randn(rows, 256, generator=generator) ** 3
    x[::7] = unusual_rows(generator, 256).repeat(9, 1)[: len(x[::7])]
    alone = torch.stack([per_token_linear(row, weight, bias, *sizes_of(layout)) for row in x])
    assert_same(per_token_linear(x, weight, bias, *sizes_of(layout)), alone)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("rows", [7, 500, 601])
def test_a_feed_forward_block_has_the_bits_of_its_parts(generator, threads, rows, dtype):
    first, second = Layout(320, 128, 8, 64), Layout(70, 320, 8, 64)
    up, down = (random_weight(generator, layout, -128, 127) for layout in (first, second))
    x, up_bias, down_bias = torch.randn(rows, 128).to(dtype), torch.randn(320), torch.randn(70)
    for kind in range(len(KINDS)):
        hidden = bias_activation(
            per_token_linear(x, up, up_bias, *sizes_of(first)), None, kind, False
        )
        fused = per_token_feed_forward(x, up, up_bias, kind, down, down_bias, 70, 320, 128, 64)
        assert_same(fused, per_token_linear(hidden, down, down_bias, *sizes_of(second)))


@pytest.mark.parametrize("layout", [Layout(16, 48, 8, 48), Layout(16, 96, 8, 64)])
@pytest.mark.parametrize("call", [per_token_linear, per_token_linear.on_reference])
def test_other_formats_are_refused(generator, call, layout):
    weight = random_weight(generator, layout, 0, 15)
    with pytest.raises(ValueError, match="in whole groups of a multiple of 32"):
        call(torch.ones(layout[1]), weight, None, *sizes_of(layout))
