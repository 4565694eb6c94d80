"""transformers' arguments that a tensor-parallel model refuses, or need not compare."""

from typing import Any

import torch
from torch import nn


def harmless(model: nn.Module, method: str) -> tuple[str, ...]:
    """The arguments in which ranks may differ, since they only add to what is returned."""
    if method == "generate":
        return ("return_dict_in_generate", "output_scores", "output_logits")
    feeds_labels = getattr(getattr(model, "config", None), "is_encoder_decoder", True)
    is_only_scored = not (feeds_labels or model.training or torch.is_grad_enabled())
    return ("return_dict", "output_hidden_states", *["labels"] * is_only_scored)


def _is_asked(model: nn.Module, kwargs: dict[str, Any], name: str) -> bool:
    return bool(kwargs.get(name, getattr(getattr(model, "config", None), name, False)))


def refuse_attentions(model: nn.Module, kwargs: dict[str, Any]) -> None:
    if _is_asked(model, kwargs, "output_attentions"):
        raise RuntimeError("output_attentions is not available: each rank has only some heads")


def refuse_hidden_states(model: nn.Module, kwargs: dict[str, Any]) -> None:
    if _is_asked(model, kwargs, "output_hidden_states"):
        raise RuntimeError(
            "output_hidden_states is not available in training with sequence_parallel: each rank "
            "has only some positions"
        )
