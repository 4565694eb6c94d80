"""The device's memory: host blocks behind storages that torch believes to be on "sim"."""

import re
from typing import NoReturn

import torch

from opdeck._utils import torch_internals as internals
from opdeck._utils.objects.slots import Slot
from opdeck.graphs.capture_state import is_capturing

from . import timeline
from .races import History

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_GRANULE = 512  # as torch's GPU allocators round

_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset


class Pool:
    limit = 0  # the same for every device

    def __init__(self) -> None:
        self.allocated = 0
        self.peak = 0
        # Freed blocks that another stream may still be using, by owning stream and size.
        self.contested: dict[tuple[int, int], History] = {}

    @classmethod
    def set_limit(cls, size: int | str) -> None:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?)?b?", str(size).strip().lower())
        if not match:
            raise ValueError(f"a memory limit is a size such as 1000000 or 512MiB, not {size!r}")
        cls.limit = int(float(match[1]) * _UNITS[match[2] or ""])

    def check(self, size: int) -> None:
        if size > 0 and self.allocated + size > self.limit:
            raise torch.OutOfMemoryError(
                f"sim out of memory: tried to allocate {size / 2**20:.2f} MiB, with "
                f"{self.allocated / 2**20:.2f} of {self.limit / 2**20:.2f} MiB in use "
                "(OPDECK_SIM_MEMORY sets the limit)"
            )

    def take(self, size: int) -> None:
        self.check(size)
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


_pools = [Pool() for _ in range(timeline.DEVICES)]


def pool_of(device: timeline.Device = None) -> Pool:
    return _pools[timeline.index_of(device)]


class Block:
    """One allocation on the current device. It lives as long as a sim storage refers to it."""

    def __init__(self, host: torch.UntypedStorage, borrowed: bool = False) -> None:
        self.host = host
        self.size = 0
        self.device = torch.device("sim", timeline.index_of())
        self.pool = pool_of()  # module globals may be gone when the last block is freed
        self.owner = timeline.current_stream().stream_id
        self.recorded: set[int] = set()  # streams named in record_stream()
        self.history = History()
        if not borrowed:
            self.account()
        # A GPU's allocator hands a freed block straight back to the stream that made it.
        if not is_capturing():  # a graph has a pool of its own
            self.history = self.pool.contested.pop((self.owner, self.size), self.history)

    def account(self) -> None:
        size = -(-self.host.nbytes() // _GRANULE) * _GRANULE
        self.pool.take(size - self.size)
        self.size = size

    def __del__(self) -> None:
        self.pool.allocated -= self.size
        if self.size and (left := self.history.after_free({self.owner, *self.recorded})):
            self.pool.contested[self.owner, self.size] = left


# On storages, whose attributes torch keeps while any tensor uses them.
_BLOCK = Slot[Block]("_sim_block")
PINNED = Slot[History]("_sim_pinned")  # the copies to and from a pinned storage on the host


def is_sim(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "sim"


def block_of(tensor: torch.Tensor) -> Block:
    storage = tensor.untyped_storage()
    block = _BLOCK.get(storage)
    if block is None:  # torch wrapped a pointer into a block, as pickle does
        host = internals.storage_at(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
        with timeline.working_on(tensor.device):
            block = Block(host, borrowed=True)
        _BLOCK.set(storage, block)
    return block


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same memory."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(block_of(tensor).host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _copy_flags(tensor, host)


def on_device(host: torch.Tensor, block: Block | None = None) -> torch.Tensor:
    """A sim tensor that takes over a CPU tensor's memory."""
    block = block or Block(host.untyped_storage())
    if not block.device.index:
        tensor = internals.python_devices.create_empty_tensor((0,), host.dtype)
        point_at(tensor, host, block)
        return _copy_flags(host, tensor)
    wrapper = internals.make_wrapper(_Wrapper, (0,), dtype=host.dtype, device=block.device)
    point_at(wrapper, host, block)
    return _copy_flags(host, torch.ops.aten.alias.default.redispatch(internals.CPU_KEYS, wrapper))


class _Wrapper(torch.Tensor):
    """torch makes plain tensors on device 0 only, but an alias of a subclass is plain too."""

    @classmethod
    def __torch_dispatch__(cls, func: internals.OpOverload, *_: object, **__: object) -> NoReturn:  # type: ignore[override]
        raise NotImplementedError(func)


def point_at(tensor: torch.Tensor, host: torch.Tensor, block: Block) -> None:
    """Give `tensor` the layout of `host`, which is a view of `block`."""
    layout = (host.storage_offset(), host.shape, host.stride())
    _SET_STORAGE.redispatch(internals.CPU_KEYS, tensor, storage_for(block), *layout)


def storage_for(block: Block) -> torch.UntypedStorage:
    storage = internals.storage_at(block.host.data_ptr(), block.device, block.host.nbytes())
    _BLOCK.set(storage, block)
    return storage


def as_bytes(host: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(host)


def _copy_flags(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    internals.set_conjugate(target, source.is_conj())
    internals.set_negative(target, source.is_neg())
    return target
