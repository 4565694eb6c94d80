"""A captured chain of small ops, replayed beside running it eagerly."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from opdeck.accelerator import get_accelerator
from opdeck.bench.results import OURS, Case, Goal, with_goal
from opdeck.ops import rms_norm
from opdeck.testing.timing import race

_OPS, _ROWS, _WIDTH = 500, 4, 64


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    accelerator = get_accelerator()
    if not accelerator.supports("graphs"):
        return
    device = accelerator.current_device_name()
    x, other = (torch.randn(_ROWS, _WIDTH, device=device) for _ in range(2))
    matrix = torch.randn(_WIDTH, _WIDTH, device=device) / _WIDTH**0.5
    add, halve = partial(torch.add, other), partial(torch.mul, other=0.5)
    # Of torch's operators, only copies and arithmetic have a shorter way than its dispatcher.
    chains: dict[str, list[Callable[[Tensor], Tensor]]] = {
        "arithmetic": [add, halve, torch.relu, torch.neg, partial(torch.sub, other=other)],
        "a layer's mix": [rms_norm, lambda y: y @ matrix, torch.tanh, add, halve],
    }
    for name, links in chains.items():
        eager, graph = partial(_chain, links, x), accelerator.create_graph()
        eager()
        with accelerator.capture_to_graph(graph):
            result = eager()
        x.normal_()
        replay = partial(accelerator.replay_graph, graph)
        replay()
        torch.testing.assert_close(result, eager(), rtol=0, atol=0)
        seconds = race({OURS: replay, "eager": eager}, options.seconds)
        yield from with_goal(Case(f"{_OPS} ops, {name}", seconds), "eager", 4)


def _chain(links: list[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    for link in links * (_OPS // len(links)):
        x = link(x)
    return x
