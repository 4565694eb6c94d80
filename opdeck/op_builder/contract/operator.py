"""One operator's declaration, and the rules that hold for a call of any operator.

`outputs` runs before the reference and before any kernel that is written in Python. Native code
checks its own arguments, which keeps a small call cheap, and the harness requires it to raise the
same errors.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from opdeck._utils import torch_internals as internals
from opdeck._utils.tensors import is_autocasting, tensors_in
from opdeck._utils.text import unknown
from opdeck.op_builder.checks import PREFIX, Output, refusal, require

Function = Callable[..., Any]

# The fast path of a call. It is generated for each schema, as a dataclass's methods are: a small
# call takes about 3 µs, and a loop over `*args` would add a quarter to that.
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
            return self._call_slow_path({arguments})
        return call_boxed(handle, {arguments})
    except RuntimeError as error:
        return self._handle_native_error(error, {arguments})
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
    """A kernel function that caches which calls have passed the operator's argument check.

    `wrap(checked, unchecked, argument_types)` returns the function that takes the calls. It calls
    `checked` for arguments of a kind that it has not seen, and may skip the check for the others.
    """

    function: Function
    wrap: Callable[[Function, Function, Iterable[str]], Function]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


@dataclass(eq=False, repr=False)
class Operator:
    """One operator of an op: its schema, argument checks, reference and gradient.

    List it in the `operators` of an `OpBuilder`. Then call the `Operator` itself, with all its
    arguments by position. The gradient, autocast and `torch.func` support come with that call, and
    not with the bare operator in `torch.ops`.

    Args:
        schema: The signature, in torch's schema language. Mark what it mutates, as in `Tensor(a!)
            x`. Keep the names once it is released, since saved `torch.export` programs contain
            them.
        outputs: `outputs(*args)` checks the arguments without reading their values. It returns an
            `Output` or a tensor for a single result, a sequence of them for several, or `None`.
        reference: `reference(*args)` computes the results in plain torch, as new tensors. It runs
            wherever there is no kernel. Kernels are compared with it on float64 arguments, so it
            must not cast those down. It must also be portable, as `check_kernel` describes.
        backward: `backward(call, *grads)` gets a gradient for each result, and returns a dict of
            gradients by argument name. With several results, some `grads` may be `None`.
            `call.needs` is the set of names that need a gradient; `call` also has the tensors in
            `saves` and every argument that is not a tensor. A `Tensor[]` has a list of gradients.
            Without a `backward`, a call that needs a gradient runs on the reference.

            The reference must have the same gradient, since float64 calls and `torch.func`
            differentiate it, and `backward` is checked against it. For a frozen argument, return
            `None` and `detach` it in the reference. For a straight-through gradient, let the
            reference return `y.detach() + (x - x.detach())`.
        saves: The names of the tensors to save for `backward`: arguments, or named results. The
            default is every tensor argument.
        forward: Another operator of the same builder, which runs instead when a gradient is needed.
            It takes the same arguments and returns further named results, for `saves`.
        autocast: `autocast(device_type, *args)` returns the dtype to which the first argument is
            cast under autocast.
        sharding: The rule for DTensors. See `opdeck.op_builder.sharding`.
        samples: `samples(generator, quick)` yields the operator's `Sample` objects, if the
            package's samples.py does not.
        host_only: It is called only on the CPU. Other devices then need no kernel for it, and its
            reference need not be portable.
        device_only: The CPU needs no kernel for it, and runs the reference.
        replayable: A CPU graph may record the C++ kernel's work once and replay it on raw pointers,
            instead of calling the operator at each replay. The kernel must touch tensor values only
            inside `launch(body)` or `launch(items, grain, body)`, with a body that captures by
            value. It must create its results with `empty`, in order, and take working memory from
            `Scratch`. Indices change between replays, so check them in a first `launch`, and create
            a `Scratch` whose size depends on them inside the body.
        tags: `torch.Tag` values to add to its definition.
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
        self.call: Function = self._raise_unbound  # until a builder lists it
        # The functions for a call that needs a gradient: in eager mode, and under tracing.
        self.with_gradient: Sequence[Function] = ()
        # Checks a plugin's `backward`, given the names that need a gradient and one argument. It
        # returns False if the check could not run, and should be tried at the next call.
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

    def _raise_unbound(self, *args: object) -> NoReturn:
        raise RuntimeError(
            f"operator {self.name!r} cannot be called until an OpBuilder lists it in `operators`"
        )

    def bind(self, overload: internals.OpOverload) -> None:
        """Generate `call` for the overload that torch has defined from the schema."""
        kinds = {f"a{n}": kind for n, kind in enumerate(self.argument_types.values())}
        tests = {a: _NEEDS_GRAD[kind].format(a) for a, kind in kinds.items() if kind in _NEEDS_GRAD}
        source = _CALL.format(
            arguments=", ".join(kinds),
            tensors=", ".join(tests),
            needs_grad=" or ".join(tests.values()),
            has_autocast_rule=bool(self.autocast),
        )
        scope = {**_SCOPE, "self": self, "handle": overload._handle}
        exec(source, scope)
        scope["call"].__qualname__ = self.name  # for the TypeError about a missing argument
        self.overload, self.call = overload, scope["call"]

    def _call_slow_path(self, *args: Any) -> Any:
        tensors = tensors_in(args)
        if self.autocast and is_autocasting(args[0]):
            args = (args[0].to(self.autocast(args[0].device.type, *args)), *args[1:])
        if _has_float64(tensors, args):
            return self.on_reference(*args)
        if self.writes:  # the caller handles autograd and version counters for in-place operators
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

    def _handle_native_error(self, error: RuntimeError, *args: Any) -> Any:
        """A native kernel rejected its arguments. Run float64 on the reference, or else raise."""
        if type(error) is not RuntimeError or not str(error).startswith(PREFIX):
            raise error
        if _has_float64(tensors_in(args), args):
            return self.on_reference(*args)
        raise refusal(error) from None

    def check(self, *args: Any) -> Any:
        """Check the arguments' devices and layouts, and return what `outputs` does."""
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
        if not described:
            return described
        return tuple(like.new_empty(output.shape, dtype=output.dtype) for output in described)

    def guarded(self, function: Function, *, native: bool = False) -> Function:
        """Wrap a kernel function in the rules for invalid arguments, float64 and autocast."""
        if function is self.reference:
            return self.on_reference
        checked = partial(self._on_native if native else self._on_python, function)
        if not isinstance(function, CheckedOnce):
            return checked
        unchecked = partial(_without_autocast, function.function)
        return function.wrap(checked, unchecked, self.argument_types.values())

    def on_reference(self, *args: Any) -> Any:
        """Check the arguments and run the reference, with autocast off and contiguous results."""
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
            return self._handle_native_error(error, *args)


def _without_autocast(function: Function, *args: Any) -> Any:
    with internals.without_autocast():
        return function(*args)


def _has_float64(tensors: list[Tensor], args: tuple[Any, ...]) -> bool:
    return any(t.dtype is torch.float64 for t in tensors) or any(a is torch.float64 for a in args)
