"""Llama, and Mistral's models, which GGUF stores as Llamas."""

from dataclasses import replace

from opdeck.quantization.formats.gguf.architecture import Architecture

from .family import Family, FeedForward

_GGUF = Architecture(
    name="llama", model_type="llama", interleaves_rotary=True, has_rope_tensors=True
)

LLAMA = Family(
    package="llama",
    prefix="Llama",
    feed_forward=FeedForward(
        up=("gate_proj", "up_proj"), down="down_proj", norm="post_attention_layernorm"
    ),
    sensitive_layers=("q_proj", "k_proj", "v_proj"),
    gguf=_GGUF,
)
MISTRAL = replace(LLAMA, package="mistral", prefix="Mistral", gguf=None)
MIXTRAL = replace(
    LLAMA,
    package="mixtral",
    prefix="Mixtral",
    feed_forward=None,
    gguf=replace(_GGUF, model_type="mixtral", has_experts=True),
)
