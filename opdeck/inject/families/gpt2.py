"""GPT-2."""

from dataclasses import replace

from opdeck.parallel import Policy

from .family import Family, FeedForward

_SELF_ATTENTION = Policy(
    columns="c_attn",
    fused={"c_attn": (1, 1, 1)},
    row="c_proj",
    head_size="head_dim",
    sizes=("num_heads", "split_size"),
)
_CROSS_ATTENTION = replace(_SELF_ATTENTION, columns=("q_attn", "c_attn"), fused={"c_attn": (1, 1)})

GPT2 = Family(
    package="gpt2",
    prefix="GPT2",
    feed_forward=FeedForward(up=("c_fc",), down="c_proj"),
    policies={
        "Attention": lambda m: _CROSS_ATTENTION if m.is_cross_attention else _SELF_ATTENTION,
        "MLP": Policy(columns="c_fc", row="c_proj"),
    },
)
