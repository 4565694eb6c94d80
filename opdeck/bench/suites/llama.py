"""A Llama's decoding, a prompt and a LoRA step, beside stock bf16. It downloads nothing.

The weights are random, in a real model's shapes.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdeck.accelerator import get_accelerator
from opdeck.bench.checks import kernel_of
from opdeck.bench.results import Case, Goal
from opdeck.inject import dequantize_model, execution_path, inject_model
from opdeck.integrations.transformers.running.console import quiet_transformers
from opdeck.testing.timing import race

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    prompt: int
    new_tokens: int


_SHAPES = {
    "tiny": _Shape(1, 64, 128, 4, 2, 96, 8, 3),
    "135m": _Shape(30, 576, 1536, 9, 3, 49152, 128, 32),  # SmolLM2
    "1b": _Shape(16, 2048, 8192, 32, 8, 128256, 1024, 128),  # Llama 3.2
}
_MODES = {"bf16": None, "int8": "int8", "int4": "int4"}
_STOCK = "stock bf16"
_RANK = 16
_MOST_ERROR = 3  # as a multiple of stock bf16's own


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", choices=_SHAPES, help="the model (default: 135m on a CPU, and otherwise 1b)"
    )
    parser.add_argument("--only", choices=_MODES, help="measure opdeck's model in this type alone")


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    device = torch.device(get_accelerator().current_device_name())
    name = options.shape or ("tiny" if options.quick else "135m" if device.type == "cpu" else "1b")
    shape = _SHAPES[name]
    stock = _random_model(shape, device, torch.bfloat16)
    ids = torch.randint(shape.vocabulary, (1, shape.prompt)).to(device)
    ours = {}
    for label in [options.only] if options.only else _MODES:
        model = ours[f"opdeck {label}"] = inject_model(copy.deepcopy(stock), quantize=_MODES[label])
        _check_values(f"opdeck {label}", model, ids, shape)
    models = {**ours, _STOCK: stock}

    def answering(tokens: int) -> dict[str, float]:
        calls = {key: partial(_generate, model, ids, tokens) for key, model in models.items()}
        return {key: seconds / tokens for key, seconds in race(calls, options.seconds).items()}

    times = {f"a token of {shape.new_tokens}, with the prompt's share": answering(shape.new_tokens)}
    figures = {"kernel": kernel_of("linear"), "path": execution_path(model) or ""}
    times[f"a prompt of {shape.prompt}"] = answering(1)
    steps = {key: _training_step(model, ids) for key, model in models.items()}
    times[f"a LoRA step on {shape.prompt} tokens"] = race(steps, options.seconds)
    for work, seconds in times.items():
        yield Case(f"{name}: {work}", seconds, figures=figures)
        figures = {}
        for key in ours:
            yield Goal(f"{key} against stock: {work}", seconds[_STOCK] / seconds[key], 1.0)


def _random_model(shape: _Shape, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    transformers = quiet_transformers()
    config = transformers.LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=True,
        eos_token_id=None,  # so that every answer is as long
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.eval().requires_grad_(False)


def _generate(model: PreTrainedModel, ids: Tensor, tokens: int, **options: bool) -> Any:
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **options)


def _check_values(label: str, model: PreTrainedModel, ids: Tensor, shape: _Shape) -> None:
    """Holds it to the stock code in fp32 on the same weights, about as closely as bf16 comes."""
    answer = _generate(
        model, ids, shape.new_tokens, return_dict_in_generate=True, output_logits=True
    )
    logits, text = torch.cat(answer.logits), answer.sequences[:, :-1]
    found = (logits[:1], logits[1:], _gradients(model, ids))
    weights = dequantize_model(copy.deepcopy(model)).state_dict()

    def stock_results(dtype: torch.dtype) -> tuple[Tensor, ...]:
        reference = _random_model(shape, ids.device, dtype)
        reference.load_state_dict(weights)
        scores = reference(text, logits_to_keep=shape.new_tokens).logits[0]
        return scores[:1], scores[1:], _gradients(reference, ids)

    exact, rounded = stock_results(torch.float32), stock_results(torch.bfloat16)
    works = ("the prompt's logits", "decoding's logits", "the adapters' gradients")
    for work, actual, usual, expected in zip(works, found, rounded, exact, strict=True):
        error, allowed = (
            float((each.float() - expected).norm() / expected.norm()) for each in (actual, usual)
        )
        if not error <= _MOST_ERROR * allowed:
            raise RuntimeError(
                f"{label}: {work} are off by {error:.2g} of their norm, and stock bf16's by "
                f"{allowed:.2g}"
            )


class _Adapters(nn.Module):
    """LoRA on every projection, by hooks, since a GPU's machine may lack peft."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.factors = nn.ParameterList()
        self.hooks = []
        generator = torch.Generator().manual_seed(0)
        for name, layer in model.named_modules():
            if name.endswith("_proj"):
                rows, width = layer.weight.shape
                for size in ((_RANK, width), (rows, _RANK)):
                    values = (torch.randn(size, generator=generator) / 64).bfloat16()
                    self.factors.append(values.to(model.device, model.dtype))
                hook = partial(_add_adapter, self.factors[-2], self.factors[-1])
                self.hooks.append(layer.register_forward_hook(hook))


def _add_adapter(down: Tensor, up: Tensor, _: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
    return y + F.linear(F.linear(args[0], down), up)


def _backward(model: PreTrainedModel, ids: Tensor) -> None:
    model(ids, labels=ids, use_cache=False).loss.backward()


def _gradients(model: PreTrainedModel, ids: Tensor) -> Tensor:
    adapters = _Adapters(model)
    _backward(model, ids)
    for hook in adapters.hooks:
        hook.remove()
    return torch.cat([factor.grad.flatten() for factor in adapters.factors])


def _training_step(model: PreTrainedModel, ids: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(_Adapters(model).parameters(), lr=1e-5)

    def step() -> None:
        _backward(model, ids)
        optimizer.step()
        optimizer.zero_grad()

    return step
