"""Turns the arguments of a step in transformers into the fixed input tensors of a graph.

*Memory* here is an encoder's output, as in `torch.nn.Transformer`.
"""

import copy
import inspect
import weakref
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from opdeck.graphs.capture import CaptureError, persistent_tensors, snapshot_of
from opdeck.graphs.position.padded_dims import PaddedDim, PaddedDims
from opdeck.graphs.position.tracer import PositionTracer
from opdeck.inject.decode.decoder import Decoder, PaddingCost

from .kv_cache import (
    KVCache,
    Loan,
    cache_obstacle,
    dry_run_copy,
    keeps_each_token,
    layout,
    split_cache,
)

_CONSTANTS = (type(None), bool, int, float, str)
_MEMORY_BUCKET = 64
# transformers' own loop adds one to these at each step, and leaves a step's other tensors alone.
_POSITIONS = ("position_ids", "decoder_position_ids", "cache_position")
# Their last dimension counts the step's tokens.
_BY_TOKEN = (*_POSITIONS, "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
# transformers' own preallocated caches go through these too.
_TRUSTED = (
    *("transformers.cache_utils", "transformers.masking_utils"),
    "transformers.integrations.sdpa_attention",
)


class StepRequest:
    """The arguments of a step, sorted by what a graph does with them. It is a `DecodeRequest`."""

    def __init__(
        self,
        model: PreTrainedModel,
        inputs: dict[str, Any],
        cache: object,
        length: int,
        *,
        most_tokens: int,
        is_cache_shared: bool,
        are_outputs_read: bool,
    ) -> None:
        self.cache, self.most_tokens = cache, most_tokens
        self.cache_name = next(name for name, value in inputs.items() if value is cache)
        self._is_cache_shared, self.are_outputs_read = is_cache_shared, are_outputs_read
        is_encoder_decoder = model.config.is_encoder_decoder
        self.prefix = "decoder_" if is_encoder_decoder else ""
        self.masks_memory = is_encoder_decoder and _masks_memory(model)
        takes_mask = _takes(model, f"{self.prefix}attention_mask")
        self._needs_mask = takes_mask and keeps_each_token(cache)  # even if it hides nothing
        # That kind of attention adds its mask to the scores.
        config = getattr(
            model.get_decoder() if is_encoder_decoder else model, "config", model.config
        )
        self.adds_masks = config._attn_implementation == "eager"
        self._sort(inputs, length)
        self.padding_cost = (
            _padding_cost(cache) if self.has_mask or keeps_each_token(cache) else PaddingCost.NONE
        )
        self.key: Hashable = (self._form, layout(cache), most_tokens, are_outputs_read)

    def _sort(self, inputs: dict[str, Any], length: int) -> None:
        self._inputs, self.length = inputs, length
        rest = {name: value for name, value in inputs.items() if value is not None}
        del rest[self.cache_name]
        self.tokens: Tensor = rest.pop(f"{self.prefix}input_ids", None)
        self.mask: Tensor | None = rest.pop(f"{self.prefix}attention_mask", None)
        self.has_mask = self._needs_mask or self.mask is not None
        self.memory: Tensor | None = None
        if split_cache(self.cache)[1] is not None and "encoder_outputs" in rest:
            self.memory = rest.pop("encoder_outputs")[0]
        self.memory_size = 0 if self.memory is None else self.memory.shape[1]
        self.memory_mask: Tensor | None = None
        if self.masks_memory and self.memory is not None:  # one graph serves many lengths
            self.memory_mask = rest.pop("attention_mask", None)
            self.memory_size += _MEMORY_BUCKET - self.memory_size % _MEMORY_BUCKET
        self.tensors: dict[str, Tensor] = {n: v for n, v in rest.items() if isinstance(v, Tensor)}
        self.constants = {n: v for n, v in inputs.items() if v is None}
        self.constants |= {n: v for n, v in rest.items() if n not in self.tensors}

    @property
    def _form(self) -> Hashable:
        """All that a graph builds in, apart from the cache and the number of tokens."""
        shapes = [
            (name, tensor.dtype, tensor.shape[:-1] if name in _BY_TOKEN else tensor.shape)
            for name, tensor in self.tensors.items()
        ]
        constants = [
            (name, value)
            for name, value in self.constants.items()
            if value is not None and (name != "logits_to_keep" or self.most_tokens == 1)
        ]
        batch = None if self.tokens is None else len(self.tokens)
        return (batch, self.has_mask, self.memory_size, tuple(shapes), tuple(constants))

    def obstacle(self, count: int) -> str | None:
        if self.tokens is None or self.tokens.shape[1:] != (count,):
            return "a step takes more than its new tokens"
        batch = len(self.tokens)
        masks = [(self.mask, self.length + count)]
        if self.memory is not None:
            masks.append((self.memory_mask, self.memory.shape[1]))
        for mask, size in masks:
            if mask is not None and getattr(mask, "shape", None) != (batch, size):
                return "its mask has an unusual shape"
        for name, tensor in self.tensors.items():
            if name in _BY_TOKEN and tensor.shape[-1:] != (count,):
                return f"its {name} have an unusual shape"
        odd = [name for name, value in self.constants.items() if not isinstance(value, _CONSTANTS)]
        return f"each step takes {odd[0]}" if odd else None

    def followed_by(self, inputs: dict[str, Any], length: int, count: int) -> "StepRequest | None":
        """The request for a later step, if the same decoder can serve it."""
        if inputs.get(self.cache_name) is not self.cache:
            return None
        later = copy.copy(self)
        later._sort(inputs, length)
        is_alike = later.obstacle(count) is None and later._form == self._form
        return later if is_alike and later.memory is self.memory else None

    def new_decoder(self, capacity: int) -> Decoder:
        return _Decoder(self, capacity)

    def peek(self, model: nn.Module) -> Tensor:
        tensors = {n: v.clone() for n, v in self._inputs.items() if isinstance(v, Tensor)}
        inputs = self._inputs | tensors | {self.cache_name: dry_run_copy(self.cache)}
        return model(**inputs, return_dict=True).logits[:, -self.tokens.shape[1] :]

    def lend_cache(self, recall: Callable[[], None]) -> Callable[[], None] | None:
        return Loan(self.cache, recall).end if self._is_cache_shared else None


@cache
def parameters_of(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _takes(module: nn.Module, name: str) -> bool:
    """Whether its `forward` has that parameter, or that of a base class, which it may call."""
    forwards = (vars(base)["forward"] for base in type(module).__mro__ if "forward" in vars(base))
    return any(name in parameters_of(forward) for forward in forwards)


def _padding_cost(cache: object) -> PaddingCost:
    """Latent attention caches one head of two sizes, and expands every slot at each step."""
    for layer in getattr(split_cache(cache)[0], "layers", ()):
        keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
        if keys is None or values is None:
            continue
        if keys.shape[1:2] == (1,) and keys.shape != values.shape:
            return PaddingCost.TIME
    return PaddingCost.MEMORY


def _masks_memory(model: PreTrainedModel) -> bool:
    """Whether its cross-attention takes the input's mask as it is. An audio model resizes it."""
    takes_mask = _takes(model.get_decoder(), "encoder_attention_mask")
    return takes_mask and model.main_input_name == "input_ids"


class _Decoder(Decoder[StepRequest]):
    def __init__(self, request: StepRequest, capacity: int) -> None:
        super().__init__(request, capacity)
        batch, device = len(request.tokens), request.tokens.device
        self._cache_name, self._tokens_name = request.cache_name, f"{request.prefix}input_ids"
        self._are_outputs_read = request.are_outputs_read
        self._has_recurrent_state = cache_obstacle(request.cache, 2) is not None
        self._by_count: dict[int, dict[str, Any]] = {}  # the inputs for each number of tokens
        self._shared: dict[str, Any] = {}
        with persistent_tensors():
            size, self._memory_mask = request.memory_size, None
            self._cache = KVCache(request.cache, capacity, device, request.most_tokens, size)
            columns = self._cache.mask_size if request.has_mask else 1
            self._mask = torch.ones(batch, columns, dtype=torch.bool, device=device)
            if request.has_mask:
                self._shared[f"{request.prefix}attention_mask"] = self._mask
            if (memory := request.memory) is not None:
                # Its keys and values are in the cache, so only its shape is read.
                memory = memory.new_zeros(()).expand(batch, size, memory.shape[2])
                self._shared["encoder_outputs"] = BaseModelOutput(memory)
                if request.masks_memory:  # transformers would read a 2D mask on the host
                    dtype = memory.dtype if request.adds_masks else torch.bool
                    self._memory_mask = self._mask.new_empty(batch, 1, 1, size, dtype=dtype)
                    self._shared["attention_mask"] = self._memory_mask

    @property
    def nbytes(self) -> int:
        return self._cache.nbytes

    def feed(self, request: StepRequest) -> None:
        count, self.length = request.tokens.shape[1], request.length
        tensors = request.tensors | {self._tokens_name: request.tokens}
        with persistent_tensors():
            if count not in self._by_count:
                own = {name: tensor.new_empty(tensor.shape) for name, tensor in tensors.items()}
                own[self._tokens_name] = own[self._tokens_name].long()
                self._by_count[count] = request.constants | own
            for name, tensor in tensors.items():
                self._by_count[count][name].copy_(tensor)
            self._cache.length.fill_(request.length)
            self._mask.fill_(True)
            if request.mask is not None:
                self._mask[:, : request.length + count] = request.mask
            if self._memory_mask is not None:
                self._feed_memory_mask(self._memory_mask[:, 0, 0], request)

    def _feed_memory_mask(self, mask: Tensor, request: StepRequest) -> None:
        assert request.memory is not None
        self._memory_length = request.memory.shape[1]
        is_seen = torch.zeros_like(mask, dtype=torch.bool)
        given = request.memory_mask
        is_seen[:, : self._memory_length] = True if given is None else given
        if request.adds_masks:
            mask.fill_(torch.finfo(mask.dtype).min).masked_fill_(is_seen, 0)
        else:
            mask.copy_(is_seen)

    def feed_token(self, tokens: Tensor) -> None:
        self._by_count[1][self._tokens_name].copy_(tokens)

    def load(self, request: StepRequest) -> None:
        with persistent_tensors():
            self._cache.fill(request.cache, request.length)

    def give_back(self, request: StepRequest) -> None:
        self._cache.give_back(request.cache, self.length)

    def reorder(self, rows: Tensor, start: int) -> None:
        self._cache.reorder(rows, self.length, start)

    def drop_last(self, count: int) -> None:
        self._cache.crop(self.length - count)
        self.length -= count

    def checkpoint(self) -> Callable[[], None]:
        length = self.length
        restore = self._cache.snapshot() if self._has_recurrent_state else None

        def take_back() -> None:
            self.length = length
            if restore is not None:
                restore()

        return take_back

    def _make_room(self, count: int) -> None:
        self._cache.make_room(self.length, count)

    def _positions(self, count: int) -> list[Tensor]:
        inputs = self._by_count[count]
        return [inputs[name] for name in _POSITIONS if inputs.get(name) is not None]

    def _snapshot(self, count: int) -> Callable[[], None]:
        restore_cache = self._cache.snapshot()
        restore_positions = snapshot_of(self._positions(count))

        def undo() -> None:
            restore_cache()
            restore_positions()

        return undo

    def new_tracer(self, count: int) -> PositionTracer:
        decoder = weakref.proxy(self)  # its graphs keep the conditions, which ask it

        def tokens(window: int | None, new: int) -> int:
            return new + (decoder.length if window is None else min(decoder.length, window - 1))

        padded_tensors = [
            (self._mask, 1, PaddedDim(self._mask.shape[1], partial(tokens, None, count)))
        ]
        for tensor, window in self._cache.by_token():
            filled, before = partial(tokens, window, count), partial(tokens, window, 0)
            padded = PaddedDim(tensor.shape[-2], filled, window is None, before)
            padded_tensors.append((tensor, tensor.dim() - 2, padded))
        if self._memory_mask is not None:
            padded = PaddedDim(self._memory_mask.shape[3], lambda: decoder._memory_length)
            padded_tensors += [
                (self._memory_mask, 3, padded),
                (self._shared["encoder_outputs"][0], 1, padded),
            ]
            padded_tensors += [
                (tensor, tensor.dim() - 2, padded) for tensor in self._cache.memory()
            ]
        return PositionTracer(
            PaddedDims(padded_tensors, self._mask), _TRUSTED, partial(tokens, None, 0)
        )

    def _forward(self, model: nn.Module, count: int) -> Tensor:
        with self._cache.step(count) as cache:
            inputs = self._by_count[count] | self._shared | {self._cache_name: cache}
            versions = [(n, v, v._version) for n, v in inputs.items() if isinstance(v, Tensor)]
            outputs = model(**inputs, return_dict=True)
        for name, tensor, version in versions:
            if tensor._version != version:  # the next step would start from that
                raise CaptureError(f"each step changes its {name} in place")
        others = {name for name, value in outputs.items() if value is not cache}
        if len(others) == len(outputs):
            raise CaptureError("each step makes a new cache")
        if self._are_outputs_read and (others := others - {"logits", "encoder_last_hidden_state"}):
            raise CaptureError(f"it may carry its {min(others)} from step to step")
        for tensor in self._positions(count):
            tensor.add_(count)
        return outputs.logits[:, -count:]
