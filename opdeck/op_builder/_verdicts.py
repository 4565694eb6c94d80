"""Checks a kernel against the reference the first time it is loaded, and remembers the result."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ._cache import cache_root
from ._digest import digest
from ._harness import check_kernel
from ._kernel import Candidate, Kernel, KernelError

if TYPE_CHECKING:
    from ._builder import OpBuilder

_RIGHT = "right\n"
_WRONG = "wrong\n"


class CaptureInProgress(Exception):
    """The kernel is unchecked, and checking it now would end up in the user's graph."""


def load_checked(builder: OpBuilder, candidate: Candidate) -> Kernel:
    kernel = candidate.load()
    if not builder._has_module("samples"):
        return kernel
    path = _path(builder, candidate)
    if _recall(path):
        return kernel
    if builder.target.is_capturing():
        raise CaptureInProgress(
            f"{candidate.label}: it cannot be checked during a graph capture; "
            "call the op once before capturing"
        )
    failure = _check(builder, kernel)
    if isinstance(failure, AssertionError):
        cause = f"it disagrees with the reference: {failure}"
        _store(path, _WRONG + cause)
        raise KernelError(cause)
    if failure is not None:  # perhaps out of memory, so it gets another try in the next process
        raise KernelError(f"it failed on a sample: {failure!r}") from failure
    _store(path, _RIGHT)
    return kernel


def raise_if_known_wrong(builder: OpBuilder, candidate: Candidate) -> None:
    if builder._has_module("samples"):
        _recall(_path(builder, candidate))


def _check(builder: OpBuilder, kernel: Kernel) -> Exception | None:
    failures: list[Exception] = []
    device_type = builder.target.device_type
    module = None if device_type == "cpu" else torch.get_device_module(device_type)
    index = module.current_device() if module and hasattr(module, "set_device") else None

    def run() -> None:
        try:
            if module and index is not None:  # a thread starts on device 0: another rank's
                module.set_device(index)
            check_kernel(builder, kernel, quick=True)
        except Exception as error:
            failures.append(error)

    # A new thread has none of the caller's autocast, dispatch modes or default device.
    thread = threading.Thread(target=run, name="opdeck-check")
    thread.start()
    thread.join()
    return failures[0] if failures else None


def _path(builder: OpBuilder, candidate: Candidate) -> Path:
    target = builder.target
    judges = (builder._folder / name for name in ("reference.py", "samples.py"))
    key = digest(
        candidate.label,
        candidate.fingerprint(),
        target.device_type,
        target.fingerprint(),
        *(path.read_bytes() for path in judges if path.exists()),
    )
    return cache_root() / "verdicts" / f"{builder.NAME}-{key}"


def _recall(path: Path) -> bool:
    """Whether the kernel is known to be right. Raises if it is known to be wrong."""
    try:
        verdict = path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return False
    if verdict.startswith(_WRONG):
        raise KernelError(verdict.removeprefix(_WRONG))
    return verdict == _RIGHT


def _store(path: Path, verdict: str) -> None:
    with contextlib.suppress(OSError):  # without a writable cache, each process checks again
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
        draft.write_text(verdict, encoding="utf-8")
        draft.replace(path)
