"""Qwen2, Qwen3 and Qwen3.5."""

import torch

from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.settings.attention import Heads, NoWindow
from opdeck.quantization.formats.gguf.settings.experts import DenseLayers, Experts, shared_expert
from opdeck.quantization.formats.gguf.settings.model import EPSILON, FEED_FORWARD
from opdeck.quantization.formats.gguf.settings.part import Config, Fixed, Unused
from opdeck.quantization.formats.gguf.settings.recurrent import DeltaNet
from opdeck.quantization.formats.gguf.settings.rope import Rope, Sections
from opdeck.quantization.formats.gguf.stored import DECAY, ONE_ADDED, Stored, transposed_order

from .family import Family
from .llama import LLAMA

_ATTENTION = (EPSILON, Heads(), NoWindow(), Rope())
_HYBRID = (EPSILON, Heads(), NoWindow(), Rope(is_partial=True), Sections(), DeltaNet())


def _hybrid_tensors(config: Config) -> dict[str, Stored]:
    """Value heads that share a key head are adjacent in transformers, and interleaved in GGUF."""
    keys, size = config.linear_num_key_heads, config.linear_value_head_dim
    per_key = config.linear_num_value_heads // keys
    heads, values = transposed_order(1, per_key, keys), transposed_order(1, per_key, keys, size)
    before = 2 * keys * config.linear_key_head_dim
    channels = torch.cat([torch.arange(before, device="cpu"), before + values])
    return {
        "linear_attn.in_proj_qkv.weight": Stored(rows=channels),
        "linear_attn.in_proj_z.weight": Stored(rows=values),
        "linear_attn.in_proj_[ab].weight": Stored(rows=heads),
        "linear_attn.conv1d.weight": Stored(rows=channels, shape=(len(channels), -1)),
        "linear_attn.A_log": Stored(rows=heads, values=DECAY),
        "linear_attn.dt_bias": Stored(("ssm_dt.bias",), rows=heads),
        "linear_attn.out_proj.weight": Stored(columns=values if per_key > 1 else None),
        "linear_attn.norm.weight": Stored(),
        "*norm.weight": Stored(values=ONE_ADDED),
    }


QWEN2 = Family(
    package="qwen2",
    prefix="Qwen2",
    feed_forward=LLAMA.feed_forward,
    gguf=Architecture(
        name="qwen2",
        model_type="qwen2",
        settings=(*_ATTENTION, FEED_FORWARD),
        has_fixed_tokenizer=True,
    ),
)
QWEN3 = Family(
    package="qwen3",
    prefix="Qwen3",
    feed_forward=LLAMA.feed_forward,
    gguf=Architecture(name="qwen3", model_type="qwen3", settings=(*_ATTENTION, FEED_FORWARD)),
)
QWEN3_MOE = Family(
    package="qwen3_moe",
    prefix="Qwen3Moe",
    gguf=Architecture(
        name="qwen3moe",
        model_type="qwen3_moe",
        settings=(
            *_ATTENTION,
            DenseLayers(),
            Experts(width="moe_intermediate_size"),
            Fixed(norm_topk_prob=True),
        ),
    ),
)
QWEN3_5 = Family(
    package="qwen3_5",
    prefix="Qwen3_5",
    gguf=Architecture(
        name="qwen35",
        model_type="qwen3_5_text",
        settings=(*_HYBRID, FEED_FORWARD),
        tensors=_hybrid_tensors,
    ),
)
QWEN3_5_MOE = Family(
    package="qwen3_5_moe",
    prefix="Qwen3_5Moe",
    gguf=Architecture(
        name="qwen35moe",
        model_type="qwen3_5_moe_text",
        settings=(
            *_HYBRID,
            Experts(count="num_experts", width="moe_intermediate_size"),
            shared_expert("shared_expert_intermediate_size"),
            Unused("feed_forward_length"),
        ),
        tensors=_hybrid_tensors,
        has_fixed_tokenizer=True,
    ),
)
