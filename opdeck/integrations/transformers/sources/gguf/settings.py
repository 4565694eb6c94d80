"""A GGUF file's metadata as a transformers configuration. A key that is left over is refused.

transformers' own reading drops rotary scaling and head sizes, which gives a wrong model in silence.
"""

import math

from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.file import GgufFile
from opdeck.quantization.formats.gguf.header import TensorInfo
from opdeck.quantization.formats.gguf.keys import Keys
from opdeck.quantization.formats.gguf.vocabulary import Vocabulary

from .rope import local_rope_parameters, original_length, rope_parameters

Settings = dict[str, object]

_MOST_LAYERS = 512  # as in llama.cpp
_WITHOUT_EFFECT = (
    "attention.layer_norm_epsilon",  # every norm is an RMS norm
    "expert_group_used_count",  # there are no groups
    "expert_shared_feed_forward_length",  # a shared expert's tensors are refused
    "pooling_type",  # it is for embeddings, and the model gives logits
    "rope.dimension_sections",  # text has the same position in each
    "tensor_data_layout",  # a description
)


def settings_of(file: GgufFile) -> Settings:
    """The arguments of `AutoConfig.for_model`.

    Each size must be that of a tensor, so that nothing larger than the file is ever built.
    """
    architecture, tensors = file.architecture, file.tensors
    keys = Keys(file.metadata, f"{architecture.name}.")
    rope = {name: file.read(name).float() for name in file.rope_tensors}
    layers = _layers(keys, tensors)
    words, width = _shape(tensors, "token_embd.weight", 2)
    _check(keys, "embedding_length", keys.size("embedding_length"), width)
    _check(keys, "vocab_size", max(keys.size("vocab_size", words), words), words)
    heads, shared_heads, head_size = _heads(keys, tensors, width)
    rotated = _rotated_columns(architecture, keys, head_size)
    scaling = rope_parameters(keys, rope, rotated, architecture.only_long_rope)
    if rotated != head_size:
        share = rotated / head_size  # transformers multiplies it back, and rounds down
        is_short = int(share * head_size) < rotated
        scaling["partial_rotary_factor"] = math.nextafter(share, 1) if is_short else share
    biased = {name.split(".")[-2].partition("_")[0] for name in tensors if name.endswith(".bias")}
    settings: Settings = {
        "model_type": architecture.model_type,
        "num_hidden_layers": layers,
        "vocab_size": words,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": shared_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", may_be_zero=True),
        "rope_parameters": scaling,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "attn" in biased,
        **({"mlp_bias": True} if "ffn" in biased else {}),
        **_feed_forward(architecture, keys, tensors),
        **_windows(architecture, keys, layers),
    }
    if architecture.only_long_rope:
        original = scaling.get("original_max_position_embeddings", original_length(keys))
        settings["original_max_position_embeddings"] = original
    if architecture.depth_scaled_by_width:
        is_by_width = layers == architecture.depth_scaled_by_width
        settings["query_pre_attn_scalar"] = width // heads if is_by_width else head_size
    if architecture.local_rope == "shared":
        keys.only("rope.freq_base_swa", keys.number("rope.freq_base", 10000.0))
    elif architecture.local_rope == "own":
        local = local_rope_parameters(keys, rotated)
        settings["rope_parameters"] = {"full_attention": scaling, "sliding_attention": local}
    for key, default in architecture.softcaps.items():
        settings[key] = keys.number(key, default, may_be_zero=True) or None
    _refuse_the_rest(keys)
    return settings | _special_tokens(file.vocabulary, words)


def _special_tokens(vocabulary: Vocabulary, rows: int) -> Settings:
    if len(vocabulary.tokens) > rows:
        raise ValueError(f"it has {len(vocabulary.tokens)} tokens, and embeds only {rows}")
    stops = vocabulary.stop_ids
    return {
        "bos_token_id": vocabulary.roles.get("bos"),
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
        "pad_token_id": None,
    }


def _layers(keys: Keys, tensors: dict[str, TensorInfo]) -> int:
    if (layers := keys.size("block_count")) > _MOST_LAYERS:
        raise keys.refusal("block_count", f"a model can have at most {_MOST_LAYERS}")
    blocks = {name.split(".")[1] for name in tensors if name.startswith("blk.")}
    return _check(keys, "block_count", layers, len(blocks))


def _heads(keys: Keys, tensors: dict[str, TensorInfo], width: int) -> tuple[int, int, int]:
    """The number of query heads, that of key and value heads, and their size."""
    heads = keys.size("attention.head_count")
    size = keys.size("attention.key_length", max(width // heads, 1))
    if heads * size != (joined := _shape(tensors, "blk.0.attn_output.weight", 2)[1]):
        raise ValueError(
            f"{keys.prefix}attention.head_count and key_length make {heads} × {size} columns, "
            f"but its tensors have {joined}"
        )
    if heads % (shared := keys.size("attention.head_count_kv", heads)):
        raise keys.refusal("attention.head_count_kv", f"it must divide the {heads} heads")
    for key in ("value_length", "key_length_swa", "value_length_swa"):
        keys.only(f"attention.{key}", size)
    return heads, shared, size


def _rotated_columns(architecture: Architecture, keys: Keys, head_size: int) -> int:
    if not architecture.partial_rotary:
        keys.only("rope.dimension_count", head_size)
    rotated = keys.size("rope.dimension_count", head_size)
    if rotated > head_size or rotated % 2:
        raise keys.refusal("rope.dimension_count", f"it must be even, and at most {head_size}")
    keys.only("rope.dimension_count_swa", rotated)
    return rotated


def _feed_forward(
    architecture: Architecture, keys: Keys, tensors: dict[str, TensorInfo]
) -> Settings:
    length = keys.size("feed_forward_length")
    if not architecture.has_experts:
        keys.only("expert_count", 0)
        keys.only("expert_used_count", 0)
        _check(keys, "feed_forward_length", length, _shape(tensors, "blk.0.ffn_down.weight", 2)[1])
        return {"intermediate_size": length}
    experts, _, inner = _shape(tensors, "blk.0.ffn_down_exps.weight", 3)
    _check(keys, "expert_count", keys.size("expert_count"), experts)
    if (used := keys.size("expert_used_count")) > experts:
        raise keys.refusal("expert_used_count", f"there are {experts} experts")
    own_key = "expert_feed_forward_length"
    _check(keys, own_key, keys.size(own_key, 0, least=0) or inner, inner)
    routing: Settings = {"num_local_experts": experts, "num_experts_per_tok": used}
    if not architecture.has_own_expert_size:
        _check(keys, "feed_forward_length", length, inner)
        return routing | {"intermediate_size": length}
    sizes = {"intermediate_size": length, "moe_intermediate_size": inner}
    return routing | sizes | {"norm_topk_prob": True}


def _windows(architecture: Architecture, keys: Keys, layers: int) -> Settings:
    key = "attention.sliding_window"
    window = keys.size(key, architecture.default_window, least=0)
    if architecture.sliding_layers == "all":
        return {"sliding_window": window or None}
    if architecture.sliding_layers is None:
        if window < keys.size("context_length"):
            keys.skip_as_llama_cpp(key, 0)
        return {}
    if keys.is_array(key := "attention.sliding_window_pattern"):
        if len(slides := keys.array(key, bool)) != layers:
            raise keys.refusal(key, f"there are {layers} layers")
    else:
        period = keys.size(key, architecture.default_window_period, least=0)
        slides = [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]
    if not window:
        return {"layer_types": ["full_attention"] * layers}
    kinds = ["sliding_attention" if slide else "full_attention" for slide in slides]
    return {"sliding_window": window, "layer_types": kinds}


def _refuse_the_rest(keys: Keys) -> None:
    keys.skip(*_WITHOUT_EFFECT)
    # Google's Gemma 3 files describe the vision tower, whose tensors are in another file.
    keys.skip(*(key for key in keys.unread if key.startswith(("vision.", "mm."))))
    keys.only("attention.causal", True)
    keys.only("attention.rope_pattern", True)
    keys.only("attention.clamp_kqv", 0.0)
    keys.only("attention.max_alibi_bias", 0.0)
    keys.only("expert_gating_func", 1)  # softmax
    keys.only("expert_group_count", 0, 1)
    keys.only("expert_weights_norm", True)
    keys.only("expert_weights_scale", 1.0, 0.0)
    keys.only("nextn_predict_layers", 0)
    keys.refuse_unread()


def _shape(tensors: dict[str, TensorInfo], name: str, rank: int) -> tuple[int, ...]:
    if name not in tensors:
        raise ValueError(f"it holds no tensor {name}")
    if len(shape := tensors[name].shape) != rank:
        raise ValueError(f"its tensor {name} has {len(shape)} dimensions, and not {rank}")
    return shape


def _check(keys: Keys, key: str, stated: int, found: int) -> int:
    if stated != found:
        raise keys.refusal(key, f"its tensors have {found}")
    return found
