"""Reads and writes a whole model's settings: the common ones, then its architecture's parts."""

from collections.abc import Iterable

from opdeck.quantization.formats.gguf.keys import Keys

from .part import Number, Part, Reading, Size, Writing

EPSILON = Number("attention.layer_norm_rms_epsilon", "rms_norm_eps")
FEED_FORWARD = Size("feed_forward_length", "intermediate_size", "ffn_down.weight", 1)

_MAX_LAYERS = 512  # as in llama.cpp
_WITHOUT_EFFECT = (
    "attention.layer_norm_epsilon",  # every norm is an RMS norm
    "expert_group_used_count",  # where there are no groups
    "expert_shared_feed_forward_length",  # where a shared expert's tensors are refused
    "pooling_type",  # it is for embeddings, and the model gives logits
    "rope.dimension_sections",  # where each token has one position
    "tensor_data_layout",  # a description
)
# The values with which these change nothing, for the architectures that do not read them.
_NEUTRAL: dict[str, tuple[float, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0.0,),
    "attention.max_alibi_bias": (0.0,),
    "attention.rope_pattern": (True,),
    "attention.temperature_scale": (0.0,),
    "expert_count": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_used_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (1.0, 0.0),
}


def read_settings(parts: Iterable[Part], file: Reading) -> None:
    """Fills `file.settings`, and raises for any key that nothing has read."""
    _read_layers(file)
    tokens, width = file.shape("token_embd.weight", 2)
    if file.keys.size("vocab_size", tokens) > tokens:
        raise file.keys.refusal("vocab_size", f"its tensors have {tokens}")
    biased = {n.split(".")[-2].partition("_")[0] for n in file.shapes if n.endswith(".bias")}
    file.settings |= {
        "vocab_size": tokens,
        "hidden_size": file.size("embedding_length", width),
        "max_position_embeddings": file.keys.size("context_length"),
        "tie_word_embeddings": "output.weight" not in file.shapes,
        "attention_bias": "attn" in biased,
    }
    if any(file.has(f"ffn_{name}.bias") for name in ("gate", "up", "down")):
        file.settings["mlp_bias"] = True
    for part in parts:
        part.read(file)
    _refuse_the_rest(file.keys)


def write_settings(parts: Iterable[Part], model: Writing) -> None:
    model.keys |= {
        "block_count": model.config.num_hidden_layers,
        "context_length": model.config.max_position_embeddings,
        "embedding_length": model.config.hidden_size,
        "vocab_size": model.config.vocab_size,
    }
    for part in parts:
        part.write(model)


def _read_layers(file: Reading) -> None:
    """The last blocks may be multi-token prediction layers.

    They change no logit, and are skipped.
    """
    keys = file.keys
    if (blocks := keys.size("block_count")) > _MAX_LAYERS:
        raise keys.refusal("block_count", f"a model can have at most {_MAX_LAYERS}")
    if (layers := blocks - keys.size("nextn_predict_layers", 0, least=0)) < 1:
        raise keys.refusal("nextn_predict_layers", f"there are {blocks} layers")
    drafting = tuple(f"blk.{block}." for block in range(layers, blocks))
    file.consumed |= {name for name in file.shapes if name.startswith(drafting)}
    found = {n.split(".")[1] for n in file.shapes.keys() - file.consumed if n.startswith("blk.")}
    if len(found) != layers:
        raise keys.refusal("block_count", f"its tensors have {len(found)}")
    file.settings["num_hidden_layers"] = layers


def _refuse_the_rest(keys: Keys) -> None:
    keys.skip(*_WITHOUT_EFFECT)
    # Google's Gemma 3 files describe the vision tower, whose tensors are in another file.
    keys.skip(*(key for key in keys.unread if key.startswith(("vision.", "mm."))))
    for key in sorted(keys.unread & _NEUTRAL.keys()):
        keys.only(key, *_NEUTRAL[key])
    keys.refuse_unread()
