"""A language model's loss over logits that stay split by vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.tensors import is_dtensor
from opdeck.ops.all_reduce.functions import refuse_second_order
from opdeck.parallel.collectives.group import TensorParallelGroup
from opdeck.parallel.planning.modules import UnknownLayout
from opdeck.parallel.planning.plan import Plan

from .linear import layer_hook


def require_a_known_loss(model: Any, plan: Plan) -> None:
    takes_ours = "loss_function" in _names_in(type(model).forward)
    if not takes_ours or getattr(model.loss_function, "__name__", "") != "ForCausalLMLoss":
        raise UnknownLayout(
            f"loss_parallel needs a causal language model of transformers with its usual loss, "
            f"and {type(model).__name__} computes another"
        )
    if model.get_output_embeddings() not in (*plan.vocabulary, *plan.gathered):
        raise UnknownLayout(
            f"loss_parallel needs a split output head, and {type(model).__name__}'s stays whole"
        )


def _names_in(function: Any) -> tuple[str, ...]:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function.__code__.co_names


class SplitLoss:
    """Stands for transformers' `ForCausalLMLoss`, which it leaves whole logits to."""

    def __init__(self, model: Any, team: TensorParallelGroup) -> None:
        self.stock, self.team = model.loss_function, team
        if (hook := layer_hook(model.get_output_embeddings())) is not None:
            hook.is_head = True

    def __call__(
        self,
        logits: Any,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if not is_dtensor(logits):
            options = (num_items_in_batch, ignore_index, shift_labels)
            return self.stock(logits, labels, vocab_size, *options, **kwargs)
        if shift_labels is None:
            shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        own = logits.to_local().flatten(0, -2)
        targets = shift_labels.flatten().to(own.device)
        if len(targets) != len(own):
            raise ValueError(f"there are {len(targets)} labels for {len(own)} positions")
        is_counted = targets != ignore_index
        if (is_counted & ((targets < 0) | (targets >= logits.shape[-1]))).any():
            raise IndexError(f"a label is outside the vocabulary of {logits.shape[-1]} tokens")
        start = sum(width for (width,) in self.team.exchange(own.shape[-1:])[: self.team.rank])
        losses = _CrossEntropy.apply(own, targets, start, self.team)
        count = is_counted.sum() if num_items_in_batch is None else num_items_in_batch
        return losses.where(is_counted, 0.0).sum() / torch.as_tensor(count, device=own.device)


class _CrossEntropy(torch.autograd.Function):
    """Each position costs one gather of two numbers a rank, and backward costs nothing."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, start: int, team: TensorParallelGroup
    ) -> Tensor:
        places = (targets - start).clamp(0, logits.shape[1] - 1)[:, None]
        is_own = places == (targets - start)[:, None]
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        own = torch.cat([wide.logsumexp(1, True), wide.gather(1, places).where(is_own, 0.0)], 1)
        totals, chosen = team.gather(own, [2] * team.size).unflatten(1, (-1, 2)).unbind(2)
        total = totals.logsumexp(1, True)
        ctx.save_for_backward(logits, total, places, is_own)
        return total[:, 0] - chosen.sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_second_order()
        logits, total, places, is_own = ctx.saved_tensors
        result = (logits - total).exp_().scatter_add_(1, places, -is_own.to(total.dtype))
        return result.mul_(grad[:, None]).to(logits.dtype), None, None, None
