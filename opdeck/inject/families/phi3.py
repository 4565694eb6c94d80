"""Phi-3."""

from opdeck.quantization.formats.gguf.architecture import Architecture

from .family import Family, FeedForward

PHI3 = Family(
    package="phi3",
    prefix="Phi3",
    feed_forward=FeedForward(
        up=("gate_up_proj",), down="down_proj", norm="post_attention_layernorm"
    ),
    gguf=Architecture(
        name="phi3",
        model_type="phi3",
        has_rope_tensors=True,
        only_long_rope=True,
        partial_rotary=True,
        sliding_layers="all",  # as it was trained; llama.cpp warns that it turns the window off
    ),
)
