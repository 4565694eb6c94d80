"""Averages gradients over the copies of a split model, for `DistributedDataParallel`."""

import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck._utils.torch_internals import after_backward
from opdeck.ops.all_reduce import all_reduce_sum
from opdeck.parallel.shards.local import unwrapped

_BUCKET_BYTES = 16 << 20


def average_over_copies(ddp: Any, group: Any, *, starts_alike: bool) -> None:
    with torch.no_grad():
        for tensor in (*ddp.module.parameters(), *ddp.module.buffers()) if starts_alike else ():
            dist.broadcast(_own(tensor), group=group, group_src=0)
    ddp.modules_buffers = list(ddp.module.buffers())  # which it then copies before each pass
    averager = _Averager([p for p in ddp.module.parameters() if p.requires_grad], group)
    ddp.register_forward_pre_hook(averager.before_forward)
    handles = [p.register_post_accumulate_grad_hook(averager.note) for p in averager.parameters]
    weakref.finalize(ddp, lambda: [handle.remove() for handle in handles])
    ddp.register_comm_hook = ddp.join_hook = _unsupported


class _Averager:
    def __init__(self, parameters: list[Tensor], group: Any) -> None:
        self.parameters, self._group = parameters, group
        self._changed: set[Tensor] = set()  # since they were last averaged
        self._is_wanted = self._is_queued = False

    def before_forward(self, ddp: Any, args: object) -> None:
        if torch.is_grad_enabled():
            self._is_wanted, self._is_queued = ddp.require_backward_grad_sync, False

    def note(self, parameter: Tensor) -> None:
        self._changed.add(parameter)
        if self._is_wanted and not self._is_queued:
            self._is_queued = True
            after_backward(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        changed, self._changed, self._is_queued = self._changed, set(), False
        # A parameter that only some copies used counts as zero in the others.
        flags = torch.tensor([float(p in changed) for p in self.parameters])
        counts = all_reduce_sum(flags.to(self.parameters[0].device), self._group).tolist()
        chosen = [p for p, count in zip(self.parameters, counts, strict=True) if count]
        for parameter in chosen:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for bucket in _buckets([unwrapped(parameter.grad) for parameter in chosen]):
            flat = torch.cat([grad.flatten() for grad in bucket]).div_(self._group.size())
            means = all_reduce_sum(flat, self._group).split([grad.numel() for grad in bucket])
            for grad, mean in zip(bucket, means, strict=True):
                grad.copy_(mean.view_as(grad))


def _own(tensor: Any) -> Tensor:
    """Of a DTensor or a quantized shard."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _buckets(grads: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for grad in grads:
        if bucket and (size + grad.nbytes > _BUCKET_BYTES or grad.dtype is not bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(grad)
        size += grad.nbytes
    if bucket:
        yield bucket


def _unsupported(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("a split model's DistributedDataParallel takes no hook and no uneven inputs")
