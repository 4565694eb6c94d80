"""What sets one of GGUF's architectures apart from a plain Llama-style decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str  # as `general.architecture` gives it
    model_type: str  # as a `config.json` gives it
    has_experts: bool = False  # two may share a name, and then `expert_count` tells them apart
    # The experts' width is a setting of its own, beside that of a dense block, as in Qwen's models.
    has_own_expert_size: bool = False
    # A model of this type gets its family's tokenizer, unless the saved one names no class.
    has_fixed_tokenizer: bool = False

    interleaves_rotary: bool = False  # the rows of queries and keys pair neighbours, not halves
    has_rope_tensors: bool = False  # factors for each frequency may come as tensors
    only_long_rope: bool = False  # it takes no other scaling, and keeps its original length
    partial_rotary: bool = False  # only some of a head's columns may rotate
    # The angles of sliding-window layers: the other layers', or unscaled ones with their own base.
    local_rope: Literal["shared", "own"] | None = None

    adds_one_to_norms: bool = False  # the file holds `1 + weight`
    has_post_attention_norm: bool = False  # apart from the norm before the feed-forward block

    sliding_layers: Literal["all", "by_pattern"] | None = None
    default_window: int = 0
    default_window_period: int = 0  # each so many layers, one sees every token

    softcaps: Mapping[str, float] = field(default_factory=dict)  # the default of each key
    # A model of this depth scales its scores by the width over the heads. No key tells.
    depth_scaled_by_width: int | None = None
