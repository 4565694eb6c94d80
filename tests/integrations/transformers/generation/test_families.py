"""Each family decodes on a graph, to the bits of transformers' loop."""

import copy

import pytest
import torch
from decoding import GRAPH, IDS, IS_OLDEST, assert_as_stock_loop, counting_captures, generate
from support import native_only, operators

from opdeck import inject_model
from opdeck.inject import execution_path

FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2_moe", "qwen3", "gemma2", "gemma3", "phi3"),
    *("gpt2", "gpt_neox", "t5", "whisper"),
)
uses_native_kernels = native_only("attention", "linear", "replay")
each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
def test_a_float_model_gives_the_stock_models_logits(tiny, family):
    stock = tiny(family, initializer_range=0.2)
    model = inject_model(copy.deepcopy(stock))
    actual, expected = generate(model), generate(stock)
    assert execution_path(model) == GRAPH
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


@each_family
@pytest.mark.parametrize(("mode", "dtype"), [("int8", torch.float32), ("int4", torch.bfloat16)])
def test_a_quantized_model_gives_the_stock_loops_bits(tiny, family, mode, dtype):
    model = inject_model(tiny(family, initializer_range=0.2).to(dtype), quantize=mode)
    with counting_captures() as captures:
        for ids in (IDS, IDS[1:], IDS.flip(0)[:, 1:]):  # the last reuses the first's graph
            assert_as_stock_loop(model, ids)
    assert captures.call_count == 2
    assert "attention" in operators(lambda: generate(model, tokens=1))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "t5"])
def test_the_cache_grows(tiny, family):
    model = inject_model(tiny(family, initializer_range=0.2), quantize="int8")
    assert_as_stock_loop(model, IDS.repeat(4, 1), tokens=110)  # room for 96, at first


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_angles_that_change_with_the_length(tiny, rope):
    rope = {**rope, "rope_theta": 100.0, "original_max_position_embeddings": 10}
    stock = tiny("llama", rope_parameters=rope, max_position_embeddings=10, initializer_range=0.2)
    model = inject_model(copy.deepcopy(stock))
    actual, expected = (generate(each, tokens=18).logits for each in (model, stock))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    # Past its limit, dynamic scaling makes new angles on the host for each token. In 5.17 both do.
    is_graphed = rope["rope_type"] == "longrope" and not IS_OLDEST
    assert (execution_path(model) == GRAPH) == is_graphed


@pytest.mark.skipif(IS_OLDEST, reason="there it starts anew at every later step too")
def test_phi3_starts_its_cache_anew(tiny):
    model = inject_model(tiny("phi3", original_max_position_embeddings=10), quantize="int8")
    assert_as_stock_loop(model, tokens=20)
    model.generate(IDS[1:].repeat(1, 2), min_new_tokens=12, max_new_tokens=12)
    assert execution_path(model) == GRAPH


def test_positions_past_the_models_last_raise(tiny):
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        generate(inject_model(tiny("gpt2", n_positions=16), quantize="int8"))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@torch.no_grad()
def test_cached_and_uncached_logits_are_the_same_bits(tiny, family):
    model = inject_model(tiny(family, initializer_range=0.2), quantize="int8")
    cached = generate(model, IDS[1:], tokens=40)
    whole = model(cached.sequences[:, :-1]).logits[:, IDS.shape[1] - 1 :]
    torch.testing.assert_close(torch.stack(cached.logits, 1), whole, rtol=0, atol=0)
