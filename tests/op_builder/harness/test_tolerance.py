"""Honest kernels pass at every scale, and wrong ones at none."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.optim.adam import adam

from opdeck.op_builder import Kernel, KernelFallbackWarning, Sample, Target, create_op_builder
from opdeck.op_builder.selection.harness import check_sample, samples_of
from opdeck.ops.embedding.layout import MEAN, NONE
from opdeck.ops.norm import reference as norms


def check(op, function, samples, name="acme"):
    builder, count = create_op_builder(op), 0
    for sample in samples:
        check_sample(builder, Kernel(name, {sample.operator: function}), sample)
        count += 1
    assert count


def samples_for(op, operator):
    builder = create_op_builder(op)
    every = [*samples_of(builder, quick=True), *samples_of(builder)]
    return [sample for sample in every if sample.operator == operator]


def in_fp32(*tensors):
    return [None if tensor is None else tensor.float() for tensor in tensors]


def torchs_norm(x, weight, bias, eps, rms):
    wide, weight, bias = in_fp32(x, weight, bias)
    if rms:
        y = F.rms_norm(wide, x.shape[-1:], weight, eps) + (0 if bias is None else bias)
    else:
        y = F.layer_norm(wide, x.shape[-1:], weight, bias, eps)
    return y.to(x.dtype).contiguous()


def torchs_gelu(x):
    return F.gelu(x).contiguous()


def torchs_gated_silu(x):
    gate, value = x.float().tensor_split(2, -1)
    return (F.silu(gate) * value).to(x.dtype).contiguous()


def torchs_attention(query, key, value, mask, scale):
    y = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return y.transpose(1, 2).flatten(2).contiguous()


def torchs_pooling(tables, features, indices, offsets, scales, pooling):
    batch, parts = (len(offsets) - 1) // len(features), []
    for number, table in enumerate(features):
        ends = offsets[number * batch : (number + 1) * batch + 1]
        own, rows = slice(ends[0], ends[-1]), tables[table].float()
        weights = None if scales is None else scales[own].float()
        sums = F.embedding_bag(
            indices[own], rows, ends[:-1] - ends[0], mode="sum", per_sample_weights=weights
        )
        parts.append(sums / ends.diff().clamp(min=1)[:, None] if pooling == MEAN else sums)
    return torch.cat(parts, 1), torch.tensor(False)


def torchs_adam(params, grads, firsts, seconds, highest, _, steps, *rest):
    lr, beta1, beta2, eps, decay, decoupled, maximize = rest[3:10]
    adam(
        *(params, grads, firsts, seconds, highest, steps),
        amsgrad=bool(highest),
        beta1=beta1,
        beta2=beta2,
        lr=lr,
        weight_decay=decay,
        eps=eps,
        maximize=maximize,
        decoupled_weight_decay=decoupled,
    )


@pytest.mark.parametrize(
    ("op", "operator", "function"),
    [
        ("norm", "norm", torchs_norm),
        ("activation", "gelu", torchs_gelu),
        ("activation", "gated_silu", torchs_gated_silu),
        ("attention", "decode_attention", torchs_attention),
    ],
)
def test_torchs_own_function_passes_as_a_vendors_kernel(op, operator, function):
    check(op, function, samples_for(op, operator))


def test_torchs_embedding_bag_passes():
    reference = create_op_builder("embedding_training").kernel_operators["pool_rows"].reference
    samples = samples_for("embedding_training", "pool_rows")
    pooled = [s for s in samples if s.args[-1] != NONE and not reference(*s.args)[1]]
    check("embedding_training", torchs_pooling, pooled)


def test_torchs_adam_passes():
    def torch_takes(args):
        is_fp32 = all(tensor.dtype is torch.float32 for row in args[:5] for tensor in row)
        return is_fp32 and args[7:10] == (None, None, None) and args[-2]

    check("adam", torchs_adam, [s for s in samples_for("adam", "adam_") if torch_takes(s.args)])


def test_our_own_kernels_must_do_better_on_a_large_mean():
    sample = Sample("norm", (40000 + torch.randn(2, 100), None, None, 1e-5, False))
    check("norm", torchs_norm, [sample])
    with pytest.raises(AssertionError, match="result 0 is"):
        check("norm", torchs_norm, [sample], name="cpp")


def variance_by_squares(x, weight, bias, eps, rms):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * (x.square().mean(-1, keepdim=True) - mean.square() + eps).rsqrt()


def test_an_ill_conditioned_input_does_not_excuse_an_unstable_formula():
    sample = Sample("norm", (1000 + torch.randn(2, 100), None, None, 1e-5, False))
    with pytest.raises(AssertionError, match="result 0 is"):
        check("norm", variance_by_squares, [sample])


def without_eps(x, weight, bias, eps, rms):
    return torchs_norm(x, weight, bias, 0.0, rms)


def with_a_usual_eps(x, weight, bias, eps, rms):
    return torchs_norm(x, weight, bias, 1e-5, rms)


def summed_in_half(x, weight, bias, eps, rms):
    centred, _, _ = norms.statistics(x, eps, rms)
    variance = centred.square().mean(-1, keepdim=True).half().float()
    y = centred * (variance + eps).rsqrt() * (1 if weight is None else weight)
    return (y + (0 if bias is None else bias)).to(x.dtype).contiguous()


def vendors_kernel(function):
    target = Target(function.__name__, "cpu", ("reference",), {"norm": {"norm": function}})
    return create_op_builder("norm", target).kernel()


@pytest.fixture
def no_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(tmp_path))


@pytest.mark.usefixtures("no_verdicts")
def test_a_vendors_norm_that_is_torchs_is_taken():
    kernel = vendors_kernel(torchs_norm)
    assert (kernel.operators["norm"], kernel.set_aside) == ("torchs_norm", ())


@pytest.mark.usefixtures("no_verdicts")
@pytest.mark.parametrize("function", [without_eps, with_a_usual_eps, summed_in_half])
def test_a_vendors_wrong_norm_is_set_aside_with_its_input(function):
    shown = r"(?s)the tolerance is .*\n +x: \w+ \[.*strides .*\n +eps: .*samples_of"
    with pytest.warns(KernelFallbackWarning, match=shown):
        assert vendors_kernel(function).operators["norm"] == "reference"


SCALES = torch.tensor([1e-20, 1.0, 1e15])


@pytest.mark.parametrize("name", ["acme", "cpp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tiny", ["row", "column"])
def test_a_wrong_tiny_value_does_not_hide_beside_a_large_one(name, dtype, tiny):
    x = (torch.randn(3, 3) * (SCALES[:, None] if tiny == "row" else SCALES)).to(dtype)

    def wrong(x):
        return torchs_gelu(x.float()).index_put((torch.tensor(0),) * 2, x[0, 0].float()).to(dtype)

    check("activation", lambda x: torchs_gelu(x.float()).to(dtype), [Sample("gelu", (x,))], name)
    with pytest.raises(AssertionError, match=r"at \[0, 0\]"):
        check("activation", wrong, [Sample("gelu", (x,))], name)


def test_sums_that_cancel_pass_in_any_order_and_not_in_half(outside_op):
    x = torch.randn(3, 100, 300) * SCALES[:, None, None]
    x[..., -1] -= x.sum(-1)
    _, builder = outside_op("total(Tensor x) -> Tensor", lambda x: x.sum(-1), lambda _: ())

    def one_by_one(x, dtype=torch.float32):
        total = torch.zeros(x.shape[:-1])
        for column in x.unbind(-1):
            total[1:] += column[1:]
            total[0] = (total[0] + column[0]).to(dtype)
        return total

    sample = Sample("total", (x,))
    check_sample(builder, Kernel("acme", {"total": one_by_one}), sample)
    with pytest.raises(AssertionError, match=r"at \[0, "):
        wrong = Kernel("acme", {"total": lambda x: one_by_one(x, torch.bfloat16)})
        check_sample(builder, wrong, sample)


def test_a_fast_tanh_may_lose_digits_near_zero_but_not_all(outside_op):
    _, builder = outside_op("tanh(Tensor x) -> Tensor", torch.tanh, lambda _: ())
    kernel = Kernel("acme", {"tanh": lambda x: 2 * (2 * x).sigmoid() - 1})
    x = torch.randn(1000)
    check_sample(builder, kernel, Sample("tanh", (x,)))
    x[7] = 1e-9
    with pytest.raises(AssertionError, match=r"is 0 at \[7\]"):
        check_sample(builder, kernel, Sample("tanh", (x,)))


def test_an_erf_that_never_reaches_one_passes():
    def gelu(x):
        return x * (1 + (x * 0.5**0.5).erf().clamp(min=-1 + 2e-7)) / 2

    check("activation", gelu, [Sample("gelu", (torch.tensor([-100.0, -15, -6, 0.5, 15]),))], "cpp")


def test_a_tie_in_the_references_rounding_is_no_licence(outside_op):
    _, builder = outside_op("nearest(Tensor x) -> Tensor", torch.round, lambda _: ())
    kernel = Kernel("acme", {"nearest": lambda x: (x + 0.5).floor()})
    with pytest.raises(AssertionError, match=r"is 3 at \[0\], not 2"):
        check_sample(builder, kernel, Sample("nearest", (torch.tensor([2.5]),)))


def test_what_a_sample_allows_other_kernels_it_does_not_allow_ours():
    sample = Sample("gelu", (torch.randn(9),), outside_rtol=1e-2)
    check("activation", lambda x: F.gelu(x) * 1.001, [sample])
    for name, case in (("cpp", sample), ("acme", replace(sample, outside_rtol=0.0))):
        with pytest.raises(AssertionError, match="result 0 is"):
            check("activation", lambda x: F.gelu(x) * 1.001, [case], name)


def test_a_tensor_of_tolerances_holds_value_by_value():
    sample = Sample("gelu", (torch.zeros(2, 3),), atol=torch.tensor([[1.0], [0.0]]))
    with pytest.raises(AssertionError, match=r"at \[1, 0\].* 3 wrong values in 6"):
        check("activation", lambda x: x + 0.5, [sample])
