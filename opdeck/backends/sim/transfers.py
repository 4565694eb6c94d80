"""Allocation, and copies between the host and the device."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opdeck._utils.torch_internals import OpOverload

from . import captures, kernels, memory, timeline
from .memory import block_of, is_sim, on_device, on_host
from .races import History


def empty(operator: OpOverload, size: list[int], *args: Any, **options: Any) -> torch.Tensor:
    dtype = options.get("dtype") or torch.get_default_dtype()
    with timeline.working_on(options["device"]):
        if not args:  # refuse before the host tries; a strided tensor may need less than this
            memory.pool_of().check(math.prod(size) * dtype.itemsize)
        return on_device(operator(size, *args, **{**options, "device": torch.device("cpu")}))


def resize(tensor: torch.Tensor, size: list[int], **options: Any) -> torch.Tensor:
    with timeline.lock:
        block = block_of(tensor)
        block.pool.check(math.prod(size) * tensor.element_size() - block.size)
        host = on_host(tensor).resize_(size, **options)
        block.account()
        memory.point_at(tensor, host, block)
    return tensor


def copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):  # a Python number
        return target.fill_(source)
    if is_sim(source) and is_sim(target) and source.device != target.device:
        return _copy_between_devices(source, target)
    with timeline.working_on((target if is_sim(target) else source).device):
        tracked = [tensor for tensor in (source, target) if is_sim(tensor) or is_pinned(tensor)]
        kernels.launch("aten::copy_", tracked, [target])
        for tensor in tracked:
            if not is_sim(tensor):  # the check above has put this copy after those
                timeline.deliver(kernels.history_of(tensor))
        values = on_host(source) if is_sim(source) else source
        if is_sim(target):
            on_host(target).copy_(values)
        elif non_blocking and is_pinned(target):
            arrive = partial(_arrive, target.data, values.expand_as(target).clone())
            timeline.deliver_later(kernels.history_of(target), arrive)
            return target
        else:
            target.copy_(values)
        if not is_sim(target) or not (is_sim(source) or non_blocking):
            timeline.current_stream().synchronize()
    return target


def _copy_between_devices(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """As on GPUs, it follows both devices' current streams, and both follow it."""
    with timeline.working_on(source.device):
        own, other = timeline.current_stream(), timeline.current_stream(target.device)
        own.wait_stream(other)
        kernels.launch("aten::copy_", [source, target], [target])
        on_host(target).copy_(on_host(source))
        other.wait_stream(own)
        block_of(target).recorded.add(own.stream_id)
    return target


def _arrive(target: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode():
        target.copy_(values)


def to_copy(source: torch.Tensor, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    """torch's own would ask for a pinned allocator, which a device written in Python lacks."""
    options.pop("pin_memory", None)
    target = torch.empty_like(source, **options)
    if non_blocking and target.is_cpu:
        memory.as_bytes(target.untyped_storage()).fill_(0xFF)  # NaN, or -1, until it arrives
        _mark_pinned(target)
    return target.copy_(source, non_blocking)


def can_swap_data(*tensors: torch.Tensor) -> bool:
    """Whether `a.data = b` works. `Module.to` unties shared weights where it does not."""
    return all(t.layout == torch.strided and (t.is_cpu or is_sim(t)) for t in tensors)


def pin_memory(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    captures.check_unsafe_call("memory cannot be pinned")
    return _mark_pinned(tensor.clone())


def is_pinned(tensor: torch.Tensor, device: object = None) -> bool:
    return memory.PINNED.get(tensor.untyped_storage()) is not None


def _mark_pinned(tensor: torch.Tensor) -> torch.Tensor:
    memory.PINNED.set(tensor.untyped_storage(), History())
    return tensor


def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    block_of(tensor).recorded.add(stream.stream_id)


def new_storage(
    original: Callable[..., torch.UntypedStorage], cls: type, *args: Any, **options: Any
) -> torch.UntypedStorage:
    """`UntypedStorage(...)`, which deepcopy and torch.load call. torch's would crash on sim."""
    device = options.get("device")
    if device is None or torch.device(device).type != "sim":
        return original(cls, *args, **options)
    with timeline.working_on(device):
        return memory.storage_for(memory.Block(torch.UntypedStorage(*args)))
