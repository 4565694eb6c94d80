"""Gemma 4, whose sliding and full layers differ in their heads and in their rotary embedding."""

import torch

from .attention import FULL, SLIDING, kv_heads
from .experts import Experts, has_experts
from .part import Config, Reading, Writing, unwritable
from .rope import FREQUENCIES, read_scaling

_SUFFIXES = {FULL: "", SLIDING: "_swa"}  # of the keys for each type of layer
_SHARING = "attention.shared_kv_layers"
_NO_ROTATION = 1e30  # the divisor of a frequency that does not rotate


def _heads_of(config: Config, kind: str) -> tuple[int, int]:
    """The number of key and value heads in that type of layer, and their size."""
    if hasattr(config, "global_head_dim"):  # before transformers had settings for each layer
        count = config.attention_k_eq_v and config.num_global_key_value_heads
        if kind == FULL:
            return count or config.num_key_value_heads, config.global_head_dim
    else:
        config = config.per_layer_config[kind]
    return config.num_key_value_heads, config.head_dim


class Gemma4Heads:
    """The last layers may share the KV cache of earlier ones, and keys may serve as values."""

    def read(self, file: Reading) -> None:
        keys, settings, kinds = file.keys, file.settings, file.settings["layer_types"]
        if kinds[-1] != FULL or SLIDING not in kinds:
            key = "attention.sliding_window_pattern"
            raise keys.refusal(key, "transformers needs sliding layers, and a full one at the end")
        own = max(len(kinds) - keys.size(_SHARING, 0, least=0), 0)
        if own < len(kinds) and kinds[:own][-2:] != [SLIDING, FULL]:
            raise keys.refusal(_SHARING, "a sliding and a full layer must come just before those")
        for layer in file.layers[own:]:
            file.consumed |= {f"blk.{layer}.attn_{name}.weight" for name in ("k", "v", "k_norm")}
        heads = settings["num_attention_heads"] = keys.size("attention.head_count")
        by_layer = file.by_layer("attention.head_count_kv", int, heads)
        sizes, counts = {}, {}
        for kind, suffix in _SUFFIXES.items():
            size = sizes[kind] = keys.size(f"attention.key_length{suffix}")
            columns = file.shape(f"blk.{kinds.index(kind)}.attn_output.weight", 2)[1]
            file.check_product(
                f"attention.head_count and key_length{suffix}", heads * size, columns
            )
            keys.only(f"attention.value_length{suffix}", size)
            counts[kind] = kv_heads(file, {by_layer[i] for i in file.layers if kinds[i] == kind})
        values = ("attn_v.weight", "attn_qkv.weight")
        has_values = any(f"blk.{kinds.index(FULL)}.{name}" in file.shapes for name in values)
        if has_values:
            kv_heads(file, set(by_layer))
        settings |= {
            "head_dim": sizes[SLIDING],
            "global_head_dim": sizes[FULL],
            "num_key_value_heads": counts[SLIDING],
            "num_global_key_value_heads": counts[FULL],
            "attention_k_eq_v": not has_values,
            "num_kv_shared_layers": len(kinds) - own,
        }

    def write(self, model: Writing) -> None:
        config, kinds = model.config, model.config.layer_types
        own = len(kinds) - config.num_kv_shared_layers
        if own < len(kinds) and kinds[:own][-2:] != [SLIDING, FULL]:
            raise unwritable("num_kv_shared_layers", config.num_kv_shared_layers)
        model.keys |= {
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": [_heads_of(config, kind)[0] for kind in kinds],
            _SHARING: config.num_kv_shared_layers,
        }
        for kind, suffix in _SUFFIXES.items():
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
                model.keys[key + suffix] = _heads_of(config, kind)[1]


class Gemma4Rope:
    """In full-attention layers, only the highest frequencies rotate."""

    def read(self, file: Reading) -> None:
        keys, size = file.keys, file.settings["global_head_dim"]
        kind, factor = read_scaling(keys)
        if kind == "yarn" or factor != 1:
            raise keys.refusal("rope.scaling.factor", "opdeck does not scale this architecture")
        keys.only("rope.scaling.attn_factor", 1.0)
        keys.only("rope.dimension_count", size)
        if keys.size("rope.dimension_count_swa", size) != file.settings["head_dim"]:
            raise keys.refusal("rope.dimension_count_swa", "all of a head's columns must rotate")
        divisors = file.take_tensor(FREQUENCIES, size // 2)
        rotating = int((divisors == 1).sum())
        if not (divisors[rotating:] >= _NO_ROTATION / 2).all():
            raise ValueError(f"its tensor {FREQUENCIES} is not ones, followed by {_NO_ROTATION:g}")
        share = 2 * rotating / size
        if int(share * size // 2) < rotating:  # as transformers multiplies it back
            share = (2 * rotating + 1) / size
        full = {"rope_type": "proportional", "partial_rotary_factor": share}
        file.settings["rope_parameters"] = {
            FULL: full | {"rope_theta": keys.number("rope.freq_base", 1e4)},
            SLIDING: {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 1e4)},
        }

    def write(self, model: Writing) -> None:
        rope, size = model.config.rope_parameters, _heads_of(model.config, FULL)[1]
        types = (rope[FULL]["rope_type"], rope[SLIDING]["rope_type"])
        if types != ("proportional", "default") or rope[FULL].get("factor", 1) != 1:
            raise unwritable("rope_parameters", rope)
        for kind, suffix in _SUFFIXES.items():
            model.keys[f"rope.freq_base{suffix}"] = float(rope[kind]["rope_theta"])
        divisors = model.tensors[FREQUENCIES] = torch.ones(size // 2, device="cpu")
        divisors[int(rope[FULL].get("partial_rotary_factor", 1) * size // 2) :] = _NO_ROTATION


class Gemma4FeedForward:
    """Dense MLPs, which may be twice as wide in the KV-sharing layers, and any experts."""

    _EXPERTS = Experts(count="num_experts", used="top_k_experts", width="moe_intermediate_size")

    def read(self, file: Reading) -> None:
        key, shared = "feed_forward_length", file.settings["num_kv_shared_layers"]
        widths, width = file.by_layer(key, int), file.shape("ffn_down.weight", 2)[1]
        is_doubled = widths[-1] != width
        if widths != [width] * (len(widths) - shared) + [width * (1 + is_doubled)] * shared:
            raise file.keys.refusal(key, f"its tensors have {width}")
        file.settings |= {"intermediate_size": width, "use_double_wide_mlp": is_doubled}
        file.settings["enable_moe_block"] = has_experts(file.keys)
        if has_experts(file.keys):
            self._EXPERTS.read(file)
        else:
            file.keys.skip("expert_feed_forward_length")

    def write(self, model: Writing) -> None:
        layers = range(model.config.num_hidden_layers)
        widths = [model.shapes[f"blk.{layer}.ffn_down.weight"][1] for layer in layers]
        model.keys["feed_forward_length"] = widths
        if model.config.enable_moe_block:
            self._EXPERTS.write(model)


class PerLayerEmbeddings:
    _KEY = "embedding_length_per_layer_input"

    def read(self, file: Reading) -> None:
        if width := file.keys.size(self._KEY, least=0):
            file.size(self._KEY, file.shape("per_layer_proj_norm.weight", 1)[0])
        file.settings["hidden_size_per_layer_input"] = width
        file.settings["vocab_size_per_layer_input"] = file.settings["vocab_size"]

    def write(self, model: Writing) -> None:
        config = model.config
        width = model.keys[self._KEY] = config.hidden_size_per_layer_input or 0
        if width and config.vocab_size_per_layer_input != config.vocab_size:
            raise unwritable("vocab_size_per_layer_input", config.vocab_size_per_layer_input)
