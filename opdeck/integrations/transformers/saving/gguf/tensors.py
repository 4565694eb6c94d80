"""A model's parameters as a GGUF file's tensors."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.integrations.transformers.sources.gguf.tensors import _stored_names

from .decoder import Decoder


class Stored(NamedTuple):
    shape: tuple[int, ...]
    values: Callable[[], Tensor]
    row_order: Tensor | None = None


def stored_tensors(decoder: Decoder) -> dict[str, Stored]:
    config = decoder.config
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    out = {}
    for parameter, names in _stored_names(decoder, decoder.parameters, config.num_hidden_layers).items():
        tensor = decoder.parameters[parameter].detach()
        for at, name in enumerate(names):
            shape, order = list(tensor.shape), None
            values = lambda tensor=tensor: tensor
            if names[1:]:
                shape[1] //= 2
                values = partial(tensor.narrow, 1, at * shape[1], shape[1])
            if decoder.architecture.adds_one_to_norms and name.endswith("norm.weight"):
                values = lambda tensor=tensor: tensor.float() + 1
            if decoder.architecture.interleaves_rotary and (".attn_q." in name or ".attn_k." in name):
                order = torch.arange(shape[0]).view(-1, 2, size // 2).mT.flatten()
            out[name] = Stored(tuple(shape), values, order)
    return out
