"""BERT, and the families that copy its layer."""

from dataclasses import replace

from opdeck.parallel import Policy

from .family import Family

BERT = Family(
    package="bert",
    prefix="Bert",
    is_encoder=True,
    policies={
        "Attention": Policy(
            columns=("self.query", "self.key", "self.value"),
            row="output.dense",
            head_size="self.attention_head_size",
            sizes=("self.num_attention_heads", "self.all_head_size"),
        ),
        "Layer": Policy(columns="intermediate.dense", row="output.dense"),
    },
)
ROBERTA = replace(BERT, package="roberta", prefix="Roberta")
XLM_ROBERTA = replace(BERT, package="xlm_roberta", prefix="XLMRoberta")
