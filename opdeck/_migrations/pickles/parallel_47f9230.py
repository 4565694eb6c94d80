"""Converts the modules of release 47f9230's tensor-parallel models, one by one."""

import weakref

from torch import nn

from opdeck._utils.pickles import State
from opdeck.parallel.extension import EXTENSIONS
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.runtime.placement import add_scopes, place_quantized
from opdeck.parallel.shards.partial_use import PartialUse
from opdeck.parallel.shards.quantized import ShardedWeight
from opdeck.parallel.shards.state import (
    ModelInfo,
    set_partial_use,
    set_shard_spec,
    shard_specs_of,
    update_state,
)
from opdeck.quantization.weight import QuantizedWeight

from .parallel import OnStream, Record, Scope, SplitLoss, convert_hooks, records_of

# By the id of the shard, so that tied layers get one wrapper.
_wrappers: "weakref.WeakValueDictionary[int, ShardedWeight]" = weakref.WeakValueDictionary()


def convert(module: nn.Module) -> None:
    own = vars(module)
    record = next((record for _, _, record in records_of(module)), None)
    if isinstance(scope := own.get("_opdeck_scope"), Scope):
        _convert(module, own, scope.kept["team"].group)
    elif record is not None and _never_had_a_scope(module, own, record):
        _convert(module, own, record.team.group)


def _never_had_a_scope(module: nn.Module, own: State, record: Record) -> bool:
    """Whether it is a dropout or a list of parameters, which had hooks but no scope.

    A scope also pickled a shallow copy of its module, without the scope. That copy shares the
    module's dicts of hooks, and must be left alone.
    """
    is_container = type(module).forward is nn.Module.forward and "_opdeck_state" in own
    return is_container or isinstance(record, OnStream)


def _convert(module: nn.Module, own: State, group: TensorParallelGroup) -> None:
    for name in ("forward", "generate"):
        if isinstance(scope := own.get(name), Scope):
            del own[name]
            if scope.kept["inner"] is not None:
                own[name] = scope.kept["inner"]
    for name in ("_opdeck_scope", "_opdeck_layer", "_opdeck_state"):
        own.pop(name, None)
    for name, spec in own.pop("_opdeck_cuts", {}).items():
        set_shard_spec(module, name, spec, group)
    for name, use in own.pop("_opdeck_uses", {}).items():
        set_partial_use(module, name, PartialUse(use.dim, use.ranges, use.during), group)
    convert_hooks(module)
    for name, value in list(own.items()):
        if isinstance(value, SplitLoss):
            own[name] = value.stock
            for extension in EXTENSIONS:
                extension.parallelize_loss(module, group)
    if (split := own.pop("_opdeck_split", None)) is not None:
        _, about, options = split
        flags = ("sequence_parallel" in options, "loss_parallel" in options)
        update_state(module, group, model=ModelInfo(about["the model"], *flags))
        for extension in EXTENSIONS:
            extension.adapt(module)
    for name in shard_specs_of(module):
        if isinstance(shard := module._parameters[name], QuantizedWeight):
            earlier = _wrappers.get(id(shard))
            _wrappers[id(shard)] = place_quantized(shard, [(module, name)], group, earlier)
    add_scopes(module, group)
