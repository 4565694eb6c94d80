"""Estimates, from weights alone, how large each input of a feed-forward layer gets.

A few of a block's hidden units are thousands of times the others, and magnify any error in their
columns of the down projection. They can be recognized by the rows that produce them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opdeck.inject.families.registry import DOWN_PROJECTIONS, UP_PROJECTIONS, feed_forward_norm
from opdeck.nn.layers import base_layer, matrices

_ROWS = 256  # squared at a time, to avoid a float copy of the whole weight


class FeedForward(NamedTuple):
    up_layers: list[nn.Module]
    down_layer: nn.Module
    norm: nn.Module | None  # the norm before the block, if it is known


def feed_forward_blocks(model: nn.Module) -> list[FeedForward]:
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    blocks = []
    for module in model.modules():
        children = {name: base_layer(child) for name, child in module.named_children()}
        up_layers = [children[name] for name in UP_PROJECTIONS if name in children]
        down_layer = [children[name] for name in DOWN_PROJECTIONS if name in children]
        if up_layers and len(down_layer) == 1:
            parent = parents.get(module)
            norm = None if parent is None else feed_forward_norm(parent)
            blocks.append(FeedForward(up_layers, down_layer[0], norm))
    return blocks


class Importance:
    """Makes the estimates. It must see a block's up projections, in float, before its down one."""

    def __init__(self, model: nn.Module) -> None:
        blocks = feed_forward_blocks(model)
        self._blocks = {
            layer: block for block in blocks for layer in (*block.up_layers, block.down_layer)
        }
        self._energies: dict[nn.Module, Tensor] = {}
        self._seen: set[nn.Module] = set()

    def can_estimate(self, layer: nn.Module, planned: set[nn.Module]) -> bool:
        """Whether all that the estimate needs is there, which may not be so while a model loads."""
        if (block := self._blocks.get(layer)) is None:
            return True
        if layer is block.down_layer:
            return all(m in self._seen or m not in planned for m in block.up_layers)
        return not getattr(getattr(block.norm, "weight", None), "is_meta", False)

    def estimate(self, layer: nn.Module) -> Tensor | None:
        """The mean square of each input, up to a factor."""
        self._seen.add(layer)
        block, weight = self._blocks.get(layer), matrices(layer).get("weight")
        if block is None or weight is None or weight.is_meta:
            return None
        width = weight.shape[1]
        if layer is block.down_layer:
            energies = [self._energies.pop(m) for m in block.up_layers if m in self._energies]
            if len(energies) < len(block.up_layers) or any(len(e) % width for e in energies):
                return None
            gates = [_normalized(e).to(weight.device).view(-1, width) for e in energies]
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


def _normalized(energies: Tensor) -> Tensor:
    """Scale to about 1, so products stay in range. A power of two is exact on any shard."""
    return energies / 2.0 ** math.frexp(float(energies.mean()))[1]
