"""Checks a kernel against the reference the first time it is loaded, and caches the result.

Each operator's `Verdict` is cached under a hash of the kernel's code, the Python modules that it
imports, its compiler, the samples, the reference, the harness, the device and the driver.

The check runs on a thread of its own with its own generator, so it neither depends on the caller's
autocast, dispatch modes and RNG state nor changes them. It never runs during a graph capture: an op
that is first called there is captured as its reference, with a warning.
"""

import json
import traceback
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import get_args

import torch

from opdeck._utils.errors import tolerating
from opdeck._utils.files import atomic_write
from opdeck._utils.threads import run_in_new_thread
from opdeck.op_builder.build.cache import cache_root
from opdeck.op_builder.build.digest import digest
from opdeck.op_builder.build.imports import fingerprint_with_imports
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import Candidate, Kernel, Outcome, Verdict

from .harness import check_samples

Verdicts = dict[str, Verdict]  # by operator

_FOLDER = Path(__file__).parent


class CaptureInProgress(Exception):
    """The kernel is unchecked, and checking it now would end up in the user's graph."""


def load_checked(builder: Declaration, candidate: Candidate) -> tuple[Kernel, Verdicts]:
    kernel = candidate.load()
    if not builder.samplers():
        return kernel, _all_unchecked(kernel)
    path = _path(builder, candidate)
    # A kernel that raised may have run out of memory, so each process tries it again.
    verdicts = {n: v for n, v in _read_verdicts(path, kernel).items() if v.outcome != "raised"}
    if not (pending := [name for name in kernel.functions if name not in verdicts]):
        return kernel, verdicts
    if builder.target.is_capturing():
        raise CaptureInProgress(
            f"{candidate.label}: it cannot be checked during a graph capture; "
            "call the op once before capturing"
        )
    verdicts |= _check(builder, kernel, pending)
    with tolerating(OSError):  # without a writable cache, each process checks again
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            outcomes = {name: (v.outcome, v.reason) for name, v in verdicts.items()}
            draft.write_text(json.dumps(outcomes), encoding="utf-8")
    return kernel, verdicts


def predict(builder: Declaration, candidate: Candidate) -> tuple[Kernel, Verdicts]:
    """The verdicts that are known without running the kernel."""
    kernel = candidate.probe()
    if not builder.samplers():
        return kernel, _all_unchecked(kernel)
    return kernel, _read_verdicts(_path(builder, candidate), kernel)


def _all_unchecked(kernel: Kernel) -> Verdicts:
    reason = "the op has no samples to check it on"
    return {name: Verdict(name, kernel.name, "unchecked", reason) for name in kernel.functions}


def _check(builder: Declaration, kernel: Kernel, operators: list[str]) -> Verdicts:
    verdicts: Verdicts = {}
    device_type = builder.target.device_type
    module = None if device_type == "cpu" else getattr(torch, device_type, None)
    index = module.current_device() if module and hasattr(module, "set_device") else None

    def check_operator(name: str) -> tuple[Outcome, str]:
        try:
            # a new thread starts on device 0, which may be another rank's
            if module and index is not None:
                module.set_device(index)
            alone = replace(kernel, functions={name: kernel.functions[name]})
            if check_samples(builder, alone, quick=True) == 0:
                return "unchecked", f"{name} has no quick sample to check it on"
        except AssertionError as error:
            return "wrong", f"it disagrees with the reference: {error}"
        except BaseException as error:  # even SystemExit would end this thread silently
            return "raised", f"it failed on a sample: {error!r}{_origin(error)}"
        return "passed", ""

    def run() -> None:
        for name in operators:
            verdicts[name] = Verdict(name, kernel.name, *check_operator(name))

    run_in_new_thread(run)
    return verdicts


def _origin(error: BaseException) -> str:
    """The traceback's innermost line outside opdeck and torch, as the end of a message."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("opdeck", "torch"):
            return f" in {frame.f_code.co_name}, at {frame.f_code.co_filename}:{line}"
    return ""


def _path(builder: Declaration, candidate: Candidate) -> Path:
    """The verdicts' file, whose name changes with the kernel, the device and the checking code."""
    target = builder.target
    if builder.is_built_in():
        checkers = _fingerprint_of_ops(builder.folder.parent)
    else:
        checkers = fingerprint_with_imports(
            sorted(builder.folder.glob("[!.]*.py")), builder.package
        )
    device = (target.device_type, target.fingerprint())
    key = digest(
        candidate.label, candidate.fingerprint(), *device, checkers, _fingerprint_of_harness()
    )
    return cache_root() / "verdicts" / f"{builder.NAME}-{key}"


@cache
def _fingerprint_of_ops(folder: Path) -> str:
    """Our ops share references and samples. Reading all once is quicker than following imports."""
    files = [*folder.glob("*/[!.]*.py"), *folder.glob("_common/*/[!.]*.py")]
    return digest(*(path.read_bytes() for path in sorted(files)))


@cache
def _fingerprint_of_harness() -> str:
    """A newer harness may be stricter, so it must not reuse an older one's verdicts."""
    files = [*_FOLDER.glob("harness/[!.]*.py"), *_FOLDER.parent.glob("contract/[!.]*.py")]
    return digest(*(path.read_bytes() for path in sorted(files)))


def _read_verdicts(path: Path, kernel: Kernel) -> Verdicts:
    with tolerating(OSError, ValueError, TypeError, AttributeError):
        stored = json.loads(path.read_bytes())
        found = (Verdict(name, kernel.name, *verdict) for name, verdict in stored.items())
        return {each.operator: each for each in found if each.outcome in get_args(Outcome)}
    return {}
