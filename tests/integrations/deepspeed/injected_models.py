"""Run by test_injection.py: DeepSpeed's kernel injection against the stock models."""

import copy

import torch
import transformers
from torch.testing import assert_close

import opdeck

opdeck.integrations.deepspeed.install()

import deepspeed  # noqa: E402

DEVICE = opdeck.get_accelerator().current_device_name()
SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "gpt2": {},
    "bert": {"intermediate_size": 256},
    "llama": {"intermediate_size": 96, "rope_theta": 500.0},
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {"intermediate_size": 256, "hidden_act": "gelu_new"},
    "opt": {"ffn_dim": 256, "word_embed_proj_dim": 64},
    "bloom": {},
}


def pair(name, dtype):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        name, **SIZES, **MODELS[name], pad_token_id=0, eos_token_id=2
    )
    auto = (
        transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    )
    stock = auto.from_config(config).eval()
    for parameter in stock.parameters():  # so that no bias is zero, and attention is not even
        parameter.add_(torch.randn_like(parameter) / 8)
    model = copy.deepcopy(stock)
    return stock, deepspeed.init_inference(model, dtype=dtype, replace_with_kernel_inject=True)


def on_device(inputs):
    return {key: value.to(DEVICE) for key, value in inputs.items()}


def check(name):
    stock, engine = pair(name, torch.float32)
    mask = torch.arange(7) >= torch.tensor([[0], [3], [1]])
    inputs = {"input_ids": torch.randint(3, 96, (3, 7)), "attention_mask": mask.long()}
    with torch.profiler.profile() as profile:
        logits = engine(**on_device(inputs)).logits.cpu()
    expected = stock(**inputs).logits
    assert_close(logits[mask], expected[mask], rtol=1e-4, atol=1e-4)
    ran = {event.name for event in profile.events()}
    assert "opdeck::bias_activation" in ran
    assert name == "bloom" or "opdeck::attention" in ran

    if name != "bert":
        options = {"max_new_tokens": 70, "min_new_tokens": 70, "do_sample": False}
        for prompt in (inputs, {key: value[:1, :1] for key, value in inputs.items()}):
            tokens = engine.generate(**on_device(prompt), **options)
            assert_close(tokens.cpu(), stock.generate(**prompt, **options))

    logits = pair(name, torch.bfloat16)[1](**on_device(inputs)).logits.cpu()
    own_error = (stock.bfloat16()(**inputs).logits - expected)[mask].abs().max()
    assert (logits - expected)[mask].abs().max() < 3 * own_error


with torch.no_grad():
    for name in MODELS:
        check(name)
        print("checked", name)
