"""Guesses arguments on which a module can run, so that verification needs no sample."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import islice, product

import torch
from torch import nn

from opdeck.parallel.planning.modules import features, find, is_linear
from opdeck.parallel.planning.regions import Region
from opdeck.parallel.planning.tracing.trace import TOKENS, Arguments, token_arguments

_BATCH = 2
_MAX_GUESSES = 2000


def guesses(module: nn.Module, regions: Sequence[Region]) -> Iterator[Arguments]:
    """Token ids or hidden states. A region's own module may also need masks or angles."""
    required = [
        parameter
        for parameter in inspect.signature(module.forward).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    own = [region for region in regions if region.module is module]
    layers = [find(r.module, name) for r in own or regions[:1] for name in r.policy.columns]
    layers += islice(filter(is_linear, module.modules()), 1)
    widths = dict.fromkeys(features(layer)[0] for layer in layers)
    states = [_random(_BATCH, TOKENS, width).requires_grad_() for width in widths]
    if len(required) <= 1:
        if any(isinstance(part, nn.Embedding) for part in module.modules()):
            yield token_arguments(module)
        if not any(parameter.kind is parameter.KEYWORD_ONLY for parameter in required):
            yield from (((x,), {}) for x in states)
            return
    if own:
        others = [*states, *_companions(own[0].head_size)]
        for values in islice(product(states, *[others] * (len(required) - 1)), _MAX_GUESSES):
            pairs = list(zip(required, values, strict=True))
            args = tuple(value for p, value in pairs if p.kind is not p.KEYWORD_ONLY)
            yield args, {p.name: value for p, value in pairs if p.kind is p.KEYWORD_ONLY}


def _companions(head_size: int) -> list[object]:
    """What attention may take beside its hidden states: masks, angles and positions."""
    angles, half = _random(TOKENS, head_size), _random(TOKENS, head_size // 2)
    causal = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
    return [
        causal,
        angles,
        half,
        (angles[None].cos(), angles[None].sin()),
        torch.polar(torch.ones_like(half), half),
        torch.ones(_BATCH, TOKENS, dtype=torch.bool),
        torch.arange(TOKENS),
        0,
        None,
    ]


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
