"""The keys for attention: heads, the scale of the scores, and sliding windows."""

from dataclasses import dataclass

from .part import Config, Reading, Writing, unwritable

FULL, SLIDING = "full_attention", "sliding_attention"
_KV_HEADS, _WINDOW = "attention.head_count_kv", "attention.sliding_window"
_PATTERN = "attention.sliding_window_pattern"


def head_size(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def kv_heads(file: Reading, counts: set[int]) -> int:
    """The number of KV heads, given the layers' counts, which must all be the same."""
    heads, count = file.settings["num_attention_heads"], min(counts, default=0)
    if len(counts) != 1 or count < 1 or heads % count:
        raise file.keys.refusal(_KV_HEADS, f"opdeck needs one divisor of the {heads} heads")
    return count


@dataclass(frozen=True)
class Heads:
    recurrent_type: str | None = None  # in a hybrid, the type of the layers with no KV heads

    def read(self, file: Reading) -> None:
        keys, settings = file.keys, file.settings
        heads = settings["num_attention_heads"] = keys.size("attention.head_count")
        size = keys.size("attention.key_length", max(settings["hidden_size"] // heads, 1))
        columns = file.shape("attn_output.weight", 2)[1]
        file.check_product("attention.head_count and key_length", heads * size, columns)
        for key in ("value_length", "key_length_swa", "value_length_swa"):
            keys.only(f"attention.{key}", size)
        counts = file.by_layer(_KV_HEADS, int, heads)
        if self.recurrent_type:
            settings["layer_types"] = [FULL if count else self.recurrent_type for count in counts]
            counts = [count for count in counts if count]
        settings |= {"head_dim": size, "num_key_value_heads": kv_heads(file, set(counts))}

    def write(self, model: Writing) -> None:
        config, shared = model.config, model.config.num_key_value_heads
        if self.recurrent_type:
            shared = [0 if kind == self.recurrent_type else shared for kind in config.layer_types]
        model.keys |= {
            "attention.head_count": config.num_attention_heads,
            _KV_HEADS: shared,
            "attention.key_length": head_size(config),
            "attention.value_length": head_size(config),
        }


class ScoreScale:
    """Granite's attention multiplier. Zero means the usual `head_dim ** -0.5`."""

    def read(self, file: Reading) -> None:
        scale = file.keys.number("attention.scale", 0.0, may_be_zero=True)
        file.settings["attention_multiplier"] = scale or file.settings["head_dim"] ** -0.5

    def write(self, model: Writing) -> None:
        model.keys["attention.scale"] = float(model.config.attention_multiplier)


@dataclass(frozen=True)
class ScaleByDepth:
    """Gemma's `query_pre_attn_scalar`, which has no key and is inferred from the layer count.

    It is `hidden_size / heads` in a model with `depth` layers, and `head_dim` in any other.
    """

    depth: int

    def read(self, file: Reading) -> None:
        settings = file.settings
        by_width = settings["hidden_size"] // settings["num_attention_heads"]
        is_by_width = len(file.layers) == self.depth
        settings["query_pre_attn_scalar"] = by_width if is_by_width else settings["head_dim"]

    def write(self, model: Writing) -> None:
        config = model.config
        by_width = config.hidden_size // config.num_attention_heads
        scalar = by_width if config.num_hidden_layers == self.depth else config.head_dim
        if config.query_pre_attn_scalar != scalar:
            raise unwritable("query_pre_attn_scalar", config.query_pre_attn_scalar)


class NoWindow:
    """For architectures in which llama.cpp applies no sliding window, whatever the file says."""

    def read(self, file: Reading) -> None:
        if file.keys.size(_WINDOW, 0, least=0) < file.keys.size("context_length"):
            file.keys.skip_as_llama_cpp(_WINDOW, 0)

    def write(self, model: Writing) -> None:
        config = model.config
        window, kinds = (getattr(config, name, None) for name in ("sliding_window", "layer_types"))
        if window and window < config.max_position_embeddings and SLIDING in (kinds or [SLIDING]):
            raise unwritable("sliding_window", window)


class OneWindow:
    """One sliding window for all layers."""

    def read(self, file: Reading) -> None:
        file.settings["sliding_window"] = file.keys.size(_WINDOW, 0, least=0) or None

    def write(self, model: Writing) -> None:
        model.keys[_WINDOW] = model.config.sliding_window or 0


@dataclass(frozen=True)
class Windows:
    """A sliding window in some of the layers. The fields are the defaults for absent keys."""

    period: int  # one layer in this many has full attention
    window: int | None = None

    def read(self, file: Reading) -> None:
        if file.keys.is_array(_PATTERN):
            slides = file.by_layer(_PATTERN, bool)
        else:
            period = file.keys.size(_PATTERN, self.period, least=0)
            slides = [period == 0 or (layer + 1) % period != 0 for layer in file.layers]
        if window := file.keys.size(_WINDOW, self.window, least=int(self.window is None)):
            file.settings["sliding_window"] = window
        file.settings["layer_types"] = [SLIDING if each and window else FULL for each in slides]

    def write(self, model: Writing) -> None:
        slides = [kind == SLIDING for kind in model.config.layer_types]
        window = (model.config.sliding_window or 0) if any(slides) else 0
        if not window and self.window != 0:  # llama.cpp then needs a layer that slides
            raise unwritable("layer_types", model.config.layer_types)
        model.keys |= {_WINDOW: window, _PATTERN: slides}


class LatentHeads:
    """DeepSeek's multi-head latent attention (MLA)."""

    def read(self, file: Reading) -> None:
        keys, heads = file.keys, file.keys.size("attention.head_count")
        rank = file.size("attention.kv_lora_rank", file.shape("attn_kv_a_norm.weight", 1)[0])
        rotated = file.size("rope.dimension_count", file.shape("attn_kv_a_mqa.weight", 2)[0] - rank)
        # In newer files the plain keys describe the latent KV cache, and `_mla` keys the heads.
        suffix = "_mla" if "attention.key_length_mla" in keys else ""
        if suffix:
            keys.only("attention.key_length", rank + rotated)
            keys.only("attention.value_length", rank)
        keys.only(_KV_HEADS, 1 if suffix else heads)
        key_size, value_size = (
            keys.size(f"attention.{n}_length{suffix}") for n in ("key", "value")
        )
        if key_size <= rotated:
            raise keys.refusal(f"attention.key_length{suffix}", f"{rotated} columns rotate")
        query_rank, queries = None, "attn_q.weight"
        if keys.size("attention.q_lora_rank", 0, least=0):
            queries = "attn_q_b.weight"
            query_rank = file.size("attention.q_lora_rank", file.shape(queries, 2)[1])
        rows, columns = file.shape(queries, 2)[0], file.shape("attn_output.weight", 2)[1]
        file.check_product(f"attention.head_count and key_length{suffix}", heads * key_size, rows)
        names = f"attention.head_count and value_length{suffix}"
        file.check_product(names, heads * value_size, columns)
        file.settings |= {
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": rotated,
            "q_lora_rank": query_rank,
            "kv_lora_rank": rank,
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": key_size - rotated,
            "v_head_dim": value_size,
        }

    def write(self, model: Writing) -> None:
        config = model.config
        model.keys |= {
            "attention.head_count": config.num_attention_heads,
            _KV_HEADS: 1,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.kv_lora_rank": config.kv_lora_rank,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
        }
