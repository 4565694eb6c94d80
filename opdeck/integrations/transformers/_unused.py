"""Judges the tensors of a checkpoint for which its model has no place."""

import warnings

from torch import nn

from ._description import without_prefix

# Constants that earlier releases of transformers and fairseq saved beside the weights.
_OLD_BUFFERS = ("masked_bias", "causal_mask", "version", "_float_tensor", "inv_freq")


def check_unused(source: object, model: nn.Module, names: list[str]) -> None:
    """Another head or tower may be left out. A tensor inside a part that runs may not."""
    parts = {name for owner in (model, model.base_model) for name, _ in owner.named_children()}
    layers = {
        without_prefix(model, name)
        for name, module in model.named_modules()
        if getattr(module, "weight", None) is not None
    }
    for name in names:
        path = without_prefix(model, name)
        owner, _, last = path.rpartition(".")
        is_mask = last == "bias" and owner not in layers  # as in GPT-2's attention
        if path.partition(".")[0] in parts and last not in _OLD_BUFFERS and not is_mask:
            raise ValueError(
                f"{source}: the model has no place for its tensor {name}, "
                "and would give other results without it"
            )
    if names:
        warnings.warn(
            f"{source} has {len(names)} tensors that the model does not use, such as {names[0]}",
            stacklevel=5,
        )
