"""A rank's quantized shard, in a wrapper that has the whole shape. DTensor cannot hold one."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.methods import Method
from opdeck._utils.torch_internals import make_wrapper, swap_implementations
from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.parallel.layers.linear import layer_hook
from opdeck.quantization.weight import QuantizedWeight, WrappedWeight

from .gathered_weight import Deferred, ShardSpec, WholeWeight, run_on_wholes, unreadable
from .spec import shard_specs_of
from .state_dict import quantized_dim

# A quantized module's methods that work on the shard.
_ON_SHARDS = ("_apply", "_save_to_state_dict", "_load_from_state_dict")
_KEEP_THE_CODES = ("aten::detach", "aten::alias", "aten::clone", "aten::_to_copy")


class ShardedWeight(Deferred, WrappedWeight):
    """Its codes are those of `local`. Its values are the whole weight's, where `spec` allows."""

    local: QuantizedWeight
    spec: ShardSpec | None  # the compiler's copy has none

    @staticmethod
    def __new__(cls, local: QuantizedWeight, shape: Any, spec: ShardSpec | None) -> "ShardedWeight":
        self = make_wrapper(cls, shape, dtype=local.dtype, device=local.device)
        self.local, self.spec = local, spec
        return self

    def full_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """The whole weight's float values. Every rank must call it."""
        if self.spec is None or torch.compiler.is_compiling():
            raise unreadable()
        return self.spec.gather(self.local.dequantize(dtype))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.spec is not None:
            self.spec.require_readable()
        return self.full_tensor(dtype)

    read = dequantize

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return nn.functional.linear(x, self, bias)

    def element_size(self) -> Any:
        return self.local.element_size()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedWeight({list(self.shape)}, local={self.local!r})"

    def around(self, local: Any) -> "ShardedWeight":
        """Another wrapper like it."""
        return ShardedWeight(local, self.shape, self.spec)

    def _own_part(self, values: Tensor) -> Tensor:
        if isinstance(values, ShardedWeight):
            return values.local
        is_whole = self.spec is not None and values.shape == self.shape
        return self.spec.own_part(values) if self.spec and is_whole else values

    def _set_data(self, values: Any) -> None:
        self.local.data = self._own_part(values)
        self.follow_local()

    data = property(Tensor.detach, _set_data)

    def follow_local(self) -> None:
        if (self.dtype, self.device) != (self.local.dtype, self.local.device):
            swap_implementations(self, self.around(self.local))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["local"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], _: Any, shape: Any, *__: Any) -> Any:
        return ShardedWeight(parts["local"], shape, None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, (self.local, self.shape, self.spec, isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        rebuild, arguments = self.__reduce_ex__(None)
        return rebuild(*copy.deepcopy(arguments, memo))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs, first = func.name(), kwargs or {}, args[0]
        if isinstance(first, cls) and name == "aten::copy_":
            first.local.copy_(first._own_part(args[1]))
            return first
        if isinstance(first, cls) and name in _KEEP_THE_CODES:
            with torch.inference_mode(first.is_inference()):
                if isinstance(local := func(first.local, **kwargs), QuantizedWeight):
                    return first.around(local)
        return run_on_wholes(func, args, kwargs)


def as_parameter(local: QuantizedWeight, shape: Any, spec: ShardSpec | None) -> Any:
    parameter: Any = nn.Parameter(ShardedWeight(local, shape, spec), requires_grad=False)
    parameter.local = local  # the very object, by which ties and adapters know it
    return parameter


def wrapped(local: QuantizedWeight, module: nn.Module, name: str, team: TensorParallelGroup) -> Any:
    """The parameter that stands for that shard of the module's."""
    cut, shape = shard_specs_of(module)[name], list(local.shape)
    shape[dim := quantized_dim(module, cut)] = cut.size
    stands_alone = getattr(layer_hook(module), "stands_alone", False)
    return as_parameter(local, shape, ShardSpec(team, dim, cut.held, stands_alone))


def _unpickled(local: QuantizedWeight, shape: Any, spec: ShardSpec, is_parameter: bool) -> Tensor:
    return (as_parameter if is_parameter else ShardedWeight)(local, shape, spec)


def local_shard(tensor: Any) -> Any:
    """This rank's tensor behind a stand-in for a whole weight. Any other is returned as it is."""
    return tensor.to_local() if type(tensor) in (ShardedWeight, WholeWeight) else tensor


@contextlib.contextmanager
def showing_shards(module: nn.Module) -> Iterator[None]:
    """The module's own quantized weights are this rank's plain ones, to read, change or replace."""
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
                table[name] = as_parameter(local_shard(table[name]), wrapper.shape, wrapper.spec)


class _OnShards(Method):
    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module)
        self.name = name

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "name": self.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.name = state.get("name", "")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with showing_shards(module := self.module):
            return getattr(type(module), self.name)(module, *args, **kwargs)


def wrap_methods(module: nn.Module) -> None:
    vars(module).update({name: _OnShards(module, name) for name in _ON_SHARDS})


def unwrap_methods(module: nn.Module) -> None:
    for name in _ON_SHARDS:
        if isinstance(vars(module).get(name), _OnShards):
            del vars(module)[name]
