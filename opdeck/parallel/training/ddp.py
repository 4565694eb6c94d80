"""`DistributedDataParallel` over the replicas of a tensor-parallel model.

DDP's reducer takes only plain tensors. With `device_mesh=`, torch permanently replaces each DTensor
parameter by its local shard, so that optimizers, clipping and checkpoints no longer see how it is
sharded. Here DDP sees the local shards only while it builds its reducer. The model keeps its
DTensors, and a `GradientRelay` passes their gradients to that reducer.

So `no_sync`, `bucket_cap_mb`, `gradient_as_bucket_view` and communication hooks work as usual. A
parameter that only some replicas used has a zero gradient in the others, whatever
`find_unused_parameters` and `static_graph` say.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from opdeck._utils.objects.methods import set_method
from opdeck._utils.torch_internals import reduced_parameters
from opdeck.embeddings.training.table_watcher import tables_frozen
from opdeck.parallel.planning.modules import holders_of_parameters
from opdeck.parallel.shards.local import unwrap_dtensor
from opdeck.parallel.shards.quantized import local_shard
from opdeck.quantization.weight import QuantizedWeight

from .gradient_relay import GradientRelay
from .replicas import require_replicas, tensor_parallel_mesh

_UNSUPPORTED = ("mixed_precision", "delay_all_reduce_named_params")


def init_ddp(
    original: Callable[..., None],
    ddp: DistributedDataParallel,
    module: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    if (mesh := tensor_parallel_mesh(module.parameters())) is None:
        return original(ddp, module, *args, **kwargs)
    bound = inspect.signature(original).bind(ddp, module, *args, **kwargs)
    options = dict(list(bound.arguments.items())[2:])  # without `self` and `module`
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            _refuse(name)
    # Given a mesh, DDP would hook torch's own conversion into the model.
    replicas = options.pop("device_mesh", None)
    if replicas is not None:
        if options.get("process_group") is not None:
            raise RuntimeError("Cannot specify both process_group and device_mesh arguments.")
        options["process_group"] = replicas.get_group()
    group = options.get("process_group") or dist.group.WORLD
    assert group is not None
    require_replicas("DistributedDataParallel", dist.get_process_group_ranks(group), mesh)
    # The relay reports unused parameters itself. DDP would look for the shards in autograd's graph.
    options.update(find_unused_parameters=False, static_graph=False)

    with tables_frozen(module), _showing_local_shards(module) as parameter_of:
        original(ddp, module, **options)
        shards = {parameter_of[shard]: shard for shard in reduced_parameters(ddp)}
    if options.get("init_sync", True):
        _broadcast_codes(ddp)
    if replicas is not None:
        ddp.device_mesh = replicas
    set_method(GradientRelay(ddp, shards))
    ddp.join_hook = lambda **_: _refuse("join")  # type: ignore[method-assign]


@contextlib.contextmanager
def _showing_local_shards(module: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Temporarily replaces each parameter by a plain leaf that shares its memory.

    It yields a map from the leaves to the parameters. Quantized weights are hidden, since DDP would
    broadcast them as floats.
    """
    holders = holders_of_parameters(module)
    with torch.no_grad():
        shards = {
            parameter: nn.Parameter(unwrap_dtensor(parameter).detach(), parameter.requires_grad)
            for parameter in holders
            if not isinstance(parameter, QuantizedWeight)
        }
    try:
        for parameter, places in holders.items():
            for holder, name in places:
                holder._parameters[name] = shards.get(parameter)
        yield {shard: parameter for parameter, shard in shards.items()}
    finally:
        for parameter, places in holders.items():
            for holder, name in places:
                holder._parameters[name] = parameter


@torch.no_grad()
def _broadcast_codes(ddp: DistributedDataParallel) -> None:
    for name, parameter in ddp.module.named_parameters():
        if isinstance(parameter, QuantizedWeight) and name not in ddp.parameters_to_ignore:
            dist.broadcast(local_shard(parameter), group=ddp.process_group, group_src=0)


def _refuse(option: str) -> NoReturn:
    raise RuntimeError(f"DDP over a tensor-parallel model does not support {option}")
