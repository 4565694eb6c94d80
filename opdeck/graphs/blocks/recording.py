"""Records one run of a block's code: its operators, and the calls that stay calls of Python."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from opdeck._utils.schemas import is_composite, is_view, written_tensors
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, OpOverload, TorchDispatchMode
from opdeck.graphs.passes.values import PythonCall, mapped
from opdeck.graphs.step import KNOWN_NAMESPACES, Step

from .placeholders import Placeholder, TensorPlaceholder, Untraceable
from .size_tracer import SizeTracer, plain

# Each size and stride of these views is a product of those before it, whatever they are.
_REGULAR_VIEWS = {
    *("view", "_unsafe_view", "transpose", "permute", "t"),
    *("expand", "unsqueeze", "alias", "detach"),
}
# With torch's pointwise operators, these are the steps whose results' shapes are such products too.
_STEPS = {
    *("cat", "stack", "clone", "_to_copy", "copy_"),
    *("quantized_linear", "compact_linear", "compact_device_linear", "planar_linear"),
    "per_token_linear",
    *("norm", "gated_norm", "bias_activation", "rotate"),
}
_LITERALS = (type(None), bool, int)
_CONSTANTS = (float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class BlockRecorder(TorchDispatchMode):
    """Records steps, and writes Python expressions for their arguments.

    `names` maps an object's id to the program's expression for it. `uses` lists the sizes that the
    block's Python has depended on.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.uses: list[object] = []
        self.constants: dict[str, object] = {}
        self.names: dict[int, str] = {}
        self._is_paused = False

    @contextlib.contextmanager
    def tracing_sizes(self) -> Iterator[None]:
        with SizeTracer(self.uses), self:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the arithmetic that a placeholder does in place of the real call."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def add_call(
        self, function: str, args: Args, kwargs: Kwargs, *, takes_any_strides: bool = False
    ) -> str:
        """Has the program call the expression `function`. Returns the name of its result."""
        tensors: list[Tensor] = []
        name = f"result_{len(self.steps)}"
        source = f"{name} = {function}({self.arguments(args, kwargs, tensors)})"
        self._add_python(PythonCall(source, takes_any_strides), tensors, [])
        return name

    def add_tensor(self, source: str, tensor: Tensor) -> None:
        """Declares that the expression `source` gives a new, contiguous tensor like this one."""
        self._add_python(PythonCall(source), [], [tensor])

    def add_return(self, result: object) -> None:
        if result is None:
            raise Untraceable("it gives nothing")
        tensors: list[Tensor] = []
        self._add_python(PythonCall(f"return {self.expression(result, tensors)}"), tensors, [])

    def _add_python(self, call: PythonCall, args: list[Tensor], outputs: list[Tensor]) -> None:
        self.steps.append(Step(cast(OpOverload, call), _as_plain(args), {}, [*outputs]))

    def constant(self, value: object) -> str:
        self.constants[name := f"constant_{len(self.constants)}"] = value
        return name

    def arguments(self, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> str:
        if not all(type(name) is str and name.isidentifier() for name in kwargs):
            raise Untraceable("it passes a dict with unusual keys")
        parts = [self.expression(value, tensors) for value in args]
        parts += [f"{name}={self.expression(value, tensors)}" for name, value in kwargs.items()]
        return ", ".join(parts)

    def expression(self, item: object, tensors: list[Tensor]) -> str:
        """Python for `item`. Each tensor in it becomes `{}`, and is appended to `tensors`."""
        item = plain(item)
        kind = type(item)
        if kind is Placeholder or kind is TensorPlaceholder:
            return cast(Placeholder, item).source
        if kind in _LITERALS:
            return repr(item)
        if kind in _CONSTANTS:
            return self.constant(item)
        if isinstance(item, Tensor):
            tensors.append(item)
            return "{}"
        if kind is tuple or kind is list:
            items = "".join(f"{self.expression(each, tensors)}, " for each in cast(Args, item))
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            return f"dict({self.arguments((), cast(Kwargs, item), tensors)})"
        if id(item) not in self.names:
            raise Untraceable(f"it passes on a {kind.__name__}")
        return self.names[id(item)]

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self._is_paused:
            return func(*args, **kwargs)
        if is_composite(func):  # inference mode does not decompose these
            with self:
                return func.decompose(*args, **kwargs)
        if is_view(func) and torch.Tag.inplace_view not in func.tags:
            if name not in _REGULAR_VIEWS:
                self.uses.append(_sliced_size(func, args))
            return func(*args, **kwargs)
        is_known = func.namespace in KNOWN_NAMESPACES
        is_pointwise = torch.Tag.pointwise in func.tags
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not (is_known and (is_pointwise or name in _STEPS)) or is_random:
            raise Untraceable(f"it calls {func}")
        written = written_tensors(func, args, kwargs)
        if not all(tensor.untyped_storage() in self._storages() for tensor in written):
            raise Untraceable("it writes to a tensor that it did not make")
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            raise Untraceable(f"it calls {func}")
        outputs = [None if written else result]
        self.steps.append(Step(func, _as_plain(args), _as_plain(kwargs), outputs))
        return result

    def _storages(self) -> list[torch.UntypedStorage]:
        return [t.untyped_storage() for t in tensors_in([step.outputs for step in self.steps])]


def _as_plain(arguments: object) -> Any:
    """Detaches the tensors, since the passes take no subclass such as `Parameter`."""
    return mapped(arguments, Tensor, Tensor.detach)


def _sliced_size(view: OpOverload, args: Args) -> object:
    """The size of the dimension that the view slices, or else the whole shape."""
    for at, argument in enumerate(view._schema.arguments):
        if argument.name == "dim":
            dim = args[at] if at < len(args) else argument.default_value
            if isinstance(dim, int) and args[0].dim():
                return args[0].shape[dim]
    return args[0].shape
