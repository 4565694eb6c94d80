"""Policies for the transformers models that bring no plan of their own, or an ambiguous one."""

from dataclasses import replace

from torch import nn

from .policy import Policy, built_in, registry

_T5 = {
    "Attention": Policy(
        columns=("q", "k", "v"),
        row="o",
        head_size="key_value_proj_dim",
        sizes=("n_heads", "inner_dim"),
        per_head="relative_attention_bias.weight",
    ),
    "DenseActDense": Policy(columns="wi", row="wo"),
    "DenseGatedActDense": Policy(columns=("wi_0", "wi_1"), row="wo"),
}
_BERT = {
    "Attention": Policy(
        columns=("self.query", "self.key", "self.value"),
        row="output.dense",
        head_size="self.attention_head_size",
        sizes=("self.num_attention_heads", "self.all_head_size"),
    ),
    "Layer": Policy(columns="intermediate.dense", row="output.dense"),
}
_GPT2_SELF = Policy(
    columns="c_attn",
    fused={"c_attn": (1, 1, 1)},
    row="c_proj",
    head_size="head_dim",
    sizes=("num_heads", "split_size"),
)
_GPT2_CROSS = replace(_GPT2_SELF, columns=("q_attn", "c_attn"), fused={"c_attn": (1, 1)})

# By transformers' folder and class prefix, then by the rest of the class's name.
_FAMILIES = {
    ("t5", "T5"): _T5,
    ("mt5", "MT5"): _T5,
    ("bert", "Bert"): _BERT,
    ("roberta", "Roberta"): _BERT,
    ("xlm_roberta", "XLMRoberta"): _BERT,
    ("gpt2", "GPT2"): {"MLP": Policy(columns="c_fc", row="c_proj")},
    # Its fused projection keeps each head's query, key and value together, so it splits plainly.
    ("gpt_neox", "GPTNeoX"): {
        "Attention": Policy(columns="query_key_value", row="dense", head_size="head_size")
    },
}


def register() -> None:
    for (folder, prefix), classes in _FAMILIES.items():
        for suffix, policy in classes.items():
            _add(folder, prefix + suffix, policy)
    registry[_qualified("gpt2", "GPT2Attention")] = _gpt2_attention
    built_in.extend((_GPT2_SELF, _GPT2_CROSS))


def _add(folder: str, name: str, policy: Policy) -> None:
    registry[_qualified(folder, name)] = lambda module: [policy]
    built_in.append(policy)


def _gpt2_attention(module: nn.Module) -> list[Policy]:
    return [_GPT2_CROSS if module.is_cross_attention else _GPT2_SELF]


def _qualified(folder: str, name: str) -> str:
    return f"transformers.models.{folder}.modeling_{folder}.{name}"
