"""Where a model's tensors are in memory, those inside wrappers included."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from opdeck._utils.devices import has_strided_memory

_PLAIN_TENSORS = (Tensor, nn.Parameter)


def parts_of(
    tensor: Tensor, owner: Tensor | None = None, name: str = ""
) -> Iterator[tuple[Tensor | None, str, Tensor]]:
    """Yields `(owner, name, part)` for the tensor and for those that it wraps, if any."""
    if hasattr(tensor, "to_local"):  # a sharded tensor, of which this rank has one shard
        tensor = tensor.to_local()
    yield owner, name, tensor
    if type(tensor) not in _PLAIN_TENSORS and hasattr(tensor, "__tensor_flatten__"):
        for part in tensor.__tensor_flatten__()[0]:
            yield from parts_of(getattr(tensor, part), tensor, part)


def addresses_of(model: nn.Module) -> set[int]:
    """The addresses of its tensors, or their ids on a device that has no addresses."""
    tensors = (*model.parameters(), *model.buffers())
    parts = (part for tensor in tensors for _, _, part in parts_of(tensor))
    plain = (part for part in parts if type(part) in _PLAIN_TENSORS)
    return {part.data_ptr() if has_address(part) else id(part) for part in plain}


def storage_of(tensor: Tensor) -> int:
    """A number that all views of one storage share, on a device that has addresses."""
    return tensor.untyped_storage().data_ptr() if has_address(tensor) else id(tensor)


def has_address(tensor: Tensor) -> bool:
    is_plain = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
    return is_plain and has_strided_memory(tensor.device)
