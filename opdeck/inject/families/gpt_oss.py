"""gpt-oss."""

from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.settings.attention import Heads, Windows
from opdeck.quantization.formats.gguf.settings.experts import Experts
from opdeck.quantization.formats.gguf.settings.model import EPSILON
from opdeck.quantization.formats.gguf.settings.part import Config
from opdeck.quantization.formats.gguf.settings.rope import GptOssRope, SameLocalRope
from opdeck.quantization.formats.gguf.stored import Stored, named, transposed_order

from .family import Family


def _tensors(config: Config) -> dict[str, Stored]:
    interleaved = transposed_order(1, 2, config.intermediate_size)  # a gate's row, then a value's
    return {
        "self_attn.sinks": named("attn_sinks.weight"),
        "*.gate_up_proj": Stored(("ffn_gate_exps.weight", "ffn_up_exps.weight"), rows=interleaved),
        "*.gate_up_proj_bias": Stored(("ffn_gate_exps.bias", "ffn_up_exps.bias"), rows=interleaved),
        "*.down_proj_bias": named("ffn_down_exps.bias"),
    }


GPT_OSS = Family(
    package="gpt_oss",
    prefix="GptOss",
    gguf=Architecture(
        name="gpt-oss",
        model_type="gpt_oss",
        settings=(EPSILON, Heads(), GptOssRope(), Windows(period=2), SameLocalRope(), Experts()),
        tensors=_tensors,
    ),
)
