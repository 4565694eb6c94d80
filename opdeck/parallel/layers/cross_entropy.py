"""The cross-entropy of logits that stay sharded by vocabulary."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opdeck.ops.all_reduce.operators import refuse_second_order
from opdeck.parallel.collectives.mappings import gather_from_tensor_parallel_region
from opdeck.parallel.ranks.group import TensorParallelGroup

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def vocab_parallel_cross_entropy(
    logits: "DTensor", targets: Tensor, group: TensorParallelGroup, ignore_index: int
) -> Tensor:
    """The flattened loss at each position, with zero where the target is `ignore_index`."""
    own = logits.to_local().flatten(0, -2)
    targets = targets.flatten().to(own.device)
    if len(targets) != len(own):
        raise ValueError(f"there are {len(targets)} labels for {len(own)} positions")
    is_counted = targets != ignore_index
    if (is_counted & ((targets < 0) | (targets >= logits.shape[-1]))).any():
        raise IndexError(f"a label is outside the vocabulary of {logits.shape[-1]} tokens")
    start = sum(width for (width,) in group.exchange(own.shape[-1:])[: group.rank])
    return _CrossEntropy.apply(own, targets, start, group).where(is_counted, 0.0)


class _CrossEntropy(torch.autograd.Function):
    """Forward gathers two numbers for each position and rank. Backward needs no communication."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, start: int, group: TensorParallelGroup
    ) -> Tensor:
        places = (targets - start).clamp(0, logits.shape[1] - 1)[:, None]
        is_own = places == (targets - start)[:, None]
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        own = torch.cat([wide.logsumexp(1, True), wide.gather(1, places).where(is_own, 0.0)], 1)
        gathered = gather_from_tensor_parallel_region(own, group, [2] * group.size)
        totals, chosen = gathered.unflatten(1, (-1, 2)).unbind(2)
        total = totals.logsumexp(1, True)
        ctx.save_for_backward(logits, total, places, is_own)
        return total[:, 0] - chosen.sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_second_order()
        logits, total, places, is_own = ctx.saved_tensors
        result = (logits - total).exp_().scatter_add_(1, places, -is_own.to(total.dtype))
        return result.mul_(grad[:, None]).to(logits.dtype), None, None, None
