"""When a call must stay visible to differentiation, which a bare kernel is not."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Forward-mode AD and torch.func see through plain torch only."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def needs_backward(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_differentiated(*tensors: Tensor | None) -> bool:
    return is_transformed() or needs_backward(*tensors)
