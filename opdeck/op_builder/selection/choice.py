"""Chooses each operator's kernel: the first that implements it, loads and passes its check.

The toolchains and the harness are imported at the first choice, to keep `import opdeck` fast.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from opdeck._utils.settings import choice
from opdeck.op_builder.contract.declaration import Declaration
from opdeck.op_builder.contract.kernel import (
    NO_KERNEL,
    REFERENCE,
    BrokenKernelError,
    Candidate,
    Kernel,
    KernelError,
    KernelFallbackWarning,
    Outcome,
    Verdict,
)

from .locks import lock_for

Obtain = Callable[[Declaration, Candidate], tuple[Kernel, dict[str, Verdict]]]

_chosen: dict[tuple[str, str, str], Kernel] = {}
_warned: set[str] = set()


def forget() -> None:
    _chosen.clear()


def select(builder: Declaration) -> tuple[Kernel, bool]:
    """The kernel, and whether the choice is final (it is not during a graph capture)."""
    key = _key(builder)
    with lock_for(key):
        if key not in _chosen:
            from . import verdicts

            try:
                _chosen[key] = _warn_once(builder, _choose(builder, verdicts.load_checked))
            except verdicts.CaptureInProgress as unchecked:
                return _warn_once(builder, _combine(builder, {}, [str(unchecked)])), False
        return _chosen[key], True


def choose_unchecked(builder: Declaration) -> None:
    """Choose without checking, for a benchmark that times launches and runs no kernel."""
    _chosen[_key(builder)] = _choose(builder, lambda _, candidate: (candidate.load(), {}))


def predict(builder: Declaration) -> Kernel:
    """What `select` would take, without building it. Its functions cannot be called."""
    from . import verdicts

    return _chosen.get(_key(builder)) or _choose(builder, verdicts.predict)


def _mode() -> str:
    try:
        return choice("OPDECK_KERNELS", ("auto", "native", REFERENCE)) or "auto"
    except ValueError as error:
        raise KernelError(str(error)) from None


def _key(builder: Declaration) -> tuple[str, str, str]:
    return builder.qualified_name, builder.target.name, _mode()


def _needed(builder: Declaration) -> list[str]:
    """The operators that need a kernel on the builder's device."""
    on_host = builder.target.device_type == "cpu"
    return [
        name
        for name, op in builder.kernel_operators.items()
        if not (op.device_only if on_host else op.host_only)
    ]


def _choose(builder: Declaration, obtain: Obtain) -> Kernel:
    from .spelling import check_names
    from .technologies import candidates

    check_names(builder)
    if _mode() == REFERENCE:
        return _combine(builder, {}, [])
    chosen: dict[str, Kernel] = {}
    trials: list[tuple[str, Verdict]] = []  # each under its candidate's label
    exhausted = set()  # technologies whose later variants have nothing to add
    for candidate in candidates(builder):
        missing = [name for name in _needed(builder) if name not in chosen]
        if candidate.name in exhausted or not missing:
            continue
        try:
            kernel, verdicts = obtain(builder, candidate)
        except KernelError as error:
            outcome: Outcome = "broken" if isinstance(error, BrokenKernelError) else "unavailable"
            failures = (Verdict(name, candidate.name, outcome, str(error)) for name in missing)
            trials += [(candidate.label, verdict) for verdict in failures]
            continue
        trials = [
            (label, _downgrade_build_failure(verdict, candidate.name)) for label, verdict in trials
        ]
        trials += [(candidate.label, verdict) for verdict in verdicts.values()]
        for name in kernel.functions:
            # Only a prediction lacks a verdict.
            if name not in verdicts or verdicts[name].outcome == "passed":
                chosen.setdefault(name, kernel)
        # A backend's own kernels have no variant, and may share a name with its technology.
        if candidate.variant and not any(verdict.is_fault for verdict in verdicts.values()):
            exhausted.add(candidate.name)
    joined = _combine(builder, chosen, _causes(trials))
    return replace(joined, verdicts=tuple(verdict for _, verdict in trials))


def _downgrade_build_failure(verdict: Verdict, technology: str) -> Verdict:
    """A variant that did not build is not at fault if a more basic one does.

    The compiler may be too old for its instruction set.
    """
    if (verdict.kernel, verdict.outcome) == (technology, "broken"):
        return verdict._replace(outcome="unavailable")
    return verdict


def _causes(trials: list[tuple[str, Verdict]]) -> list[str]:
    """Why kernels were skipped, with one line for a cause that several variants share.

    The last variant's message is kept: it has the most basic flags, which any compiler knows.
    """
    latest: dict[tuple[str, str, Outcome], tuple[str, str]] = {}
    for label, verdict in trials:
        if verdict.outcome != "passed":
            operator = "" if verdict.outcome in ("broken", "unavailable") else verdict.operator
            key = (verdict.kernel, operator, verdict.outcome)
            is_shared = key in latest and latest[key][0] != label
            latest[key] = (verdict.kernel if is_shared else label, verdict.reason)
    return list(dict.fromkeys(f"{label}: {reason}" for label, reason in latest.values()))


def _combine(builder: Declaration, chosen: dict[str, Kernel], set_aside: list[str]) -> Kernel:
    """Combine the operators' kernels into one `Kernel`, which is named after the best of them."""
    from .technologies import reference_kernel

    fallback = reference = reference_kernel(builder)
    causes = set_aside or [f"the op has no other kernel for {builder.target.name}"]
    if _mode() == REFERENCE:
        causes = ["OPDECK_KERNELS=reference"]
    if _mode() == "native":
        why = _summarized(causes)
        if not chosen:
            _raise_no_native_kernel(f"op {builder.NAME!r}", why)
        refusals = {
            n: partial(_raise_no_native_kernel, f"operator {n!r}", why)
            for n in builder.kernel_operators
        }
        fallback = Kernel(NO_KERNEL, refusals)
    best = next(iter(chosen.values()), fallback)
    kernels = {name: chosen.get(name, fallback) for name in (*_needed(builder), *chosen)}
    functions = {name: kernel.functions[name] for name, kernel in kernels.items()}
    return replace(
        best,
        functions={**reference.functions, **functions},
        operators={name: kernel.name for name, kernel in kernels.items()},
        reason=_summarized([best.reason, *_assignments(kernels), *set_aside] if chosen else causes),
        set_aside=tuple(set_aside),
        # A library registers all of its operators or none.
        register=best.register if all(chosen.get(n) is best for n in best.functions) else None,
    )


def _assignments(kernels: dict[str, Kernel]) -> list[str]:
    """Which operators run on each kernel, if there is more than one."""
    operators: dict[str, list[str]] = {}
    for name, kernel in kernels.items():
        operators.setdefault(str(kernel), []).append(name)
    if len(operators) == 1:
        return []
    return [
        f"{', '.join(names)} {'run' if names[1:] else 'runs'} on {kernel}"
        for kernel, names in operators.items()
    ]


def _summarized(parts: list[str]) -> str:
    """Join the first lines of the parts into one line, and put their other lines below it."""
    firsts, rests = zip(*(part.partition("\n")[::2] for part in parts), strict=True)
    return "\n".join(["; ".join(firsts), *filter(None, rests)])


def _raise_no_native_kernel(what: str, why: str, *args: Any) -> NoReturn:
    raise KernelError(f"OPDECK_KERNELS=native, but {what} has no native kernel: {why}")


def _warn_once(builder: Declaration, kernel: Kernel) -> Kernel:
    """Warn of a fallback once for each cause, however many ops it affects."""
    if (causes := "\n".join(kernel.set_aside)) and causes not in _warned:
        _warned.add(causes)
        warnings.warn(
            f"opdeck runs op {builder.NAME!r} on its {kernel} kernel. "
            f"`opdeck report` shows every op's kernel. Skipped:\n{causes}",
            KernelFallbackWarning,
            stacklevel=2,
        )
    return kernel
