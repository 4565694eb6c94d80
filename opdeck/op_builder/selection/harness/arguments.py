"""Finds samples, and copies their arguments to a device or a dtype."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.devices import has_strided_memory
from opdeck._utils.tensors import tensors_in
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Kernel
from opdeck.op_builder.contract.operator import Operator
from opdeck.op_builder.contract.sample import Sample, samples_of

Arguments = tuple[Any, ...]

_MARGIN_BYTES = 256  # a kernel may keep its fast path for pointers that are aligned to this


def device_for(builder: Declaration, kernel: Kernel, sample: Sample) -> str:
    """The type of the device on which the kernel takes this sample."""
    operator = builder.kernel_operators[sample.operator]
    stays_on_cpu = operator.host_only and kernel.functions[sample.operator] == operator.on_reference
    return "cpu" if stays_on_cpu else builder.target.device_type


def numbered_samples(builder: Declaration, operator: Operator) -> list[tuple[int, Sample]]:
    """The operator's quick samples, each with its index among those of the whole op."""
    numbered = enumerate(samples_of(builder, quick=True))
    return [(number, sample) for number, sample in numbered if sample.operator == operator.name]


def named_tensors(operator: Operator, args: Arguments) -> Iterator[tuple[str, str, Tensor]]:
    """Each tensor, with its argument's name and a label, such as "grads" and "grads[2]"."""
    for name, value in zip(operator.argument_types, args, strict=True):
        for index, tensor in enumerate(tensors_in(value)):
            yield name, name if tensor is value else f"{name}[{index}]", tensor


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


def with_margins(tensor: Tensor) -> Tensor:
    """The same view inside a larger storage, equally aligned. Floats get NaNs around them."""
    storage = whole_storage(tensor)
    count = _MARGIN_BYTES // tensor.element_size()
    margin = storage.new_full((count,), torch.nan if tensor.is_floating_point() else 1)
    padded = torch.cat([margin, storage, margin])
    return padded.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + count)


def whole_storage(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def viewed_like(storage: Tensor, tensor: Tensor) -> Tensor:
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
