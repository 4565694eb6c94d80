"""Wraps the bare quantized shards of a model that release 47f9230 pickled, as it is loaded."""

import weakref

from torch import nn

from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.quantization.weight import QuantizedWeight

from .quantized import ShardedWeight, wrap_methods, wrapped
from .spec import shard_specs_of

_unfinished: "weakref.WeakKeyDictionary[nn.Module, TensorParallelGroup]" = (
    weakref.WeakKeyDictionary()
)
# By the id of the shard, so that tied layers get one wrapper.
_wrappers: "weakref.WeakValueDictionary[int, ShardedWeight]" = weakref.WeakValueDictionary()


def migrate(module: nn.Module, team: TensorParallelGroup) -> None:
    """pickle fills a module after its `forward`, so a layer is migrated when its parent comes."""
    for earlier in list(_unfinished):
        if "_parameters" in vars(earlier) and (its_team := _unfinished.pop(earlier, None)):
            _wrap_shards(earlier, its_team)
    _unfinished[module] = team


def _wrap_shards(module: nn.Module, team: TensorParallelGroup) -> None:
    for name in shard_specs_of(module):
        if type(shard := module._parameters[name]) is QuantizedWeight:
            wrapper = _wrappers.setdefault(id(shard), wrapped(shard, module, name, team))
            module._parameters[name] = wrapper
            wrap_methods(module)
