import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import allocated_bytes, native_only

from opdeck.ops import dequantize, fake_quantize, fake_quantize_, quantize
from opdeck.ops.quantizer import reference

uses_native_kernel = native_only("quantizer")
each_width = pytest.mark.parametrize("bits", [2, 4, 8])
each_kind = pytest.mark.parametrize("symmetric", [True, False])


@given(
    leading=st.lists(st.integers(0, 3), max_size=2),
    width=st.integers(1, 5000),
    group_size=st.none() | st.integers(1, 300),
    bits=st.sampled_from([2, 4, 8]),
    symmetric=st.booleans(),
    stochastic=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    stride=st.integers(1, 2),
)
def test_any_shape(leading, width, group_size, bits, symmetric, stochastic, dtype, stride):
    torch.manual_seed(width)
    x = torch.randn(*leading, width * stride, dtype=dtype)[..., ::stride]
    results = []
    for function in (
        quantize,
        fake_quantize,
        lambda x, *a, **k: fake_quantize_(x.clone(), *a, **k),
    ):
        torch.manual_seed(0)
        results.append(function(x, bits, group_size, symmetric=symmetric, stochastic=stochastic))
    q, fake, in_place = results
    assert torch.equal(dequantize(q), fake) and torch.equal(in_place, fake)
    assert q.data.shape == (*leading, -(-width * bits // 8)) and q.data.dtype == torch.uint8
    if not stochastic:
        assert torch.equal(
            q.data, reference.quantize(x, None, bits, group_size or width, symmetric)[0]
        )

    size = group_size or width
    groups = zip(
        x.double().split(size, -1), dequantize(q, torch.float32).split(size, -1), strict=True
    )
    for values, decoded in list(groups)[-20:]:
        top, bottom = values.amax(-1, True), values.amin(-1, True)
        step = (
            top.maximum(-bottom) / (2 ** (bits - 1) - 1)
            if symmetric
            else (top - bottom) / (2**bits - 1)
        )
        assert ((decoded - values).abs() <= step * (1 if stochastic else 0.5) + 1e-6).all()


@each_width
@each_kind
def test_constant_groups(bits, symmetric):
    x = torch.tensor([0.0, 9, -9]).repeat_interleave(8)
    y = fake_quantize(x, bits, 8, symmetric=symmetric)
    assert torch.equal(y[:8], x[:8])
    torch.testing.assert_close(y, x)


def test_asymmetric_int4_away_from_zero():
    x = torch.linspace(1, 2, 1000)
    assert (fake_quantize(x, 4, symmetric=False) - x).abs().max() <= 0.5 / 15 + 1e-6


def test_ties_go_to_even():
    x = torch.tensor([0.5, 1.5, 2.5, 127])
    assert quantize(x).codes().tolist() == fake_quantize(x).tolist() == [0, 2, 2, 127]


def test_packing_puts_low_bits_first():
    assert quantize(torch.tensor([1.0, -7, 3]), 4).data.tolist() == [0x91, 0x03]
    assert quantize(torch.tensor([3.0, 0, 1, 2, 3]), 2, symmetric=False).data.tolist() == [0x93, 3]


@each_width
def test_one_group_of_millions(bits):
    x = torch.randn(3_000_017)
    q = quantize(x, bits)
    assert q.scale.numel() == 1
    assert torch.equal(q.codes(), (x / q.scale).round().int())


@each_kind
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_spoils_its_own_group_only(symmetric, poison):
    x = torch.randn(99)
    clean = fake_quantize(x, 4, 33, symmetric=symmetric)
    x[65], clean[33:66] = poison, torch.nan
    for y in (
        fake_quantize(x, 4, 33, symmetric=symmetric),
        dequantize(quantize(x, 4, 33, symmetric=symmetric)),
    ):
        torch.testing.assert_close(y, clean, rtol=0, atol=0, equal_nan=True)


@each_width
@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_most_negative_number_stays_finite(bits, symmetric, dtype):
    x = torch.tensor([torch.finfo(dtype).min, 0, 1], dtype=dtype)
    assert fake_quantize(x, bits, symmetric=symmetric).isfinite().all()
    assert dequantize(quantize(x, bits, symmetric=symmetric)).isfinite().all()


@each_kind
def test_stochastic_rounding_is_unbiased_and_seeded(symmetric):
    row = torch.tensor([-7.0, -2.25, -0.01, 0.3, 4.9, 7])
    x = row.expand(200_000, 6)
    torch.manual_seed(1)
    first, second = (fake_quantize(x, 4, symmetric=symmetric, stochastic=True) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(first, fake_quantize(x, 4, symmetric=symmetric, stochastic=True))
    assert not torch.equal(first, second)
    assert (first.mean(0) - row).abs().max() < 0.005  # 4.5 standard errors at the worst
    series = torch.stack([first[:-1, 1], first[:-1, 3], first[1:, 3], second[:-1, 3]])
    assert (torch.corrcoef(series) - torch.eye(4)).abs().max() < 0.01


def test_nearest_rounding_leaves_the_generator_alone():
    x, state = torch.ones(8), torch.get_rng_state()
    fake_quantize(x)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("function", [fake_quantize, fake_quantize_])
def test_the_gradient_passes_straight_through(function):
    x, grad = torch.randn(3, 8, requires_grad=True), torch.randn(3, 8)
    function(x * 2, 4).backward(grad)
    assert torch.equal(x.grad, grad * 2)


def test_in_place_follows_torchs_rules():
    whole = torch.randn(6, 10)
    expected = whole.clone()
    expected[:, ::2] = fake_quantize(whole[:, ::2], 2)
    version = whole._version
    fake_quantize_(whole[:, ::2], 2)
    assert torch.equal(whole, expected) and whole._version > version
    with pytest.raises(RuntimeError, match="leaf"):
        fake_quantize_(torch.ones(4, requires_grad=True))
    with pytest.raises(RuntimeError, match="share memory"):
        fake_quantize_(torch.ones(4).expand(2, 4))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(4), 3), "bits must be 2, 4 or 8"),
        ((torch.ones(4), 8, 0), "group_size must be a positive integer"),
        ((torch.ones(4), 8, 2.5), "group_size must be a positive integer"),
        ((torch.ones(4, dtype=torch.int8),), "x must be float32"),
        ((torch.tensor(1.0),), "at least one dimension"),
    ],
)
def test_bad_arguments_name_the_cause(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(*args)


def test_mismatched_parts_are_refused_in_python_and_in_the_kernel():
    q = quantize(torch.randn(2, 64), 4, 16)
    with pytest.raises(ValueError, match=r"step must have shape \[2, 4\]"):
        dequantize(dataclasses.replace(q, scale=q.scale[:, :1]))
    with pytest.raises(RuntimeError, match=r"codes must have shape \[2, 64\]"):
        torch.ops.opdeck.dequantize(q.data, q.scale, None, 4, 32, 128, True, torch.float32)


def test_no_temporary_the_size_of_the_input():
    x = torch.randn(256, 512, dtype=torch.bfloat16)
    assert allocated_bytes(lambda: fake_quantize(x, 8, 128)) == x.nbytes
    assert allocated_bytes(lambda: fake_quantize_(x, 8, 128)) == 0
    assert allocated_bytes(lambda: quantize(x, 4, 128)) < x.nbytes / 3
