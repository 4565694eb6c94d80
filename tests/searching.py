"""Compares all that a search gives, on graphs and in transformers' loop on the same model."""

from unittest import mock

import torch
from decoding import CACHE, GRAPH, generate

from opdeck.inject import execution_path
from opdeck.integrations.transformers.generation.kv_cache.tree import leaves
from opdeck.integrations.transformers.generation.steps import Steps


def counting_replays():
    return mock.patch.object(Steps, "follow", autospec=True, side_effect=Steps.follow)


def state_of(cache):
    found = leaves(cache).items()
    return {p: torch.as_tensor(leaf) for p, leaf in found if isinstance(leaf, (torch.Tensor, int))}


def outcome(model, *args, **options):
    output = dict(generate(model, *args, **options))
    return output | {CACHE: state_of(output.get(CACHE)), "generator": torch.get_rng_state()}


def assert_same_search(model, *args, path=GRAPH, stock_options=None, **options):
    actual = outcome(model, *args, **options)
    assert path in execution_path(model), execution_path(model)
    expected = outcome(model, *args, stock_loop=True, **options | (stock_options or {}))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return actual
