"""Patches the methods of `Accelerator` that divide work among its processes.

The ranks of a replica get the same batches, and count once in averages, schedules and metrics. Each
function takes the original method, and only calls that if no model is tensor-parallel.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from accelerate.utils import DistributedDataParallelKwargs, recursively_apply
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from opdeck._utils.patching import Feature, require_feature
from opdeck.integrations.overrides import overriding
from opdeck.parallel.ranks.mesh import world_mesh
from opdeck.parallel.shards.state import group_of
from opdeck.parallel.training.full_state import shard_loaded_state

from .replicas import REPLICAS, note_replicas

if TYPE_CHECKING:
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderShard
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.scheduler import AcceleratedScheduler


def prepare(
    original: Callable[..., object], accelerator: "Accelerator", *args: Any, **kwargs: Any
) -> object:
    for value in args:  # a loader may come before its model
        note_replicas(accelerator, value)
    return original(accelerator, *args, **kwargs)


def prepare_model(
    original: Callable[..., nn.Module],
    accelerator: "Accelerator",
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> nn.Module:
    if (group := group_of(model)) is None or getattr(model, "_is_accelerate_prepared", False):
        return original(accelerator, model, device_placement, evaluation_mode)
    note_replicas(accelerator, model)
    is_wrapped = _is_data_parallel(model)
    is_placed = all(p.device.type == accelerator.device.type for p in model.parameters())
    if device_placement is None:
        device_placement = accelerator.device_placement
    # In evaluation mode it adds mixed precision, but no DDP over all the ranks.
    model = original(accelerator, model, device_placement and not (is_placed or is_wrapped), True)
    if evaluation_mode:
        del model._is_accelerate_prepared  # so that it is prepared anew for training
        return model
    is_trained = any(parameter.requires_grad for parameter in model.parameters())
    if is_wrapped or not is_trained or accelerator.num_processes == group.size:
        return model
    require_feature(Feature.DDP)
    replicas = world_mesh(group.size, accelerator.device.type)["dp_replicate"]
    handler = accelerator.ddp_handler or DistributedDataParallelKwargs()
    ddp = DistributedDataParallel(model, process_group=replicas.get_group(), **handler.to_kwargs())
    handler.register_comm_hook(ddp)
    ddp._is_accelerate_prepared = True  # type: ignore[assignment]
    return ddp


def _is_data_parallel(model: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule

    wrappers = (FSDPModule, DistributedDataParallel)
    return any(isinstance(module, wrappers) for module in model.modules())


def prepare_data_loader(
    original: Callable[..., "DataLoaderShard"],
    accelerator: "Accelerator",
    *args: Any,
    **kwargs: Any,
) -> "DataLoaderShard":
    if (replicas := REPLICAS.get(accelerator)) is None:
        return original(accelerator, *args, **kwargs)
    if accelerator.dispatch_batches:
        raise ValueError("dispatch_batches=True is not supported with a tensor-parallel model")
    mesh = world_mesh(replicas.tp_size, accelerator.device.type)
    with (
        overriding(accelerator, _prepare_device_mesh=lambda: mesh),
        overriding(accelerator.dataloader_config, dispatch_batches=False),
    ):
        loader = original(accelerator, *args, **kwargs)
    if replicas.count == 1:  # Accelerate then sees one process, and would not sync the shuffle
        loader.rng_types = ["torch"]
    return loader


def prepare_optimizer(
    original: Callable[..., "AcceleratedOptimizer"],
    accelerator: "Accelerator",
    *args: Any,
    **kwargs: Any,
) -> "AcceleratedOptimizer":
    prepared = original(accelerator, *args, **kwargs)
    if REPLICAS.get(accelerator) is not None:
        prepared.optimizer.register_load_state_dict_pre_hook(shard_loaded_state)
    return prepared


def prepare_scheduler(
    original: Callable[..., "AcceleratedScheduler"],
    accelerator: "Accelerator",
    *args: Any,
    **kwargs: Any,
) -> "AcceleratedScheduler":
    """Accelerate steps a scheduler once for each process. This steps it once for each replica."""
    prepared, replicas = original(accelerator, *args, **kwargs), REPLICAS.get(accelerator)
    if replicas is None or prepared.split_batches or not prepared.step_with_optimizer:
        return prepared
    prepared.split_batches = True  # which makes its own method step once
    step_once, scheduler = prepared.step, prepared.scheduler

    def step(*args: Any, **kwargs: Any) -> None:
        steps = replicas.count if prepared.gradient_state.sync_gradients else 1
        for _ in range(steps):
            if scheduler.last_epoch < getattr(scheduler, "total_steps", float("inf")):
                step_once(*args, **kwargs)

    prepared.step = step
    return prepared


def gather_for_metrics(
    original: Callable[..., object],
    accelerator: "Accelerator",
    input_data: object,
    use_gather_object: bool = False,
) -> object:
    if (replicas := REPLICAS.get(accelerator)) is None:
        return original(accelerator, input_data, use_gather_object)
    if use_gather_object or not _has_only_tensors(input_data):
        return original(accelerator, [] if replicas.tp_rank else input_data, True)
    gather_all = accelerator.gather

    def once_per_replica(tensor: Tensor) -> Tensor:
        by_rank = tensor.unflatten(0, (replicas.count, replicas.tp_size, -1))
        return by_rank[:, 0].flatten(0, 1)

    def gather(data: object) -> object:
        return recursively_apply(once_per_replica, gather_all(data))

    with overriding(accelerator, gather=gather):
        return original(accelerator, input_data)


def _has_only_tensors(data: object) -> bool:
    try:
        recursively_apply(id, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
