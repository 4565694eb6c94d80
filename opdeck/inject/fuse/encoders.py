"""Quantized encoders: fused layers, and a graph for the whole of a short pass."""

import inspect
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from opdeck.graphs.forward_pass import run_pass
from opdeck.graphs.guards.trace import is_library_function
from opdeck.graphs.obstacles import foreign_hooks, is_plain_inference
from opdeck.inject.families.registry import encoder_layer_of
from opdeck.inject.rollback import is_unpatched
from opdeck.nn import QuantizedLinear
from opdeck.ops.activation import gelu
from opdeck.ops.norm import add_layer_norm

from .attention import attend, implementation_of
from .decoder_blocks import Fusion, in_pieces
from .graphed_methods import GraphedMethod, install
from .padding import Classify, PaddingCheck, Unpadded, serve_sentence_transformers, skipping
from .verification import Verdicts

# Past so many tokens, Python's share of a pass is too small to spend memory on.
_MOST_IN_A_GRAPH = 256
_GRAPH_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "pixel_values"}
_CLASSIFIERS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")


def speed_up_encoders(model: nn.Module) -> None:
    verdicts = Verdicts()
    for module in filter(is_unpatched, model.modules()):
        family, name = encoder_layer_of(module), type(module).__name__
        if family and any(isinstance(m, QuantizedLinear) for m in module.modules()):
            if name.endswith("Layer") and verdicts.of(_EncoderLayer, module).passed:
                vars(module)["forward"] = _EncoderLayer(module, verdicts)
            elif name.endswith("Model") and getattr(module, "base_model", None) is module:
                install(module, Encode)
            elif name.endswith(_CLASSIFIERS):
                vars(module)["forward"] = Classify(module)


class _EncoderLayer(Fusion):
    def fused(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *by_position: Any,
        opdeck_unpadded: Unpadded | None = None,
        **kwargs: Any,
    ) -> Tensor | None:
        layer, x, unpadded = self.module, hidden_states, opdeck_unpadded
        block, part = encoder_layer_of(layer), layer.get_submodule
        kwargs.pop("position_ids", None)
        if not (
            all(map(_is_off, (*by_position, *kwargs.values()))) and self._can_bypass_children()
        ):
            return None
        attention, activation = part(block.attention), part(block.activation)
        if attention.is_causal or implementation_of(attention.config) != "sdpa":
            return None
        first, second = map(part, block.norms)
        x = unpadded.pack(x) if unpadded else x
        layers = tuple(map(attention.get_submodule, block.projections))
        if (qkv := self.project(first(x) if block.norms_first else x, layers)) is None:
            return None
        qkv, mask = (unpadded.unpack(qkv), unpadded.mask) if unpadded else (qkv, attention_mask)
        heads = qkv.unflatten(2, (3, -1, getattr(attention, block.head_size)))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = attend(query, key, value, mask, attention.scaling, False)
        y = part(block.output)(unpadded.pack(attended) if unpadded else attended)
        normed, x = _add_and_normalize(y, x, second if block.norms_first else first)
        is_gelu = vars(activation).get("act") is nn.functional.gelu and y.is_cpu
        up, activate, down = part(block.up), gelu if is_gelu else activation, part(block.down)
        y = in_pieces(lambda rows: down(activate(up(rows))), normed)
        y = y.add_(x) if block.norms_first else _add_and_normalize(y, normed, second)[0]
        return unpadded.unpack(y) if unpadded else y

    def _can_bypass_children(self) -> bool:
        _, *children = self.module.modules()
        return all(
            is_library_function(type(child).forward)
            and is_unpatched(child)
            and not (child.training or child._forward_pre_hooks or foreign_hooks(child))
            for child in children
        )


def _add_and_normalize(x: Tensor, residual: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    return add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps)


def _is_off(value: object) -> bool:
    return value is None or value is False


def _is_on_cpu(value: object) -> bool:
    return type(value) is Tensor and value.is_cpu


@cache
def _positional_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:4]


class Encode(GraphedMethod):
    name = "forward"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._padding_check = PaddingCheck()
        serve_sentence_transformers()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if not is_plain_inference():
            return type(model).forward(model, *args, **kwargs)
        own_pass = partial(type(model).forward, model, *args, **kwargs)
        if (inputs := _usual_inputs(model, args, kwargs)) is None:
            self.graphs.path = "the model's own pass, for these arguments"
            return own_pass()
        if (mask := inputs.get("attention_mask")) is not None:
            is_real = mask.bool()
            if unpadded := skipping(model, self._padding_check, is_real):
                self.graphs.path = "fused layers that skip the padding"
                return own_pass(opdeck_unpadded=unpadded)
            # transformers would read the values of a mask with two dimensions.
            inputs["attention_mask"] = is_real[:, None, None, :]
        if (ids := inputs.get("input_ids")) is not None:
            tokens = ids.numel()
        else:
            tokens = len(inputs["pixel_values"]) * model.embeddings.position_embeddings.shape[1]
        if not 0 < tokens <= _MOST_IN_A_GRAPH:
            self.graphs.path = "the model's own pass, for so many tokens"
            return own_pass()
        return run_pass(self.graphs, model, own_pass, inputs)


def _usual_inputs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments by name, if they ask for no more than the last layer's output on the CPU."""
    names, config = _positional_names(type(model).forward), model.config
    if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
        return None
    inputs = dict(zip(names, args, strict=False)) | kwargs
    for name, value in inputs.items():
        is_input = name in _GRAPH_INPUTS and _is_on_cpu(value)
        if not (is_input or _is_off(value) or (name == "return_dict" and value is True)):
            return None
    ids: Any = inputs.get("input_ids")
    mask = inputs.get("attention_mask")
    if not _is_on_cpu(inputs.get(model.main_input_name)):
        return None
    if mask is not None and not (_is_on_cpu(mask) and _is_on_cpu(ids)):
        return None
    if mask is not None and (mask.dim() != 2 or mask.shape != ids.shape):
        return None
    gives_more = config.output_hidden_states or getattr(config, "is_decoder", False)
    return None if gives_more or config._attn_implementation != "sdpa" else inputs
