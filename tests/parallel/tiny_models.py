"""Tiny models with random weights, in sizes that two, three and four ranks do not all divide."""

import torch

VOCABULARY = 101

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {**_DECODER, "num_key_value_heads": 3, "head_dim": 8}
_MIXTURE = {**_GROUPED, "intermediate_size": 72}
_T5 = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 50,
    "num_layers": 2,
    "num_heads": 5,
    "decoder_start_token_id": 0,
}
_GATED = {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_GPT2 = {**_DECODER, "hidden_size": 40, "num_attention_heads": 5}

_OPT = {name: value for name, value in _DECODER.items() if name != "intermediate_size"}
_BART = {
    "vocab_size": VOCABULARY,
    "d_model": 40,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 5),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 50),
}

MODELS = {
    "llama, 9 heads on 3, tied": (
        "LlamaForCausalLM",
        {**_GROUPED, "hidden_size": 72, "num_attention_heads": 9, "tie_word_embeddings": True},
    ),
    "llama, one key head, biases": (
        "LlamaForCausalLM",
        {**_GROUPED, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    ),
    "llama, one head": (
        "LlamaForCausalLM",
        {**_GROUPED, "num_attention_heads": 1, "num_key_value_heads": 1},
    ),
    "qwen3": ("Qwen3ForCausalLM", _GROUPED),
    "gemma": ("GemmaForCausalLM", _GROUPED),
    "phi3": ("Phi3ForCausalLM", {**_DECODER, "num_key_value_heads": 3}),
    "mixtral": ("MixtralForCausalLM", {**_MIXTURE, "num_local_experts": 7}),
    "gpt-oss": (
        "GptOssForCausalLM",
        {**_MIXTURE, "num_local_experts": 6, "num_experts_per_tok": 2},
    ),
    "opt": ("OPTForCausalLM", {**_OPT, "ffn_dim": 70, "word_embed_proj_dim": 48}),
    "olmo2": ("Olmo2ForCausalLM", _GROUPED),
    "bart": ("BartForConditionalGeneration", _BART),
    "gpt-neox": ("GPTNeoXForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", _GPT2),
    "gpt2, cross attention": ("GPT2LMHeadModel", {**_GPT2, "add_cross_attention": True}),
    "t5": ("T5ForConditionalGeneration", _T5),
    "t5 v1.1": ("T5ForConditionalGeneration", _GATED),
    "mt5": ("MT5ForConditionalGeneration", _GATED),
    "bert": ("BertForMaskedLM", _DECODER),
    "roberta": ("RobertaForMaskedLM", {**_DECODER, "pad_token_id": 1}),
    "xlm-roberta": ("XLMRobertaForMaskedLM", {**_DECODER, "pad_token_id": 1}),
}


def build(name, **changes):
    import transformers

    class_name, options = MODELS[name]
    cls = getattr(transformers, class_name)
    model = cls(cls.config_class(**{**options, **changes})).eval()
    # The stock initial values, with their zero biases and tiny weights, would hide mistakes.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def padded_batch(model):
    """A full row, a left-padded one and a right-padded one."""
    ids = torch.randint(3, VOCABULARY, (3, 7))
    ids[0, :2] = torch.tensor([VOCABULARY - 1, VOCABULARY // 2])
    mask = torch.ones_like(ids)
    mask[1, :3] = mask[2, 4:] = 0
    inputs = {"input_ids": ids.where(mask == 1, model.config.pad_token_id), "attention_mask": mask}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.flip(1)
    if getattr(model.config, "add_cross_attention", False):
        inputs["encoder_hidden_states"] = torch.randn(3, 4, model.config.hidden_size)
    return inputs
