"""What the ops' Triton kernels share: tile sizes, launches, and loads and stores as fp32.

Every kernel runs on its tensors' device and that device's current stream, uses 64-bit offsets, and
is not launched for empty input. Triton makes an access 16 bytes wide if the address is a multiple
of 16 bytes, and the width and the row stride are multiples of 16 values.

Triton reads a kernel's annotations as its own types, so only `tl.constexpr` stands in them.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, overload

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from opdeck.op_builder.gpu.launch_plans import note_launch

# The interpreter truncates where a GPU rounds to bf16, and cannot compute in it.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@overload
def as_rows(tensor: Tensor) -> tuple[Tensor, int]: ...
@overload
def as_rows(tensor: Tensor | None) -> tuple[Tensor | None, int]: ...
def as_rows(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """The tensor, or a copy if its rows are not dense and evenly spaced, and the rows' stride."""
    if tensor is None:
        return None, 0
    width = tensor.shape[-1]
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor, width
    rows = tensor.reshape(-1, width)
    return (rows, rows.stride(0)) if rows.stride(1) == 1 else (rows.contiguous(), width)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


# Triton has these two as well, but each call of its own costs a few microseconds.
def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def size_class(size: int, classes: tuple[int, ...]) -> int:
    """The first of the classes that is at least `size`, or else the last."""
    return classes[min(bisect_left(classes, size), len(classes) - 1)]


def warps_for(tile: int) -> int:
    """Gives a thread 16 values, or 8 in AMD's wider warps: at least 16 bytes of a 16-bit dtype."""
    return min(max(tile // 512, 1), 16)


def processor_count(device: torch.device) -> int:
    if device.type == "cpu":  # the interpreter, or a build ahead of time
        return 2
    properties = torch.get_device_module(device.type).get_device_properties(device)
    return getattr(properties, "multi_processor_count", 0) or properties.gpu_subslice_count


def is_capturing(device: torch.device) -> bool:
    query = getattr(torch.get_device_module(device.type), "is_current_stream_capturing", None)
    return query is not None and query()


def launch(
    kernel: triton.JITFunction, device: torch.device, programs: int, *args: Any, **options: Any
) -> None:
    """Queue the kernel on the current stream of `device`, which need not be the current device."""
    if programs == 0:
        return
    options.setdefault("enable_fp_fusion", True)  # Triton's default differs between releases

    def through_jit(*args: Any) -> Any:
        return kernel[(programs,)](*args, **options)

    compiled = _on(device, through_jit)(*args)
    is_compiled = isinstance(compiled, CompiledKernel)
    note_launch(lambda: _on(device, compiled[programs, 1, 1] if is_compiled else through_jit), args)


def _on(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    if device.type == "cpu":
        return function
    module, index = torch.get_device_module(device.type), device.index

    def on_device(*args: Any) -> Any:
        if module.current_device() == index:
            return function(*args)
        with module.device(index):
            return function(*args)

    return on_device


@triton.jit
def program():
    """This program's ID in 64 bits, so that offsets that are computed from it cannot overflow."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def widen(values):
    if INTERPRETED and values.dtype == tl.bfloat16:
        return (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """fp32 values in `dtype`, rounded to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def operand(values, dtype: tl.constexpr):
    """The values rounded to `dtype`, in a form that `tl.dot` takes, also in the interpreter."""
    if INTERPRETED:
        return widen(narrow(widen(values), dtype))
    else:
        return values.to(dtype)


@triton.jit
def load(pointers, mask):
    """As fp32, with zeros where the mask is off."""
    return widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def store(pointers, values, mask):
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)
