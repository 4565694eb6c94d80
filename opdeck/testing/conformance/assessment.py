"""Checks and times each operator of an op, on the kernel that a backend gets."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from opdeck._utils.errors import is_interruption
from opdeck.accelerator import get_accelerator
from opdeck.op_builder import Kernel, OpBuilder, Sample, check_kernel
from opdeck.op_builder.contract.kernel import REFERENCE
from opdeck.op_builder.selection.harness import check_sample, copy_arguments
from opdeck.testing.timing import race

_SECONDS_FOR_AN_OPERATOR = 0.04


@dataclass
class RejectedKernel:
    kernel: str
    outcome: str
    reason: str


@dataclass
class Assessment:
    """A row of the table. Its fields are the keys of the JSON file, so they are a stored format.

    `verdict` is "passed", "failed" with an `error`, or "fallback" if the kernel is correct but
    `set_aside` lists a preferred one that was rejected. `workload` labels the timed call, which
    comes from the op's `workload.py`. The times are medians, with the device's work finished.
    What does not apply is None.
    """

    op: str
    operator: str
    kernel: str
    verdict: str = "passed"
    error: str | None = None
    set_aside: list[RejectedKernel] = field(default_factory=list)
    workload: str | None = None
    seconds: float | None = None
    reference_seconds: float | None = None
    speedup: float | None = None


def assess(builder: OpBuilder, kernel: Kernel) -> list[Assessment]:
    errors, workload = _errors_on_samples(builder, kernel), workload_of(builder)
    rows = []
    for operator, name in kernel.operators.items():
        row = Assessment(builder.NAME, operator, name, error=errors.get(operator))
        row.set_aside = [
            RejectedKernel(verdict.kernel, verdict.outcome, verdict.reason)
            for verdict in kernel.verdicts
            if verdict.operator == operator and verdict.outcome != "passed"
        ]
        if not row.error and (sample := workload.get(operator)):
            row.workload = sample.label
            row.error = _error_of(_check_and_time, row, builder, kernel, sample)
        if row.error:
            row.verdict = "failed"
        elif row.set_aside:
            row.verdict = "fallback"
        rows.append(row)
    return rows


def workload_of(builder: OpBuilder) -> dict[str, Sample]:
    """Each operator's call of a realistic size. An op from outside may have none."""
    if importlib.util.find_spec(module := f"{builder.package}.workload") is None:
        return {}
    samples = importlib.import_module(module).workload(torch.Generator().manual_seed(0))
    return {sample.operator: sample for sample in samples}


def _errors_on_samples(builder: OpBuilder, kernel: Kernel) -> dict[str, str]:
    """The errors by operator. They are checked singly, which is slow, only after a failure."""
    if (first := _error_of(_check_samples, builder, kernel)) is None:
        return {}
    errors = {}
    for operator in kernel.operators:
        alone = replace(kernel, functions={operator: kernel.functions[operator]})
        if error := _error_of(_check_samples, builder, alone):
            errors[operator] = error
    return errors or dict.fromkeys(kernel.operators, first)


def _check_samples(builder: OpBuilder, kernel: Kernel) -> None:
    if get_accelerator().traits.compiles_steps:  # otherwise it compiles a program for each result
        functions = {
            name: function if builder.kernel_operators[name].host_only else partial(_step, function)
            for name, function in kernel.functions.items()
        }
        kernel = replace(kernel, functions=functions)
    if check_kernel(builder, kernel) == 0:
        raise AssertionError("it has no samples to be checked on")


def _error_of(check: Callable[..., object], *args: object) -> str | None:
    try:
        check(*args)
    except Exception as error:
        if is_interruption(error):
            raise
        return str(error) if isinstance(error, AssertionError) else repr(error)
    return None


def _check_and_time(row: Assessment, builder: OpBuilder, kernel: Kernel, sample: Sample) -> None:
    """The step that is checked is the one that is timed, so a lazy device compiles it once."""
    steps = {
        REFERENCE: partial(_step, builder.kernel_operators[sample.operator].on_reference),
        row.kernel: partial(_step, kernel.functions[sample.operator]),
    }
    check_sample(builder, replace(kernel, functions={sample.operator: steps[row.kernel]}), sample)
    # Each gets its own arguments, since an operator may write to them.
    device = builder.target.device_type
    calls = {n: partial(step, *copy_arguments(sample.args, device)) for n, step in steps.items()}
    with torch.no_grad():
        seconds = race(calls, _SECONDS_FOR_AN_OPERATOR)
    row.seconds, row.reference_seconds = seconds[row.kernel], seconds[REFERENCE]
    if row.kernel != REFERENCE:
        row.speedup = row.reference_seconds / row.seconds


def _step(function: Callable[..., object], *args: object) -> object:
    results = function(*args)
    # A lazy device runs the call only now, and only if its results are still held.
    get_accelerator().mark_step()
    return results
