"""Runs a fused block beside the module's own code, since a class's name proves nothing.

Both run on a copy in float64, whose children are cheap random maps. So the comparison is tight,
needs no weights, and calls no hook and no other rank.
"""

import copy
import inspect
from collections.abc import Callable, Container, Hashable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from opdeck._utils.methods import has_own_forward
from opdeck._utils.module_copies import shallow_copy, structure_key
from opdeck.graphs.guards.verdict import Recording, Verdict
from opdeck.nn.layers import base_layer

from .attention import AttentionConfig

_TOKENS, _RANK = 5, 8

Random = Callable[..., Tensor]
Forward = Callable[..., object]

# Most of a model's blocks differ only in weights, and share one while any of them holds it.
_verdicts: WeakValueDictionary[Hashable, Verdict] = WeakValueDictionary()


def verdict_on(module: nn.Module, fuse: Callable[[nn.Module], Forward]) -> Verdict:
    """Whether `fuse(module)` computes what the module's own code does now."""
    twin = shallow_copy(module)
    for part in twin.modules():
        if has_own_forward(part):  # a fused block looks for a replaced one at each call
            del part.forward
        if isinstance(config := getattr(part, "config", None), AttentionConfig):
            part.config = config.config
    key = tuple(map(structure_key, twin.modules()))
    verdict = _verdicts.get(key)
    if verdict is None or not verdict.guard.holds():
        verdict = _verdicts[key] = Verdict(partial(_agrees, fuse(twin), twin))
    return verdict


def _agrees(fused: Forward, twin: nn.Module, recording: Recording) -> bool:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    widths = (getattr(part, "in_features", 0) for part in twin.modules())
    width: int = next(filter(None, widths))
    _randomize(twin, width, "self_attn" in twin._modules, random)
    takes = inspect.signature(twin.forward).parameters

    def own_code(*args: object, **kwargs: object) -> object:
        return twin.forward(*args, **kwargs)  # looked up in the recording, so that it is guarded

    for scale in (1.0, 30.0):  # the second shows caps and clamps
        x = scale * random(2, _TOKENS, width)
        with recording():
            expected = _run(own_code, twin, takes, x)
        actual = _run(fused, twin, takes, x)
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6 * scale)
    return True


def _run(forward: Forward, twin: nn.Module, takes: Container[str], x: Tensor) -> list[object]:
    """A block's results with no cache, and for a prompt and then a padded token with one."""
    padding = torch.arange(_TOKENS) >= torch.arange(2).view(2, 1, 1, 1)
    if "position_embeddings" not in takes:
        masks = [(), (padding,)] if "attention_mask" in takes else [()]
        return [forward(x.clone(), *mask) for mask in masks]
    head_size = getattr(twin, "head_dim", 2)
    angles = torch.arange(_TOKENS * head_size, dtype=x.dtype).view(1, _TOKENS, -1)
    cache = TrialCache()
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


class TrialCache:
    """All that a block may ask of the cache. transformers' own would only add to the guard."""

    def __init__(self) -> None:
        self._steps: list[tuple[Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        self._steps.append((keys, values))
        return tuple(torch.cat(tensors, 2) for tensors in zip(*self._steps, strict=True))


def _randomize(twin: nn.Module, width: int, has_checked_blocks: bool, random: Random) -> None:
    if (config := getattr(twin, "config", None)) is not None:
        twin.config = config = copy.copy(config)
        config._attn_implementation_internal = "sdpa"
    twin._parameters = {
        n: p if p is None else nn.Parameter(random(*p.shape)) for n, p in twin._parameters.items()
    }
    for name, child in list(twin.named_children()):
        if isinstance(layer := base_layer(child), nn.Linear):
            twin._modules[name] = _RandomMap(layer.in_features, layer.out_features, random).eval()
        elif child._modules and has_checked_blocks:
            twin._modules[name] = _RandomMap(width, width, random, name == "self_attn").eval()
        else:
            _randomize(child, width, False, random)


class _RandomMap(nn.Module):
    def __init__(self, inputs: int, outputs: int, random: Random, attends: bool = False) -> None:
        super().__init__()
        self.out_features, self.attends = outputs, attends
        self.factors = random(inputs, _RANK) / inputs**0.5, random(_RANK, outputs) / _RANK**0.5

    def forward(self, hidden_states: Tensor, **others: Any) -> Any:
        y = hidden_states @ self.factors[0] @ self.factors[1]
        if not self.attends:
            return y
        # What attention is handed counts too.
        given = [*others["position_embeddings"], others["attention_mask"]]
        has_cache = any(others.get(name) is not None for name in ("cache", "past_key_values"))
        return y + sum(t.sum() for t in given if t is not None) + has_cache, None
