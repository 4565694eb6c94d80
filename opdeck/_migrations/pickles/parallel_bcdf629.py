"""Converts release bcdf629's tensor-parallel models, whose parameters were plain shards.

A pickle may hold any part of a model, so each module is converted as soon as it is filled. That
release kept only a rank's own ranges, so the ranks exchange theirs.
"""

import gc
import traceback
import weakref
from typing import NoReturn, cast

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from opdeck._utils.objects.slots import Slot
from opdeck._utils.tensors import is_dtensor
from opdeck.parallel.planning.modules import holders_of_parameters
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.runtime.placement import mark_models, place
from opdeck.parallel.shards.gathered_weight import gather_whole
from opdeck.parallel.shards.partial_use import PartialUse
from opdeck.parallel.shards.spec import Ranges, ShardSpec, length
from opdeck.parallel.shards.state import (
    group_of,
    layer_of,
    partial_uses_of,
    set_partial_use,
    set_shard_spec,
    shard_specs_of,
)
from opdeck.quantization.weight import QuantizedWeight

from .parallel import Lookup, Root, SummedGradients, Team, convert_hooks, records_of

_RANGES: Slot[dict[str, tuple[int, Ranges]]] = Slot("_opdeck_slices")
# An optimizer's state is sharded as its parameters were, also if it is loaded later.
_stored_specs: weakref.WeakKeyDictionary[nn.Module, dict[str, ShardSpec]] = (
    weakref.WeakKeyDictionary()
)


class _Conversion:
    """Converts one model.

    It lives as long as the unpickler holds the record of its process group.
    """

    def __init__(self, group: TensorParallelGroup) -> None:
        self.group = group
        self.parts: set[nn.Module] = set()  # converted, and below no root so far
        self.successors = WeakIdKeyDictionary()  # of the plain parameters
        self.first_holders: dict[Tensor, tuple[nn.Module, str]] = {}
        # An optimizer that comes first in the pickle was restored before any of our code ran.
        self.optimizers = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]

    def add(self, part: nn.Module, *, is_root: bool) -> None:
        for module in part.modules():
            if module not in _stored_specs:
                self._convert_layer(module)
        if is_root:
            mark_models(part, self.group, digest=0)
        holders = holders_of_parameters(part)
        place(part, self.group, self.successors)
        for parameter, ((module, name), *_) in holders.items():
            if (successor := module._parameters[name]) is not parameter:
                self.successors[parameter] = successor
                self.first_holders.setdefault(parameter, (module, name))
                if type(parameter) is nn.Parameter:
                    parameter.__class__ = _ReplacedParameter
        if is_root:
            self.parts.clear()
        else:
            self.parts.add(part)
        for optimizer in self.optimizers:
            if self.replace_parameters(optimizer):
                _place_state(optimizer)

    def replace_parameters(self, optimizer: Optimizer) -> bool:
        has_changed = False
        for options in getattr(optimizer, "param_groups", ()):  # it may still be empty
            for number, parameter in enumerate(options["params"]):
                if (successor := self.successors.get(parameter)) is not None:
                    options["params"][number], has_changed = successor, True
                    if parameter in optimizer.state:
                        optimizer.state[successor] = optimizer.state.pop(parameter)
        return has_changed

    def _convert_layer(self, module: nn.Module) -> None:
        group, specs = self.group, {}
        if own := _RANGES.pop(module):
            by_rank = group.exchange_objects((own, getattr(module, "padding_idx", None)))
            for name, (dim, _) in own.items():
                held = tuple(tuple(ranges[name][1]) for ranges, _ in by_rank)
                size = max(stop for ranges in held for _, stop in ranges)
                specs[name] = ShardSpec(dim, size, held, held)
                set_shard_spec(module, name, specs[name], group)
                if not (specs[name].is_in_chunks or _is_quantized(module, name)):
                    _require_values()
        _stored_specs[module] = specs
        for _, _, record in records_of(module):
            if isinstance(record, Lookup):
                for (start, _), (_, padding) in zip(record.shares, by_rank, strict=True):
                    if padding is not None:
                        record.padding = start + padding
            # One with `rows` is on a key head that ranks share, which today's spec says.
            elif isinstance(record, SummedGradients) and not record.rows:
                for part in module.modules():
                    for name in part._parameters:
                        set_partial_use(part, name, PartialUse(), group)
        convert_hooks(module)
        if layer_of(module) is None:
            self._follow_ties(module)

    def _follow_ties(self, module: nn.Module) -> None:
        """A bare parameter, such as BERT's output bias, follows the layer it is tied to."""
        for name in shard_specs_of(module):
            if (first := self.first_holders.get(module.get_parameter(name))) is not None:
                holder, key = first
                module._parameters[name] = holder._parameters[key]
                set_shard_spec(module, name, shard_specs_of(holder)[key], self.group)
                set_partial_use(module, name, partial_uses_of(holder).get(key), self.group)


_conversions: weakref.WeakKeyDictionary[Team, _Conversion] = weakref.WeakKeyDictionary()


def convert(module: nn.Module) -> bool:
    """Converts a module that has just been unpickled. Returns whether it is of such a model."""
    records = [record for _, _, record in records_of(module) if record.team.has_plain_shards]
    if records:
        if (team := records[0].team) not in _conversions:
            _conversions[team] = _Conversion(team.group)
        _conversions[team].add(module, is_root=any(isinstance(each, Root) for each in records))
        return True
    for conversion in list(_conversions.values()):
        if not conversion.parts.isdisjoint(module.children()):
            conversion.add(module, is_root=False)
            return True
    return False


def follow_parameters(optimizer: Optimizer) -> None:
    for conversion in list(_conversions.values()):
        conversion.replace_parameters(optimizer)
    _place_state(optimizer)


def _place_state(optimizer: Optimizer) -> None:
    """Plain moments become DTensors like their parameters."""
    from torch.distributed.tensor import distribute_tensor

    for module, specs in list(_stored_specs.items()):
        for name, parameter in module._parameters.items():
            if parameter not in optimizer.state or not is_dtensor(parameter):
                continue
            state, spec, shape = optimizer.state[parameter], specs.get(name), list(parameter.shape)
            group = cast(TensorParallelGroup, group_of(module))
            if spec is not None:
                shape[spec.dim] = length(spec.held[group.rank])
            for key, value in state.items():
                if key == "step" or type(value) is not Tensor or list(value.shape) != shape:
                    continue
                _require_values()
                whole = value.clone()  # torch cannot copy a DTensor that is a view at an offset
                if spec is not None:
                    whole = gather_whole(whole, spec.dim, spec.held, group)
                where = parameter.device_mesh, parameter.placements
                state[key] = distribute_tensor(whole, *where, src_data_rank=None)


def _is_quantized(module: nn.Module, name: str) -> bool:
    return isinstance(module._parameters[name], QuantizedWeight)


def _require_values() -> None:
    """Raises under torch's legacy format, which fills tensors only after all objects exist."""
    if any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None)):
        raise RuntimeError(
            "these shards of release bcdf629 must change ranks as they load, which torch's legacy "
            "format does not allow: open the file with release 47f9230, and torch.save it again"
        )


class _ReplacedParameter(nn.Parameter):
    """Raises on use, since any other holder of it in the pickle would silently train nothing."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "this parameter of a model that release bcdf629 pickled has been replaced by a "
            "DTensor: take it from model.parameters()"
        )
