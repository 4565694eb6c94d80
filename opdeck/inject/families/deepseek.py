"""DeepSeek-V2 and V3, which GGUF tells apart by how they route tokens to experts."""

from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.keys import Keys
from opdeck.quantization.formats.gguf.settings import experts
from opdeck.quantization.formats.gguf.settings.attention import LatentHeads, NoWindow
from opdeck.quantization.formats.gguf.settings.model import EPSILON
from opdeck.quantization.formats.gguf.settings.part import Config, Fixed
from opdeck.quantization.formats.gguf.settings.rope import DeepseekRope
from opdeck.quantization.formats.gguf.stored import KeysAndValues, Stored, named

from .family import Family

_COMMON = (
    EPSILON,
    LatentHeads(),
    DeepseekRope(),
    NoWindow(),
    experts.DenseLayers("first_k_dense_replace"),
    experts.Experts(count="n_routed_experts", width="moe_intermediate_size"),
    experts.ROUTED_SCALE,
)


def _tensors(config: Config) -> dict[str, Stored]:
    return {
        "self_attn.kv_b_proj.weight": KeysAndValues(
            ("attn_k_b.weight", "attn_v_b.weight"),
            otherwise=named("attn_kv_b.weight"),
            heads=config.num_attention_heads,
            key_size=config.qk_nope_head_dim,
        ),
        "mlp.gate.e_score_correction_bias": Stored(("exp_probs_b.bias",), default=0.0),
    }


def _has_sigmoid(keys: Keys) -> bool:
    """With no key, llama.cpp knows GLM-4.7-Flash by its sizes."""
    is_glm = keys.size("block_count") in (47, 48) and keys.size("vocab_size", 1) == 154880
    function = keys.size("expert_gating_func", 0, least=0)
    return function == experts.SIGMOID or (is_glm and not function)


DEEPSEEK_V2 = Family(
    package="deepseek_v2",
    prefix="DeepseekV2",
    gguf=Architecture(
        name="deepseek2",
        model_type="deepseek_v2",
        settings=(*_COMMON, experts.DeepseekRouting(experts.SOFTMAX)),
        tensors=_tensors,
    ),
)
DEEPSEEK_V3 = Family(
    package="deepseek_v3",
    prefix="DeepseekV3",
    gguf=Architecture(
        name="deepseek2",
        model_type="deepseek_v3",
        settings=(*_COMMON, experts.DeepseekRouting(experts.SIGMOID), Fixed(rope_interleave=True)),
        tensors=_tensors,
        applies=_has_sigmoid,
    ),
)
