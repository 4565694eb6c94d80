"""Passes the gradients of a model's DTensors to DDP's reducer, which knows only their shards.

The reduction overlaps with the backward pass, except on the CPUs of one host with no communication
hook. There the buckets go through shared memory once backward has ended, which is faster than gloo.
"""

import weakref
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from opdeck._utils.objects.methods import Method
from opdeck._utils.tensors import is_dtensor, tensors_in
from opdeck._utils.torch_internals import (
    after_backward,
    backward_task,
    disable_dynamo,
    dtensor_spec,
    expect_gradients,
    has_comm_hook,
    mark_gradient_ready,
    new_dtensor,
)
from opdeck.ops.all_reduce import all_reduce_sum
from opdeck.ops.all_reduce.channel import channel_of
from opdeck.parallel.shards.local import unwrap_dtensor


class GradientRelay(Method):
    """Makes each parameter's gradient its shard's `.grad`, where the reducer averages it in place.

    It replaces DDP's `forward`, since a hook would miss a direct call of that method. `shards` maps
    each parameter to its shard, in the reducer's order.
    """

    name = "forward"

    def __init__(self, ddp: DistributedDataParallel, shards: dict[Tensor, Tensor]) -> None:
        super().__init__(ddp)
        self._reducer, self._group, self._shards = ddp.reducer, ddp.process_group, shards
        self._numbers = {parameter: number for number, parameter in enumerate(shards)}
        self._device = next(iter(shards.values())).device
        self._overlaps: bool | None = None  # with backward; the first backward pass decides
        self._is_syncing = False  # false under `no_sync`
        self._reset()
        for parameter in shards:
            before = unserializable_hook(partial(self._before_gradient, parameter))
            handles = (
                parameter.register_hook(before),
                parameter.register_post_accumulate_grad_hook(self._after_gradient),
            )
            for handle in handles:
                weakref.finalize(ddp, handle.remove)

    def _reset(self) -> None:
        self._task: int | None = None  # the id of the running backward pass
        self._is_reducing = False
        self._submitted: set[Tensor] = set()
        self._late: set[Tensor] = set()  # those whose gradient grew after it was submitted

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ddp = self.module
        output = type(ddp).forward(ddp, *args, **kwargs)
        if torch.is_grad_enabled():
            self._watch(output)
        return output

    @disable_dynamo
    def _watch(self, output: object) -> None:
        self._is_syncing = self.module.require_backward_grad_sync
        self._reset()  # in case the last backward pass failed
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._begin_backward)

    def _begin_backward(self, grad: Tensor | None = None) -> None:
        if self._is_syncing and self._task is None:
            self._task = backward_task()
            after_backward(self._end_backward)

    def _before_gradient(self, parameter: Tensor, grad: Tensor) -> None:
        """Separates what a reentrant checkpoint's backward adds to a submitted gradient."""
        if parameter in self._submitted and parameter not in self._late:
            self._late.add(parameter)
            parameter.grad = None

    def _after_gradient(self, parameter: Tensor) -> None:
        if not self._is_syncing:
            return
        self._begin_backward()  # the loss need not come from the model's outputs
        if not self._is_reducing:
            self._begin_reducing()
        if self._overlaps and backward_task() == self._task and parameter not in self._submitted:
            self._submit(parameter)

    def _begin_reducing(self) -> None:
        self._is_reducing = True
        if self._overlaps is None:
            is_ours = self._device.type == "cpu" and not has_comm_hook(self.module)
            self._overlaps = not (is_ours and channel_of(self._group))
            if not self._overlaps:
                self.module.register_comm_hook(self._group, _mean_in_shared_memory)
        expect_gradients(self._reducer)

    def _end_backward(self) -> None:
        if not self._is_reducing:
            return self._reset()
        for parameter in self._shards:
            if parameter not in self._submitted:
                self._submit(parameter)
        after_backward(self._collect_means)  # this runs after the reducer has stored its means

    @torch.no_grad()
    def _submit(self, parameter: Tensor) -> None:
        self._submitted.add(parameter)
        self._shards[parameter].grad = (
            None if parameter.grad is None else unwrap_dtensor(parameter.grad)
        )
        mark_gradient_ready(self._reducer, self._numbers[parameter])

    @torch.no_grad()
    def _collect_means(self) -> None:
        """Gives the parameters their averaged gradients. One that no replica used keeps None."""
        late = self._late
        flags = [[p.grad is not None, p in late] for p in self._shards]
        self._reset()
        counts = all_reduce_sum(torch.tensor(flags, device=self._device).float(), self._group)
        for parameter, (users, late_users) in zip(self._shards, counts.tolist(), strict=True):
            shard = self._shards[parameter]
            grad, mean, shard.grad = parameter.grad, shard.grad, None
            assert mean is not None
            if late_users:
                rest = grad if parameter in late else None
                rest = torch.zeros_like(mean) if rest is None else unwrap_dtensor(rest)
                mean += all_reduce_sum(rest / self._group.size(), self._group)
            if (users or late_users) and (grad is None or unwrap_dtensor(grad) is not mean):
                like = parameter if grad is None else grad
                parameter.grad = new_dtensor(mean, dtensor_spec(like)) if is_dtensor(like) else mean


def _mean_in_shared_memory(group: dist.ProcessGroup, bucket: dist.GradBucket) -> Future[Tensor]:
    """Faster than gloo, but it blocks, so it is used only once backward has ended.

    Otherwise a replica could wait here while another waits in a collective of the model's own.
    """
    if bucket.buffer().is_sparse:
        return allreduce_hook(group, bucket)
    mean: Future[Tensor] = Future()
    mean.set_result(all_reduce_sum(bucket.buffer().div_(group.size()), group))
    return mean
