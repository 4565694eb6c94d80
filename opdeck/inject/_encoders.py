"""Quantized encoders: fused layers that skip padding, and a graph for the whole of a short pass."""

import contextlib
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from opdeck.nn import QuantizedLinear
from opdeck.ops.activation import gelu
from opdeck.ops.norm import add_layer_norm
from opdeck.runtime import foreign_hooks, is_plain_inference, run_pass

from ._attention import attend, implementation_of
from ._families import ENCODERS, family_of
from ._fusion import Fusion, in_pieces
from ._fusion_check import computes_the_same
from ._graphed import GraphedMethod, install
from ._surgery import is_unpatched

# Past so many tokens, Python's share of a pass is too small to spend memory on.
_MOST_IN_A_GRAPH = 256
_LEAST_SKIPPED, _LEAST_SKIPPED_SHARE = 16, 1 / 8
_GRAPH_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "pixel_values"}
_may_skip = ContextVar("may_skip", default=True)


@contextlib.contextmanager
def computing_padding() -> Iterator[None]:
    token = _may_skip.set(False)
    try:
        yield
    finally:
        _may_skip.reset(token)


def speed_up_encoders(model: nn.Module) -> None:
    verdicts: dict[Any, bool] = {}
    for module in filter(is_unpatched, model.modules()):
        family, name = family_of(module), type(module).__name__
        if family in ENCODERS and any(isinstance(m, QuantizedLinear) for m in module.modules()):
            if name.endswith("Layer") and computes_the_same(_EncoderLayer, module, verdicts):
                vars(module)["forward"] = _EncoderLayer(module)
            elif name.endswith("Model") and getattr(module, "base_model", None) is module:
                install(module, Encode)


class _Unpadded(NamedTuple):
    """A batch's real tokens, and each sequence's first pad, which stands for all its others.

    Zeros would not do: they could win an argmax over positions, as in question answering.
    """

    rows: Tensor  # their places in the flat batch
    sources: Tensor  # for each place, which of them it takes its values from
    mask: Tensor

    @classmethod
    def of(cls, is_real: Tensor) -> "_Unpadded":
        first_pad = is_real.byte().argmin(1, keepdim=True)
        is_kept = is_real.scatter(1, first_pad, True)
        numbers = is_kept.flatten().cumsum(0).view_as(is_kept) - 1
        sources = numbers.where(is_kept, numbers.gather(1, first_pad))
        mask = is_real[:, None, None, :] & is_kept[:, None, :, None]
        return cls(is_kept.flatten().nonzero()[:, 0], sources.flatten(), mask)

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.rows)

    def unpack(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sources).unflatten(0, (len(self.mask), -1))


class _EncoderLayer(Fusion):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.kinds = [type(child) for child in module.modules()]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "kinds": self.kinds}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.kinds = state.get("kinds", [])

    def fused(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *by_position: Any,
        opdeck_unpadded: _Unpadded | None = None,
        **kwargs: Any,
    ) -> Tensor | None:
        layer, x, unpadded = self.module, hidden_states, opdeck_unpadded
        block, part = ENCODERS[family_of(layer)], layer.get_submodule
        kwargs.pop("position_ids", None)
        if not (all(map(_is_off, (*by_position, *kwargs.values()))) and self._is_as_checked()):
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

    def _is_as_checked(self) -> bool:
        layer, *children = self.module.modules()
        return [type(layer), *map(type, children)] == self.kinds and not any(
            child.training
            or child._forward_pre_hooks
            or foreign_hooks(child)
            or not is_unpatched(child)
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if not is_plain_inference():
            return type(model).forward(model, *args, **kwargs)
        forward, names = partial(type(model).forward, model), _positional_names(type(model).forward)
        self.graphs.path = "the model's own pass, for these arguments"
        if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
            return forward(*args, **kwargs)
        inputs = dict(zip(names, args, strict=False)) | kwargs
        ids, mask, config = inputs.get("input_ids"), inputs.get("attention_mask"), model.config
        first: Any = inputs.get("pixel_values", ids)
        if (
            not (_is_on_cpu(first) and (mask is None or _is_on_cpu(mask)))
            or not (
                mask is None or (ids is not None and ids.dim() == 2 and mask.shape == ids.shape)
            )
            or getattr(config, "is_decoder", False)
            or config._attn_implementation != "sdpa"
        ):
            return forward(**inputs)
        if mask is not None and (unpadded := _skipping(ids, mask.bool(), config.pad_token_id)):
            self.graphs.path = "fused layers that skip the padding"
            return forward(**inputs, opdeck_unpadded=unpadded)
        tokens = len(first) * model.embeddings.position_embeddings.shape[1] if ids is None else 0
        is_usual = not config.output_hidden_states and all(
            _is_off(value) or name == "return_dict" or (name in _GRAPH_INPUTS and _is_on_cpu(value))
            for name, value in inputs.items()
        )
        if not is_usual or not 0 < (tokens or first.numel()) <= _MOST_IN_A_GRAPH:
            return forward(**inputs)
        if mask is not None:  # transformers would read this one's values
            inputs["attention_mask"] = mask.bool()[:, None, None, :]
        return run_pass(self.graphs, model, forward, inputs)


def _skipping(ids: Any, is_real: Tensor, pad: int | None) -> _Unpadded | None:
    skipped = is_real.numel() - int(is_real.sum()) - len(is_real)
    if skipped < max(_LEAST_SKIPPED, _LEAST_SKIPPED_SHARE * is_real.numel()) or pad is None:
        return None
    # A masked token that is no pad is there for its output, as in ColBERT's queries.
    return _Unpadded.of(is_real) if _may_skip.get() and (is_real | (ids == pad)).all() else None
