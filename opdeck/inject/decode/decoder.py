"""One decoding step as a graph, with the tensors that it reads."""

import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from opdeck.graphs.capture import capture, lasting_tensors

from .kv_cache import KVCache, halves, joined

_CONSTANTS = (type(None), bool, int, float, str)
_MEMORY_BUCKET = 64


class Request:
    """transformers' arguments for a step, sorted by what a graph does with them."""

    def __init__(self, inputs: dict[str, Any], cache_name: str, masks_memory: bool) -> None:
        inputs = {name: value for name, value in inputs.items() if value is not None}
        self.cache_name = cache_name
        self.cache, self.cross = halves(inputs.pop(cache_name))
        self.prefix = "" if self.cross is None else "decoder_"
        self.tokens = inputs.pop(f"{self.prefix}input_ids")
        self.mask = inputs.pop(f"{self.prefix}attention_mask", None)
        self.memory = inputs.pop("encoder_outputs", [None])[0]
        self.memory_mask = inputs.pop("attention_mask", None)
        self.masks_memory = masks_memory and self.memory is not None
        by_token = (f"{self.prefix}position_ids", "token_type_ids")
        self.by_token = {name: inputs.pop(name) for name in by_token if name in inputs}
        self.constants = inputs
        self.length: int = self.cache.get_seq_length()
        # Where the encoder's output can be masked, one graph serves many of its lengths.
        size = 0 if self.memory is None else self.memory.shape[1]
        self.memory_size = size + -size % _MEMORY_BUCKET if self.masks_memory else size
        self.key: Hashable = (
            *(len(self.tokens), self.cache.layers[0].keys.dtype, self.memory_size),
            *(tuple(self.by_token), tuple(sorted(self.constants.items()))),
        )

    @property
    def obstacle(self) -> str | None:
        shapes = [(t, (1,)) for t in self.by_token.values()] + [(self.mask, (self.length + 1,))]
        if self.masks_memory:
            shapes.append((self.memory_mask, self.memory.shape[1:2]))
        if any(tensor is not None and tensor.shape[1:] != shape for tensor, shape in shapes):
            return "a mask or the positions have an unusual shape"
        odd = [name for name, value in self.constants.items() if not isinstance(value, _CONSTANTS)]
        return f"each step takes {odd[0]}" if odd else None


class Decoder:
    def __init__(self, request: Request, capacity: int) -> None:
        self.key, self.capacity, self.length = request.key, capacity, 0
        batch, device = len(request.tokens), request.tokens.device

        def ones(*shape: int, dtype: torch.dtype = torch.bool) -> Tensor:
            return torch.ones(batch, *shape, dtype=dtype, device=device)

        with lasting_tensors():
            self._tokens, self._mask = ones(1, dtype=torch.long), ones(capacity)
            self._by_token = {name: ones(1, dtype=t.dtype) for name, t in request.by_token.items()}
            self._cache, self._cross = KVCache(request.cache, capacity, device), None
            self._inputs: dict[str, Any] = {
                **request.constants,
                **self._by_token,
                f"{request.prefix}input_ids": self._tokens,
                f"{request.prefix}attention_mask": self._mask,
            }
            if request.cross is not None:
                size, memory = request.memory_size, request.memory
                self._cross = KVCache(request.cross, size, device)
                # Its keys and values are in the cache, so only its shape is read.
                memory = memory.new_zeros(()).expand(batch, size, memory.shape[2])
                self._inputs["encoder_outputs"] = BaseModelOutput(memory)
                if request.masks_memory:
                    self._inputs["attention_mask"] = ones(1, 1, size)
        self._inputs[request.cache_name] = joined(self._cache, self._cross)

    @property
    def nbytes(self) -> int:
        return self._cache.nbytes + (0 if self._cross is None else self._cross.nbytes)

    def load(self, request: Request) -> None:
        """Takes the tokens out of the request's cache."""
        self.length = request.length
        with lasting_tensors():
            self._mask.fill_(True)
            if request.mask is not None:
                self._mask[:, : self.length + 1] = request.mask
            if self._cross is not None:
                self._cross.fill(request.cross, move=False)
            if request.masks_memory:
                mask, size = self._inputs["attention_mask"][:, 0, 0], request.memory.shape[1]
                mask[:, :size] = True if request.memory_mask is None else request.memory_mask
                mask[:, size:] = False
            self._cache.fill(request.cache, move=True)
            self._rewind(request)

    def _rewind(self, request: Request) -> None:
        self._cache.length.fill_(request.length)
        self._tokens.copy_(request.tokens)
        for name, tensor in self._by_token.items():
            tensor.copy_(request.by_token[name])

    def step_eagerly(self, model: nn.Module, request: Request) -> Tensor:
        """The request's logits from the code that `capture` records. The step is then undone."""
        with lasting_tensors():
            logits = self._forward(model)
            self._rewind(request)
        return logits

    def capture(self, model: nn.Module, request: Request) -> Tensor:
        """The request's logits from the new graph. `length` does not count that step yet."""
        # The model owns this, and a lazy device keeps the function.
        weak_model = cast(nn.Module, weakref.proxy(model))
        step = partial(Decoder._forward, weakref.proxy(self), weak_model)
        self._replay, self._logits = capture(step, self._tokens.device)
        self._rewind(request)  # a device's rehearsal has taken the step
        self._replay()
        return self._logits

    def _forward(self, model: nn.Module) -> Tensor:
        logits = model(**self._inputs, return_dict=True).logits[:, -1]
        self._cache.length.add_(1)
        for name, tensor in self._by_token.items():
            if name.endswith("position_ids"):
                tensor.add_(1)
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """The next logits, which the step after this one overwrites."""
        self._tokens.copy_(tokens)
        self._replay()
        self.length += 1
        return self._logits

    def give_back(self, cache: Any) -> None:
        self._cache.give_back(halves(cache)[0], self.length)
