"""Makes Accelerate take a split model's ranks for one process. `import opdeck` installs it.

Its own tensor parallelism needs a `ParallelismConfig` before the model exists, and allows no plain
copies beside it. So the methods of `Accelerator` are wrapped. They change nothing until one is
given a split model.
"""

import contextlib
import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist

from opdeck.integrations.wrapping import attributes, group_of, wrap

from .saving import prepare_to_load, prepare_to_save

_TEAM = "_opdeck_team"


@functools.cache
def install() -> None:
    from accelerate.accelerator import Accelerator

    wrap(Accelerator, prepare=_prepare, prepare_model=_prepare_model)
    served = {
        "prepare_data_loader": _prepare_data_loader,
        "prepare_optimizer": _prepare_optimizer,
        "prepare_scheduler": _prepare_scheduler,
        "gather_for_metrics": _gather_for_metrics,
        "get_state_dict": _get_state_dict,
        "save_state": _save_state,
    }
    wrap(Accelerator, **{name: _if_split(ours) for name, ours in served.items()})


def serve_split_model(accelerator: Any, model: Any) -> None:
    """Does nothing for any other."""
    if (team := group_of(model)) is None:
        return
    kind, ranks = accelerator.distributed_type.value, team.mesh.mesh.tolist()
    if kind in ("DEEPSPEED", "FSDP", "MEGATRON_LM") or accelerator.parallelism_config:
        raise ValueError(
            "Accelerate cannot add DeepSpeed, its FSDP plugin or a ParallelismConfig to a split "
            "model. For FSDP, call fully_shard on it with the mesh of its copies"
        )
    if accelerator.num_processes != dist.get_world_size():
        raise ValueError(
            f"Accelerate sees {accelerator.num_processes} of the {dist.get_world_size()} ranks: "
            "on CPUs, pass use_cpu=True to TrainingArguments or cpu=True to Accelerator"
        )
    if ranks[0] % team.size or ranks != list(range(ranks[0], ranks[0] + team.size)):
        raise ValueError(f"Accelerate needs a split over consecutive ranks, not {ranks}")
    if vars(accelerator).setdefault(_TEAM, team).size != team.size:
        raise ValueError("an Accelerator's models must all be split over as many ranks")
    if "load_state" not in vars(accelerator):
        accelerator.load_state = functools.partial(_load_state, weakref.proxy(accelerator))


def _if_split(ours: Any) -> Any:
    def method(stock: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = functools.partial(ours, stock) if _TEAM in vars(accelerator) else stock
        return chosen(accelerator, *args, **kwargs)

    return method


def _world(accelerator: Any) -> Any:
    """The mesh of every copy's ranks, under Accelerate's names."""
    from opdeck.parallel.collectives.group import world_mesh

    return world_mesh(vars(accelerator)[_TEAM].size, accelerator.device.type)


def _copies(accelerator: Any) -> int:
    return accelerator.num_processes // vars(accelerator)[_TEAM].size


def _prepare(stock: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    for value in args:  # a loader may come before its model
        if isinstance(value, torch.nn.Module):
            serve_split_model(accelerator, value)
    return stock(accelerator, *args, **kwargs)


def _prepare_model(
    stock: Any,
    accelerator: Any,
    model: Any,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    if group_of(model) is None or getattr(model, "_is_accelerate_prepared", False):
        return stock(accelerator, model, device_placement, evaluation_mode)
    from torch.distributed.fsdp import FSDPModule

    serve_split_model(accelerator, model)
    wrappers = (FSDPModule, torch.nn.parallel.DistributedDataParallel)
    is_wrapped = any(isinstance(module, wrappers) for module in model.modules())
    is_there = all(p.device.type == accelerator.device.type for p in model.parameters())
    moves = accelerator.device_placement if device_placement is None else device_placement
    model = stock(accelerator, model, moves and not (is_there or is_wrapped), True)
    is_trained = not evaluation_mode and any(p.requires_grad for p in model.parameters())
    if is_trained and not is_wrapped and _copies(accelerator) > 1:
        group = _world(accelerator)["dp_replicate"].get_group()
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        if accelerator.ddp_handler is not None:
            accelerator.ddp_handler.register_comm_hook(model)
        model._is_accelerate_prepared = True
    elif evaluation_mode:  # so that it is prepared anew for training
        del model._is_accelerate_prepared
    return model


def _prepare_data_loader(stock: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if accelerator.dispatch_batches:
        raise ValueError("dispatch_batches does not go with a split model")
    mesh = _world(accelerator)
    with (
        attributes(accelerator, _prepare_device_mesh=lambda: mesh),
        attributes(accelerator.dataloader_config, dispatch_batches=False),
    ):
        loader = stock(accelerator, *args, **kwargs)
    if _copies(accelerator) == 1:  # it takes itself for alone, and would shuffle on its own
        loader.rng_types = ["torch"]
    return loader


def _prepare_optimizer(stock: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    from opdeck.parallel.training.full_state import taking_full_state

    prepared = stock(accelerator, *args, **kwargs)
    prepared.optimizer.register_load_state_dict_pre_hook(taking_full_state)
    return prepared


def _prepare_scheduler(stock: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """It steps once for each batch that the processes took between them."""
    prepared, copies = stock(accelerator, *args, **kwargs), _copies(accelerator)
    if prepared.step_with_optimizer and not prepared.split_batches:
        prepared.split_batches, once, inner = True, prepared.step, prepared.scheduler

        def step(*args: Any, **kwargs: Any) -> None:
            for _ in range(copies if prepared.gradient_state.sync_gradients else 1):
                if inner.last_epoch < getattr(inner, "total_steps", float("inf")):
                    once(*args, **kwargs)

        prepared.step = step
    return prepared


def _gather_for_metrics(
    stock: Any, accelerator: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    """Each copy counts once."""
    from accelerate.utils import recursively_apply

    team, everyones = vars(accelerator)[_TEAM], accelerator.gather

    def of_each_copy(tensor: torch.Tensor) -> torch.Tensor:
        by_rank = tensor.unflatten(0, (_copies(accelerator), team.size, -1))
        return by_rank[:, 0].flatten(0, 1)

    try:
        recursively_apply(id, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object:
        return stock(accelerator, [] if team.rank else input_data, True)
    with attributes(accelerator, gather=lambda x: recursively_apply(of_each_copy, everyones(x))):
        return stock(accelerator, input_data)


def _get_state_dict(stock: Any, accelerator: Any, model: Any, unwrap: bool = True) -> Any:
    from opdeck.parallel.training.full_state import full_state_dict

    if group_of(model) is None:
        return stock(accelerator, model, unwrap)
    return full_state_dict(accelerator.unwrap_model(model) if unwrap else model)


def _save_state(
    stock: Any,
    accelerator: Any,
    output_dir: Any = None,
    safe_serialization: bool = True,
    **kwargs: Any,
) -> Any:
    from opdeck.parallel.training.full_state import giving_full_state

    with contextlib.ExitStack() as stack:
        for prepared in accelerator._optimizers:
            keeps = accelerator.is_local_main_process
            stack.enter_context(giving_full_state(prepared.optimizer, keeps=keeps))
        if safe_serialization:
            stack.enter_context(accelerator.register_save_state_pre_hook(prepare_to_save))
        return stock(accelerator, output_dir, safe_serialization, **kwargs)


def _load_state(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    with accelerator.register_load_state_pre_hook(prepare_to_load):  # it runs after the user's
        return accelerator.__class__.load_state(accelerator, *args, **kwargs)
