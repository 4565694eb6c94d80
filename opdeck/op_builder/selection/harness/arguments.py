"""Copies a sample's arguments to where they are used."""

from typing import Any

import torch
from torch import Tensor

from opdeck._utils.devices import has_strided_memory
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Kernel
from opdeck.op_builder.contract.sample import Sample

Arguments = tuple[Any, ...]


def device_for(builder: Declaration, kernel: Kernel, sample: Sample) -> str:
    """The type of the device on which the kernel takes this sample."""
    operator = builder.kernel_operators[sample.operator]
    stays = operator.host_only and kernel.functions[sample.operator] == operator.on_reference
    return "cpu" if stays else builder.target.device_type


def copy_arguments(value: Any, device: str = "cpu", floats: torch.dtype | None = None) -> Any:
    """A deep copy that keeps each tensor's strides and offset, which are part of the test."""
    if isinstance(value, (list, tuple)):
        return type(value)(copy_arguments(item, device, floats) for item in value)
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    dtype = floats if floats and value.is_floating_point() else value.dtype
    if not has_strided_memory(torch.device(device)):
        return value.to(device, dtype, copy=True)
    return viewed_like(whole_storage(value).to(device, dtype, copy=True), value)


def whole_storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def viewed_like(storage: Tensor, tensor: Tensor) -> Tensor:
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
