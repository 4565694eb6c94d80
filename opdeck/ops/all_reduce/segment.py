"""Gets a group's ranks to map the same memory, if they are one user's processes on one host.

On Linux the memory is a file with no name (`memfd_create`), which the other ranks open through
/proc. On Windows it is a named mapping. Either way only its owner can reach it, and the system
frees it when the last rank ends, however that happens.
"""

import contextlib
import mmap
import os
import secrets
import sys

import torch
import torch.distributed as dist

from opdeck.op_builder.contract.target import target_for

from .operators import AllReduceBuilder


def share_memory(size: int, group: dist.ProcessGroup) -> tuple[mmap.mmap, list[int]] | None:
    """Zeroed shared memory and each rank's process id, or None everywhere if a rank fails."""
    token = secrets.randbits(63)
    with contextlib.ExitStack() as cleanup:
        pid = handle = -1
        if sys.platform in ("linux", "win32") and _has_native_kernel():
            with contextlib.suppress(OSError, AttributeError):  # some builds lack memfd_create
                pid = _own_pid()
                if group.rank() == 0:
                    handle = _create(token, size, cleanup)
        offers = _exchange([pid, handle, token], group)
        pids = [offer[0] for offer in offers]
        memory = _map(*offers[0], size=size) if min(pids) > 0 else None
        joined = _exchange([memory is not None], group)
    return (memory, pids) if memory is not None and all(ok for (ok,) in joined) else None


def _has_native_kernel() -> bool:
    return AllReduceBuilder(target_for("cpu")).kernel().library is not None


def _name(token: int) -> str:
    return f"opdeck-{token:x}"


if sys.platform == "win32":
    from multiprocessing.shared_memory import SharedMemory

    def _own_pid() -> int:
        return os.getpid()

    def _create(token: int, size: int, cleanup: contextlib.ExitStack) -> int:
        cleanup.callback(SharedMemory(_name(token), create=True, size=size).close)
        return 0  # the name alone leads to it

    def _map(pid: int, handle: int, token: int, *, size: int) -> mmap.mmap | None:
        try:
            # This fails on another host, where mmap would make new memory of that name.
            with contextlib.closing(SharedMemory(_name(token))):
                return mmap.mmap(-1, size, tagname=_name(token))
        except OSError:
            return None

else:

    def _own_pid() -> int:
        return int(os.readlink("/proc/self"))

    def _create(token: int, size: int, cleanup: contextlib.ExitStack) -> int:
        descriptor = os.memfd_create(_name(token))
        cleanup.callback(os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        return descriptor

    def _map(pid: int, handle: int, token: int, *, size: int) -> mmap.mmap | None:
        path = f"/proc/{pid}/fd/{handle}"
        try:
            # On another host these numbers may lead to some other file, which must not be opened.
            if not os.readlink(path).startswith(f"/memfd:{_name(token)}"):
                return None
            with open(path, "r+b", buffering=0) as file:
                return mmap.mmap(file.fileno(), size)
        except (OSError, ValueError):
            return None


def _exchange(numbers: list[int], group: dist.ProcessGroup) -> list[list[int]]:
    mine = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyone, mine, group)
    return [theirs.tolist() for theirs in everyone]
