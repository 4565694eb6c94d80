"""One operator's declaration, and the rules that hold for a call of any."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck._utils import torch_internals as internals
from opdeck._utils.tensors import is_autocasting, tensors_in
from opdeck._utils.text import unknown
from opdeck.op_builder.checks import PREFIX, Output, refusal, require

Function = Callable[..., Any]

# The usual call, written out for each schema as a dataclass's methods are. A small one takes about
# 3 µs, and a loop over `*args` would add a quarter.
_CALL = """
def call({arguments}):
    try:
        if (
            is_dynamo_compiling()
            or has_torch_function({tensors})
            or is_transformed()
            or (is_grad_enabled() and ({needs_grad}))
            or ({has_autocast_rule} and is_any_autocast_enabled())
        ):
            return self._call_with_care({arguments})
        return call_boxed(handle, {arguments})
    except RuntimeError as error:
        return self._after_refusal(error, {arguments})
"""
_SCOPE: dict[str, Any] = {
    "any_requires_grad": internals.any_requires_grad,
    "call_boxed": internals.call_boxed,
    "is_any_autocast_enabled": internals.is_any_autocast_enabled,
    "is_transformed": internals.is_transformed,
    "has_torch_function": torch.overrides.has_torch_function_variadic,
    "is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
    "is_grad_enabled": torch.is_grad_enabled,
}
_NEEDS_GRAD = {
    "Tensor": "{0}.requires_grad",
    "Optional[Tensor]": "({0} is not None and {0}.requires_grad)",
    "List[Tensor]": "any_requires_grad({0})",
}


@dataclass(frozen=True)
class CheckedOnce:
    """A kernel's function that remembers which calls have passed the operator's check.

    `wrap(checked, unchecked, argument types)` gives the function that then takes its calls.
    """

    function: Function
    wrap: Callable[[Function, Function, Iterable[str]], Function]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


@dataclass(eq=False, repr=False)
class Operator:
    """An operator of the `OpBuilder` that lists it. Call it with all its arguments, by position.

    - `outputs(*args)` checks the arguments without reading values, and describes the results.
    - `reference(*args)` computes them in plain torch. Without a `backward`, autograd follows it.
    - `backward(call, *grads)` gives a gradient for each name in the set `call.needs`. `call` also
      has the tensors named in `saves` (default: all arguments) and the other arguments. `forward`
      is an operator that runs instead when a gradient is needed, with further, named results.
    - `autocast(device_type, *args)` is the first argument's dtype under autocast.
    - `sharding(args)` yields layouts, as `sharding.sharding_rule` describes.
    - `samples(generator, quick)` yields its `Sample`s, unless the op's samples.py does.
    - `host_only`: nothing calls it on other devices than the CPU, so they need no kernel for it.
    - `device_only`: the reverse. The CPU has only its reference.
    - `replayable`: its C++ kernel touches values only inside `launch`, so a graph can hold it.
    - `tags` are added to its definition in torch.
    """

    schema: str
    _: KW_ONLY
    outputs: Function
    reference: Function
    backward: Function | None = None
    saves: Sequence[str] | None = None
    forward: "Operator | None" = None
    autocast: Function | None = None
    sharding: Function | None = None
    samples: Function | None = None
    host_only: bool = False
    device_only: bool = False
    replayable: bool = False
    tags: Sequence[torch.Tag] = ()

    def __post_init__(self) -> None:
        parsed = internals.parse_schema(self.schema)
        self.name = self.schema.partition("(")[0].strip()
        self.argument_types = {argument.name: str(argument.type) for argument in parsed.arguments}
        self.result_count, self.writes = len(parsed.returns), parsed.is_mutable
        self.returns_alias = any(result.alias_info for result in parsed.returns)
        # What a call that needs a gradient goes to: eagerly, and while it is traced.
        self.with_gradient: Sequence[Function] = ()
        # Given the names that need a gradient, and an argument. False asks for another time.
        self.check_backward: Callable[[set[str], Tensor], bool] | None = None

        self.result_names = [result.name for result in parsed.returns]
        tensors = [name for name, kind in self.argument_types.items() if "Tensor" in kind]
        self.savable = tensors + list(filter(None, (self.forward or self).result_names))
        self.saved = tuple(tensors if self.saves is None else self.saves)
        self._check_gradient_fields()

    def _check_gradient_fields(self) -> None:
        if isinstance(self.saves, str) and not set(self.saves) <= set(self.savable):
            raise TypeError(f"{self.name}'s `saves` must be a tuple, such as ({self.saves!r},)")
        for name in self.saved:
            if name not in self.savable:
                raise ValueError(f"{self.name} saves {unknown(name, 'tensor', self.savable)}")
        types = list(self.argument_types.values())
        if self.forward and list(self.forward.argument_types.values()) != types:
            raise ValueError(f"{self.name}'s `forward` must take the same arguments as it does")

    def __call__(self, *args: Any) -> Any:
        return self.call(*args)

    def bind(self, overload: internals.OpOverload) -> None:
        kinds = {f"a{n}": kind for n, kind in enumerate(self.argument_types.values())}
        tests = {a: _NEEDS_GRAD[kind].format(a) for a, kind in kinds.items() if kind in _NEEDS_GRAD}
        source = _CALL.format(
            arguments=", ".join(kinds),
            tensors=", ".join(tests),
            needs_grad=" or ".join(tests.values()),
            has_autocast_rule=bool(self.autocast),
        )
        exec(source, scope := {**_SCOPE, "self": self, "handle": overload._handle})
        self.overload, self.call = overload, scope["call"]

    def _call_with_care(self, *args: Any) -> Any:
        tensors = tensors_in(args)
        if self.autocast and is_autocasting(args[0]):
            args = (args[0].to(self.autocast(args[0].device.type, *args)), *args[1:])
        if _has_float64(tensors, args):
            return self.on_reference(*args)
        if self.writes:  # autograd's rules for writes are its caller's to keep
            return self.overload(*args)
        needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if internals.is_transformed() or (needs_grad and not self.backward):
            return self.on_reference(*args)
        if not needs_grad:
            return self.overload(*args)
        # A traced graph must hold the gradient, so it takes the slower way through the dispatcher.
        results = self.with_gradient[torch.compiler.is_compiling()](*args)
        if self.forward:
            return results[0] if self.result_count == 1 else results[: self.result_count]
        return results

    def _after_refusal(self, error: RuntimeError, *args: Any) -> Any:
        """A native kernel guards itself, so its call is looked at here only once it has refused."""
        if type(error) is not RuntimeError or not str(error).startswith(PREFIX):
            raise error
        if _has_float64(tensors_in(args), args):
            return self.on_reference(*args)
        raise refusal(error) from None

    def check(self, *args: Any) -> Any:
        device = None
        for name, value in zip(self.argument_types, args, strict=True):
            for index, tensor in enumerate(tensors_in(value)):
                device = device or tensor.device
                if tensor.device != device or tensor.layout is not torch.strided:
                    label = name if tensor is value else f"{name}[{index}]"
                    require(tensor.layout is torch.strided, label, " must be dense")
                    raise refusal(label, " must be on ", device, ", not on device ", tensor.device)
        return self.outputs(*args)

    def fake(self, *args: Any) -> Any:
        described, like = self.check(*args), tensors_in(args)[0]
        if isinstance(described, (Output, Tensor)):
            return like.new_empty(described.shape, dtype=described.dtype)
        return described and tuple(like.new_empty(o.shape, dtype=o.dtype) for o in described)

    def guarded(self, function: Function, *, native: bool = False) -> Function:
        """A kernel's function, under the rules for bad arguments, float64 and autocast."""
        if function is self.reference:
            return self.on_reference
        checked = partial(self._on_native if native else self._on_python, function)
        if not isinstance(function, CheckedOnce):
            return checked
        unchecked = partial(_without_autocast, function.function)
        return function.wrap(checked, unchecked, self.argument_types.values())

    def on_reference(self, *args: Any) -> Any:
        if (first := tensors_in(args)[:1]) and is_autocasting(first[0]):
            with torch.autocast(first[0].device.type, enabled=False):
                return self.on_reference(*args)
        self.check(*args)
        return internals.tree_map_only(Tensor, Tensor.contiguous, self.reference(*args))

    def _on_python(self, function: Function, *args: Any) -> Any:
        if _has_float64(tensors_in(args), args):
            return self.on_reference(*args)
        self.check(*args)
        return _without_autocast(function, *args)

    def _on_native(self, function: Function, *args: Any) -> Any:
        try:
            return function(*args)
        except RuntimeError as error:
            return self._after_refusal(error, *args)


def _without_autocast(function: Function, *args: Any) -> Any:
    with internals.without_autocast():
        return function(*args)


def _has_float64(tensors: list[Tensor], args: tuple[Any, ...]) -> bool:
    return any(t.dtype is torch.float64 for t in tensors) or any(a is torch.float64 for a in args)
