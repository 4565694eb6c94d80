"""transformers' steps from token to token, as the model takes them and as a graph does."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import CacheLayerMixin
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from opdeck.graphs.capture import lasting_tensors
from opdeck.inject.decode.decoder import Decoder, Request
from opdeck.inject.families.family import Decoding
from opdeck.integrations.transformers.obstacles import graph_obstacle

from .kv_cache import KVCache, Loan, cache_obstacle, checkpoint, halves, layout, unchanging

_CONSTANTS = (type(None), bool, int, float, str)
_MEMORY_BUCKET = 64


class Steps:
    """`kwargs` are those of `generate` for the next step. They fall behind while a graph runs."""

    def __init__(
        self, model: PreTrainedModel, decoding: Decoding, kwargs: dict[str, Any], is_shared: bool
    ) -> None:
        self.model, self.decoding, self.kwargs = model, decoding, kwargs
        self.is_cache_shared = is_shared  # with the caller, who may look at it between two tokens
        self.cache_name = "cache" if "cache" in kwargs else "past_key_values"  # the second in 5.17
        self._idle_masks: dict[str, None] = {}  # they hide nothing, and so are left out
        self._padded_layers: list[CacheLayerMixin] = []

    @property
    def positions(self) -> float:
        config = self.model.config.get_text_config(decoder=True)
        return getattr(config, "max_position_embeddings", None) or math.inf

    def obstacle(self) -> str | None:
        return graph_obstacle(self.model)

    def prepare(self, ids: Tensor) -> None:
        prepare = self.model.prepare_inputs_for_generation
        self.inputs: dict[str, Any] = prepare(ids, next_sequence_length=1, **self.kwargs)

    def take(self) -> Tensor:
        for layer in self._padded_layers:  # with such a cache, transformers always makes the mask
            layer.is_compileable = True
        try:
            outputs = self.model(**self.inputs | self._idle_masks, return_dict=True)
        finally:
            for layer in self._padded_layers:
                del layer.is_compileable
        self.advance(outputs)
        return outputs.logits[:, -1]

    def advance(self, outputs: ModelOutput) -> None:
        # Kept for the steps that a graph takes: a callback may replace the method meanwhile.
        self._update_kwargs = partial(
            self.model._update_model_kwargs_for_generation,
            is_encoder_decoder=self.model.config.is_encoder_decoder,
        )
        self.kwargs = self._update_kwargs(outputs, self.kwargs)

    def skip(self, steps: int) -> None:
        for _ in range(steps):
            self.kwargs = self._update_kwargs({}, self.kwargs)

    def stop_waiting(self) -> bool:
        """transformers asks the device at each step whether a mask hides anything. We ask once."""
        own, cross = halves(self.inputs[self.cache_name])
        for name in ("attention_mask", "decoder_attention_mask"):
            if (mask := self.inputs.get(name)) is None:
                continue
            if mask.dim() == 2 and mask.all():
                self._idle_masks[name] = None
            elif cross is None:
                self._padded_layers = own.layers
            else:
                return False
        return True

    def checkpoint(self) -> Callable[[], None]:
        return checkpoint(self.kwargs[self.cache_name])

    def request(self, length: int, max_length: float) -> Request | str:
        config, decoding = self.model.config.get_text_config(decoder=True), self.decoding
        restart = getattr(config, decoding.restarts_past or "", None)
        if restart and length <= restart + 1 < max_length:
            return f"the model starts its cache anew after {restart} tokens"
        if config._attn_implementation not in (decoding.attention, "sdpa"):
            return f"its attention is {config._attn_implementation!r}"
        if reason := cache_obstacle(self.inputs.get(self.cache_name)):
            return reason
        request = _Request(self)
        return request.obstacle or request


class _Request:
    """The arguments of a step, sorted by what a graph does with them."""

    def __init__(self, steps: Steps) -> None:
        self._inputs, self._is_cache_shared = steps.inputs, steps.is_cache_shared
        inputs = {name: value for name, value in steps.inputs.items() if value is not None}
        self.cache_name = steps.cache_name
        self.cache = inputs.pop(self.cache_name)
        self.cross = halves(self.cache)[1]
        self.prefix = "" if self.cross is None else "decoder_"
        self.tokens: Tensor = inputs.pop(f"{self.prefix}input_ids")
        self.mask: Tensor | None = inputs.pop(f"{self.prefix}attention_mask", None)
        self.memory = inputs.pop("encoder_outputs", [None])[0]
        self.memory_mask: Tensor | None = inputs.pop("attention_mask", None)
        self.masks_memory = steps.decoding.masks_memory and self.memory is not None
        by_token = (f"{self.prefix}position_ids", "token_type_ids")
        self.by_token: dict[str, Tensor] = {n: inputs.pop(n) for n in by_token if n in inputs}
        self.constants = inputs
        self.length: int = self.cache.get_seq_length()
        # Where the encoder's output can be masked, one graph serves many of its lengths.
        size = 0 if self.memory is None else self.memory.shape[1]
        self.memory_size = size + -size % _MEMORY_BUCKET if self.masks_memory else size
        self.key: Hashable = (
            *(len(self.tokens), layout(self.cache), self.memory_size),
            *(tuple(self.by_token), tuple(sorted(self.constants.items()))),
        )

    @property
    def obstacle(self) -> str | None:
        shapes = [(self.mask, (self.length + 1,)), *((t, (1,)) for t in self.by_token.values())]
        if self.masks_memory:
            shapes.append((self.memory_mask, self.memory.shape[1:2]))
        if any(tensor is not None and tensor.shape[1:] != shape for tensor, shape in shapes):
            return "a mask or the positions have an unusual shape"
        odd = [name for name, value in self.constants.items() if not isinstance(value, _CONSTANTS)]
        return f"each step takes {odd[0]}" if odd else None

    def new_decoder(self, capacity: int) -> Decoder:
        return _Decoder(self, capacity)

    def peek(self, model: nn.Module) -> Tensor:
        cache = unchanging(self._inputs[self.cache_name])
        return model(**self._inputs | {self.cache_name: cache}, return_dict=True).logits[:, -1]

    def lend_cache(self, recall: Callable[[], None]) -> Callable[[], None] | None:
        return Loan(self._inputs[self.cache_name], recall).end if self._is_cache_shared else None


class _Decoder(Decoder[_Request]):
    def __init__(self, request: _Request, capacity: int) -> None:
        super().__init__(request, capacity)
        batch, device = len(request.tokens), request.tokens.device

        def ones(*shape: int, dtype: torch.dtype = torch.bool) -> Tensor:
            return torch.ones(batch, *shape, dtype=dtype, device=device)

        with lasting_tensors():
            self._mask = ones(capacity)
            self._by_token = {name: ones(1, dtype=t.dtype) for name, t in request.by_token.items()}
            self._cache = KVCache(request.cache, capacity, device, memory_size=request.memory_size)
            self._inputs = {
                **request.constants,
                **self._by_token,
                f"{request.prefix}input_ids": self._tokens,
                f"{request.prefix}attention_mask": self._mask,
            }
            if request.cross is not None:
                size, memory = request.memory_size, request.memory
                # Its keys and values are in the cache, so only its shape is read.
                memory = memory.new_zeros(()).expand(batch, size, memory.shape[2])
                self._inputs["encoder_outputs"] = BaseModelOutput(memory)
                if request.masks_memory:
                    self._inputs["attention_mask"] = ones(1, 1, size)
        self._cache_name = request.cache_name

    @property
    def nbytes(self) -> int:
        return self._cache.nbytes

    def step(self, tokens: Tensor) -> Tensor:
        self._cache.make_room(self.length, 1)
        return super().step(tokens)

    def give_back(self, request: _Request) -> None:
        self._cache.give_back(request.cache, self.length)

    def _load(self, request: _Request) -> None:
        self._mask.fill_(True)
        if request.mask is not None:
            self._mask[:, : self.length + 1] = request.mask
        if request.masks_memory:
            mask, size = self._inputs["attention_mask"][:, 0, 0], request.memory.shape[1]
            mask[:, :size] = True if request.memory_mask is None else request.memory_mask
            mask[:, size:] = False
        self._cache.fill(request.cache, self.length)

    def _rewind(self, request: _Request) -> None:
        self._cache.length.fill_(request.length)
        self._tokens.copy_(request.tokens)
        for name, tensor in self._by_token.items():
            tensor.copy_(request.by_token[name])

    def _forward(self, model: nn.Module) -> Tensor:
        with self._cache.step(1) as cache:
            logits = model(**self._inputs, **{self._cache_name: cache}, return_dict=True).logits
        for name, tensor in self._by_token.items():
            if name.endswith("position_ids"):
                tensor.add_(1)
        return logits[:, -1]
