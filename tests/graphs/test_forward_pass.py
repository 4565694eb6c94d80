"""A forward pass becomes a graph once its shape recurs, for a limited number of shapes."""

from functools import partial

import torch
from torch import nn

from opdeck.graphs import forward_pass
from opdeck.graphs.cache import Graphs


@torch.no_grad()
def test_the_path_says_when_the_limit_on_shapes_is_reached(monkeypatch):
    monkeypatch.setattr(forward_pass, "_MOST_SHAPES", 1)
    model, graphs = nn.GRU(2, 2).eval(), Graphs(lambda model: None)

    def path_after_four_calls(rows):
        x = torch.ones(rows, 2)
        for _ in range(4):
            forward_pass.run_pass(graphs, model, partial(model, x), {"input": x})
        return graphs.path

    assert path_after_four_calls(1) == "one graph"
    assert "the limit on captured shapes" in path_after_four_calls(2)
