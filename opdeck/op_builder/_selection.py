"""Chooses an op's kernel for a target: the first candidate that loads and proves right."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

from opdeck._settings import choice

from . import _verdicts
from ._kernel import REFERENCE, Candidate, Kernel, KernelError, KernelFallbackWarning
from ._locks import lock_for
from ._technologies import candidates, reference_kernel

if TYPE_CHECKING:
    from ._builder import OpBuilder

_chosen: dict[tuple[str, str, str], Kernel] = {}
_warned: set[str] = set()


def forget() -> None:
    _chosen.clear()


def select(builder: OpBuilder) -> tuple[Kernel, bool]:
    """The kernel, and whether the choice is final (it is not during a graph capture)."""
    key = _key(builder)
    with lock_for(key):
        if key not in _chosen:
            try:
                _chosen[key] = _choose(builder)
            except _verdicts.CaptureInProgress as unchecked:
                return _fall_back(builder, [str(unchecked)]), False
        return _chosen[key], True


def predict(builder: OpBuilder) -> tuple[str, str]:
    """The name of the kernel that `select` would take, and why, without building it."""
    if kernel := _chosen.get(_key(builder)):
        return kernel.name, kernel.reason
    failures: dict[str, str] = {}
    for candidate in _candidates(builder):
        try:
            plan = candidate.probe()
            _verdicts.raise_if_known_wrong(builder, candidate)
        except KernelError as error:
            failures.setdefault(str(error), candidate.label)
        else:
            return candidate.name, "; ".join([plan, *_describe(failures)])
    return REFERENCE, _reason_for_reference(builder, _describe(failures))


def _mode() -> str:
    try:
        return choice("OPDECK_KERNELS", ("auto", "native", REFERENCE)) or "auto"
    except ValueError as error:
        raise KernelError(str(error)) from None


def _key(builder: OpBuilder) -> tuple[str, str, str]:
    return builder._package, builder.target.name, _mode()


def _candidates(builder: OpBuilder) -> list[Candidate]:
    return [] if _mode() == REFERENCE else candidates(builder)


def _describe(failures: dict[str, str]) -> list[str]:
    return [f"{label}: {cause}" for cause, label in failures.items()]


def _choose(builder: OpBuilder) -> Kernel:
    failures: dict[str, str] = {}  # by cause, which instruction sets often share
    taken: list[Kernel] = []
    functions = dict(reference_kernel(builder).functions)
    for candidate in _candidates(builder):
        try:
            taken.append(_verdicts.load_checked(builder, candidate))
        except KernelError as error:
            failures.setdefault(str(error), candidate.label)
            continue
        if len(taken[-1].functions) == len(functions):
            break
    set_aside = _describe(failures)
    if not taken:
        return _fall_back(builder, set_aside)
    # A kernel may leave operators out; the next one fills them in.
    for kernel in reversed(taken):
        functions.update(kernel.functions)
    best = taken[0]
    if set_aside:
        _warn_once(builder, str(best), set_aside)
    reason = "; ".join([best.reason, *set_aside])
    return replace(best, functions=functions, reason=reason, set_aside=tuple(set_aside))


def _fall_back(builder: OpBuilder, set_aside: list[str]) -> Kernel:
    reason = _reason_for_reference(builder, set_aside)
    if set_aside:
        _warn_once(builder, REFERENCE, set_aside)
    return replace(reference_kernel(builder), reason=reason, set_aside=tuple(set_aside))


def _reason_for_reference(builder: OpBuilder, set_aside: list[str]) -> str:
    if _mode() == REFERENCE:
        return "OPDECK_KERNELS=reference"
    reason = "; ".join(set_aside) or f"the op has no other kernel for {builder.target.name}"
    if _mode() == "native":
        raise KernelError(
            f"OPDECK_KERNELS=native, but op {builder.NAME!r} has no native kernel: {reason}"
        )
    return reason


def _warn_once(builder: OpBuilder, kernel: str, set_aside: list[str]) -> None:
    """Once for each cause, however many ops it hits."""
    if (causes := "; ".join(set_aside)) not in _warned:
        _warned.add(causes)
        warnings.warn(
            f"opdeck runs op {builder.NAME!r} on its {kernel} kernel. {causes}. "
            "`opdeck report` shows every op's kernel.",
            KernelFallbackWarning,
            stacklevel=2,
        )
