"""Llama, and the models that differ little from it: Mistral's and SmolLM3."""

from dataclasses import replace

from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.settings.attention import Heads, NoWindow
from opdeck.quantization.formats.gguf.settings.experts import Experts, has_experts
from opdeck.quantization.formats.gguf.settings.model import EPSILON, FEED_FORWARD
from opdeck.quantization.formats.gguf.settings.part import Implied
from opdeck.quantization.formats.gguf.settings.rope import MistralRope, Rope, UnrotatedLayers
from opdeck.quantization.formats.gguf.stored import interleaved_rotary

from .family import Family, FeedForward

_ATTENTION = (EPSILON, Heads(), NoWindow())
_MISTRAL3 = Architecture(
    name="mistral3",
    model_type="mistral",
    settings=(*_ATTENTION, MistralRope(), FEED_FORWARD, Implied(sliding_window=None)),
    tensors=interleaved_rotary,
)

LLAMA = Family(
    package="llama",
    prefix="Llama",
    feed_forward=FeedForward(
        up=("gate_proj", "up_proj"), down="down_proj", norm="post_attention_layernorm"
    ),
    sensitive_layers=("q_proj", "k_proj", "v_proj"),
    gguf=Architecture(
        name="llama",
        model_type="llama",
        settings=(*_ATTENTION, Rope(has_tensors=True), FEED_FORWARD),
        tensors=interleaved_rotary,
    ),
)
MISTRAL = replace(LLAMA, package="mistral", prefix="Mistral", gguf=_MISTRAL3)
MIXTRAL = replace(
    LLAMA,
    package="mixtral",
    prefix="Mixtral",
    feed_forward=None,
    gguf=Architecture(
        name="llama",
        model_type="mixtral",
        settings=(*_ATTENTION, Rope(has_tensors=True), Experts()),
        tensors=interleaved_rotary,
        applies=has_experts,
    ),
)
MINISTRAL3 = Family(
    package="ministral3",
    prefix="Ministral3",
    gguf=replace(
        _MISTRAL3,
        model_type="ministral3",
        applies=lambda keys: keys.get("attention.temperature_scale", float, 0.0) != 0,
    ),
)
SMOLLM3 = Family(
    package="smollm3",
    prefix="SmolLM3",
    gguf=Architecture(
        name="smollm3",
        model_type="smollm3",
        settings=(*_ATTENTION, Rope(), UnrotatedLayers(period=4), FEED_FORWARD),
        tensors=interleaved_rotary,
    ),
)
