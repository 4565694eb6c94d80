"""Phi-3."""

from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.settings.attention import Heads, OneWindow
from opdeck.quantization.formats.gguf.settings.model import EPSILON, FEED_FORWARD
from opdeck.quantization.formats.gguf.settings.rope import Phi3Rope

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
        # It has its window as it was trained; llama.cpp warns that it turns that off.
        settings=(EPSILON, Heads(), Phi3Rope(), FEED_FORWARD, OneWindow()),
    ),
)
