"""Reads a model's sentence-transformers files, and pools as they say, without that library."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from opdeck.integrations.transformers.folders.finding import find_file


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1)


def _last(states: Tensor, mask: Tensor) -> Tensor:
    is_last = mask.cumsum(1) * mask == mask.sum(1, keepdim=True)
    return (states * is_last).sum(1)


# Each takes `[batch, length, width]` states and a `[batch, length, 1]` mask of ones and then zeros.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, mask.cumsum(1) * mask),
    "lasttoken": _last,
}
# Before release 6, a file had a switch for each, and their vectors were joined in this order.
_SWITCHES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# The encoder's settings that change a vector, with the only value that is followed here.
_PLAIN_ENCODER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
_FOLLOWED = ("max_seq_length", "do_lower_case", "unpad_inputs")


@dataclass(frozen=True)
class Recipe:
    """How a text becomes a vector. The defaults are those for an encoder without such files."""

    poolings: tuple[str, ...] = ("mean",)
    normalizes: bool = False
    dimensions: int | None = None  # the vector is truncated to this many
    max_tokens: int | None = None
    prefix: str = ""
    lowers_case: bool = False

    def text(self, text: str) -> str:
        text = self.prefix + text
        # By the character, as the tokenizer does it: `str.lower` has a rule for a final sigma.
        return "".join(map(str.lower, text)) if self.lowers_case else text

    def pool(self, states: Tensor, mask: Tensor) -> Tensor:
        """Turn hidden states into one vector per sequence. The padding must be on the right."""
        states, weights = states.float(), mask[:, :, None].float()
        vectors = torch.cat([_POOLINGS[name](states, weights) for name in self.poolings], 1)
        if self.normalizes:
            vectors = torch.nn.functional.normalize(vectors, dim=1)
        return vectors[:, : self.dimensions]


def read_recipe(source: str) -> Recipe | None:
    """The recipe of a folder or a hub name, if it has one. Unsupported settings raise."""
    if not (modules := _read(source, "modules.json")):
        return None
    kinds = [_kind(module["type"]) for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise _refusal(source, f"the modules {', '.join(kinds)}")
    if PurePosixPath(modules[0]["path"]).parts:
        raise _refusal(source, f"its encoder in the subfolder {modules[0]['path']}")

    names = (f"sentence_{family}_config.json" for family in _FAMILIES)
    encoder: dict[str, Any] = next(filter(None, (_read(source, name) for name in names)), {})
    for key, value in encoder.items():
        if value and key not in _FOLLOWED and value != _PLAIN_ENCODER.get(key):
            raise _refusal(source, f"the setting {key}={value!r}")
    if not (pooling := _read(source, f"{modules[1]['path']}/config.json")):
        raise FileNotFoundError(f"{source} lacks {modules[1]['path']}/config.json")
    for module in modules[2:]:
        keys = _read(source, f"{module['path']}/config.json").values()
        if any(key not in (None, "sentence_embedding") for key in keys):
            raise _refusal(source, "a Normalize of something other than the pooled vector")
    general = _read(source, "config_sentence_transformers.json")
    prefix = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
    if prefix and not pooling.get("include_prompt", True):
        raise _refusal(source, "a default prompt that its pooling leaves out")
    return Recipe(
        _poolings(source, pooling),
        normalizes="Normalize" in kinds,
        dimensions=general.get("truncate_dim"),
        max_tokens=encoder.get("max_seq_length"),
        prefix=prefix,
        lowers_case=bool(encoder.get("do_lower_case")),
    )


def _kind(class_path: str) -> str:
    is_own = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_own else class_path


def _poolings(source: str, config: dict[str, Any]) -> tuple[str, ...]:
    switched_on = [name for name, key in _SWITCHES.items() if config.get(f"pooling_mode_{key}")]
    chosen = config.get("pooling_mode") or switched_on or "mean"
    names = (chosen,) if isinstance(chosen, str) else tuple(chosen)
    if unknown := set(names) - set(_POOLINGS):
        raise _refusal(source, f"the pooling {min(unknown)}")
    return names


def _read(source: str, name: str) -> Any:
    if (path := find_file(source, name)) is None:
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def _refusal(source: str, what: str) -> ValueError:
    return ValueError(
        f"{source} has {what}, and of sentence-transformers' modules opdeck runs only a plain "
        "Transformer, then Pooling, then perhaps Normalize"
    )
