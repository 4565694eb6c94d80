"""What the host offers this process: its processor, and its memory within any cgroup limit."""

import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

PROC = Path("/proc")
_WINDOWS_GROUP = 64  # an affinity mask describes one group of at most this many processors

# By file system: the limit, the usage, and the part of the usage that the kernel can reclaim.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", "inactive_file"),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def processor_name() -> str:
    for line in _lines(PROC / "cpuinfo"):
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    described = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return str(described.get("cpu_name") or platform.machine())


def processor_count() -> int:
    """The number of logical processors that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    count = os.cpu_count() or 1
    if sys.platform == "win32" and count <= _WINDOWS_GROUP:
        import psutil  # slow to import

        return len(psutil.Process().cpu_affinity())
    return count


def total_and_available() -> tuple[int, int]:
    import psutil  # slow to import

    host = psutil.virtual_memory()
    total, available = host.total, host.available
    for kind, folder in _memory_cgroups():
        limit_file, usage_file, reclaimable_key = _FILES[kind]
        limit = _number(folder / limit_file)
        if limit is None:
            continue
        stats = dict(line.split()[:2] for line in _lines(folder / "memory.stat"))
        used = (_number(folder / usage_file) or 0) - int(stats.get(reclaimable_key, 0))
        total, available = min(total, limit), min(available, limit - max(0, used))
    return total, max(0, available)


def _memory_cgroups() -> Iterator[tuple[str, Path]]:
    """This process's cgroup and each one above it, since any of them may set the limit."""
    paths = {}
    for line in _lines(PROC / "self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(PROC / "self/mountinfo"):
        fields = line.split()
        root, mount_point, kind = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        if kind in paths and (kind == "cgroup2" or "memory" in fields[-1].split(",")):
            # A container may mount its own cgroup as the root and still see the host's path.
            inside = paths[kind].is_relative_to(root)
            below = paths[kind].relative_to(root) if inside else PurePosixPath()
            for level in (below, *below.parents):
                yield kind, mount_point / level


def _number(path: Path) -> int | None:
    text = "".join(_lines(path)).strip()
    return int(text) if text.isdecimal() else None  # "max" is no limit


def _lines(path: Path) -> list[str]:
    if sys.platform == "win32":  # where /proc would be anybody's folder on the current drive
        return []
    try:
        return path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return []
