"""Run by test_install.py: DeepSpeed's own classes on the served builders, against formulas."""

import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opdeck

opdeck.integrations.deepspeed.install()

from deepspeed.ops import op_builder  # noqa: E402

DEVICE, FOLDER = opdeck.get_accelerator().current_device_name(), Path(sys.argv[1])


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).to(DEVICE)


def lion(p, g, state, step):
    m = state.get("m", 0 * g)
    state["m"] = 0.99 * m + 0.01 * g
    return p * (1 - 0.1 * 0.3) - 0.1 * (0.9 * m + 0.1 * g).sign()


def adagrad(p, g, state, step):
    state["v"] = state.get("v", 0) + (g + 0.3 * p) ** 2
    return p - 0.1 * (g + 0.3 * p) / (state["v"].sqrt() + 1e-10)


def lamb(p, g, state, step):
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    update = m / (v.sqrt() + 1e-8) + 0.3 * p
    rate = 0.1 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
    return p - rate * (p.norm() / update.norm()).clamp(0.01, 10) * update


def check_optimizers():
    from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
    from deepspeed.ops.lamb import FusedLamb
    from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion

    for device, kind, formula, options in (
        (DEVICE, FusedLion, lion, {"betas": (0.9, 0.99)}),
        ("cpu", DeepSpeedCPULion, lion, {"betas": (0.9, 0.99)}),
        ("cpu", DeepSpeedCPUAdagrad, adagrad, {}),
        (DEVICE, FusedLamb, lamb, {}),
    ):
        expected, state = torch.randn(5, 37), {}
        param = expected.clone().to(device).requires_grad_()
        optimizer = kind([param], lr=0.1, weight_decay=0.3, **options)
        for step in (1, 2, 3):
            param.grad = (grad := torch.randn(5, 37)).to(device)
            optimizer.step()
            expected = formula(expected, grad, state, step)
        assert_close(param.cpu(), expected)


def check_floats():
    from deepspeed.ops.fp_quantizer import FP_Quantize

    quantizer, x = (
        FP_Quantize(SimpleNamespace(group_size=64)),
        random(4, 3, 128, dtype=torch.bfloat16),
    )
    for bits, digits in ((8, 3), (8, 2), (12, 7), (6, 2), (4, 1)):
        format = {"q_bits": bits, "q_mantisa_bits": digits}
        packed = quantizer.quantize(x, **format)
        back = quantizer.dequantize(packed, **format)
        assert (back - x).float().norm() < 0.35 * 2.0**-digits * x.float().norm()
        chosen = torch.tensor([3, 0], dtype=torch.int32, device=DEVICE)
        assert quantizer.selective_dequantize(packed, chosen, **format).equal(back[chosen])
    codes, scale = quantizer.quantize(x, return_meta_tensor=True)
    groups, steps = x.cpu().float().view(-1, 64), quantizer.get_scales().cpu()
    assert steps.equal(groups.abs().amax(1, keepdim=True) / torch.tensor([448.0]))
    assert (
        codes.cpu().view(-1, 64).equal((groups / steps).to(torch.float8_e4m3fn).view(torch.uint8))
    )
    assert_close(quantizer.dequantize(codes, scale=scale), x, rtol=0.07, atol=1e-4)


def check_against_fallbacks():
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig
    from deepspeed.ops.transformer.inference.op_binding import (
        bias_add,
        bias_gelu,
        bias_relu,
        gated_activation,
        gelu_gemm,
        moe_res_matmul,
        softmax,
        vector_add,
    )  # fmt: skip

    config = DeepSpeedInferenceConfig(heads=2, dtype=torch.float32)
    x, y, bias, none = random(2, 3, 40), random(2, 3, 40), random(40), torch.empty(1)
    square, scores = random(40, 40) / 8, random(2, 2, 5, 5)
    for kind, stem, args in (
        (bias_add.BiasAddOp, "bias_add", (x, bias)),
        (bias_gelu.BiasGeluOp, "bias_gelu", (x, bias)),
        (bias_relu.BiasReluOp, "bias_relu", (x, bias)),
        (gated_activation.GatedActivationOp, "gated_activation", (x, bias, 3)),
        (gated_activation.GatedActivationOp, "gated_activation", (x, bias, 4)),
        (vector_add.VectorAddOp, "vector_add", (x, y, 0.3)),
        (moe_res_matmul.MoEResMatmulOp, "moe_res_matmul", (x, random(1, 80, 1), y)),
        (gelu_gemm.GELUGemmOp, "gelu_gemm", (x, square, none, bias, square, none, False, False)),
        (
            softmax.SoftmaxOp,
            "softmax",
            (scores, random(2, 5), none, True, 0, False, 1, 0, 0.5, 0, 1),
        ),
    ):
        op = kind(config)
        ours = getattr(op, "fused_gemm_gelu" if stem == "gelu_gemm" else f"{stem}_func")
        assert ours.__module__.startswith("opdeck.")
        like_the_fallback(ours, getattr(op, f"{stem}_fallback"), *args)


def like_the_fallback(ours, fallback, *args):
    """On copies of the arguments, since either may write to them."""
    results = (
        function(*(arg.clone() if torch.is_tensor(arg) else arg for arg in args))
        for function in (ours, fallback)
    )
    assert_close(
        *results, msg=lambda text: f"{[a for a in args if not torch.is_tensor(a)]}: {text}"
    )


def check_every_flag_of_the_residual_sum():
    from deepspeed.ops.transformer.inference.op_binding import ResidualAddOp

    from opdeck.integrations.deepspeed.inference.pointwise import add_share_of_residual

    op, tensors = op_builder.InferenceBuilder().load(), (*random(3, 2, 3, 8), *random(2, 8))
    for flags in itertools.product((1, 2), *[(False, True)] * 3):
        like_the_fallback(
            op.residual_add_bias_fp32, ResidualAddOp.residual_add_fallback, *tensors, *flags
        )
    # An injected BERT on two ranks: their results add up to the whole layer's.
    hidden, residual, *rest = tensors
    share = add_share_of_residual(hidden / 2, residual.clone(), *rest, 2, True, True, False)
    assert_close(2 * share, hidden + residual + rest[-1])


def check_every_flag_of_the_products():
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig
    from deepspeed.ops.transformer.inference.op_binding import MLPGemmOp, QKVGemmOp

    op, none = op_builder.InferenceBuilder().load(), torch.empty(1)
    mlp = MLPGemmOp(DeepSpeedInferenceConfig(heads=2, dtype=torch.float32))
    (x, y), (up, down), (bias, gamma, beta) = random(2, 2, 3, 8), random(2, 8, 8) / 3, random(3, 8)
    for transposed in (False, True):
        form = False, transposed
        for add_bias in (False, True):
            args = x, up, none, bias, gamma, beta, 1e-3, add_bias, *form
            like_the_fallback(op.qkv_gemm_fp32, QKVGemmOp.qkv_gemm_fallback, *args)
        args = x, up, none, gamma, 1e-3, *form
        like_the_fallback(op.rms_qkv_gemm_fp32, QKVGemmOp.rms_qkv_gemm_fallback, *args)
        for kind in (3, 4):
            wide = torch.cat([up, down], int(not transposed))
            args = x, y, wide, down, gamma, 1e-3, none, none, False, kind, transposed
            like_the_fallback(op.rms_mlp_gemm_fp32, mlp.rms_mlp_gemm_fallback, *args)

        start = x, y, beta, up, down, bias, gamma, beta, 1e-3
        args = *start, False, True, none, none, False, 1, transposed
        like_the_fallback(op.mlp_gemm_fp32, mlp.mlp_gemm_fallback, *args)
        # The fallback has no other case, so these follow the kernel's source.
        functions = {1: lambda inner: F.gelu(inner, approximate="tanh"), 2: F.relu}
        first, second = (weight.T if transposed else weight for weight in (up, down))
        for is_after, kind in itertools.product((False, True), functions):
            normed = F.layer_norm(x + y + beta if is_after else y, [8], gamma, beta, 1e-3)
            actual = op.mlp_gemm_fp32(*start, True, is_after, none, none, False, kind, transposed)
            assert_close(actual, [functions[kind](normed @ first + bias) @ second, normed])


def check_every_flag_of_attention():
    from deepspeed.ops.transformer.inference.op_binding import SoftmaxOp

    op, none = op_builder.InferenceBuilder().load(), torch.empty(1)
    for length, is_triangular in itertools.product((1, 3, 5), (False, True)):
        masks = none, random(1, 5), random(1, 1, length, 5)
        for mask, alibi in itertools.product(masks, (none, random(2, 1, 5))):
            args = random(1, 2, length, 5), mask, alibi, is_triangular, False, False, 1, False
            like_the_fallback(op.softmax_fp32, SoftmaxOp.softmax_fallback, *args, 0.5, 0, 1)

    qkv, mask = random(1, 5, 24), random(1, 5)
    query, key, value = qkv.unflatten(2, (6, 4)).transpose(1, 2).chunk(3, 1)
    for is_triangular, no_masking in itertools.product((False, True), repeat=2):
        args = query @ key.mT, mask, None, is_triangular, True, False, 1, False, 0.25, 0, 1
        expected = (SoftmaxOp.softmax_fallback(*args) @ value).transpose(1, 2).flatten(2)
        settings = 2, -1, 0.5, is_triangular, False, 1, no_masking, 0, 1, none, 1e4
        assert_close(op.softmax_context_fp32(qkv, mask, -1, False, False, *settings)[0], expected)


def check_other_inference_kernels():
    from deepspeed.ops.transformer.inference.bias_add import nhwc_bias_add

    op = op_builder.InferenceBuilder().load()
    images, other = (random(2, 6, 3, 3).to(memory_format=torch.channels_last) for _ in range(2))
    a, b = random(2, 6)
    assert_close(nhwc_bias_add(images, a), images + a[:, None, None])
    assert_close(nhwc_bias_add(images, a, other, b), images + other + (a + b)[:, None, None])

    x, codes, scale = random(2, 3, 8), (random(6, 8) * 30).to(torch.int8), random(3, 1)
    weight = (codes.view(3, -1) * scale).view(6, 8)
    assert_close(op.vector_matmul_int8(x, codes, False, scale, True, False), x @ weight.T)
    heads = op.linear_layer_fp32(x, square := random(8, 24), None, False, True, 2, False, 0.0)
    assert heads.shape == (3, 2, 2, 3, 32) and not heads[..., 4:].any()
    assert_close(heads[1, :, 1, :, :4], (x @ square)[..., 12:16])
    query, key, _ = op.pad_transform_fp16(x, x, x, 2, True)
    assert query.shape == (2, 2, 3, 32) and key[:, 1, :3, :4].equal(x[..., 4:])
    assert_close(op.einsum_sec_sm_ecm_fp32(x, w := random(2, 5)), x.permute(1, 2, 0) @ w)

    turned = op.apply_rotary_pos_emb(x, x, 2, 5, 2, False, 100.0)[0].cpu()
    pairs = torch.view_as_complex(x.cpu()[..., 4:6].contiguous())
    assert_close(turned[..., 4:6], torch.view_as_real(pairs * (1j * torch.arange(5, 8)).exp()))
    assert turned[..., 6:].equal(x.cpu()[..., 6:])


def check_cached_attention():
    op, qkv, none = op_builder.InferenceBuilder().load(), random(2, 9, 64), torch.empty(1)

    def attend(part, mask=none):
        settings = 4, 2, 8**-0.25, True, True, 4, mask is none, 0, 1, none, 1e4, True, None, None
        return op.softmax_context_fp32(part, mask, -1, False, False, *settings)[0]

    q, k, v = qkv.cpu().unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
    window = torch.ones(9, 9, dtype=torch.bool).tril().triu(-3)
    expected = F.scaled_dot_product_attention(q, k, v, window, enable_gqa=True)
    expected = expected.transpose(1, 2).flatten(2)
    parts = [attend(qkv[:, :5]), attend(qkv[:, 5:8], random(2, 8) * 0)]
    assert_close(torch.cat(parts, 1).cpu(), expected[:, :8])
    assert op.repeat_kv_cache_fp32(2, 3)[0].shape == (6, 2, 8, 8)
    with pytest.raises(ValueError, match="2 sequences cannot continue 6"):
        attend(qkv[:, 8:])
    last = attend(qkv[:, 8:].repeat_interleave(3, 0))
    assert_close(last.cpu(), expected[:, 8:].repeat_interleave(3, 0))


def check_token_dropping():
    from deepspeed.ops.random_ltd import dropping_utils as drop

    mask = random(2, 1, 9, 9)
    kept, masks = drop.bert_sample_tokens(4, 9, 2, 3, "cpu", mask.cpu())
    kept = kept.to(DEVICE)
    assert (kept.diff() > 0).all()
    assert (
        op_builder.RandomLTDBuilder()
        .load()
        .mask_gather_bert(mask, kept)
        .cpu()
        .equal(torch.stack(masks))
    )
    for batch_first in (True, False):
        x = random(2, 9, 5).requires_grad_()
        whole, part = drop.GatherTokens.apply(
            x if batch_first else x.transpose(0, 1), kept[0], batch_first
        )
        y = drop.ScatterTokens.apply(whole, 3 * part, kept[0], batch_first)
        y.backward(torch.ones_like(y))
        factors = (1 + 2 * F.one_hot(kept[0].long().cpu(), 9).sum(1))[..., None].to(DEVICE)
        assert_close(y if batch_first else y.transpose(0, 1), x * factors)
        assert_close(x.grad, factors.expand_as(x).float())


def check_files():
    from deepspeed.io import FastFileWriter, FastFileWriterConfig

    handle = op_builder.AsyncIOBuilder().load().aio_handle(intra_op_parallelism=2)
    locked = handle.new_cpu_locked_tensor(1 << 16, torch.empty(0, dtype=torch.uint8))
    assert handle.is_pinned(locked[7:]) and not handle.is_pinned(locked.clone())
    writer = FastFileWriter(str(FOLDER / "fast.pt"), FastFileWriterConfig(handle, locked))
    torch.save(state := {"a": torch.randn(50_001)}, writer, _use_new_zipfile_serialization=False)
    writer.close()
    assert_close(torch.load(FOLDER / "fast.pt"), state)
    assert handle.free_cpu_locked_tensor(locked) and not handle.free_cpu_locked_tensor(locked)

    x, back, path = random(3000), random(3000), str(FOLDER / "x")
    assert handle.pwrite(x, path, False, **{"async": True}) == 0 and handle.wait() == 1
    assert handle.sync_pread(back, path) == 1 and back.equal(x)
    with pytest.raises(OSError, match=r"12004 bytes are needed.*/x"):
        handle.async_pread(back, path, 4)


def check_error_feedback():
    op, x = op_builder.QuantizerBuilder().load(), random(8, 64)
    error, layout = torch.zeros_like(x), (8, 4, op.Symmetric)
    sent = [op.loco_swizzle_quant(x, error, 0.0, *layout, 1, 1, 1) for _ in range(32)]
    first, *_ = values = [op.dequantize_fp32(*each, *layout).view_as(x) for each in sent]
    assert_close(sum(values) + error, 32 * x, rtol=0, atol=1e-4)  # nothing is lost for good
    op.loco_swizzle_quant(x, error.zero_(), 0.75, *layout, 1, 1, 1)
    assert_close(error, (x - first) / 4)


torch.manual_seed(0)
for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
print("checked", DEVICE)
