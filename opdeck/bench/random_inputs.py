"""Random tensors, and recent architectures with random weights, so that nothing is downloaded."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck.accelerator import get_accelerator
from opdeck.integrations.transformers.running.console import quiet_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SMALL = {"vocab_size": 4096, "hidden_size": 256, "num_hidden_layers": 4}
_DENSE = _SMALL | {"intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
_HEADS = _DENSE | {"head_dim": 64}
_DELTA = _HEADS | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}

# By model type. Each keeps the kinds of layer that set its architecture apart.
SMALL: dict[str, dict[str, object]] = {
    "llama": {**_HEADS},
    "qwen3_5_text": {**_DELTA},
    "qwen3_next": {**_DELTA, **_EXPERTS, "num_experts": 8, "shared_expert_intermediate_size": 256},
    "gemma4_text": {
        **_HEADS,
        "global_head_dim": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 32,
        "vocab_size_per_layer_input": 4096,
        "hidden_size_per_layer_input": 32,
    },
    "gpt_oss": {
        **_HEADS,
        "intermediate_size": 256,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 32,
    },
    "granitemoehybrid": {
        **_DENSE,
        "intermediate_size": 256,
        "shared_intermediate_size": 256,
        "layer_types": ["mamba", "mamba", "attention", "mamba"],
        "mamba_n_heads": 8,
        "mamba_d_state": 64,
    },
    "lfm2": {**_DENSE, "full_attn_idxs": [2], "block_auto_adjust_ff_dim": False},
    "smollm3": {**_DENSE},
    "olmo3": {**_DENSE, "sliding_window": 32},
    "deepseek_v3": {
        **_DENSE,
        **_EXPERTS,
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 64,
        "q_lora_rank": 128,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
    },
    "ministral3": {**_HEADS},
    "mamba2": {**_SMALL, "num_heads": 8, "n_groups": 1, "state_size": 64},
}

# The text model of Qwen3.5-0.8B.
LARGE_QWEN: dict[str, object] = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def random_tensor(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=get_accelerator().current_device_name())


def random_model(model_type: str, settings: dict[str, object]) -> PreTrainedModel:
    """In fp32. It has no end token, so that every answer is as long."""
    transformers = quiet_transformers()
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **settings, **tokens)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
