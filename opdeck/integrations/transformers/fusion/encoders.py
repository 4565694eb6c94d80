"""The `forward` of a quantized encoder, and of a classifier around one."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

from torch import Tensor, nn
from transformers import PreTrainedModel

from opdeck.graphs.forward_pass import Inputs, PassGraph, run_pass
from opdeck.graphs.modes import is_plain_inference
from opdeck.inject.methods import FastPath, GraphedMethod
from opdeck.inject.padding import Consumer, PaddingCheck, consumed_by, unpadded_tokens
from opdeck.integrations.transformers.obstacles import graph_obstacle
from opdeck.nn.layers import is_quantized

# Beyond this many tokens, Python's overhead is too small a share of a forward pass to be worth a
# graph's memory. A narrow model does as little work on four times as many.
_MOST_IN_A_GRAPH, _MOST_IN_A_NARROW_GRAPH, _WIDEST_NARROW = 256, 1024, 384
_GRAPH_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "pixel_values"}


class Encode(GraphedMethod[PassGraph]):
    """Skips the padding if the output's consumer allows it, or runs a short input as one graph."""

    name = "forward"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, graph_obstacle)
        self._padding_check = PaddingCheck()

    def applies(self) -> bool:
        model = self.module
        is_base = getattr(model, "base_model", None) is model
        return is_base and any(map(is_quantized, model.modules()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if not is_plain_inference():
            return type(model).forward(model, *args, **kwargs)
        own_pass = partial(type(model).forward, model, *args, **kwargs)
        if (inputs := _usual_inputs(model, args, kwargs)) is None:
            self.graphs.path = "the model's own pass, for these arguments"
            return own_pass()
        if isinstance(mask := inputs.get("attention_mask"), Tensor):
            is_real = mask.bool()
            if unpadded := unpadded_tokens(
                model, self._padding_check, is_real, model.config.vocab_size
            ):
                self.graphs.path = "fused layers that skip the padding"
                return own_pass(opdeck_unpadded=unpadded)
            # transformers would read the values of a mask with two dimensions.
            inputs["attention_mask"] = is_real[:, None, None, :]
        is_narrow = model.config.hidden_size <= _WIDEST_NARROW
        most = _MOST_IN_A_NARROW_GRAPH if is_narrow else _MOST_IN_A_GRAPH
        if not 0 < _count_tokens(model, inputs) <= most:
            self.graphs.path = "the model's own pass, for so many tokens"
            return own_pass()
        return run_pass(self.graphs, model, own_pass, inputs)


def _usual_inputs(
    model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Inputs | None:
    """The arguments by name, if they ask for no more than the last layer's output on the CPU."""
    names, config = _positional_names(type(model).forward), model.config
    if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
        return None
    inputs = dict(zip(names, args, strict=False)) | kwargs
    for name, value in inputs.items():
        is_input = name in _GRAPH_INPUTS and _is_on_cpu(value)
        is_off = value is None or value is False
        if not (is_input or is_off or (name == "return_dict" and value is True)):
            return None
    if not _is_on_cpu(inputs.get(model.main_input_name)):
        return None
    if (mask := inputs.get("attention_mask")) is not None:
        if not (_is_on_cpu(mask) and _is_on_cpu(inputs.get("input_ids"))):
            return None
        if mask.dim() != 2 or mask.shape != inputs["input_ids"].shape:
            return None
    gives_more = config.output_hidden_states or getattr(config, "is_decoder", False)
    return None if gives_more or config._attn_implementation != "sdpa" else inputs


def _count_tokens(model: PreTrainedModel, inputs: Inputs) -> int:
    if isinstance(ids := inputs.get("input_ids"), Tensor):
        return ids.numel()
    images = cast(Tensor, inputs["pixel_values"])
    return len(images) * model.embeddings.position_embeddings.shape[1]


def _is_on_cpu(value: object) -> bool:
    return type(value) is Tensor and value.is_cpu


@cache
def _positional_names(forward: Callable[..., object]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:4]


class Classify(FastPath):
    """The `forward` of a model that gives one result for each sequence."""

    name = "forward"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._check = PaddingCheck()

    def applies(self) -> bool:
        return any(map(is_quantized, self.module.modules()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if not is_plain_inference():
            return type(model).forward(model, *args, **kwargs)
        with consumed_by(Consumer(model, model.base_model, _logits, self._check)):
            return type(model).forward(model, *args, **kwargs)


def _logits(model: PreTrainedModel, ids: Tensor, mask: Tensor) -> Tensor:
    if type(model).__name__.endswith("MultipleChoice"):
        ids, mask = ids[None], mask[None]
    return type(model).forward(model, input_ids=ids, attention_mask=mask, return_dict=True).logits
