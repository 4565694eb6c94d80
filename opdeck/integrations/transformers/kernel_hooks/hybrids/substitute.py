"""Replaces one function of a modeling file, in the calls for which a trial shows that it may."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from types import FunctionType, SimpleNamespace

import torch
from torch import Tensor, nn

from opdeck._utils.objects.functions import rebuilt
from opdeck._utils.tensors import Randn, are_close, seeded_randn, tensors_in
from opdeck._utils.torch_internals import tree_map_only
from opdeck.graphs.guards.check import GuardedCheck, Recording
from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.selection.dispatch import has_kernel

Arguments = Mapping[str, object]

_PLAIN_TENSORS = (Tensor, nn.Parameter)
_SILENT = SimpleNamespace(warning_once=lambda *_: None)


@dataclass(frozen=True)
class Substitute:
    """An implementation, on one of opdeck's operators, of a function that modeling files define.

    Attributes:
        name: The function's name in the modeling files.
        function: It is passed, by keyword, those arguments that its signature names. For a call
            that it cannot take, it changes nothing and returns None.
        trials: Yields calls on which the two functions must agree, in their results and in what
            they write. The results' strides may differ.
        narrows_result: The first result has the dtype of `hidden_states`, as it has from the
            model's own GPU kernel.
    """

    name: str
    function: Callable[..., object | None]
    builder: type[OpBuilder]
    operator: Operator
    trials: Callable[[Randn], Iterable[Arguments]]
    narrows_result: bool = False


class CheckedSubstitute:
    """A substitute that is bound to one modeling file's function, and checked against it."""

    def __init__(self, substitute: Substitute, stock: FunctionType) -> None:
        self._substitute, self._stock = substitute, stock
        declared = inspect.signature(stock).parameters.values()
        named = [each for each in declared if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._positions = [each.name for each in named]
        self._defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        wanted = inspect.signature(substitute.function).parameters
        self._taken = {each.name for each in declared if each.name in wanted}
        self._checks: dict[str, tuple[GuardedCheck, set[object]]] = {}  # by device type

    def __call__(self, *args: object, **kwargs: object) -> object | None:
        """Return the results, or None if the model's own function must run."""
        arguments = dict(zip(self._positions, args, strict=False), **kwargs)
        device = _device_of(tensors_in(arguments))
        if device is None or len(arguments) != len(args) + len(kwargs):
            return None
        if not has_kernel(self._substitute.builder, self._substitute.operator.name, device.type):
            return None
        check, names_read = self._check_for(device)
        if not check.passed:
            return None
        for name, value in arguments.items():
            if name in self._taken or name not in names_read:
                continue
            if isinstance(value, Tensor) or value != self._defaults.get(name):
                return None  # such as the bounds of packed sequences
        return self._run(arguments)

    def _run(self, arguments: Arguments) -> object | None:
        given = {**self._defaults, **arguments}
        return self._substitute.function(
            **{name: given[name] for name in self._taken & given.keys()}
        )

    def _check_for(self, device: torch.device) -> tuple[GuardedCheck, set[object]]:
        """The trial's result, and the names in the code that ran. It can read no other option."""
        known = self._checks.get(device.type)
        if known is None or not known[0].guard.holds():
            check = GuardedCheck(lambda recording: self._agrees(device, recording))
            names_read: set[object] = set()
            for code in check.guard.trace.code:
                names_read.update(code.co_varnames, code.co_cellvars, code.co_consts)
            known = self._checks[device.type] = check, names_read
        return known

    def _agrees(self, device: torch.device, recording: Recording) -> bool:
        """Run the trials. They fail if another package's kernel serves this device."""
        stock = self._stock
        if hasattr(stock, "__wrapped__"):  # transformers' wrapper would log that it is slow
            stock = rebuilt(stock, {"logger": _SILENT})
        for ours in self._substitute.trials(seeded_randn(device=device)):
            theirs = tree_map_only(Tensor, torch.clone, dict(ours))
            with recording():
                expected = stock(**theirs)
            actual = self._run(ours)
            if self._substitute.narrows_result:
                expected = _narrowed(expected, tensors_in(ours["hidden_states"])[0].dtype)
            if _structure(actual) != _structure(expected):
                return False
            if not are_close(tensors_in((actual, ours)), tensors_in((expected, theirs))):
                return False
        return True


@cache
def checked(substitute: Substitute, stock: FunctionType) -> CheckedSubstitute:
    """All the classes of a modeling file share its trials."""
    return CheckedSubstitute(substitute, stock)


def _device_of(tensors: list[Tensor]) -> torch.device | None:
    """None unless all are on one device, and of a kind that kernels take."""
    devices = set()
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TENSORS or tensor.dtype is torch.float64 or tensor.is_meta:
            return None
        devices.add(tensor.device)
    return devices.pop() if len(devices) == 1 else None


def _narrowed(results: Tensor | tuple[Tensor, ...], dtype: torch.dtype) -> object:
    if isinstance(results, Tensor):
        return results.to(dtype)
    return results[0].to(dtype), *results[1:]


def _structure(results: object) -> object:
    return tree_map_only(Tensor, lambda tensor: tensor.dtype, results)
