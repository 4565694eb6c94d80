"""Chooses a configuration for each class of shapes, and keeps that choice for the process."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

import torch

from opdeck._utils import torch_internals as internals
from opdeck._utils.errors import tolerating
from opdeck._utils.settings import choice
from opdeck._utils.threads import run_in_new_thread
from opdeck.op_builder.build.digest import digest
from opdeck.op_builder.contract.declaration import DEFINED
from opdeck.op_builder.contract.kernel import REFERENCE, KernelFallbackWarning
from opdeck.op_builder.contract.operator import Function, Operator
from opdeck.op_builder.contract.target import target_for
from opdeck.op_builder.selection.harness import copy_arguments
from opdeck.op_builder.selection.locks import lock_for

from . import clock, records, trial
from .records import Record

Shapes = TypeVar("Shapes", bound=Hashable)

_MOST_TRIALS = 256  # of an operator in one process, whatever classes a program comes up with


class Tuner(Generic[Shapes]):
    """Finds the fastest of several functions that each compute one operator on a GPU.

    The first call for a class of shapes checks each function against the reference, and times those
    that pass. The result is cached on disk until the kernel, the device, its driver, Triton or
    torch changes. The default is used untimed under `OPDECK_TUNING=off` or deterministic
    algorithms, and for shapes that are first met during a graph capture or a trace. In a process
    group, all ranks use the choice of the first that meets the shapes.

    Only the device's time counts, with a cold cache, and a function must be 3% faster than an
    earlier one to replace it. If none passes the check, the reference runs, with a warning. If the
    timing run fails, as for lack of memory, the process warns and keeps the default. It also keeps
    the default once it has timed 256 classes for the operator. On a CPU, as in Triton's
    interpreter, nothing is timed.

    Args:
        operator: The `Operator` that the functions compute.
        configurations: `configurations(shapes)` returns the functions by name, the default first.
            `shapes` is a class of shapes: any hashable value whose `repr` is the same in every
            process.
        example: `example(shapes, generator)` returns the arguments to time them on, as CPU tensors.

    Create the tuner once, in the op's kernel module, and call `choose` in the kernel function. Here
    `_operator` is the op's `Operator`, and `launch(block, x, y, alpha)` runs its Triton kernel with
    that block size::

        from functools import partial

        import torch

        from opdeck.op_builder import Tuner

        def configurations(size):
            return {"256": partial(launch, 256), "1024": partial(launch, 1024)}

        def example(size, generator):
            x, y = torch.randn(2, size, generator=generator)
            return x, y, 0.5

        tuner = Tuner(_operator, configurations, example)

        def scaled_add(x, y, alpha):
            size = 2**16 if x.numel() < 2**20 else 2**24  # two classes of shapes
            return tuner.choose(size, x.device)(x, y, alpha)
    """

    def __init__(
        self,
        operator: Operator,
        configurations: Callable[[Shapes], Mapping[str, Function]],
        example: Callable[[Shapes, torch.Generator], tuple[Any, ...]],
    ) -> None:
        self.operator, self.configurations, self.example = operator, configurations, example
        self._names: dict[tuple[Shapes, torch.device], str] = {}
        self._set_aside: dict[tuple[Shapes, torch.device], Mapping[str, str]] = {}
        self._functions: dict[tuple[Shapes, torch.device, bool, int], Function] = {}
        self._trials = 0

    def choose(self, shapes: Shapes, device: torch.device) -> Function:
        """The function for these shapes on this device. The first choice may take seconds."""
        key = (shapes, device, internals.is_deterministic(), id(internals.default_group()))
        if function := self._functions.get(key):
            return function
        functions = self.configurations(shapes)
        if not functions or REFERENCE in functions:
            raise ValueError(
                f"{self.operator.name} needs configurations for {shapes}, none named {REFERENCE!r}"
            )
        if not clock.has_clock(device):  # not cached, since the CPU may be compiling for any GPU
            return next(iter(functions.values()))
        with lock_for((self, shapes, device)):  # not a global lock: tuned ops may call each other
            if key not in self._functions:
                self._functions[key] = self._decide(shapes, device, functions)
        return self._functions[key]

    def _decide(
        self, shapes: Shapes, device: torch.device, functions: Mapping[str, Function]
    ) -> Function:
        default, key = next(iter(functions)), (shapes, device)
        if len(functions) == 1 or internals.is_deterministic() or _is_turned_off():
            return functions[default]
        if key not in self._names:
            record = self._record(shapes, device, functions) if _may_measure(device) else None
            self._names[key] = record.chosen if record else default
            self._set_aside[key] = record.set_aside if record else {}
        functions = {**functions, REFERENCE: self.operator.on_reference}
        agreed = _first_ranks_choice(f"{self.operator.overload} {shapes!r}", self._names[key])
        if agreed in functions and agreed not in self._set_aside[key]:
            self._names[key] = agreed
        else:
            self._warn(shapes, f"cannot use the other ranks' {agreed!r}, and may round differently")
        if self._names[key] == REFERENCE:
            self._warn(shapes, "runs on its reference, since no configuration passed")
        return functions[self._names[key]]

    def _record(
        self, shapes: Shapes, device: torch.device, functions: Mapping[str, Function]
    ) -> Record | None:
        record, failure = None, ""

        def find() -> None:
            nonlocal record, failure
            try:
                record = self._recall_or_measure(shapes, device, functions)
            except Exception as error:  # most likely a lack of memory, so nothing is stored
                failure = repr(error)

        run_in_new_thread(find)
        if failure:
            self._warn(shapes, f"keeps its default, since its trial failed: {failure}")
        return record

    def _recall_or_measure(
        self, shapes: Shapes, device: torch.device, functions: Mapping[str, Function]
    ) -> Record | None:
        if device.index is not None:  # a thread starts on device 0
            torch.get_device_module(device.type).set_device(device)
        (op,) = (op for op in list(DEFINED.values()) if self.operator in op.operators)
        folder = records.folder_for(op(target_for(device.type)))
        path = folder / f"{self.operator.name}-{digest(repr(shapes))}.json"
        stored = records.read(path)
        # If none passed, the cause may have been temporary, such as a full disk.
        if stored and stored.seconds and {*stored.seconds, *stored.set_aside} == set(functions):
            return stored
        if self._trials >= _MOST_TRIALS:
            return None
        self._trials += 1
        args = copy_arguments(self.example(shapes, torch.Generator().manual_seed(0)), str(device))
        faults = trial.faults_of(self.operator, functions, args)
        right = {name: function for name, function in functions.items() if name not in faults}
        with lock_for(("timing", device)):  # two at once would slow each other
            seconds = trial.times_of(right, args, clock.DeviceClock(device))
        records.write(path, record := Record(self.operator.name, str(shapes), seconds, faults))
        return record

    def _warn(self, shapes: Shapes, what: str) -> None:
        message = f"For {shapes}, opdeck's {self.operator.name} {what}"
        warnings.warn(message, KernelFallbackWarning, stacklevel=2)


def _is_turned_off() -> bool:
    return choice("OPDECK_TUNING", ("on", "off")) == "off"


def _may_measure(device: torch.device) -> bool:
    if torch.compiler.is_compiling() or internals.is_in_fake_mode():
        return False
    return not target_for(device.type).is_capturing()


def _first_ranks_choice(subject: str, own: str) -> str:
    """Agree on one configuration, since they round differently and replicated values must match.

    The first rank to get here leaves its choice in the process group's store. A collective would
    hang, since the other ranks may never meet these shapes.
    """
    if internals.default_group() is not None:
        with tolerating(RuntimeError):  # the rank that hosts the store has exited
            key = f"opdeck/tuning/{digest(subject)}"
            return internals.default_store().compare_set(key, "", own).decode()
    return own
