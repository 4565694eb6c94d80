"""A tiny random model of any architecture in transformers that generates, for the sweeps."""

import contextlib
import copy

import torch

LARGEST = 30e6  # parameters; past this, the sizes below missed something

_SIZES = {
    "vocab_size vocab_size_per_layer_input text_vocab_size unpadded_vocab_size": 131,
    "hidden_size n_embd d_model embed_dim emb_dim dim embedding_size word_embed_proj_dim": 64,
    "lru_width attention_hidden_size input_embedding_size output_embedding_size": 64,
    "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim d_inner": 96,
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size block_ff_dim": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size": 32,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads": 4,
    "encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads": 4,
    "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads": 2,
    "head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank swa_head_dim global_head_dim": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts": 2,
    "n_group topk_group first_k_dense_replace n_groups mamba_n_groups": 1,
    "n_shared_experts num_expert_group": 1,
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim": 16,
    "linear_num_key_heads linear_num_value_heads linear_num_heads": 4,
    "mamba_n_heads mamba_num_heads n_mamba_heads": 8,
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size": 8,
    "mamba_d_ssm": 128,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 4,
    "num_decoder_layers num_encoder_layers depth": 4,
    "pad_token_id bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
    "num_kv_shared_layers": 0,
    "max_position_embeddings n_positions max_target_positions": 64,
    "is_decoder": True,
    "use_mamba_kernels": False,
}
_UNSET = [
    "num_key_value_heads",
    "head_dim",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "n_group",
    "topk_group",
]
_HYBRID = ["linear_attention", "full_attention"] * 2
_SHARED_ATTENTION = {
    "layers_block_type": ["linear_attention", "hybrid"] * 2,
    "attention_hidden_size": 128,
    "attention_head_dim": 32,
}
# What the defaults of some configurations lack, or what would leave four layers with no attention.
_OWN = {
    "bailing_hybrid": {"layer_types": _HYBRID},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": _HYBRID},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_ATTENTION,
    "zamba2": _SHARED_ATTENTION | {"mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1},
}
SIZES = {name: value for names, value in _SIZES.items() for name in names.split()}


def tiny_configs(kind, changes):
    """From the defaults, with each size that they have made small. Some need all their heads."""

    def shrunk(config, more):
        own = {name: value for name, value in vars(config).items() if not name.startswith("_")}
        sizes = {n: v for n, v in (SIZES | more).items() if type(own.get(n, "")) in (int, bool)}
        sizes |= {name: (SIZES | more)[name] for name in _UNSET if name in own}
        if "attention_types" in own:
            sizes["attention_types"] = [[["global", "local"], 2]]
        parts = {n: shrunk(v, more) for n, v in own.items() if hasattr(v, "to_dict")}
        return type(config)(**sizes | parts | copy.deepcopy(_OWN.get(config.model_type, {})))

    for more in ({}, {"num_key_value_heads": 4}, {"num_key_value_heads": 4, "head_dim": 8}):
        with contextlib.suppress(Exception):
            yield shrunk(kind(), more | changes)


def tiny_model(name, task="CausalLM", **changes):
    import transformers

    auto = getattr(transformers, f"AutoModelFor{task}")
    for config in tiny_configs(transformers.CONFIG_MAPPING[name], changes):
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                empty = auto.from_config(copy.deepcopy(config))
            if empty.num_parameters() > LARGEST:
                continue
            torch.manual_seed(0)
            model = auto.from_config(config).float().eval()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.add_(torch.randn_like(parameter), alpha=0.05)
                if padded_logits(model).isfinite().all():
                    return model
    return None


def batch():
    ids = torch.randint(3, 131, (2, 7), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def padded_batch():
    inputs = batch()
    inputs["input_ids"][0, :3], inputs["attention_mask"][0, :3] = 1, 0
    return inputs


@torch.no_grad()
def padded_logits(model):
    inputs = padded_batch()
    if model.config.is_encoder_decoder and "ForCausalLM" not in type(model).__name__:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return model(**inputs).logits


def every_name(task="CausalLM"):
    import transformers

    return list(getattr(transformers, f"AutoModelFor{task}")._model_mapping._model_mapping)
