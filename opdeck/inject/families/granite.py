"""Granite: dense, with experts, and with Mamba's layers."""

from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.settings.attention import Heads, NoWindow, ScoreScale
from opdeck.quantization.formats.gguf.settings.experts import (
    Experts,
    GraniteFeedForward,
    shared_expert,
)
from opdeck.quantization.formats.gguf.settings.model import EPSILON, FEED_FORWARD
from opdeck.quantization.formats.gguf.settings.part import Config, Number, Unused
from opdeck.quantization.formats.gguf.settings.recurrent import LINEAR, SSM_KEYS, Mamba2
from opdeck.quantization.formats.gguf.settings.rope import Rope, RopeSwitch
from opdeck.quantization.formats.gguf.stored import DECAY, Stored, interleaved_rotary, named

from .family import Family

_COMMON = (
    EPSILON,
    NoWindow(),
    Rope(has_tensors=True),
    ScoreScale(),
    Number("embedding_scale", "embedding_multiplier", 0.0, zero=1.0),
    Number("residual_scale", "residual_multiplier", 0.0, zero=1.0),
    Number("logit_scale", "logits_scaling", 0.0, zero=1.0),
)
# A hybrid with no Mamba layer is converted to one of these, and keeps Mamba's keys. The mapping
# places an image's embeddings.
_PLAIN = (Heads(), *_COMMON, RopeSwitch(is_optional=False), Unused(*SSM_KEYS, "deepstack_mapping"))


def _tensors(config: Config) -> dict[str, Stored]:
    kind = "_shexp" if config.num_local_experts else ""
    return interleaved_rotary(config) | {
        "block_sparse_moe.router.weight": named("ffn_gate_inp.weight"),
        "shared_mlp.input_linear.weight": named(f"ffn_gate{kind}.weight", f"ffn_up{kind}.weight"),
        "shared_mlp.output_linear.weight": named(f"ffn_down{kind}.weight"),
    }


def _hybrid_tensors(config: Config) -> dict[str, Stored]:
    return _tensors(config) | {
        "mamba.A_log": Stored(values=DECAY, shape=(-1, 1)),
        "mamba.D": Stored(shape=(-1, 1)),
        "mamba.dt_bias": named("ssm_dt.bias"),
        "mamba.conv1d.weight": Stored(shape=(-1, config.mamba_d_conv)),
        "mamba.norm.weight": Stored(shape=(config.mamba_n_groups, -1)),
    }


GRANITE = Family(
    package="granite",
    prefix="Granite",
    gguf=Architecture(
        name="granite",
        model_type="granite",
        settings=(*_PLAIN, FEED_FORWARD),
        tensors=interleaved_rotary,
    ),
)
GRANITE_MOE = Family(
    package="granitemoe",
    prefix="GraniteMoe",
    gguf=Architecture(
        name="granitemoe", model_type="granitemoe", settings=(*_PLAIN, Experts()), tensors=_tensors
    ),
)
GRANITE_MOE_SHARED = Family(
    package="granitemoeshared",
    prefix="GraniteMoeShared",
    gguf=Architecture(
        name="granitemoe",
        model_type="granitemoeshared",
        settings=(*_PLAIN, Experts(), shared_expert("shared_intermediate_size")),
        tensors=_tensors,
        applies=lambda keys: keys.size("expert_shared_feed_forward_length", 0, least=0) > 0,
    ),
)
GRANITE_HYBRID = Family(
    package="granitemoehybrid",
    prefix="GraniteMoeHybrid",
    gguf=Architecture(
        name="granitehybrid",
        model_type="granitemoehybrid",
        settings=(
            Heads(recurrent_type=LINEAR),
            *_COMMON,
            RopeSwitch(is_optional=True),
            Mamba2(),
            GraniteFeedForward(),
        ),
        tensors=_hybrid_tensors,
    ),
)
