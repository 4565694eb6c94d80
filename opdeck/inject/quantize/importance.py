"""Estimates, from weights alone, how large each input of a feed-forward layer gets.

A few of a block's hidden units are thousands of times the others, and multiply any error in their
columns as much. They show in the rows that feed them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opdeck.inject.families.registry import feed_forward_norm

from .layers import matrices, unwrapped

_ROWS = 256  # at a time, so that no weight is there twice
_GATED = ("gate_proj", "up_proj", "gate_up_proj", "wi_0", "wi_1")
_FEEDERS = (*_GATED, "c_fc", "fc1", "dense_h_to_4h", "wi")
_LAST = ("down_proj", "c_proj", "fc2", "dense_4h_to_h", "wo")


class FeedForward(NamedTuple):
    feeders: list[nn.Module]
    last: nn.Module
    norm: Any  # the one that makes its input, where that is known


def feed_forward_blocks(model: nn.Module) -> list[FeedForward]:
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    blocks = []
    for module in model.modules():
        children = {name: unwrapped(child) for name, child in module.named_children()}
        feeders, last = (
            [children[n] for n in names if n in children] for names in (_FEEDERS, _LAST)
        )
        if feeders and len(last) == 1:
            parent = parents.get(module)
            norm = None if parent is None else feed_forward_norm(parent)
            blocks.append(FeedForward(feeders, last[0], norm))
    return blocks


class Importance:
    """Is shown each layer in the model's order, while its weight is still float."""

    def __init__(self, model: nn.Module) -> None:
        blocks = feed_forward_blocks(model)
        self._blocks = {layer: block for block in blocks for layer in (*block.feeders, block.last)}
        self._energies: dict[nn.Module, Tensor] = {}

    def can_estimate(self, layer: nn.Module, planned: set[nn.Module]) -> bool:
        """While a model loads, what a layer's estimate needs may come after the layer."""
        if (block := self._blocks.get(layer)) is None:
            return True
        if layer is block.last:
            return all(m in self._energies or m not in planned for m in block.feeders)
        return not getattr(getattr(block.norm, "weight", None), "is_meta", False)

    def __call__(self, layer: Any) -> Tensor | None:
        """The mean square of each input, up to a factor."""
        if (block := self._blocks.get(layer)) is None or layer.weight.is_meta:
            return None
        weight = matrices(layer)["weight"]
        width = weight.shape[1]
        if layer is block.last:
            energies = [self._energies.pop(m) for m in block.feeders if m in self._energies]
            if len(energies) < len(block.feeders) or any(len(e) % width for e in energies):
                return None
            gates = [(e / e.mean()).to(weight.device).view(-1, width) for e in energies]
            return torch.cat(gates).prod(0)
        gain = getattr(block.norm, "weight", None)
        if gain is not None and gain.shape == (width,):
            inputs = gain.detach().to(weight.device).float().square()
        else:
            inputs = None
        squares = (rows.float().square() for rows in weight.split(_ROWS))
        sums = [(rows if inputs is None else rows.mul_(inputs)).sum(1) for rows in squares]
        self._energies[layer] = torch.cat(sums)
        return inputs
