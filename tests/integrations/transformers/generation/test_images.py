"""A vision-language model decodes on a graph after its prompt."""

import copy

import pytest
import torch
import transformers as hf
from decoding import GRAPH, IS_OLDEST, assert_as_stock_loop, counting_captures, generate
from support import native_only

from opdeck import inject_model
from opdeck.inject import execution_path

uses_native_kernels = native_only("attention", "linear", "replay")
pytestmark = pytest.mark.filterwarnings("ignore:.*of the weights stay in float")

IMAGE, START, END = 90, 91, 92
IDS = torch.tensor([[0, 0, START, *[IMAGE] * 4, END, 13], [21, START, *[IMAGE] * 4, END, 25, 26]])
TEXT = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
QWEN_VISION = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
IS_IMAGE = (IDS == IMAGE).long()

# Each one's configuration, the shape of its pixels, and its other inputs.
MODELS = {
    "llava": ({"image_token_index": IMAGE, "vision_feature_layer": -1}, (2, 3, 8, 8), {}),
    "smolvlm": (
        {"image_token_id": IMAGE, "scale_factor": 1, "pad_token_id": 0},
        (2, 1, 3, 8, 8),
        {},
    ),
    "gemma3": (
        {
            "text_config": TEXT | {"sliding_window": 6, "sliding_window_pattern": 2},
            "image_token_index": IMAGE,
            "mm_tokens_per_image": 4,
        },
        (2, 3, 8, 8),
        {"token_type_ids": IS_IMAGE},
    ),
    "paligemma": (
        {"image_token_index": IMAGE, "projection_dim": 64, "hidden_size": 64},
        (2, 3, 8, 8),
        {"token_type_ids": torch.zeros_like(IDS)},
    ),
    "qwen2_vl": (
        {
            "text_config": TEXT | {"rope_parameters": SECTIONS},
            "vision_config": QWEN_VISION,
            "image_token_id": IMAGE,
            "vision_start_token_id": START,
            "vision_end_token_id": END,
        },
        (32, 24),
        {"image_grid_thw": torch.tensor([[1, 4, 4]] * 2), "mm_token_type_ids": IS_IMAGE},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_text_after_an_image(name):
    settings, shape, inputs = MODELS[name]
    if IS_OLDEST and "mm_token_type_ids" in inputs:
        pytest.skip("there each step takes the types of all the tokens")
    settings = copy.deepcopy({"text_config": TEXT, "vision_config": VISION} | settings)
    stock = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.for_model(name, **settings))
    for parameter in stock.eval().parameters():  # Gemma's projection starts at zero
        parameter.data += torch.randn_like(parameter) / 20
    inputs = inputs | {"suppress_tokens": [IMAGE, START, END]}
    first, second = (inputs | {"pixel_values": torch.randn(shape)} for _ in range(2))

    model = inject_model(copy.deepcopy(stock))
    actual, expected = (generate(each, IDS, **first).logits for each in (model, stock))
    assert execution_path(model) == GRAPH
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)

    inject_model(stock, quantize="int8")
    with counting_captures() as captures:
        results = [assert_as_stock_loop(stock, IDS, **each) for each in (first, second)]
    assert captures.call_count == 1
    assert not torch.equal(results[0].logits[-1], results[1].logits[-1])
