"""Fixtures for small random transformers models."""

import copy

import pytest
import torch

_DECODER = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ENCODER = {k: v for k, v in _DECODER.items() if k != "num_key_value_heads"}
_GEMMA = {**_DECODER, "head_dim": 16, "sliding_window": 4, "query_pre_attn_scalar": 16}
_EXPERTS = {**_DECODER, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_FAMILIES = {
    "llama": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": 4}),
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 4}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", {**_EXPERTS, "shared_expert_intermediate_size": 64}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _EXPERTS),
    "gpt_oss": ("GptOssForCausalLM", {**_DECODER, "num_local_experts": 4, "head_dim": 16}),
    "granitemoe": ("GraniteMoeForCausalLM", {**_DECODER, "num_local_experts": 4}),
    "falcon_mamba": (
        "FalconMambaForCausalLM",
        {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 1},
    ),
    "youtu": (
        "YoutuForCausalLM",
        {**_DECODER, "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32},
    ),
    "llama4": (
        "Llama4ForCausalLM",
        {**_DECODER, "num_local_experts": 2, "intermediate_size_mlp": 64, "head_dim": 16},
    ),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "gemma": ("GemmaForCausalLM", {**_DECODER, "head_dim": 16}),
    "qwen3": ("Qwen3ForCausalLM", {**_DECODER, "head_dim": 16}),
    "gemma2": ("Gemma2ForCausalLM", {**_GEMMA, "attn_logit_softcapping": 0.5}),
    "gemma3": (
        "Gemma3ForCausalLM",
        {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "gpt_neox": ("GPTNeoXForCausalLM", _ENCODER),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            "vocab_size": 99,
            "d_model": 64,
            "num_mel_bins": 8,
            "max_source_positions": 20,
            "decoder_start_token_id": 1,
            "begin_suppress_tokens": [5, 2],
            **{name: value for name, value in _DECODER.items() if name.endswith("token_id")},
            **{
                f"{half}_{name}": value
                for half in ("encoder", "decoder")
                for name, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 96}.items()
            },
        },
    ),
    "bert": ("BertModel", _ENCODER),
    "xlm_roberta": ("XLMRobertaModel", _ENCODER),
    "vit": ("ViTModel", {**_ENCODER, "image_size": 16, "patch_size": 4}),
    "cohere": ("CohereForCausalLM", _DECODER),
    "olmo2": ("Olmo2ForCausalLM", _DECODER),
    "mamba2": (
        "Mamba2ForCausalLM",
        {
            "vocab_size": 99,
            "hidden_size": 64,
            "num_hidden_layers": 1,
            "num_heads": 2,
            "n_groups": 1,
        },
    ),
    "roberta": ("RobertaForMaskedLM", _ENCODER),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 99, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 99, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4},
    ),
}


@pytest.fixture
def tiny():
    def build(family, **changes):
        import transformers as hf

        name, settings = _FAMILIES[family]
        model_class = getattr(hf, name)
        model = model_class(model_class.config_class(**{**settings, **changes})).eval()
        for parameter in model.parameters():
            if parameter.dim() == 1:  # ones and zeros would hide a wrong norm or bias
                parameter.data += torch.randn_like(parameter) / 4
        return model

    return build


IDS = torch.randint(3, 99, (2, 9), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def first_output(model):
    """The logits, or the last hidden state of a model with no head."""
    shape = {"pixel_values": (2, 3, 16, 16), "input_features": (2, 8, 40)}.get(
        model.main_input_name
    )
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) if shape else IDS
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(x, **decoder)[0]


@torch.no_grad()
def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@pytest.fixture
def logits():
    return first_output


def without_fused_blocks(model):
    """A copy whose layers run their own code, on the same kernels."""
    # Only here, since a process without opdeck imports this file too.
    from opdeck.inject.batch_invariant.forward import BatchInvariantForward

    plain = copy.deepcopy(model)
    for module in plain.modules():
        forward = vars(module).pop("forward", None) if module._modules else None
        if getattr(forward, "is_batch_invariant", False):
            BatchInvariantForward(module).install()
    return plain
