import torch
from torch import Tensor

from opdeck.ops._gradients import is_differentiated

from . import reference

_gated_silu = torch.ops.opdeck.gated_silu.default


def gated_silu(x: Tensor) -> Tensor:
    """`silu(gate) * value`, where they are the two halves of the last dimension.

    A gradient takes the plain torch path.
    """
    if is_differentiated(x):
        return reference.gated_silu(x)
    return _gated_silu(x)
