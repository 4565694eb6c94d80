"""Faults that people write and that mutation does not derive. Each is caught before first use."""

import pytest
import torch
import torch.nn.functional as F

from opdeck._utils.torch_internals import tree_map_only
from opdeck.op_builder import Kernel, Target, all_ops, check_kernel, create_op_builder

OPS = all_ops()


def fails(op, operator, function, message="result 0 is"):
    with pytest.raises(AssertionError, match=message):
        check_kernel(OPS[op], Kernel("acme", {operator: function}), quick=True)


def reference_of(op, operator):
    return OPS[op].kernel_operators[operator].on_reference


def norm_with(reciprocal_deviation):
    def norm(x, weight, bias, eps, rms):
        wide = x.float()
        centred = wide if rms else wide - mean(wide)
        y = centred * reciprocal_deviation(wide, centred, eps, rms)
        y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
        return y.to(x.dtype).contiguous()

    return norm


def mean(x):
    return x.mean(-1, keepdim=True)


def in_two_passes(x, centred, eps, rms):
    return (mean(centred.square()) + eps).rsqrt()


def in_one_pass(x, centred, eps, rms):
    return (mean(x.square()) - (0 if rms else mean(x).square()) + eps).rsqrt()


def with_eps_outside_the_root(x, centred, eps, rms):
    return 1 / (mean(centred.square()).sqrt() + eps)


def of_the_first_block_of_rows(x, *rest):
    return in_two_passes(x, *rest)[torch.arange(len(x)) % 64]


def of_the_first_block_of_columns(x, centred, *rest):
    return in_two_passes(x, centred[..., :1024], *rest)


def test_a_plain_norm_passes():
    assert check_kernel(OPS["norm"], Kernel("acme", {"norm": norm_with(in_two_passes)}))


@pytest.mark.parametrize(
    "statistic",
    [
        in_one_pass,
        with_eps_outside_the_root,
        of_the_first_block_of_rows,
        of_the_first_block_of_columns,
    ],
)
def test_a_norm_with_a_wrong_statistic_fails(statistic):
    fails("norm", "norm", norm_with(statistic))


def test_a_norm_that_takes_its_weights_in_the_inputs_dtype_fails():
    def norm(x, weight, bias, *rest):
        weight, bias = (None if each is None else each.to(x.dtype) for each in (weight, bias))
        return reference_of("norm", "norm")(x, weight, bias, *rest)

    fails("norm", "norm", norm, "bf16 with fp32 weights")


def test_tanh_for_erf_fails():
    fails("activation", "gelu", lambda x: F.gelu(x, approximate="tanh").contiguous())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_truncation_fails(dtype):
    def gelu(x):
        wide = F.gelu(x.float()).contiguous()
        y = wide.to(x.dtype)
        is_cut = (y.abs() > wide.abs()) & (x.dtype is dtype)
        return torch.where(is_cut, y.nextafter(torch.zeros_like(y)), y)

    fails("activation", "gelu", gelu, f"truncated, not rounded to the nearest {dtype}")


@pytest.mark.parametrize(
    "misread",
    [
        lambda mask, causal, window: (mask, causal and window > 0, window),
        lambda mask, causal, window: (mask, causal, window * causal),
        lambda mask, causal, window: (mask, causal or window > 0, window),
        lambda mask, causal, window: (None if causal else mask, causal, window),
    ],
    ids=["causal needs a window", "a window needs causal", "a window is causal", "no causal mask"],
)
def test_attention_that_ties_two_options_together_fails(misread):
    def attention(query, key, value, mask, bias, scale, causal, window, softcap):
        mask, causal, window = misread(mask, causal, window)
        options = (mask, bias, scale, causal, window, softcap)
        return reference_of("attention", "attention")(query, key, value, *options)

    fails("attention", "attention", attention)


def test_indices_that_are_narrowed_to_32_bits_fail():
    def lookup(weights, layout, remapping, indices, offsets, *rest):
        narrowed = (weights, layout, remapping, indices.int(), offsets.int(), *rest)
        return reference_of("embedding", "embedding_lookup")(*narrowed)

    fails("embedding", "embedding_lookup", lookup)


@pytest.mark.parametrize(
    ("op", "operator"), [("norm", "norm"), ("adam", "adam_"), ("quantizer", "quantize")]
)
def test_an_ignored_storage_offset_fails(op, operator):
    def from_the_start(tensor):
        return tensor.as_strided(tensor.shape, tensor.stride(), 0)

    def function(*args):
        return reference_of(op, operator)(*tree_map_only(torch.Tensor, from_the_start, args))

    fails(op, operator, function, "inside a larger storage")


def test_a_backend_that_is_named_like_a_technology_is_judged_as_a_backend():
    functions = {"norm": norm_with(in_two_passes)}
    builder = create_op_builder("norm", Target("cuda", "cpu", ("reference",), {"norm": functions}))
    assert check_kernel(builder, Kernel("cuda", functions), quick=True)
    with pytest.raises(AssertionError, match="result 0 is"):
        check_kernel(builder, Kernel("cpp", functions))
