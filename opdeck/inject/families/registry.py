"""The families of transformers' models that get our attention and graphs, by package name.

Each line has a test against the stock model, in tests/runtime.
"""

from typing import NamedTuple

from opdeck.inject.decode.stepping import Family

DECODERS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3"), Family()),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe"), Family()),
    **dict.fromkeys(("gpt2", "gpt_neox", "whisper"), Family()),
    "gemma2": Family(attention="eager"),  # torch's attention cannot cap scores
    "phi3": Family(restarts_past="original_max_position_embeddings"),
    "t5": Family(masks_memory=True),
}

# In a decoder's layer, the norm whose weight scales the feed-forward block's input.
FEED_FORWARD_NORMS = dict.fromkeys(
    ("llama", "mistral", "qwen2", "qwen3", "phi3"), "post_attention_layernorm"
)


class Block(NamedTuple):
    """Where an encoder's layer keeps its parts. The defaults are BERT's."""

    attention: str = "attention.self"
    projections: tuple[str, ...] = ("query", "key", "value")  # in the attention module
    head_size: str = "attention_head_size"  # its attribute
    output: str = "attention.output.dense"
    up: str = "intermediate.dense"
    activation: str = "intermediate.intermediate_act_fn"
    down: str = "output.dense"
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")
    norms_first: bool = False


ENCODERS = {
    **dict.fromkeys(("bert", "roberta", "xlm_roberta"), Block()),
    "vit": Block(
        *("attention", ("q_proj", "k_proj", "v_proj"), "head_dim", "attention.o_proj"),
        *("mlp.fc1", "mlp.activation_fn", "mlp.fc2", ("layernorm_before", "layernorm_after")),
        norms_first=True,
    ),
}


def family_of(module: object) -> str:
    """Empty for any other class, such as a subclass, which may compute something else."""
    package, _, _ = type(module).__module__.rpartition(".")
    return package.removeprefix("transformers.models.") if "transformers.models." in package else ""
