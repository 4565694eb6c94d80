"""A model's configuration as the keys under its GGUF architecture's name."""

from typing import TYPE_CHECKING

from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.header import Value

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def settings_keys(config: "PreTrainedConfig", architecture: Architecture) -> dict[str, Value]:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    keys: dict[str, Value] = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    if architecture.has_experts:
        keys["expert_count"] = config.num_local_experts
        keys["expert_used_count"] = config.num_experts_per_tok
    if architecture.has_own_expert_size:
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
    for key in architecture.softcaps:
        keys[key] = float(getattr(config, key) or 0)
    return keys | _windows(config, architecture)


def _windows(config: "PreTrainedConfig", architecture: Architecture) -> dict[str, Value]:
    if architecture.sliding_layers is None:
        return {}
    keys: dict[str, Value] = {"attention.sliding_window": config.sliding_window or 0}
    if architecture.sliding_layers == "all":
        return keys
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    period = architecture.default_window_period
    if slides != [(layer + 1) % period != 0 for layer in range(len(slides))]:
        keys["attention.sliding_window_pattern"] = slides
    return keys
