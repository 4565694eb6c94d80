"""GPT-NeoX and Pythia."""

from opdeck.parallel import Policy

from .family import Family, FeedForward

GPT_NEOX = Family(
    package="gpt_neox",
    prefix="GPTNeoX",
    feed_forward=FeedForward(up=("dense_h_to_4h",), down="dense_4h_to_h"),
    # Its fused projection keeps each head's query, key and value together, so it shards plainly.
    policies={"Attention": Policy(columns="query_key_value", row="dense", head_size="head_size")},
)
