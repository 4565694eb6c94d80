"""T5 and mT5."""

from opdeck.parallel import Policy

from .family import Family, FeedForward

T5 = Family(
    package="t5",
    prefix="T5",
    feed_forward=FeedForward(up=("wi", "wi_0", "wi_1"), down="wo"),
    policies={
        "Attention": Policy(
            columns=("q", "k", "v"),
            row="o",
            head_size="key_value_proj_dim",
            sizes=("n_heads", "inner_dim"),
            per_head="relative_attention_bias.weight",
        ),
        "DenseActDense": Policy(columns="wi", row="wo"),
        "DenseGatedActDense": Policy(columns=("wi_0", "wi_1"), row="wo"),
    },
)
MT5 = Family(package="mt5", prefix="MT5", policies=T5.policies)
