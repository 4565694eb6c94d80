"""Checks transformers' report of missing, mismatched and unexpected tensors."""

import re
import warnings
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, TypedDict

from torch import nn

from opdeck.integrations.transformers.folders.names import without_prefix

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_HARMLESS_ENDINGS = (
    # The quantization parameters of activations and of the KV cache
    r"(input|output|q|k|v|kv)_(scale|global_scale|zero_point)",
    # Masks and tables of positions, which transformers once saved and now computes
    r"(self_?|cross_?)?(attn|attention)\.(bias|mask)|masked_bias|causal_mask|attn_mask",
    r"inv_freq|cos_cached|sin_cached|relative_position_index|relative_coords_table|_float_tensor",
    # Left from training by batch norms, Transformer Engine and DeBERTa-v3's shared embeddings
    r"num_batches_tracked|_extra_state|\w+_embeddings\._weight",
)
_HARMLESS = re.compile(rf"(^|\.)({'|'.join(_HARMLESS_ENDINGS)})$")


def is_harmless(name: str) -> bool:
    """Whether a stored tensor of this name can be left unused without changing any result."""
    return _HARMLESS.search(name) is not None


class Report(TypedDict):
    missing_keys: Collection[str]
    unexpected_keys: Collection[str]
    mismatched_keys: Collection[tuple[str, Sequence[int], Sequence[int]]]


def check_report(source: object, model: "PreTrainedModel", report: Report) -> None:
    """Raises if `from_pretrained` has initialized a weight at random, as for a new head."""
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise ValueError(
            f"{source}: {name} has shape {list(found)}, but its model needs {list(wanted)}"
        )
    if report["missing_keys"]:
        raise ValueError(f"{source} holds no tensor {min(report['missing_keys'])}")
    _check_unused(source, model, sorted(report["unexpected_keys"]))


def _check_unused(source: object, model: "PreTrainedModel", names: list[str]) -> None:
    """An unused head or tower only warns. An unused tensor of a layer or a layer stack raises."""
    modules = {without_prefix(model, name): module for name, module in model.named_modules()}
    stacks = tuple(
        f"{n}." for n, m in modules.items() if isinstance(m, nn.ModuleList | nn.Sequential)
    )
    for name in names:
        if is_harmless(name) or _is_in_draft_layer(name, model.config):
            continue
        owner = without_prefix(model, name).rpartition(".")[0]
        is_in_layer = getattr(modules.get(owner), "weight", None) is not None
        if is_in_layer or f"{owner}.".startswith(stacks):
            raise ValueError(
                f"{source}: the model has no place for its tensor {name}, "
                "and would give other results without it"
            )
    if names:
        warnings.warn(
            f"{source} has {len(names)} tensors that the model does not use, such as {names[0]}",
            stacklevel=5,
        )


def _is_in_draft_layer(name: str, config: "PreTrainedConfig") -> bool:
    """Multi-token prediction's layers follow the model's own, and only draft later tokens."""
    text = config.get_text_config(decoder=True)
    drafts = getattr(text, "num_nextn_predict_layers", None) or getattr(text, "num_mtp_layers", 0)
    if not drafts or not (layer := re.search(r"(?:^|\.)layers\.(\d+)\.", name)):
        return False
    return 0 <= int(layer[1]) - text.num_hidden_layers < drafts
