"""DeepSpeed's op interfaces against its formats, worked out here value by value."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from opdeck.integrations.deepspeed import builders

each_kind = pytest.mark.parametrize("kind", ["Symmetric", "Asymmetric"])
each_width = pytest.mark.parametrize("bits", [4, 8])
RATES = (0.1, 0.9, 0.99, 1e-3, 0.2)  # lr, betas, eps, weight decay


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def quantizer():
    return builders.QuantizerBuilder().load()


@pytest.fixture
def cpu_adam():
    op = builders.CPUAdamBuilder().load()
    for optimizer_id in (0, 1):
        op.create_adam(optimizer_id, *RATES, bool(optimizer_id), False)
    yield op
    for optimizer_id in (0, 1):
        op.destroy_adam(optimizer_id)


def unpacked(codes, bits):
    return codes.int() if bits == 8 else torch.stack([codes >> 4, (codes << 4) >> 4], -1).int()


def test_known_bytes(quantizer):
    values = torch.tensor([[8.0, -8.0, 1.0, -2.5], [0.0, 0.0, 0.0, 0.0]]).half()
    codes, params = quantizer.quantize(values, 2, 4, quantizer.Symmetric)
    assert codes.view(torch.uint8).tolist() == [[0x78, 0x1E], [0, 0]]
    assert (codes.dtype, params.tolist()) == (torch.int8, [[1.0], [1.0]])
    codes, params = quantizer.quantize(torch.tensor([2.0, 6.0, 3.0]), 1, 8, quantizer.Asymmetric)
    assert (codes.tolist(), params.tolist()) == ([-128, 127, -64], [[1 / 64, 4.0]])


@each_kind
@each_width
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float])
@pytest.mark.parametrize(("shape", "groups"), [((6, 64), 3), ((4, 2, 10), 16), ((4096,), 1)])
def test_quantize_and_dequantize(quantizer, kind, bits, dtype, shape, groups):
    values = (torch.randn(shape) + 0.5).to(dtype)
    rows = values.double().view(groups, -1)
    low, high = rows.aminmax(dim=1, keepdim=True)
    middle = (low + high) / 2 * (kind == "Asymmetric")
    step = (rows - middle).abs().amax(1, keepdim=True) * 2 / 2**bits
    arguments = groups, bits, getattr(quantizer, kind)

    codes, params = quantizer.quantize(values, *arguments)
    assert codes.shape == (*shape[:-1], shape[-1] * bits // 8)
    assert_close(params, torch.cat([step, middle][: 1 + (kind == "Asymmetric")], 1).float())
    numbers = unpacked(codes, bits).view(groups, -1)
    ideal = ((rows - middle) / step).clamp(max=2 ** (bits - 1) - 1)
    assert (numbers - ideal).abs().max() <= 0.5001

    expected = (numbers * step + middle).view(shape)
    assert_close(quantizer.dequantize_fp32(codes, params, *arguments), expected.float())
    assert_close(quantizer.dequantize(codes, params.flatten(), *arguments), expected.half())


def test_an_overflow_stays_visible_in_its_group_only(quantizer):
    values = torch.tensor([1.0, torch.inf, 1.0, -1.0])
    arguments = 2, 8, quantizer.Symmetric
    restored = quantizer.dequantize(*quantizer.quantize(values, *arguments), *arguments)
    assert restored.isnan().tolist() == [True, True, False, False]


@each_kind
@each_width
def test_swizzle(quantizer, kind, bits):
    nodes, devices, stages = 2, 3, 2
    parts = torch.randn(nodes * devices, stages, 32).half()
    order = itertools.product(range(stages), range(devices), range(nodes))
    moved = torch.cat([parts[node * devices + device, stage] for stage, device, node in order])
    arguments = 24, bits, getattr(quantizer, kind)
    actual = quantizer.swizzle_quant(parts, *arguments, stages, nodes, devices)
    assert_close(actual, quantizer.quantize(moved, *arguments), rtol=0, atol=0)


@each_kind
@each_width
def test_quantized_reduction(quantizer, kind, bits):
    form = bits, getattr(quantizer, kind)
    parts = [quantizer.quantize(torch.randn(128), 4, *form) for _ in range(2)]
    total = sum(quantizer.dequantize_fp32(*part, 4, *form) for part in parts)
    actual = quantizer.quantized_reduction(
        *map(torch.cat, zip(*parts, strict=True)), 8, 2, *form, 2
    )
    assert_close(actual, quantizer.quantize(total, 2, *form), rtol=0, atol=0)


def grid(rows, bits, asymmetric, stochastic):
    """The step, the origin and the lowest and highest code of DeepSpeed's in-place family."""
    low, high = rows.double().aminmax(dim=1, keepdim=True)
    if asymmetric:
        return (high - low + 1e-5) / 2**bits, low, 0, 2**bits - stochastic
    half = 2 ** (bits - 1)
    return (2 * torch.maximum(-low, high) + 1e-5) / 2**bits, 0, -half, half - 1


@pytest.mark.parametrize("bits", [1, 3, 4, 8, 11])
@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(("suffix", "dtype"), [("fp32", torch.float), ("fp16", torch.half)])
def test_in_place_family(quantizer, bits, asymmetric, stochastic, suffix, dtype):
    name = f"ds_{'sr_' * stochastic}quantize_{'asym_' * asymmetric}{suffix}"
    values = torch.nn.Parameter(torch.randn(50, 12).to(dtype).t())
    rows = values.detach().double().reshape(4, -1)
    assert getattr(quantizer, name)(values, 4, bits) is values

    step, origin, low, high = grid(rows, bits, asymmetric, stochastic)
    ideal = ((rows - origin) / step).clamp(low, high)
    codes = (values.detach().double().reshape(4, -1) - origin) / step
    rounding = 1e-3 + torch.finfo(dtype).eps * rows.abs().max() / step.min()
    assert (codes - codes.round()).abs().max() <= rounding
    assert (codes - ideal).abs().max() <= (1 if stochastic else 0.5) + rounding
    assert low - rounding <= codes.min() <= codes.max() <= high + rounding


@pytest.mark.parametrize("bits", [4, 10])
@pytest.mark.parametrize("name", ["ds_sr_quantize_fp32", "ds_sr_quantize_asym_fp32"])
def test_stochastic_rounding_is_unbiased_and_seeded(quantizer, name, bits):
    step = 2 / 2**bits
    values = torch.cat([torch.tensor([-1.0, 1.0]), torch.full((40000,), -2.3 * step)])
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(getattr(quantizer, name)(values.clone(), 1, bits)[2:])
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert len(draws[0].unique()) == 2
    assert (draws[0].mean() / step).item() == pytest.approx(-2.3, abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, x: q.quantize(x, 5, 8, 0), "do not make 5 equal groups"),
        (lambda q, x: q.quantize(x, 0, 8, 0), "do not make 0 equal groups"),
        (lambda q, x: q.quantize(x, 1, 2, 0), "4 or 8 bits"),
        (lambda q, x: q.quantize(x.view(4, 3), 1, 4, 0), "whole bytes"),
        (lambda q, x: q.quantize(x.int(), 1, 8, 0), "must be float32"),
        (lambda q, x: q.quantize(x, 1, 8, 7), "not a valid QuantizationType"),
        (lambda q, x: q.dequantize(x.char(), x[:3], 2, 8, 0), "need 2 params, not 3"),
        (lambda q, x: q.dequantize(x, x[:2], 2, 8, 0), "must be int8"),
        (lambda q, x: q.swizzle_quant(x, 3, 8, 0, 1, 1, 2), "cannot be split evenly"),
        (lambda q, x: q.quantized_reduction(x.char(), x[:3], 3, 1, 8, 0, 2), "from 2 devices"),
        (lambda q, x: q.ds_quantize_fp32(x, 5, 8), "do not make 5 equal groups"),
        (lambda q, x: q.ds_quantize_fp32(x, 1, 0), "from 1 to 16"),
        (lambda q, x: q.no_such_kernel, "does not serve 'no_such_kernel'"),
    ],
)
def test_quantizer_refusals(quantizer, call, message):
    values = torch.arange(12.0)
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        call(quantizer, values)
    assert values.tolist() == list(range(12))


@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16, torch.half])
def test_layer_norm_with_a_bias_and_a_residual(dtype):
    op = builders.InferenceBuilder().load()
    (x, residual), (bias, gamma, beta) = torch.randn(2, 2, 3, 40), torch.randn(3, 40)
    arguments = [tensor.to(dtype) for tensor in (x, bias, residual, gamma, beta)]
    total = sum(tensor.double() for tensor in arguments[:3])
    normed = F.layer_norm(total, [40], arguments[3].double(), arguments[4].double()).to(dtype)
    assert_close(op._layer_norm_residual(*arguments, 1e-5), normed)
    assert_close(
        op.layer_norm_residual_store_pre_ln_res(*arguments, 1e-5), [normed, total.to(dtype)]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_sums_of_several_tensors_are_rounded_once(dtype):
    spatial, op = builders.SpatialInferenceBuilder().load(), builders.InferenceBuilder().load()
    # Values on this grid add up exactly in fp32.
    (x, y), (a, b) = (
        (torch.randn(2, *shape) * 1024).round().div(1024).to(dtype) for shape in ((3, 5, 16), (16,))
    )
    wide_x, wide_y, wide_a, wide_b = (tensor.double() for tensor in (x, y, a, b))
    images = [tensor[None].movedim(-1, 1) for tensor in (x, y)]
    from_images = spatial.nhwc_bias_add_bias_add(images[0], a, images[1], b)
    assert from_images.is_contiguous(memory_format=torch.channels_last)
    for actual, expected in (
        (spatial.nhwc_bias_add_bias_add(x, a, y, b), wide_x + wide_a + wide_y + wide_b),
        (from_images[0].movedim(0, -1), wide_x + wide_a + wide_y + wide_b),
        (spatial.nhwc_bias_add_add(x, a, y), wide_x + wide_a + wide_y),
        (op.bias_residual_fp16(x, y, a), wide_x + wide_a + wide_y),
        (op._vector_add(x.clone(), y, 1 + 2**-12), (wide_x * (1 + 2**-12) + wide_y).float()),
        (
            op.moe_res_matmul(x, torch.cat([a, b]), y.clone()),
            (wide_x * wide_a + wide_y * wide_b).float(),
        ),
    ):
        assert_close(actual, expected.to(dtype), rtol=0, atol=0)

    square, none = torch.eye(16, dtype=dtype), torch.empty(1)
    rest = 1e-5, True, True, none, none, False, 2, False
    normed = op.mlp_gemm_fp16(x + 500, -(x + 500), a, square, square, b, b, b, *rest)[1]
    assert_close(normed, F.layer_norm(wide_a, [16], wide_b, wide_b).to(dtype).expand_as(x))


def adam_tensors(dtype=torch.float):
    """Parameters, gradients and moments."""
    torch.manual_seed(0)
    return [*torch.randn(2, 99).to(dtype), torch.randn(99), torch.rand(99)]


@pytest.mark.parametrize("adamw", [0, 1])
@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16, torch.half])
def test_adam_update_and_multi_tensor_adam(cpu_adam, adamw, corrected, dtype):
    lr, beta1, beta2, eps, decay = RATES
    p, g, m, v = (tensor.double() for tensor in adam_tensors(dtype))
    p, g = (p * (1 - lr * decay), g) if adamw else (p, g + decay * p)
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    p -= lr * m / (1 - corrected * beta1**3) / ((v / (1 - corrected * beta2**3)).sqrt() + eps)

    one, many = adam_tensors(dtype), adam_tensors(dtype)
    assert cpu_adam.adam_update(adamw, 3, *RATES, corrected, *one) == 0
    lists = [[many[index]] for index in (1, 0, 2, 3)]
    fused = builders.FusedAdamBuilder().load().multi_tensor_adam
    fused(2048, torch.zeros(1), lists, *RATES[:4], 3, adamw, int(corrected), decay)
    for actual in (one, many):
        assert_close(actual, [p.to(dtype), adam_tensors(dtype)[1], m.float(), v.float()])


@pytest.mark.parametrize("scale", [0.3, 0.0])
def test_scaled_updates_and_the_bf16_copy(cpu_adam, scale):
    assert cpu_adam.adam_copy_supported() and cpu_adam.adam_grad_scale_supported()
    expected, whole, pieces = adam_tensors(), adam_tensors(), adam_tensors()
    start, copy = (1, 2, *RATES, True), torch.empty(99, dtype=torch.bfloat16)
    cpu_adam.adam_update(*start, expected[0], expected[1] * scale, *expected[2:])
    cpu_adam.adam_update_scaled(*start, *whole, scale)
    assert_close(whole, expected)
    size = 7 * cpu_adam.adam_block_numel()
    for *piece, target in zip(*(tensor.split(size) for tensor in (*pieces, copy)), strict=True):
        cpu_adam.adam_update_scaled_copy(*start, *piece, scale, target)
    assert_close([*pieces, copy], [*whole, whole[0].bfloat16()], rtol=0, atol=0)


@pytest.mark.parametrize("adamw", [0, 1])
def test_rollback(cpu_adam, adamw):
    tensors = adam_tensors()
    tensors[3][:50] = 0
    before = [tensor.clone() for tensor in tensors]
    for function in (cpu_adam.adam_update, cpu_adam.adam_rollback):
        assert function(adamw, 5, *RATES, True, *tensors) == 0
    assert_close(tensors, before)
    assert tensors[3].min() >= 0


def test_adam_refusals(cpu_adam):
    tensors = adam_tensors()
    with pytest.raises(RuntimeError, match="no optimizer 7"):
        cpu_adam.adam_update(7, 1, *RATES, True, *tensors)
    with pytest.raises(ValueError, match="counted from 1"):
        cpu_adam.adam_update(1, 0, *RATES, True, *tensors)
    with pytest.raises(ValueError, match="99 bfloat16 values"):
        cpu_adam.adam_update_scaled_copy(1, 1, *RATES, True, *tensors, 1.0, torch.empty(99))
    with pytest.raises(ValueError, match="four float32 tensors"):
        cpu_adam.adam_rollback(1, 1, *RATES, True, *tensors[:3], torch.ones(5))
    assert_close(tensors, adam_tensors(), rtol=0, atol=0)


def test_what_is_not_served_comes_from_deepspeeds_extension(cpu_adam, monkeypatch):
    """With a fake of that extension, which takes a minute to compile or needs a GPU."""
    created = []
    extension = SimpleNamespace(a_new_kernel="theirs", rms_norm="theirs", zenflow_adam_create="too")
    extension.create_adam = lambda optimizer_id, *rest: created.append((optimizer_id, rest[-2]))
    builder = type("OwnBuilder", (), {"load": lambda self: extension})
    monkeypatch.setattr(builders, "own_builder", lambda name: builder)
    inference = builders.InferenceBuilder().load()
    assert inference.a_new_kernel == "theirs" != inference.rms_norm
    assert not hasattr(cpu_adam, "a_new_kernel")
    assert (cpu_adam.zenflow_adam_create, created) == ("too", [(0, False), (1, True)])
