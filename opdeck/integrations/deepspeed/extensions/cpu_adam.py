"""DeepSpeed's `cpu_adam` extension, which ZeRO's optimizer offload calls."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fused_adam import multi_tensor_adam

__all__ = [
    "adam_block_numel",
    "adam_copy_supported",
    "adam_grad_scale_supported",
    "adam_rollback",
    "adam_update",
    "adam_update_scaled",
    "adam_update_scaled_copy",
    "create_adam",
    "destroy_adam",
]

_is_adamw: dict[int, bool] = {}  # every other setting comes again with each step


class _Step(NamedTuple):
    """The arguments with which every update and the rollback begin."""

    optimizer_id: int
    step: int
    lr: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    bias_correction: bool
    params: Tensor
    grads: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor

    @property
    def is_adamw(self) -> bool:
        if self.optimizer_id not in _is_adamw:
            raise RuntimeError(f"there is no optimizer {self.optimizer_id}: call create_adam first")
        return _is_adamw[self.optimizer_id]

    def run(self, divisor: Tensor | None = None) -> int:
        lists = [self.grads], [self.params], [self.exp_avg], [self.exp_avg_sq]
        rates = self.lr, self.beta1, self.beta2, self.epsilon
        rest = self.step, self.is_adamw, self.bias_correction, self.weight_decay
        multi_tensor_adam(0, None, lists, *rates, *rest, divisor=divisor)
        return 0


def create_adam(
    optimizer_id: int,
    alpha: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    adamw_mode: bool = True,
    should_log: bool = False,
) -> int:
    _is_adamw[optimizer_id] = bool(adamw_mode)
    return 0


def create_all_in(extension: ModuleType) -> None:
    for optimizer_id, is_adamw in _is_adamw.items():
        extension.create_adam(optimizer_id, 1e-3, 0.9, 0.999, 1e-8, 0.0, is_adamw, False)


def destroy_adam(optimizer_id: int) -> int:
    _is_adamw.pop(optimizer_id, None)
    return 0


def adam_update(*step: Any) -> int:
    return _Step(*step).run()


def adam_update_scaled(*arguments: Any) -> int:
    """The last argument multiplies each gradient as it is read."""
    *step, grad_scale = arguments
    return _Step(*step).run(1 / torch.tensor(grad_scale, dtype=torch.float64, device="cpu"))


def adam_update_scaled_copy(*arguments: Any) -> int:
    """`adam_update_scaled`, which also copies the parameters into the last argument, in bf16."""
    *step, grad_scale, copy = arguments
    params = _Step(*step).params
    if copy.dtype != torch.bfloat16 or copy.numel() != params.numel():
        raise ValueError(f"params_copy must hold {params.numel()} bfloat16 values")
    adam_update_scaled(*step, grad_scale)
    copy.copy_(params.detach().reshape(copy.shape))
    return 0


def adam_copy_supported() -> bool:
    return True


def adam_grad_scale_supported() -> bool:
    return True


def adam_block_numel() -> int:
    """The alignment that slices need. There is none, since every element is computed alike."""
    return 1


@torch.no_grad()
def adam_rollback(*step: Any) -> int:
    """Undo the `adam_update` that had these arguments, to within rounding."""
    s = _Step(*step)
    tensors = s.params, s.grads, s.exp_avg, s.exp_avg_sq
    if any(t.dtype != torch.float32 or t.shape != s.params.shape for t in tensors):
        raise ValueError("adam_rollback takes four float32 tensors of one shape")
    kept = 1 - s.lr * s.weight_decay if s.is_adamw else 1
    if s.step < 1 or 0 in (s.beta1, s.beta2, kept):
        raise ValueError("adam_rollback needs step >= 1, nonzero betas and lr * weight_decay != 1")
    first, second = (1 - b**s.step if s.bias_correction else 1 for b in (s.beta1, s.beta2))
    deviation = (s.exp_avg_sq / second).sqrt_().add_(s.epsilon)
    s.params.addcdiv_(s.exp_avg, deviation, value=s.lr / first).div_(kept)
    grads = s.grads if s.is_adamw else s.grads.add(s.params, alpha=s.weight_decay)
    s.exp_avg.sub_(grads, alpha=1 - s.beta1).div_(s.beta1)
    # Rounding can leave a little less than zero, whose square root would be NaN.
    s.exp_avg_sq.addcmul_(grads, grads, value=s.beta2 - 1).div_(s.beta2).clamp_(min=0)
    return 0
