"""Where a model's tensors are in memory, those inside wrappers included."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from opdeck._utils.devices import has_strided_memory

_PLAIN_TENSORS = (Tensor, nn.Parameter)


def parts_of(
    tensor: Tensor, owner: Tensor | None = None, name: str = ""
) -> Iterator[tuple[Tensor | None, str, Tensor]]:
    """It, and those inside a wrapper such as a quantized weight, each with its owner and name."""
    if hasattr(tensor, "to_local"):  # it may stand for a whole, of which this rank has a shard
        tensor = tensor.to_local()
    yield owner, name, tensor
    if type(tensor) not in _PLAIN_TENSORS and hasattr(tensor, "__tensor_flatten__"):
        for part in tensor.__tensor_flatten__()[0]:
            yield from parts_of(getattr(tensor, part), tensor, part)


def addresses_of(model: nn.Module) -> set[int]:
    """Where its tensors are: their addresses, or on a device that has none, their ids."""
    tensors = (*model.parameters(), *model.buffers())
    parts = (part for tensor in tensors for _, _, part in parts_of(tensor))
    plain = (part for part in parts if type(part) in _PLAIN_TENSORS)
    return {part.data_ptr() if has_address(part) else id(part) for part in plain}


def storage_of(tensor: Tensor) -> int:
    """The same for all its views, on a device that has addresses."""
    return tensor.untyped_storage().data_ptr() if has_address(tensor) else id(tensor)


def has_address(tensor: Tensor) -> bool:
    is_plain = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
    return is_plain and has_strided_memory(tensor.device)
