"""Runs a fused block beside the module's own code, since a class's name proves nothing.

Both run on a copy in float64, whose children are cheap random maps. So the comparison is tight,
needs no weights, and calls no hook and no other rank.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._optional import require
from opdeck._stand_ins import outline, skeleton

from ._layers import unwrapped

_TOKENS, _RANK = 5, 8


def computes_the_same(fusion: Any, module: nn.Module, verdicts: dict[Any, bool]) -> bool:
    """`verdicts` has those of the model's other blocks, most of which differ only in weights."""
    if (key := tuple(map(outline, module.modules()))) not in verdicts:
        verdicts[key] = _agrees(fusion, module)
    return verdicts[key]


def _agrees(fusion: Any, module: nn.Module) -> bool:
    try:
        with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            twin, width = _with_random_children(module)
            fused = fusion(twin)
            fused.project = lambda x, layers: torch.cat([layer(x) for layer in layers], -1)
            for scale in (1.0, 30.0):  # the second shows caps and clamps
                x = scale * _random(2, _TOKENS, width)
                for ours, theirs in zip(
                    _run(fused.fused, twin, x), _run(twin, twin, x), strict=True
                ):
                    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6 * scale)
    except Exception:  # whatever it computes, it is not this
        return False
    return True


def _run(forward: Any, twin: Any, x: Tensor) -> list[Any]:
    """A block's results with no cache, and for a prompt and then a padded token with one."""
    takes = inspect.signature(twin.forward).parameters
    padding = torch.arange(_TOKENS) >= torch.arange(2).view(2, 1, 1, 1)
    if "position_embeddings" not in takes:
        masks = [(), (padding,)] if "attention_mask" in takes else [()]
        return [forward(x.clone(), *mask) for mask in masks]
    angles = torch.arange(_TOKENS * getattr(twin, "head_dim", 2), dtype=x.dtype).view(
        1, _TOKENS, -1
    )
    cache = require("transformers", "transformers").DynamicCache()
    steps = ((slice(None), None, None), (slice(-1), None, cache), (slice(-1, None), padding, cache))
    return [
        forward(
            hidden_states=x[:, tokens].clone(),
            position_embeddings=(angles[:, tokens].cos(), angles[:, tokens].sin()),
            attention_mask=mask,
            **{"cache" if "cache" in takes else "past_key_values": kept},
        )
        for tokens, mask, kept in steps
    ]


def _with_random_children(module: nn.Module) -> tuple[Any, int]:
    twin = skeleton(module)
    width = next(m.in_features for m in twin.modules() if hasattr(m, "in_features"))
    _randomize(twin, width, "self_attn" in twin._modules)
    return twin.eval(), width


def _randomize(twin: Any, width: int, has_checked_blocks: bool) -> None:
    if hasattr(twin, "config"):
        twin.config = copy.copy(getattr(twin.config, "config", twin.config))
        twin.config._attn_implementation_internal = "sdpa"
    twin._parameters = {
        n: p if p is None else _random(*p.shape) for n, p in twin._parameters.items()
    }
    for name, child in list(twin.named_children()):
        if isinstance(unwrapped(child), nn.Linear):
            twin._modules[name] = _RandomMap(child.in_features, child.out_features)
        elif child._modules and has_checked_blocks:
            twin._modules[name] = _RandomMap(width, width, name == "self_attn")
        else:
            _randomize(child, width, False)


class _RandomMap(nn.Module):
    def __init__(self, inputs: int, outputs: int, attends: bool = False) -> None:
        super().__init__()
        self.out_features, self.attends = outputs, attends
        self.factors = _random(inputs, _RANK) / inputs**0.5, _random(_RANK, outputs) / _RANK**0.5

    def forward(self, hidden_states: Tensor, **others: Any) -> Any:
        y = hidden_states @ self.factors[0] @ self.factors[1]
        if not self.attends:
            return y
        # What attention is handed counts too.
        given = [*others["position_embeddings"], others["attention_mask"]]
        has_cache = any(others.get(name) is not None for name in ("cache", "past_key_values"))
        return y + sum(t.sum() for t in given if t is not None) + has_cache, None


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)
