"""Records a GPU kernel function's allocations and launches, and replays them for similar calls.

Checking arguments, choosing tiles and finding the compiled kernel take longer than a small launch.
Their outcome depends only on the tensors' shapes, strides, dtypes, devices and alignment, and on
the other arguments. So the first call is recorded as a Python function, its *plan*, under those.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import default_group, is_deterministic, without_autocast
from opdeck.op_builder.contract.operator import CheckedOnce, Function

_MOST_PLANS = 1024
_TENSOR = "({0}.shape, {0}.stride(), {0}.dtype, {0}.device, {0}.data_ptr() % 16)"
_DESCRIPTIONS = {
    "Tensor": _TENSOR,
    "Optional[Tensor]": f"(None if {{0}} is None else {_TENSOR})",
    "List[Tensor]": f"tuple([{_TENSOR.format('t')} for t in {{0}}])",
    "List[int]": "tuple({0})",
}


def planned(function: Function) -> CheckedOnce:
    """Decorate a kernel function that reads no tensor values, and only allocates and launches.

    It must do so through `allocate`, `launch` and `call_torch`. A call that uses any tensor besides
    its arguments and the results of those gets no plan, and runs the function each time.
    """
    return CheckedOnce(function, _with_plans)


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor on the device of `like`."""
    tensor = like.new_empty(shape, dtype=dtype)
    if recording := _current.recording:
        recording.allocated(tensor)
    return tensor


def call_torch(function: Function, *args: Any) -> Any:
    """Call, as a step of the plan, a function of torch operators that returns a tensor or None."""

    def step(*args: Any) -> Any:
        with without_autocast():
            return function(*args)

    result = step(*args)
    if recording := _current.recording:
        recording.launched(step, args, result)
    return result


def note_launch(again: Callable[[], Function], args: tuple[Any, ...]) -> None:
    """Add a launch to the plan. `again()` returns the function that repeats it on new arguments."""
    if recording := _current.recording:
        recording.launched(again(), args)


def _with_plans(checked: Function, unchecked: Function, kinds: Iterable[str]) -> Function:
    """`kinds` are the types in the operator's schema."""
    parts = [_DESCRIPTIONS.get(kind, "{0}").format(f"a{n}") for n, kind in enumerate(kinds)]
    # A tuner's choice depends on these two as well.
    source = f"lambda {_parameters(len(parts))}: ({', '.join(parts)}, deterministic(), id(group()))"
    describe = eval(source, {"deterministic": is_deterministic, "group": default_group})
    plans: dict[Hashable, Function] = {}

    def call(*args: Any) -> Any:
        try:
            plan = plans.get(description := describe(*args))
        except RuntimeError:  # not a dense tensor, as the check will say
            return checked(*args)
        if plan:
            return plan(*args)
        outer, recording = _current.recording, _Recording(args)
        _current.recording = recording
        try:
            results = checked(*args)
        finally:
            _current.recording = outer
        if recording.launches and not recording.has_repeated_tensor:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plans[description] = recording.finish(results) or unchecked
        return results

    return call


class _Recording:
    """The source of a plan while it is recorded. Each tensor and constant gets a variable name."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        named = [(f"a{n}", arg) for n, arg in enumerate(args)]
        lists = [(name, arg) for name, arg in named if isinstance(arg, list)]
        named += [(f"{name}[{i}]", item) for name, items in lists for i, item in enumerate(items)]
        self._held = [value for _, value in named if isinstance(value, Tensor)]
        self._names = {id(value): name for name, value in named if isinstance(value, Tensor)}
        # If one tensor is passed twice, the plan could not tell which argument a launch uses.
        self.has_repeated_tensor = len(self._names) < len(self._held)
        self.launches = 0
        self._lines = [f"def plan({_parameters(len(args))}):"]
        self._scope: dict[str, Any] = {"empty": torch.empty}
        self._knows_every_tensor = True

    def allocated(self, tensor: Tensor) -> None:
        name = self._new_name(tensor)
        dtype, device = self._constant(tensor.dtype), self._constant(tensor.device)
        sizes = ", ".join(map(str, tensor.shape)) or "()"  # torch parses a tuple more slowly
        self._lines.append(f"{name} = empty({sizes}, dtype={dtype}, device={device})")

    def launched(
        self, again: Function, args: tuple[Any, ...], result: Tensor | None = None
    ) -> None:
        self.launches += 1
        call = self._constant(again) + self._source(args)
        self._lines.append(call if result is None else f"{self._new_name(result)} = {call}")

    def finish(self, results: Any) -> Function | None:
        self._lines.append(f"return {self._source(results)}")
        if not self._knows_every_tensor:
            return None
        exec("\n    ".join(self._lines), self._scope)
        return self._scope["plan"]

    def _new_name(self, tensor: Tensor) -> str:
        self._held.append(tensor)  # so that no other takes its id
        name = self._names[id(tensor)] = f"t{len(self._held)}"
        return name

    def _source(self, value: Any) -> str:
        # A NamedTuple without tensors is a constant, so that it keeps its type.
        is_record = hasattr(value, "_fields") and not tensors_in(value)
        if isinstance(value, (tuple, list)) and not is_record:
            return f"({''.join(f'{self._source(item)}, ' for item in value)})"
        if not isinstance(value, Tensor):
            return self._constant(value)
        self._knows_every_tensor &= id(value) in self._names
        return self._names.get(id(value), "")

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name


def _parameters(count: int) -> str:
    return ", ".join(f"a{n}" for n in range(count))


class _Current(threading.local):
    recording: _Recording | None = None


_current = _Current()
