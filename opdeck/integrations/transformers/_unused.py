"""Judges the tensors of a checkpoint for which its model has no place."""

import warnings

from torch import nn

from ._description import without_prefix

# What earlier code saved beside the weights, and no result depends on.
_OLD_BUFFERS = (
    "masked_bias",
    "causal_mask",
    "mask",
    "_float_tensor",
    "inv_freq",
    "num_batches_tracked",
)


def check_unused(source: object, model: nn.Module, names: list[str]) -> None:
    """Another head or tower may be left out. A part of a layer or a stack that runs may not."""
    modules = {without_prefix(model, name): module for name, module in model.named_modules()}
    stacks = tuple(
        f"{n}." for n, m in modules.items() if isinstance(m, nn.ModuleList | nn.Sequential)
    )
    for name in names:
        owner, _, last = without_prefix(model, name).rpartition(".")
        is_in_layer = getattr(modules.get(owner), "weight", None) is not None
        is_mask = last == "bias" and not is_in_layer  # as in GPT-2's attention
        if last in _OLD_BUFFERS or is_mask:
            continue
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
