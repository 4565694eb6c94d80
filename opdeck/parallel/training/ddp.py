"""`DistributedDataParallel` over the replicas of a tensor-parallel model.

DDP's reducer takes only plain tensors. torch's own answer, for `device_mesh=`, replaces each
DTensor parameter by its local shard for good, so that optimizers, clipping and checkpoints no
longer see how it is sharded. Here DDP sees the local shards only while it builds its reducer. The
model keeps its DTensors, and each gradient goes on to its shard as soon as backward has made it.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from opdeck._utils.tensors import is_dtensor, tensors_in
from opdeck._utils.torch_internals import (
    after_backward,
    backward_task,
    disable_dynamo,
    dtensor_spec,
    expect_gradients,
    local_tensor,
    new_dtensor,
)
from opdeck.embeddings.training.table_watcher import tables_frozen
from opdeck.parallel.planning.modules import holders_of_parameters
from opdeck.parallel.shards.quantized import local_shard
from opdeck.quantization.weight import QuantizedWeight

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
    _, _, *named = inspect.signature(original).bind(ddp, module, *args, **kwargs).arguments.items()
    options = dict(named)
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

    with tables_frozen(module), _showing_local_shards(module) as shards:
        original(ddp, module, **options)
    if options.get("init_sync", True):
        _broadcast_codes(module, group)
    if replicas is not None:
        ddp.device_mesh = replicas
    _GradientRelay(ddp.reducer, group, shards).attach(ddp)
    ddp.join_hook = lambda **_: _refuse("join")  # type: ignore[method-assign]


@contextlib.contextmanager
def _showing_local_shards(module: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Gives each trained parameter's shard, a plain leaf that shares its memory.

    Quantized weights are left out, since DDP would broadcast them as floats.
    """
    holders = holders_of_parameters(module)
    shards = {
        parameter: nn.Parameter(_local(parameter).detach(), parameter.requires_grad)
        for parameter in holders
        if not isinstance(parameter, QuantizedWeight)
    }
    try:
        for parameter, places in holders.items():
            for holder, name in places:
                holder._parameters[name] = shards.get(parameter)
        yield {parameter: shard for parameter, shard in shards.items() if shard.requires_grad}
    finally:
        for parameter, places in holders.items():
            for holder, name in places:
                holder._parameters[name] = parameter


@torch.no_grad()
def _broadcast_codes(module: nn.Module, group: dist.ProcessGroup) -> None:
    for parameter in module.parameters():
        if isinstance(parameter, QuantizedWeight):
            dist.broadcast(local_shard(parameter), group=group, group_src=0)


class _GradientRelay:
    """Lends each parameter's gradient to its shard, where the reducer averages it in place."""

    def __init__(
        self, reducer: "dist.Reducer", group: dist.ProcessGroup, shards: dict[Tensor, Tensor]
    ) -> None:
        self._reducer, self._group, self._shards = reducer, group, shards
        self._is_syncing = False  # false under `no_sync`
        self._task: int | None = None  # the running backward pass
        self._is_reducing = False
        self._relayed: set[Tensor] = set()

    def attach(self, ddp: DistributedDataParallel) -> None:
        ddp.register_forward_hook(self._after_forward)
        for parameter in self._shards:
            handle = parameter.register_post_accumulate_grad_hook(self._after_gradient)
            weakref.finalize(ddp, handle.remove)

    @disable_dynamo
    def _after_forward(self, ddp: DistributedDataParallel, args: object, output: object) -> None:
        if not torch.is_grad_enabled():
            return
        self._is_syncing = ddp.require_backward_grad_sync
        self._reset()  # in case the last backward pass failed
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._begin_backward)

    def _begin_backward(self, grad: Tensor | None = None) -> None:
        if self._is_syncing and self._task is None:
            self._task = backward_task()
            after_backward(self._end_backward)

    def _after_gradient(self, parameter: Tensor) -> None:
        if not self._is_syncing:
            return
        self._begin_backward()  # the loss need not come from the model's outputs
        if not self._is_reducing:
            self._is_reducing = True
            expect_gradients(self._reducer)
        # A reentrant checkpoint runs passes of its own, and several may add to one gradient.
        if backward_task() == self._task:
            self._relay([parameter])

    def _end_backward(self) -> None:
        try:
            if self._is_reducing:
                self._relay([p for p in self._shards if p not in self._relayed])
                self._take_back_gradients()
        finally:
            self._reset()

    def _relay(self, parameters: list[Tensor]) -> None:
        """The reducer takes a shard's gradient once autograd has added to it, so this adds zero."""
        self._relayed.update(parameters)
        shards = [self._shards[parameter] for parameter in parameters]
        for parameter, shard in zip(parameters, shards, strict=True):
            shard.grad = None if parameter.grad is None else _local(parameter.grad)
        if shards:
            zeros = [shard.new_zeros(()).expand_as(shard) for shard in shards]
            torch.autograd.backward(shards, zeros)

    def _take_back_gradients(self) -> None:
        """A parameter that only some replicas used counts as zero in the others."""
        device = next(iter(self._shards.values())).device
        users = torch.tensor([float(p.grad is not None) for p in self._shards], device=device)
        dist.all_reduce(users, group=self._group)
        for (parameter, shard), count in zip(self._shards.items(), users.tolist(), strict=True):
            mean, shard.grad = shard.grad, None
            assert mean is not None
            if count and (parameter.grad is None or _local(parameter.grad) is not mean):
                is_sharded = is_dtensor(parameter)
                parameter.grad = new_dtensor(mean, dtensor_spec(parameter)) if is_sharded else mean

    def _reset(self) -> None:
        self._task, self._is_reducing = None, False
        self._relayed.clear()


def _local(tensor: Tensor) -> Tensor:
    return local_tensor(tensor) if is_dtensor(tensor) else tensor


def _refuse(option: str) -> NoReturn:
    raise RuntimeError(f"DistributedDataParallel over a tensor-parallel model has no {option}")
