"""Runs a module's own code in one process: unsharded, and then as each rank would run it.

The linear layers only record their inputs and return random values. So no weights are needed, and a
difference shows at the layer where it arises.
"""

import copy
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import MethodType

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from opdeck._utils.objects.methods import has_own_forward
from opdeck._utils.objects.module_copies import shallow_copy
from opdeck._utils.torch_internals import Args, Kwargs
from opdeck.parallel.planning.library import model_library
from opdeck.parallel.planning.modules import (
    features,
    find,
    is_experts,
    is_linear,
    join_path,
    memoryless_zeros,
    output_dim,
    owner_of,
    set_size,
)
from opdeck.parallel.planning.regions import Region
from opdeck.parallel.planning.tracing.trace import Arguments
from opdeck.parallel.shards.gathered_weight import ReadOnly, unreadable
from opdeck.parallel.shards.spec import Range, Ranges, length, take_shard

_MAX_VALUES = 1 << 20  # a larger parameter repeats one random row


@dataclass
class Pass:
    """One run's results. `leaves` names each autograd leaf: a parameter, input or stub output."""

    output: object = None
    inputs: dict[str, list[Tensor]] = field(default_factory=dict)  # of each linear layer
    leaves: dict[Tensor, str] = field(default_factory=dict)


class Simulation:
    """Runs a meta copy of a module. `regions` pairs each region inside it with its path."""

    def __init__(self, module: nn.Module, regions: Iterable[Region]) -> None:
        self.module = meta_copy(module)
        regions = list(regions)
        self.regions = [
            (path, replace(region, module=self.module.get_submodule(path)))
            for path, part in module.named_modules(remove_duplicate=False)
            for region in regions
            if region.module is part
        ]

    def run(
        self, arguments: Arguments, like: Tensor, head_ranges: Sequence[Range] = (), ranks: int = 1
    ) -> Pass:
        """Runs on the device and in the dtype of `like`.

        `head_ranges` has one rank's range for each region, or is empty for the unsharded pass.
        """
        root, found = _independent_copy(self.module), Pass()
        kept: dict[str, Ranges] = {}  # of each column's outputs
        for path, part in root.named_modules():
            if is_linear(part):
                part.forward = partial(_linear_stub, found, path, features(part), kept, like)
            elif is_experts(part):
                part.forward = lambda hidden_states, *_, **__: hidden_states
            _fill(part, path, found, like)
        for (path, region), head_range in zip(self.regions, head_ranges, strict=False):
            _shard(root.get_submodule(path), region, head_range, ranks)
            for name in region.policy.columns:
                kept[join_path(path, name)] = region.column_ranges(name, head_range)
        with _CopyingLeaves(found):
            args, kwargs = copy.deepcopy(arguments)
        torch.default_generator.manual_seed(0)
        # An activation checkpoint around a first call must not count what this pass saves.
        with saved_tensors_hooks(Tensor.detach, Tensor.detach):
            found.output = root.forward(*args, **kwargs)
        return found


def meta_copy(module: nn.Module) -> nn.Module:
    """A copy whose float parameters are zeros that take no memory."""
    root = _independent_copy(module)
    for part in root.modules():
        for name, parameter in part._parameters.items():
            if type(parameter) is nn.Parameter and parameter.is_floating_point():
                zeros = memoryless_zeros(parameter, torch.float32)
                part._parameters[name] = nn.Parameter(zeros)
    model_library().make_portable(root)
    return root


def _independent_copy(module: nn.Module) -> nn.Module:
    """A shallow copy whose methods, containers and plain tensors do not refer to the original."""
    root = shallow_copy(module)
    copies = {id(module.get_submodule(path)): part for path, part in root.named_modules()}
    for part in root.modules():
        own = vars(part)
        for name, value in list(own.items()):
            if isinstance(value, MethodType) and id(value.__self__) in copies:
                own[name] = MethodType(value.__func__, copies[id(value.__self__)])
            elif name == "forward":
                del own[name]
            elif type(value) in (list, dict, set):
                own[name] = value.copy()
            elif type(value) is Tensor:  # such as a cache, which the code may write to
                own[name] = value.detach().clone()
    return root


def _random(name: str, shape: Sequence[int], like: Tensor) -> Tensor:
    """A random leaf, which has the same values for the same name in every pass."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(tuple(shape), generator=generator, dtype=torch.float32, device="cpu")
    return values.to(like).requires_grad_()


def _fill(part: nn.Module, path: str, found: Pass, like: Tensor) -> None:
    is_stub = has_own_forward(part) and not isinstance(part.forward, MethodType)
    for name, parameter in part._parameters.items():
        if type(parameter) is nn.Parameter and parameter.is_floating_point():
            is_large = is_stub or parameter.numel() > _MAX_VALUES
            shape = parameter.shape[-1:] if is_large else parameter.shape
            leaf = _random(join_path(path, name), shape, like)
            found.leaves[leaf] = join_path(path, name)
            part._parameters[name] = leaf.expand(parameter.shape)  # type: ignore[assignment]
    for name, buffer in part._buffers.items():
        if buffer is not None:
            values = torch.ones_like(buffer, device="cpu") if buffer.is_meta else buffer.detach()
            is_widened = buffer.is_floating_point() and like.dtype is torch.float32
            dtype = like.dtype if is_widened else buffer.dtype
            part._buffers[name] = values.to(like.device, dtype, copy=True)


def _linear_stub(
    found: Pass, path: str, sizes: tuple[int, int], kept: dict[str, Ranges], like: Tensor, x: Tensor
) -> Tensor:
    calls = found.inputs.setdefault(path, [])
    calls.append(x.clone())
    if not kept and x.shape[-1] != sizes[0]:  # a rank's pass is checked by comparison instead
        raise ValueError(f"{path} takes {sizes[0]} features, not {x.shape[-1]}")
    leaf = _random(f"{path} {len(calls)}", (*x.shape[:-1], sizes[1]), like)
    found.leaves[leaf] = path
    return take_shard(leaf, -1, kept[path]) if path in kept else leaf.clone()


def _shard(module: nn.Module, region: Region, head_range: Range, ranks: int) -> None:
    policy = region.policy
    for name, value in region.local_attributes(head_range, ranks).items():
        owner, attribute = owner_of(module, name)
        if isinstance(owner, nn.Module):  # any other is refused when the model is sharded
            setattr(owner, attribute, value)
    for name in policy.per_head:
        if (table := find(module, name)) is not None:
            owner, attribute = owner_of(module, name)
            owner._parameters[attribute] = take_shard(table, -1, (head_range,))
    for name in region.layer_names:
        layer, is_row = find(module, name), name == policy.row
        if is_row:
            set_size(
                layer, 1 - output_dim(layer), (head_range[1] - head_range[0]) * region.head_size
            )
        else:
            set_size(layer, output_dim(layer), length(region.column_ranges(name, head_range)))
        for key, parameter in layer._parameters.items():
            if parameter is not None and not (is_row and key == "bias"):
                layer._parameters[key] = ReadOnly(parameter, partial(_refuse, f"{name}.{key}"))


def _refuse(name: str) -> Tensor:
    raise RuntimeError(f"its code reads {name}, and {unreadable()}")


class _CopyingLeaves(TorchFunctionMode):
    """Lets `deepcopy` take tensors from the middle of autograd's graph, at any depth."""

    def __init__(self, found: Pass) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        leaf = args[0].detach().clone().requires_grad_(args[0].requires_grad)
        self._found.leaves[leaf] = "an input"
        return leaf.clone()
