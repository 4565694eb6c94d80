"""Qwen2 and Qwen3."""

from opdeck.quantization.formats.gguf.architecture import Architecture

from .family import Family
from .llama import LLAMA

QWEN2 = Family(
    package="qwen2",
    prefix="Qwen2",
    feed_forward=LLAMA.feed_forward,
    gguf=Architecture(name="qwen2", model_type="qwen2", has_fixed_tokenizer=True),
)
QWEN3 = Family(
    package="qwen3",
    prefix="Qwen3",
    feed_forward=LLAMA.feed_forward,
    gguf=Architecture(name="qwen3", model_type="qwen3"),
)
QWEN3_MOE = Family(
    package="qwen3_moe",
    prefix="Qwen3Moe",
    gguf=Architecture(
        name="qwen3moe", model_type="qwen3_moe", has_experts=True, has_own_expert_size=True
    ),
)
