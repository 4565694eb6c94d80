import torch
from torch import Tensor

from . import reference

_gated_silu = torch.ops.opdeck.gated_silu.default


def gated_silu(x: Tensor) -> Tensor:
    """`silu(gate) * value`, where they are the two halves of the last dimension.

    A gradient takes the plain torch path.
    """
    if x.requires_grad and torch.is_grad_enabled():
        return reference.gated_silu(x)
    return _gated_silu(x)
