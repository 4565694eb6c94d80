"""Checks a kernel against the reference the first time it is loaded, and remembers the result.

A verdict names each operator that is wrong, with the cause.
"""

import json
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from opdeck._utils.errors import tolerating
from opdeck._utils.files import atomic_write
from opdeck.op_builder.build.cache import cache_root
from opdeck.op_builder.build.digest import digest
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Candidate, Kernel

from .harness import check_samples
from .imports import fingerprint_with_imports


class CaptureInProgress(Exception):
    """The kernel is unchecked, and checking it now would end up in the user's graph."""


def load_checked(builder: Declaration, candidate: Candidate) -> tuple[Kernel, dict[str, str]]:
    kernel = candidate.load()
    path = _path(builder, candidate)
    if (verdict := _recall(path)) is not None:
        return kernel, verdict
    if not builder.samplers():
        return kernel, {}
    if builder.target.is_capturing():
        raise CaptureInProgress(
            f"{candidate.label}: it cannot be checked during a graph capture; "
            "call the op once before capturing"
        )
    failures = _check(builder, kernel)
    verdict = {name: f"it disagrees with the reference: {e}" for name, e in failures.items()}
    # One that raised was perhaps out of memory, so it gets another try in the next process.
    if raised := {name: e for name, e in failures.items() if not isinstance(e, AssertionError)}:
        return kernel, verdict | {n: f"it failed on a sample: {e!r}" for n, e in raised.items()}
    with tolerating(OSError):  # without a writable cache, each process checks again
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            draft.write_text(json.dumps(verdict))
    return kernel, verdict


def predict(builder: Declaration, candidate: Candidate) -> tuple[Kernel, dict[str, str]]:
    return candidate.probe(), _recall(_path(builder, candidate)) or {}


def _check(builder: Declaration, kernel: Kernel) -> dict[str, Exception]:
    failures: dict[str, Exception] = {}
    device_type = builder.target.device_type
    module = None if device_type == "cpu" else getattr(torch, device_type, None)
    index = module.current_device() if module and hasattr(module, "set_device") else None

    def run() -> None:
        for name, function in kernel.functions.items():
            try:
                if module and index is not None:  # a thread starts on device 0: another rank's
                    module.set_device(index)
                check_samples(builder, replace(kernel, functions={name: function}), quick=True)
            except Exception as error:
                failures[name] = error

    # A new thread has none of the caller's autocast, dispatch modes or default device.
    thread = threading.Thread(target=run, name="opdeck-check")
    thread.start()
    thread.join()
    return failures


def _path(builder: Declaration, candidate: Candidate) -> Path:
    """It changes with the kernel, the device, and the references and samples that judge it."""
    target = builder.target
    if builder.is_built_in():
        judges = _fingerprint_of_ops(builder.folder.parent)
    else:
        judges = fingerprint_with_imports(sorted(builder.folder.glob("[!.]*.py")), builder.package)
    device = (target.device_type, target.fingerprint())
    key = digest(candidate.label, candidate.fingerprint(), *device, judges)
    return cache_root() / "verdicts" / f"{builder.NAME}-{key}"


@cache
def _fingerprint_of_ops(folder: Path) -> str:
    """Our ops share references and samples. Reading all once is quicker than following imports."""
    files = [*folder.glob("*/[!.]*.py"), *folder.glob("_common/*/[!.]*.py")]
    return digest(*(path.read_bytes() for path in sorted(files)))


def _recall(path: Path) -> dict[str, str] | None:
    with tolerating(OSError, ValueError, TypeError):
        return {**json.loads(path.read_bytes())}
    return None
