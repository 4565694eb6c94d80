"""The size of a model's weights, however a library has quantized them."""

from collections.abc import Iterator

import torch
from torch import Tensor


def weight_bytes(model: torch.nn.Module) -> int:
    """The bytes of the state dict's tensors, with a tied one counted once."""
    return sum({t.data_ptr(): t.nbytes for t in _plain_tensors(model.state_dict())}.values())


def _plain_tensors(value: object) -> Iterator[Tensor]:
    """Looks inside the peers' packed parameters and tensor subclasses."""
    if isinstance(value, (dict, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _plain_tensors(item)
    elif hasattr(value, "__tensor_flatten__"):
        yield from _plain_tensors(
            tuple(getattr(value, name) for name in value.__tensor_flatten__()[0])
        )
    elif isinstance(value, Tensor):
        yield value
