"""Facts about tensors that several packages need."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeGuard

import torch
from torch import Tensor

from .torch_internals import assert_async, constant_when_compiled, is_any_autocast_enabled, is_fake

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)  # those that kernels take
HALF_TYPES = FLOAT_TYPES[1:]

_HUGE_PAGE = 2 << 20
_FP32_TOLERANCE, _UNITS_OF_PRECISION = 1e-5, 4


def tensors_in(value: object) -> list[Tensor]:
    if not isinstance(value, (list, tuple, dict)):
        return [value] if isinstance(value, Tensor) else []
    found: list[Tensor] = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)):
            found += tensors_in(item)
    return found


def are_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether each differs from its counterpart only by rounding, in the coarsest of the dtypes."""
    floats = (tensor.dtype for tensor in expected if tensor.is_floating_point())
    coarsest = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
    tolerance = max(_FP32_TOLERANCE, _UNITS_OF_PRECISION * coarsest)
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return False
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = ours.cpu().double(), theirs.cpu().double()
        if not (ours - theirs).norm() <= tolerance * theirs.norm():
            return False
    return True


class Randn(Protocol):
    """Returns normally distributed values of the given shape."""

    def __call__(self, *shape: int) -> Tensor: ...


def seeded_randn(dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Randn:
    """A `randn` with a generator of its own, so that a check leaves the global RNG state alone."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device="cpu").to(device)

    return randn


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not is_fake(tensor)


def is_autocasting(tensor: Tensor) -> bool:
    """Whether autocast applies to the tensor. As in torch, never to float64 or integers."""
    if not is_any_autocast_enabled() or tensor.dtype not in FLOAT_TYPES:
        return False
    device_type = tensor.device.type
    return (tensor.is_cpu or _has_autocast(device_type)) and torch.is_autocast_enabled(device_type)


@constant_when_compiled
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def is_seen_false(condition: Tensor) -> bool:
    """Whether `condition` is known to be false. Only a CPU tensor outside a trace is read."""
    try:
        if condition.is_cpu:
            assert_async(condition)
    except RuntimeError:
        return True
    return False


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    # DTensor is slow to import, and none can exist until it has been.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def on_huge_pages(tensor: Tensor, *, is_empty: bool = True) -> Tensor:
    """Asks Linux to back a CPU tensor with huge pages, which spares the TLB, and returns it.

    With `is_empty`, the tensor's contents may be discarded.
    """
    if sys.platform != "linux":
        return tensor
    if type(tensor) is Tensor and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() + -tensor.data_ptr() % _HUGE_PAGE
        size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        if size > 0:
            madvise = ctypes.CDLL(None).madvise
            pages = ctypes.c_void_p(start), ctypes.c_size_t(size)
            if is_empty:  # memory that the allocator reuses is on small pages already
                madvise(*pages, mmap.MADV_DONTNEED)
            madvise(*pages, mmap.MADV_HUGEPAGE)
    return tensor
