"""Runs `generate` on an injected model, through its own loop and through transformers'."""

import functools
from unittest import mock

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

from opdeck import get_accelerator
from opdeck.inject import execution_path
from opdeck.integrations.transformers.generation.loop import mode_for_generate

GRAPH = "a graph for each step"
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
IS_OLDEST = transformers.__version__.startswith("5.17.")
IDS = torch.tensor([[0, 0, 0, 11, 12, 13], [21, 22, 23, 24, 25, 26]])


def prompt(model, ids=IDS):
    if model.config.model_type == "whisper":
        features = torch.randn(len(ids), 8, 40, generator=torch.Generator().manual_seed(0))
        return {"input_features": features.to(model.device, model.dtype)}
    start = {"decoder_start_token_id": 0} if model.config.is_encoder_decoder else {}
    ids = ids.to(model.device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), **start}


def stock_generate(model):
    """transformers' own loop, on the arithmetic that the model's `generate` gives it."""

    def method(*args, **options):
        with mode_for_generate(model)():
            return type(model).generate(model, *args, **options)

    return method


def generate(model, ids=IDS, tokens=12, *, stock_loop=False, **options):
    torch.manual_seed(1)
    method = stock_generate(model) if stock_loop else model.generate
    outputs = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return method(**prompt(model, ids) | outputs | lengths | options)


def counting_captures():
    kind = type(get_accelerator())
    return mock.patch.object(kind, "create_graph", autospec=True, side_effect=kind.create_graph)


def assert_identical(actual, expected):
    for name in ("sequences", "logits", "scores"):
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0)


def assert_as_stock_loop(model, *args, path=GRAPH, **options):
    actual = generate(model, *args, **options)
    assert path in execution_path(model), execution_path(model)
    assert_identical(actual, generate(model, *args, stock_loop=True, **options))
    return actual


def scaled(before=None, after=None, base=transformers.LlamaForCausalLM):
    """A class whose logits are multiplied by what one of these makes of the step's arguments."""

    class Scaled(base):
        @functools.wraps(base.forward)
        def forward(self, **inputs):
            is_step = inputs["input_ids"].shape[1] == 1
            factor = before(inputs) if before and is_step else 1.0
            outputs = super().forward(**inputs)
            factor = after(inputs, outputs) if after and is_step else factor
            outputs.logits = outputs.logits * factor
            return outputs

    return Scaled
