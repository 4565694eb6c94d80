"""Injected models with convolutions and selective scans, against the stock ones."""

import copy

import pytest
import torch
import transformers as hf
from models import IDS, error
from support import native_only, operators

from opdeck import inject_model
from opdeck.integrations.transformers.kernel_hooks.hybrids.methods import SUBSTITUTES

uses_native_kernels = native_only("causal_conv", "linear", "norm", "selective_scan")

SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2}
HYBRID = {**SIZES, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 4}
CONV, SCAN = "causal_conv_", "selective_scan_"
MODELS = {
    "mamba": (SIZES, {CONV, SCAN}),
    "mamba2": ({**SIZES, "num_heads": 2, "n_groups": 2, "chunk_size": 4}, {CONV, SCAN}),
    "bamba": ({**HYBRID, **MAMBA_2, "attn_layer_indices": [1]}, {CONV, SCAN}),
    "lfm2": ({**HYBRID, "full_attn_idxs": [1]}, {CONV}),
}
MASK = torch.arange(IDS.shape[1]) >= torch.tensor([[0], [2]])


def build(name):
    config = hf.AutoConfig.for_model(name, **MODELS[name][0], initializer_range=0.1)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def decode(model):
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0, "do_sample": False}
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(IDS * MASK, attention_mask=MASK.long(), **settings, **wanted)
    return output.sequences, torch.stack(output.logits, 1)


@pytest.mark.parametrize("name", MODELS)
def test_prompts_and_steps_run_on_our_ops(name):
    stock = build(name)
    model = inject_model(copy.deepcopy(stock))
    assert error(decode(model)[1], decode(stock)[1]) < 1e-5
    ran = operators(lambda: decode(model))
    assert ran & {CONV, SCAN} == MODELS[name][1]
    assert not ran & {"aten::conv1d", "aten::softplus"}


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_half_precision_keeps_stocks_dtypes(name):
    stock = build(name).bfloat16()
    model = inject_model(copy.deepcopy(stock))
    with torch.no_grad():
        assert {CONV, SCAN} <= operators(lambda: model(IDS))
        actual, expected = (each(IDS).logits for each in (model, stock))
    assert actual.dtype == expected.dtype and error(actual, expected) < 0.03


def test_a_quantized_mamba_2_gives_a_token_the_same_logits_in_a_prompt_and_in_a_step():
    model = inject_model(build("mamba2"), quantize="int8")
    tokens, logits = decode(model)
    with torch.no_grad():
        assert model(tokens[:1, :-1]).logits[:, -3:].equal(logits[:1])


def test_what_the_ops_cannot_take_is_left_to_the_model():
    convolve = SUBSTITUTES["causal_conv1d_fn"].function
    x, weight = torch.randn(1, 4, 3), torch.randn(4, 17)
    assert convolve(x, weight[:, :16], None, "silu") is not None
    assert convolve(x, weight[:, :16], None, "gelu") is None
    assert convolve(x, weight, None, "silu") is None

    step = SUBSTITUTES["mamba2_selective_state_update"]
    call = dict(next(iter(step.trials(torch.randn))))
    before = call["state"].clone()
    assert step.function(**{**call, "dt": torch.randn(call["dt"].shape)}) is None
    assert call["state"].equal(before)
