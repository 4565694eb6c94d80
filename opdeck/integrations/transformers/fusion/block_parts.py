"""Collects the submodules and tensors of a block, which are the inputs of its fused program."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from operator import is_
from types import MethodType

from torch import Tensor, nn
from transformers import PreTrainedConfig

from opdeck._utils.objects.methods import Method, own_method
from opdeck.graphs.guards.trace import is_own_name
from opdeck.integrations.transformers.obstacles import has_active_hooks
from opdeck.integrations.transformers.position_attributes import extension as position_attributes
from opdeck.nn.layers import base_layer, is_quantized
from opdeck.parallel.hooks import is_backward_only
from opdeck.parallel.shards.quantized import local_shard
from opdeck.quantization.packed_tensor import parts_of
from opdeck.quantization.packings.registry import READERS
from opdeck.quantization.weight import QuantizedWeight

from .attention import AttentionConfig

PLAIN_DATA = (type(None), bool, int, float, str)
_OWN_TYPES = (Tensor, nn.Parameter, QuantizedWeight)
_BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_compiled_call_impl", "forward"}


class Parts:
    """A block's descendants. It holds no reference to the block, which owns it.

    A program inlines all of them but the `called` ones: linear layers with a hook, an adapter or a
    float weight. It can call those only as the block's last step.
    """

    def __init__(self, block: nn.Module) -> None:
        self.modules: list[nn.Module] = []
        self.called: set[nn.Module] = set()
        self._collected: list[Callable[[], bool]] = []
        # With whether each belongs to a linear layer.
        self._tables: list[tuple[Mapping[str, Tensor | None], bool]] = []
        self._settings: list[tuple[Mapping[str, object], list[object]]] = []
        self.is_fusable = self._add(block)

    def _add(self, module: nn.Module) -> bool:
        is_layer = isinstance(module, nn.Linear)
        self._tables += (module._parameters, is_layer), (module._buffers, False)
        # A guard does not look inside it.
        if type(config := vars(module).get("config")) is AttentionConfig:
            self._settings.append((settings := vars(config.config), list(settings.values())))
        for child in module._modules.values():
            if child is None:
                continue
            self.modules.append(child)
            runs_only_forward = _runs_only_forward(child)
            if isinstance(base_layer(child), nn.Linear) and not (
                runs_only_forward and is_quantized(child)
            ):
                self.called.add(child)
            elif runs_only_forward and self._add(child):
                self._collected += map(_collection_test, child._forward_hooks.values())
            else:
                return False
        return not module.training

    def is_same(self, other: "Parts") -> bool:
        ours, theirs = (
            (each.modules, each.called, len(each._collected), each.is_fusable)
            for each in (self, other)
        )
        return ours == theirs

    def has_new_settings(self) -> bool:
        return not all(
            len(settings) == len(values) and all(map(is_, settings.values(), values))
            for settings, values in self._settings
        )

    def is_observed(self) -> bool:
        """Whether this call of the model collects a part's outputs."""
        return any(is_collected() for is_collected in self._collected)

    def tensors(self) -> tuple[list[Tensor], Hashable] | None:
        """The tensors that a program reads, and a key of their formats. None if it cannot."""
        found: list[Tensor] = []
        forms: list[object] = []
        for table, is_layer in self._tables:
            for name, tensor in table.items():
                forms += name, type(tensor)
                if is_layer and tensor is not None and type(tensor) not in _OWN_TYPES:
                    tensor = local_shard(tensor)
                if type(tensor) is QuantizedWeight:
                    if not getattr(READERS.get(tensor.packing), "linears", None):
                        return None  # the device has no kernel of ours
                    forms += tensor.packing, tensor.code_layout, tensor.dtype
                    parts = parts_of(tensor)
                else:
                    parts = () if tensor is None else (tensor,)
                for part in parts:
                    if type(part) not in (Tensor, nn.Parameter) or not part.is_contiguous():
                        return None
                    forms += part.dtype, part.shape, part.device
                found += parts
        return found, tuple(forms)

    def structure(self, block: nn.Module) -> Hashable:
        """A key that is equal for blocks which differ only in their tensors and layer index."""
        described = [_module(block, is_block=True)]
        for module in self.modules:
            described.append(type(module) if module in self.called else _module(module))
        return tuple(described)


def _runs_only_forward(module: nn.Module) -> bool:
    """Whether a call runs no hook or compiled code, and a copy would call its own children."""
    pre_hooks = module._forward_pre_hooks.values()
    if has_active_hooks(module) or not all(map(is_backward_only, pre_hooks)):
        return False
    forward = own_method(module, "forward")
    is_copied = forward is None or isinstance(forward, Method) or not module._modules
    return is_copied and not module._compiled_call_impl


def _collection_test(hook: Callable[..., object]) -> Callable[[], bool]:
    """For one of transformers' own hooks, which acts only if its kind of output was asked for."""
    variables = inspect.getclosurevars(hook)
    key, collector = variables.nonlocals.get("key"), variables.globals.get("_active_collector")
    if key is None or collector is None:
        return lambda: True
    return lambda: key in (collector.get() or ())


def _module(module: nn.Module, *owners: nn.Module, is_block: bool = False) -> object:
    """`owners` are the modules whose attributes led to this one."""
    described = partial(_described, (module, *owners))
    attributes = [
        (name, value is None if name in position_attributes else described(value))
        for name, value in vars(module).items()
        if name not in _BASE_MODULE_ATTRIBUTES
    ]
    forward = None if is_block else own_method(module, "forward")
    children = tuple((name, child is None) for name, child in module._modules.items())
    return type(module), tuple(attributes), described(forward), children


def _described(owners: tuple[nn.Module, ...], value: object) -> object:
    """A hashable description. An `id` in it is never reused, as a guard keeps the value alive."""
    if type(value) in PLAIN_DATA:
        return repr(value)
    described = partial(_described, owners)
    if isinstance(value, (tuple, list)):
        return type(value), *map(described, value)
    if isinstance(value, dict):
        return dict, *map(described, value.items())
    if isinstance(value, (AttentionConfig, PreTrainedConfig)):
        config = value.config if isinstance(value, AttentionConfig) else value
        return type(value), type(config), repr(vars(config))
    if isinstance(value, nn.Module):
        if value in owners:  # as in a `forward` that is bound to its module
            return "owner", owners.index(value)
        return id(value) if value._modules else _module(value, *owners)
    if isinstance(value, partial):
        return partial, *map(described, (value.func, value.args, value.keywords))
    if isinstance(value, MethodType):
        return value.__func__, described(value.__self__)
    return type(value) if is_own_name(type(value).__module__) else id(value)
