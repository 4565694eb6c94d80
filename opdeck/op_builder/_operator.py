"""One operator's declaration, and the rules that hold for a call of any."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from opdeck._tensors import tensors_in
from opdeck._torch_internals import (
    any_requires_grad,
    call_boxed,
    is_transformed,
    parse_schema,
    tree_map_only,
    without_autocast,
)

from .checks import PREFIX, Output, refusal, require

Function = Callable[..., Any]


@dataclass(eq=False, repr=False)
class Operator:
    """An operator of the `OpBuilder` that lists it. Call it with all its arguments, by position.

    - `outputs(*args)` checks the arguments without reading values, and describes the results.
    - `reference(*args)` computes them in plain torch.
    - `backward(call, *grads)` gives gradients by argument name. `call` has the tensors named in
      `saves` (default: all arguments), the other arguments, and the set `needs`. `forward` is an
      operator whose further, named results it may save. Without it, autograd follows the reference.
    - `autocast(device_type, *args)` is the first argument's dtype under autocast.
    - `sharding(args)` yields layouts, as `sharding.sharding_rule` describes.
    - `samples(generator, quick)` yields its `Sample`s, unless the op's samples.py does.
    - `host_only`: nothing calls it on other devices than the CPU, so they need no kernel for it.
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

    def __post_init__(self) -> None:
        parsed = parse_schema(self.schema)
        self.name = self.schema.partition("(")[0].strip()
        self._arguments = [argument.name for argument in parsed.arguments]
        self._results = len(parsed.returns)
        self._writes = parsed.is_mutable
        # torch's operator, its handle and the one that autograd enters; `define` sets them.
        self._overload: Any = None
        self._handle: Any = None
        self._differentiable: Any = None

    def __call__(self, *args: Any) -> Any:
        # A small call takes about 3 µs, of which each further Python call here would be 3%.
        try:
            if (
                is_dynamo_compiling()
                or has_torch_function(args)
                or is_transformed()
                or (is_grad_enabled() and any_requires_grad(*args))
                or (self.autocast and not (args[0].is_cpu and not _is_autocast_enabled("cpu")))
            ):
                return self._call_with_care(*args)
            return call_boxed(self._handle, *args)
        except RuntimeError as error:
            return self._after_refusal(error, args)

    def _call_with_care(self, *args: Any) -> Any:
        if self.autocast and _is_autocasting(args[0]):
            args = (args[0].to(self.autocast(args[0].device.type, *args)), *args[1:])
        if self._writes:  # autograd's rules for writes are its caller's to keep
            return (self._on_reference if _has_float64(args) else self._overload)(*args)
        needs_grad = is_grad_enabled() and any(t.requires_grad for t in tensors_in(args))
        if is_transformed() or _has_float64(args) or (needs_grad and not self.backward):
            return self._on_reference(*args)
        if not needs_grad:
            return self._overload(*args)
        results = self._differentiable(*args)
        if self.forward:
            return results[0] if self._results == 1 else results[: self._results]
        return results

    def _after_refusal(self, error: RuntimeError, args: tuple[Any, ...]) -> Any:
        """A native kernel guards itself, so its call is looked at here only once it has refused."""
        if type(error) is not RuntimeError or not str(error).startswith(PREFIX):
            raise error
        if _has_float64(args):
            return self._on_reference(*args)
        raise refusal(error) from None

    def _check(self, *args: Any) -> Any:
        device = None
        for name, value in zip(self._arguments, args, strict=True):
            for index, tensor in enumerate(tensors_in(value)):
                device = device or tensor.device
                if tensor.device != device or tensor.layout is not torch.strided:
                    label = name if tensor is value else f"{name}[{index}]"
                    require(tensor.layout is torch.strided, label, " must be dense")
                    raise refusal(
                        label, " must be on ", device, ", not on another device: ", tensor.device
                    )
        return self.outputs(*args)

    def _fake(self, *args: Any) -> Any:
        described, like = self._check(*args), tensors_in(args)[0]
        if isinstance(described, (Output, Tensor)):
            return like.new_empty(described.shape, dtype=described.dtype)
        return described and tuple(like.new_empty(o.shape, dtype=o.dtype) for o in described)

    def _on_reference(self, *args: Any) -> Any:
        self._check(*args)
        first = tensors_in(args)[:1]
        if first and _is_autocasting(first[0]):
            with torch.autocast(first[0].device.type, enabled=False):
                return tree_map_only(Tensor, Tensor.contiguous, self.reference(*args))
        return tree_map_only(Tensor, Tensor.contiguous, self.reference(*args))

    def _guarded(self, function: Function, *, native: bool = False) -> Function:
        """A kernel's function, under the rules for bad arguments, float64 and autocast."""
        if function is self.reference:
            return self._on_reference
        return partial(self._on_native if native else self._on_python, function)

    def _on_python(self, function: Function, *args: Any) -> Any:
        if _has_float64(args):
            return self._on_reference(*args)
        self._check(*args)
        with without_autocast():
            return function(*args)

    def _on_native(self, function: Function, *args: Any) -> Any:
        try:
            return function(*args)
        except RuntimeError as error:
            return self._after_refusal(error, args)


_is_autocast_enabled = torch.is_autocast_enabled


def _is_autocasting(x: Tensor) -> bool:
    """Like torch's own, autocast here leaves float64 and integers alone."""
    return (
        x.is_floating_point()
        and x.dtype is not torch.float64
        and torch.amp.is_autocast_available(x.device.type)
        and torch.is_autocast_enabled(x.device.type)
    )


def _has_float64(args: tuple[Any, ...]) -> bool:
    dtypes = [t.dtype for t in tensors_in(args)] + [a for a in args if isinstance(a, torch.dtype)]
    return torch.float64 in dtypes
