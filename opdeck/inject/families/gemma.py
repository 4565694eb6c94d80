"""Gemma 1 to 4."""

from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.settings import gemma4
from opdeck.quantization.formats.gguf.settings.attention import (
    Heads,
    NoWindow,
    ScaleByDepth,
    Windows,
)
from opdeck.quantization.formats.gguf.settings.model import EPSILON, FEED_FORWARD
from opdeck.quantization.formats.gguf.settings.part import Number
from opdeck.quantization.formats.gguf.settings.rope import OwnLocalRope, Rope, SameLocalRope
from opdeck.quantization.formats.gguf.stored import ONE_ADDED, Stored, named

from .family import Family

_COMMON = (EPSILON, Heads(), Rope(), FEED_FORWARD)
_NORMS = {"*norm.weight": Stored(values=ONE_ADDED)}
# The gguf package has one name for this norm and for Llama's before its feed-forward block.
_MORE_NORMS = {
    "post_attention_layernorm.weight": Stored(("post_attention_norm.weight",), values=ONE_ADDED),
    **_NORMS,
}


def _soft_cap(name: str, default: float) -> Number:
    return Number(f"{name}_logit_softcapping", f"{name}_logit_softcapping", default, zero=None)


GEMMA = Family(
    package="gemma",
    prefix="Gemma",
    gguf=Architecture(
        name="gemma",
        model_type="gemma",
        settings=(*_COMMON, NoWindow()),
        tensors=lambda config: _NORMS,
    ),
)
GEMMA2 = Family(
    package="gemma2",
    prefix="Gemma2",
    gguf=Architecture(
        name="gemma2",
        model_type="gemma2",
        settings=(
            *_COMMON,
            Windows(period=2, window=4096),
            SameLocalRope(),
            ScaleByDepth(46),
            _soft_cap("attn", 50.0),
            _soft_cap("final", 30.0),
        ),
        tensors=lambda config: _MORE_NORMS,
    ),
)
GEMMA3 = Family(
    package="gemma3",
    prefix="Gemma3",
    gguf=Architecture(
        name="gemma3",
        model_type="gemma3_text",
        settings=(
            *_COMMON,
            Windows(period=6, window=0),
            OwnLocalRope(),
            ScaleByDepth(62),
            _soft_cap("final", 0.0),
        ),
        tensors=lambda config: _MORE_NORMS,
    ),
)
GEMMA4 = Family(
    package="gemma4",
    prefix="Gemma4",
    gguf=Architecture(
        name="gemma4",
        model_type="gemma4_text",
        settings=(
            EPSILON,
            Windows(period=6),
            gemma4.Gemma4Heads(),
            gemma4.Gemma4Rope(),
            gemma4.Gemma4FeedForward(),
            gemma4.PerLayerEmbeddings(),
            _soft_cap("final", 30.0),
        ),
        tensors=lambda config: {
            "post_attention_layernorm.weight": named("post_attention_norm.weight"),
            "layer_scalar": Stored(("layer_output_scale.weight",), default=1.0),
            "router.scale": named("ffn_gate_inp.scale"),
            "router.per_expert_scale": Stored(("ffn_down_exps.scale",), default=1.0),
        },
    ),
)
