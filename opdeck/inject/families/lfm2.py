"""Liquid's LFM2, where most layers have a short convolution in place of attention."""

from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.settings.attention import Heads
from opdeck.quantization.formats.gguf.settings.experts import SIGMOID, DenseLayers, Experts, Gating
from opdeck.quantization.formats.gguf.settings.model import FEED_FORWARD
from opdeck.quantization.formats.gguf.settings.part import Config, Fixed, Implied, Neutral, Number
from opdeck.quantization.formats.gguf.settings.recurrent import SHORT_CONVOLUTION
from opdeck.quantization.formats.gguf.settings.rope import Rope
from opdeck.quantization.formats.gguf.stored import Stored, named

from .family import Family

_COMMON = (
    Number("attention.layer_norm_rms_epsilon", "norm_eps"),
    Heads(recurrent_type="conv"),
    Rope(),
    Neutral("attention.sliding_window", 0),
    SHORT_CONVOLUTION,
)


def _tensors(config: Config) -> dict[str, Stored]:
    return {
        "conv.conv.weight": Stored(shape=(-1, config.conv_L_cache)),
        "feed_forward.expert_bias": named("exp_probs_b.bias"),
    }


LFM2 = Family(
    package="lfm2",
    prefix="Lfm2",
    gguf=Architecture(
        name="lfm2",
        model_type="lfm2",
        settings=(*_COMMON, FEED_FORWARD, Implied(block_auto_adjust_ff_dim=False)),
        tensors=_tensors,
    ),
)
LFM2_MOE = Family(
    package="lfm2_moe",
    prefix="Lfm2Moe",
    gguf=Architecture(
        name="lfm2moe",
        model_type="lfm2_moe",
        settings=(
            *_COMMON,
            DenseLayers("num_dense_layers"),
            Experts(count="num_experts", width="moe_intermediate_size"),
            Gating(SIGMOID),
            Fixed(norm_topk_prob=True, routed_scaling_factor=1.0, use_expert_bias=True),
        ),
        tensors=_tensors,
    ),
)
