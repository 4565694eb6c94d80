"""Starting torch.distributed with the accelerator's communication backend."""

import atexit
import os
import sys
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from .abstract import Accelerator
from .selection import get_accelerator

# Each launcher's variables for the world size, the rank, and the rank on its node.
_LAUNCHERS = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)


class _Launch(NamedTuple):
    world_size: int
    rank: int
    local_rank: int | None


def init_distributed(
    backend: str | None = None,
    *,
    init_method: str | None = None,
    timeout: timedelta | float | None = None,
) -> None:
    """Select this rank's device, and start `torch.distributed` with the accelerator's backend.

    The rank and world size come from the variables of torchrun, Open MPI, PMI or Slurm. The last
    three also need `MASTER_ADDR` and `MASTER_PORT`, or `init_method`. With no launcher, the
    process group has one rank. If a process group exists already, only the device is selected,
    unless the program has selected one other than 0.

    Args:
        backend: The `torch.distributed` backend. By default it is the accelerator's, with gloo
            beside it for CPU tensors.
        init_method: The rendezvous URL, as for `init_process_group`.
        timeout: The limit for each collective, in seconds or as a `timedelta`.

    Raises:
        RuntimeError: If the launcher's variables are incomplete or contradict each other.
    """
    accelerator = get_accelerator()
    if dist.is_initialized():
        # A thread starts on device 0, so any other device was selected on purpose.
        if (local_rank := _local_rank()) and accelerator.current_device() == 0:
            accelerator.select_rank_device(local_rank)
        return
    backend = backend or _for_host_and_device(accelerator)
    launch = _read_launch()
    options: dict[str, Any] = {"rank": launch.rank, "world_size": launch.world_size}
    if timeout is not None:
        options["timeout"] = _as_timedelta(timeout)
    if not init_method and os.getenv("MASTER_ADDR") and os.getenv("MASTER_PORT"):
        init_method = "env://"
    if not init_method and launch.world_size > 1:
        # On Windows torchrun asks for libuv, which torch is built without.
        other = "give init_method" if sys.platform == "win32" else "start the program with torchrun"
        raise RuntimeError(
            f"{launch.world_size} ranks need MASTER_ADDR and MASTER_PORT to find each other: "
            f"set both, or {other}"
        )
    if init_method and not (sys.platform == "win32" and init_method.startswith("file://")):
        options["init_method"] = init_method
    elif sys.platform == "win32":
        from .windows_store import file_store

        options["store"] = file_store(init_method, launch.world_size, options.get("timeout"))
    else:
        options["store"] = dist.HashStore()
    accelerator.join_process_group(backend, launch.local_rank, **options)
    if "gloo" in backend:  # its threads can abort an interpreter that is shutting down
        atexit.register(_destroy_group, os.getpid())


def _as_timedelta(timeout: timedelta | float) -> timedelta:
    return timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)


def _for_host_and_device(accelerator: Accelerator) -> str:
    """NCCL and similar backends take no CPU tensors, so gloo is added for those."""
    name = accelerator.communication_backend_name()
    serves = dist.Backend.backend_capability.get(name, ())
    if "cpu" in serves or accelerator.device_type == "cpu" or not dist.is_gloo_available():
        return name
    return f"cpu:gloo,{accelerator.device_type}:{name}"


def _local_rank() -> int | None:
    ranks = (_integer(names[2]) for names in _LAUNCHERS)
    return next((rank for rank in ranks if rank is not None), None)


def _read_launch() -> _Launch:
    for size_name, rank_name, local_name in _LAUNCHERS:
        size, rank = _integer(size_name), _integer(rank_name)
        if size is None:
            if rank and rank_name == "RANK":
                raise RuntimeError(f"RANK is {rank}, but WORLD_SIZE is not set")
            continue
        if rank is None and size > 1:
            raise RuntimeError(f"{size_name} is {size}, but {rank_name} is not set")
        if not 0 <= (rank or 0) < size:
            raise RuntimeError(f"{rank_name}={rank or 0} does not fit {size_name}={size}")
        return _Launch(size, rank or 0, _integer(local_name))
    return _Launch(1, 0, _integer("LOCAL_RANK"))


def _integer(name: str) -> int | None:
    text = os.getenv(name, "").strip()
    try:
        value = int(text) if text else -1
    except ValueError:
        raise RuntimeError(f"{name} must be an integer, not {text!r}") from None
    return value if value >= 0 else None  # -1 is the convention for "not distributed"


def _destroy_group(pid: int) -> None:
    if os.getpid() == pid and dist.is_initialized():
        dist.destroy_process_group()
