"""A rank's quantized shard, in a wrapper that has the whole shape. DTensor cannot hold one."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from opdeck._utils.torch_internals import (
    Args,
    Kwargs,
    OpOverload,
    make_wrapper,
    swap_implementations,
)
from opdeck.parallel.pickling import Recipe, recipe, register_kind
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.quantization.weight import QuantizedWeight, WrappedWeight

from .gathered_weight import Deferred, Gatherer, WholeWeight, run_on_gathered, unreadable
from .state import is_standalone, quantized_dim, shard_specs_of

_KIND = "quantized shard"
_KEEP_THE_CODES = ("aten::detach", "aten::alias", "aten::clone", "aten::_to_copy")


class ShardedWeight(Deferred, WrappedWeight):
    """A quantized weight of the full shape, of which this rank stores only the shard `local`.

    Reading its values gathers the weight, where `gatherer` allows that.
    """

    gatherer: Gatherer | None  # the compiler's copy has none

    @staticmethod
    def __new__(
        cls, local: QuantizedWeight, shape: Sequence[int], gatherer: Gatherer | None
    ) -> "ShardedWeight":
        self = make_wrapper(cls, shape, dtype=local.dtype, device=local.device)
        self.local, self.gatherer = local, gatherer
        return self

    def full_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """The whole weight's float values. Every rank must call it."""
        if self.gatherer is None or torch.compiler.is_compiling():
            raise unreadable()
        return self.gatherer.gather(self.local.dequantize(dtype))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.gatherer is not None:
            self.gatherer.require_readable()
        return self.full_tensor(dtype)

    read = dequantize

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return nn.functional.linear(x, self, bias)

    def element_size(self) -> float:  # type: ignore[override]
        return self.local.element_size()

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        return f"ShardedWeight({list(self.shape)}, local={self.local!r})"

    def around(self, local: QuantizedWeight) -> "ShardedWeight":
        """A wrapper like this one, around another shard."""
        return ShardedWeight(local, self.shape, self.gatherer)

    def _local_part(self, values: Tensor) -> Tensor:
        if isinstance(values, ShardedWeight):
            return values.local
        if self.gatherer is not None and values.shape == self.shape:
            return self.gatherer.local_part(values)
        return values

    def _set_data(self, values: Tensor) -> None:
        self.local.data = self._local_part(values)
        self.follow_local()

    data = property(Tensor.detach, _set_data)

    def follow_local(self) -> None:
        if (self.dtype, self.device) != (self.local.dtype, self.local.device):
            swap_implementations(self, self.around(self.local))

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["local"], None

    @staticmethod
    def __tensor_unflatten__(  # type: ignore[override]
        parts: dict[str, QuantizedWeight], _: None, shape: Sequence[int], strides: Sequence[int]
    ) -> "ShardedWeight":
        return ShardedWeight(parts["local"], shape, None)

    def __reduce_ex__(self, protocol: object) -> Recipe:  # type: ignore[override]
        return recipe(
            _KIND, self.local, tuple(self.shape), self.gatherer, isinstance(self, nn.Parameter)
        )

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        rebuild, arguments = self.__reduce_ex__(None)
        return rebuild(*copy.deepcopy(arguments, memo))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name, kwargs, first = func.name(), kwargs or {}, args[0]
        if isinstance(first, cls) and name == "aten::copy_":
            first.local.copy_(first._local_part(args[1]))
            return first
        if isinstance(first, cls) and name in _KEEP_THE_CODES:
            with torch.inference_mode(first.is_inference()):
                if isinstance(local := func(first.local, **kwargs), QuantizedWeight):
                    return first.around(local)
        return run_on_gathered(func, args, kwargs)


def as_parameter(
    local: QuantizedWeight, shape: Sequence[int], gatherer: Gatherer | None
) -> ShardedWeight:
    parameter = cast(
        ShardedWeight, nn.Parameter(ShardedWeight(local, shape, gatherer), requires_grad=False)
    )
    parameter.local = local  # ties and adapters identify the shard by this very object
    return parameter


def wrap_shard(
    local: QuantizedWeight, module: nn.Module, name: str, group: TensorParallelGroup
) -> ShardedWeight:
    """The parameter that wraps `local`, the shard of the module's weight `name`."""
    spec, shape = shard_specs_of(module)[name], list(local.shape)
    dim = quantized_dim(module, spec)
    shape[dim] = spec.size
    return as_parameter(local, shape, Gatherer(group, dim, spec.held, is_standalone(module)))


def _unpickled(
    local: QuantizedWeight, shape: Sequence[int], gatherer: Gatherer, is_parameter: bool
) -> Tensor:
    return (as_parameter if is_parameter else ShardedWeight)(local, shape, gatherer)


register_kind(_KIND, _unpickled)


def local_shard(tensor: Tensor) -> Tensor:
    """The shard inside a `ShardedWeight` or `WholeWeight`. Other tensors are returned as is."""
    return tensor.to_local() if isinstance(tensor, ShardedWeight | WholeWeight) else tensor


@contextlib.contextmanager
def showing_shards(module: nn.Module) -> Iterator[None]:
    """Unwraps the module's quantized shards, so that the block may read, change or replace them."""
    table: dict[str, Any] = module._parameters
    wrappers = {name: weight for name, weight in table.items() if type(weight) is ShardedWeight}
    table.update({name: wrapper.local for name, wrapper in wrappers.items()})
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            if table[name] is wrapper.local:
                wrapper.follow_local()
                table[name] = wrapper
            elif isinstance(table[name], QuantizedWeight):
                table[name] = as_parameter(table[name].to_local(), wrapper.shape, wrapper.gatherer)
