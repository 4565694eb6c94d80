"""Attention by torch's own op, which serves prompts off the CPU and races our decoding kernel."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import allocated_bytes, operators

from opdeck.op_builder import Kernel, Sample, create_op_builder, samples_of
from opdeck.op_builder.selection.harness import check_sample
from opdeck.ops.attention import operators as attention_operators
from opdeck.ops.attention import reference, stock

BUILDER = create_op_builder("attention")
FOR_PROMPTS = dict.fromkeys(("attention", "attention_with_sinks"), stock.attention)
KERNEL = Kernel("torch", {**FOR_PROMPTS, "decode_attention": stock.decode_attention})


def last_query(sample):
    query, key, value, mask, bias, *options = sample.args
    query, mask, bias = (t if t is None else t[:, :, -1:] for t in (query, mask, bias))
    options = [x[:, :, -1:] if torch.is_tensor(x) and x.dim() == 3 else x for x in options]
    return replace(sample, args=(query, key, value, mask, bias, *options))


@pytest.mark.parametrize("max_scores", [2**26, 3000], ids=["whole", "in pieces"])
def test_it_passes_the_samples(monkeypatch, max_scores):
    monkeypatch.setattr(reference, "MAX_SCORES", max_scores)
    samples = [s for s in samples_of(BUILDER) if s.operator in KERNEL.functions]
    samples = [s for s in samples if s.operator in FOR_PROMPTS or s.args[1].numel()]
    query, key, value = torch.randn(1, 4, 9, 8), *torch.randn(2, 1, 2, 9, 8)
    for length in (9, 4):
        args = (query[:, :, -length:], key, value, None, None, 0.3, True, 0, 0.0)
        samples.append(Sample("attention", args))
    for sample in samples:
        check_sample(BUILDER, KERNEL, sample)
        if sample.operator in FOR_PROMPTS:
            check_sample(BUILDER, KERNEL, last_query(sample))


def test_a_query_that_sees_no_key_gives_zero_whatever_torchs_kernel_gives(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *_, scale: q * torch.nan)
    x, mask = torch.ones(1, 1, 1, 8), torch.zeros(1, 1, 1, 1, dtype=torch.bool)
    assert not stock.decode_attention(x, x, x, mask, 1.0).any()


def test_torchs_kernels_get_heads_that_lie_on_16_bytes(monkeypatch):
    fused, seen = F.scaled_dot_product_attention, []

    def noting(*args, **options):
        seen.extend(args[:3])
        return fused(*args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    shifted, spaced = torch.randn(1, 2, 3, 12)[..., 1:9], torch.randn(1, 2, 3, 9)[..., :8]
    stock.attention(shifted, spaced, shifted, None, None, 0.3, True, 0, 0.0)
    stock.decode_attention(shifted[:, :, :1], shifted, spaced, None, 0.3)
    assert len(seen) == 6 and not any(t.data_ptr() % 16 or t.stride(2) % 4 for t in seen)
    view = torch.randn(1, 2, 9, 8)[:, :, 1:4]
    stock.decode_attention(view[:, :, :1], view, view, None, 0.3)
    assert seen[-1] is view


def test_neither_the_scores_nor_a_repeated_cache_are_held():
    query, cache = torch.randn(1, 8, 2048, 8), torch.randn(1, 1, 2048, 8)
    prompt = (query, cache, cache, None, None, 0.3, True, 0, 0.0)
    on_device = attention_operators.attention_on_device.function
    assert allocated_bytes(lambda: stock.attention(*prompt)) < 2048 * 2048 * 4
    token = (query[:, :, :1], cache, cache, torch.ones(1, 1, 1, 2048, dtype=torch.bool), 0.3)
    assert "aten::repeat_interleave" not in operators(lambda: stock.decode_attention(*token))
    assert "attention" in operators(lambda: on_device(*prompt))  # the CPU brings a kernel
